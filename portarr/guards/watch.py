"""Following the Python that runs while a function is captured."""

import importlib
import operator
import sys
import types
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import Any, TypeVar

from portarr.dispatch.source import Source
from portarr.dispatch.watching import tracing
from portarr.guards.contents import (
    PORTARR,
    global_random_states,
    is_followed,
    random_state,
)
from portarr.guards.frames import Reader
from portarr.guards.instructions import Instructions
from portarr.guards.reads import Guard, Reads

R = TypeVar("R")
_watching = ContextVar["Surroundings | None"]("portarr_surroundings", default=None)


class Surroundings:
    """All that a function read besides its arguments: `watch` it once, then ask what `changed`."""

    def __init__(self, given: Iterable[tuple[Any, str]]) -> None:
        """`given` are the function and the other objects that it gets as they are, with names."""
        self.reads = Reads()
        self.changed = self.reads.changed
        self.drawn_from: str | None = None
        """A stateful random generator or an iterator that the function advanced."""
        self._readers: dict[types.FrameType, Reader] = {}
        self._instructions = Instructions()
        self._inner: set[types.CodeType] = set()
        """The code of the functions that followed frames may have made."""
        self._previous: Any = None
        self._complete = True
        self._others_generators: set[int] = set()
        self._home: set[str] = set()
        """The packages of the functions that portarr itself called."""
        for x, name in given:
            self.reads.reached(x, name)

    def require(self, name: str, read: Callable[[], Any]) -> None:
        """Guard something that portarr itself relies on."""
        self.reads.guards.append(Guard(name, read, read(), operator.eq))

    def write_guards(self, source: Source) -> None:
        """`changed` as generated code, which goes on only if nothing has."""
        for _, read, value, same in self.reads.guards:
            now, then = f"(now := {source.constant(read)}())", source.constant(value)
            source.require(f"{now} is {then} or {source.constant(same)}(now, {then})")

    def watch(self, f: Callable[[], R]) -> R:
        """`f()`. A debugger's or a coverage tool's own tracing goes on meanwhile."""
        states, before, outer = global_random_states(), sys.gettrace(), _watching.get()
        self._previous = outer._previous if outer and before == outer._on_call else before
        on_call, outer_function = self._on_call, tracing.function
        try:
            _watching.set(self)
            tracing.function = on_call if self._previous is None else None
            sys.settrace(on_call)
            return f()
        finally:
            tracing.function = outer_function
            if sys.gettrace() == self._on_call:
                sys.settrace(before)
            else:  # a breakpoint has taken over, or Ctrl-C came in a tracing function
                self._complete = False
                sys.settrace(sys.gettrace() or before)
            _watching.set(outer)
            self._instructions.close([*self._readers])
            self._finish(states)

    def _finish(self, states: dict[str, Any]) -> None:
        reads, now = self.reads, global_random_states()
        drawn = [name for name, state in states.items() if now[name] != state]
        for i, (name, x, state) in enumerate(reads.generators):
            if random_state(x) != state:
                # What another package draws from may never reach a result, so it is no error.
                self._complete = False
                drawn += [name] * (i not in self._others_generators)
        self.drawn_from, reads.generators = next(iter(drawn), None), []
        self._readers.clear()
        self._inner.clear()
        self._previous = None
        reads.finish()
        if not self._complete:
            reads.guards.append(Guard("something that it reads out of sight", object, None))

    def _follows(self, frame: types.FrameType, package: str) -> bool:
        """Python's own library, and what a backend calls, count only if the function led there."""
        if not is_followed(package):
            return False
        code, caller = frame.f_code, frame.f_back
        if caller in self._readers or code in self.reads.functions or code in self._inner:
            return True
        pythons = package in sys.stdlib_module_names or package.startswith("namedtuple_")
        return not pythons and _package(caller) in PORTARR

    def _on_call(self, frame: types.FrameType, event: str, arg: Any) -> Any:
        if self._previous is None and frame.f_globals.get("__name__") in _OWN_MODULES:
            return None
        return self._on_other_call(frame, event, arg)

    def _on_other_call(self, frame: types.FrameType, event: str, arg: Any) -> Any:
        """Apart from `_on_call`, which would otherwise make a closure's cells at every call."""
        theirs = self._previous and self._chained(frame, event, arg)
        if (package := _package(frame)) in PORTARR:
            _OWN_MODULES.add(frame.f_globals["__name__"])
            return theirs
        if frame.f_code.co_qualname in _HANDING_OVER and frame.f_back in self._readers:
            self._complete = False  # another thread's reads are out of sight
        imports = frame.f_code is importlib.import_module.__code__ and frame.f_back in self._readers
        if not (imports or self._follows(frame, package)):  # a followed frame's result is seen
            return theirs
        frame.f_trace_lines = theirs is not None

        generators = self.reads.generators

        def on_event(frame: types.FrameType, event: str, arg: Any) -> Any:
            nonlocal theirs
            reader = self._readers.get(frame)
            if event != "opcode":
                if reader:
                    self._attempt(self._on_event, reader, event, arg)
                if theirs is not None:
                    theirs = theirs(frame, event, arg) or theirs
            elif reader:  # `_attempt`, without its call, which is slow for each instruction
                count = len(generators)
                try:
                    reader.advance()
                except BaseException as error:
                    self._failed(error)
                if len(generators) > count and _package(frame) not in self._home:
                    self._others_generators.update(range(count, len(generators)))
            return on_event

        self._attempt(self._start, frame, on_event)
        return on_event

    def _chained(self, frame: types.FrameType, event: str, arg: Any) -> Any:
        theirs = self._previous(frame, event, arg)
        if sys.gettrace() is self._previous:  # coverage puts itself back whenever it is called
            sys.settrace(self._on_call)
        return theirs

    def _attempt(self, follow: Callable[..., None], *args: Any) -> None:
        try:
            follow(*args)
        except BaseException as error:
            self._failed(error)

    def _failed(self, error: BaseException) -> None:
        """An error of the watch must not reach the function. The program serves only this call."""
        self._complete = False
        if not isinstance(error, Exception):  # Ctrl-C
            raise error

    def _start(self, frame: types.FrameType, listener: Callable[..., Any]) -> None:
        code, reads = frame.f_code, self.reads
        self._readers[frame] = Reader(reads, frame)
        self._instructions.report(frame, listener)
        if _package(frame.f_back) in PORTARR:
            self._home.add(_package(frame))
        if code.co_freevars and code not in reads.functions and code not in self._inner:
            reads.find_functions(code)
        self._inner.update(inner for inner in code.co_consts if type(inner) is types.CodeType)
        reads.started(code)

    def _on_event(self, reader: Reader, event: str, arg: Any) -> None:
        if event == "exception":
            reader.stack.clear()
            reader.last = None
        elif event == "return":
            self._instructions.forget(reader.frame)
            del self._readers[reader.frame]
            # Python stops reporting a frame's instructions if a profiler starts in it.
            if reader.last is not None and not reader.last.name.startswith(_LEAVING):
                self._complete = False
            caller = self._readers.get(reader.frame.f_back)  # type: ignore[arg-type]
            if name := self.reads.cached.get(reader.code):
                self.reads.reached(arg, name)
            if caller and caller.awaited is reader.code and caller.stack:
                caller.stack[-1] = arg
            else:
                self.reads.used(arg)


_LEAVING = "RETURN_", "YIELD_VALUE", "RERAISE", "RAISE_VARARGS"
_HANDING_OVER = {"Thread.start", "Executor.map", "ThreadPoolExecutor.submit"}
_OWN_MODULES: set[Any] = set()
"""The names of portarr's modules, whose frames are nearly all that a capture runs."""


def _package(frame: types.FrameType | None) -> str:
    return str(frame and frame.f_globals.get("__name__")).partition(".")[0]
