"""Holding Ctrl-C, and the signals that pre-empt a job, back until a step is whole."""

import _signal as signal  # `signal` wraps it in enums, which cost a small step a tenth more
from typing import Any

# Ctrl-C, a lost terminal, a time limit, and what batch schedulers send as a warning.
_NAMES = "SIGINT", "SIGTERM", "SIGHUP", "SIGALRM", "SIGUSR1", "SIGUSR2", "SIGXCPU", "SIGBREAK"
_SIGNALS = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]


class Uninterrupted:
    """A block at whose end, and not before, Python's handlers of `_SIGNALS` run.

    Blocking them would not do: any thread may take a signal, and the main one then handles it.
    """

    def __init__(self) -> None:
        self.waiting: dict[Any, Any] = {}
        """The signals that have come and are not yet handled, each with its frame."""
        self.handles = True
        """Whether the handlers run at the end. If not, the signals are left in `waiting`."""
        self._handlers: dict[int, Any] = {}
        self._holding = False

    def _receive(self, number: int, frame: Any) -> None:
        if self._holding:
            self.waiting[number] = frame
        else:  # also for good, should another handler raise before this one is put back
            self._handlers[number](number, frame)

    def __enter__(self) -> None:
        try:
            for number in _SIGNALS:
                if callable(handler := signal.getsignal(number)):
                    self._handlers[number] = handler
                    signal.signal(number, self._receive)
        except ValueError:  # this is not the main thread, which alone handles signals
            self._handlers.clear()
        self._holding = True

    def __exit__(self, *error: object) -> None:
        try:
            for number, handler in self._handlers.items():
                signal.signal(number, handler)
        finally:
            self._holding = False
        while self.handles and self.waiting:
            self._receive(*self.waiting.popitem())
