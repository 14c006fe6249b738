"""Being told before each instruction of a frame, whatever other threads are running.

From Python 3.12, `f_trace_opcodes` is unsafe among threads. On 3.12 it crashes a thread that has no
tracing function. Later, any thread that runs the same code untraced turns it off for all.
"""

import functools
import sys
import types
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

from portarr.dispatch.forks import ShortLock

_monitoring: Any = getattr(sys, "monitoring", None)
_listeners: dict[types.FrameType, Callable[..., Any]] = {}
_captures = Counter[int]()
"""For the id of each code object, how many captures have asked for its instructions."""
_counting = ShortLock()


class Instructions:
    """One capture's requests, which last until `close`."""

    def __init__(self) -> None:
        self._codes: dict[int, types.CodeType] = {}

    def report(self, frame: types.FrameType, listener: Callable[..., Any]) -> None:
        """Give the event "opcode" to `listener`, which is the frame's tracing function."""
        if _monitoring is None:
            frame.f_trace_opcodes = True
            return
        _listeners[frame] = listener
        if id(code := frame.f_code) not in self._codes:
            self._codes[id(code)] = code
            _count(code, 1)

    def forget(self, frame: types.FrameType) -> None:
        """For a frame that has returned or yielded."""
        _listeners.pop(frame, None)

    def close(self, unfinished: Iterable[types.FrameType]) -> None:
        """End all requests. `unfinished` are the frames that were never seen to return."""
        for frame in unfinished:
            self.forget(frame)
        while self._codes:
            _count(self._codes.popitem()[1], -1)


def _count(code: types.CodeType, change: int) -> None:
    with _counting.lock:
        _captures[id(code)] += change
        if not (wanted := _captures[id(code)]):
            del _captures[id(code)]
        if (tool := _tool()) is not None:
            _monitoring.set_local_events(tool, code, _monitoring.events.INSTRUCTION * bool(wanted))
        elif change > 0:
            raise RuntimeError("every tool id of sys.monitoring is taken")


@functools.cache
def _tool() -> int | None:
    for tool in (4, 3, 5, 2):  # debuggers and coverage tools expect the first two
        if _monitoring.get_tool(tool) is None:
            _monitoring.use_tool_id(tool, "portarr")
            _monitoring.register_callback(tool, _monitoring.events.INSTRUCTION, _on_instruction)
            return tool
    return None


def _on_instruction(code: types.CodeType, offset: int) -> None:
    if listener := _listeners.get(frame := sys._getframe(1)):
        listener(frame, "opcode", None)
