"""The one set of threads that helps with kernels. They spin between kernels, and then sleep."""

import contextlib
import ctypes
import functools
import threading
from collections.abc import Iterator
from contextvars import ContextVar

import numpy as np

from portarr.plugin import Host
from portarr_ext.host.runtime import cores, driver

_WORTH_A_THREAD = 15_000
"""The cycles of a kernel for each thread that shares it."""
_MOST = 256
_alone = ContextVar("alone", default=False)
_start_thread = ctypes.PYFUNCTYPE(ctypes.c_long, ctypes.c_void_p, ctypes.c_void_p)(
    ("PyThread_start_new_thread", ctypes.pythonapi)
)


def worth(cycles: float) -> int:
    """How many threads should share so much work."""
    if cycles < 2 * _WORTH_A_THREAD or _alone.get():
        return 1
    return min(cores.count(), _MOST, int(cycles // _WORTH_A_THREAD))


@contextlib.contextmanager
def alone() -> Iterator[None]:
    """Plan kernels that will each be run by one thread."""
    token = _alone.set(True)
    try:
        yield
    finally:
        _alone.reset(token)


def _hang_bell(words: Host) -> None:
    """Give a thread a lock to sleep on. Python's own exist on every system, and need no GIL."""
    api = ctypes.pythonapi
    allocate = ctypes.PYFUNCTYPE(ctypes.c_int64)(("PyThread_allocate_lock", api))
    bell = allocate()
    for place, name in (driver.ACQUIRE, "acquire"), (driver.RELEASE, "release"):
        words[place] = ctypes.cast(api[f"PyThread_{name}_lock"], ctypes.c_void_p).value or 0
    driver.native(int(words[driver.ACQUIRE]), 2)(bell, 1)
    words[driver.BELL] = bell


class Team:
    """Helpers for whichever thread holds `lock`. Any other works alone meanwhile."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.size = 1
        self._memory = np.zeros(driver.Board.WORDS + driver.APART * _MOST, np.int64)
        self.board = self._memory.ctypes.data

    def grow(self, threads: int) -> None:
        """Start helpers until there are so many threads, with the caller.

        If one cannot start, the others do its share. They are the system's threads and not
        `threading`'s, which gevent turns into greenlets that would never give the caller a turn.
        """
        while self.size < threads:
            words = self._memory[driver.Board.WORDS + driver.APART * self.size :]
            words[driver.BOARD], words[driver.NUMBER] = self.board, self.size
            if not words[driver.BELL]:
                _hang_bell(words)
            # A helper outlives the interpreter, and so must its memory and its code.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object((self._memory, driver.helper())))
            self.size += 1  # first, or after a Ctrl-C two helpers could share one number
            if _start_thread(driver.helper(), words.ctypes.data) == -1:
                self.size -= 1
                return


@functools.cache
def team(pid: int) -> Team:
    """A forked child has none of its parent's threads, and so gets its own."""
    return Team()
