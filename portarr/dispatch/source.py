"""Writing a straight-line Python function, for work that is repeated at every call."""

import builtins
import functools
import types
from collections.abc import Callable, Iterable
from typing import Any

FIRST_LINE = 3
"""The number, in a traceback, of the first line that is added."""


class Source:
    """The text of a function. Values reach it as constants, so it holds none of a user's text."""

    def __init__(self, *parameters: str) -> None:
        self._lines = [f"def generated({', '.join(parameters)}):", " try:"]
        self._scope: dict[str, Any] = {"__name__": "portarr.generated"}
        self._scope["__builtins__"] = vars(builtins)

    def constant(self, value: object) -> str:
        """A name by which the function can read `value`."""
        self._scope[name := f"c{len(self._scope)}"] = value
        return name

    def add(self, line: str) -> None:
        self._lines.append(f"  {line}")

    def require(self, condition: str) -> None:
        """Make the function return None unless the condition holds."""
        self.add(f"if not ({condition}): return None")

    def function(
        self, result: str, on_error: Callable[[Exception], object] | None = None
    ) -> Callable[..., Any]:
        """The function that ends by returning `result`, or else what `on_error` gives."""
        handling = f"return {self.constant(on_error)}(error)" if on_error else "raise"
        lines = [*self._lines, f"  return {result}", f" except Exception as error: {handling}"]
        # A copy, as Python specialises code for the globals that it runs with.
        return types.FunctionType(_code("\n".join(lines)).replace(), self._scope)


@functools.lru_cache(32)
def _code(text: str) -> types.CodeType:
    """Compile the one function in a text. Calls that differ only in shapes have the same text."""
    exec(compile(text, "<portarr generated>", "exec"), scope := dict[str, Any]())
    return scope["generated"].__code__


def listed(names: Iterable[str]) -> str:
    """A list of these expressions, which can also be assigned to."""
    return f"[{', '.join(names)}]"
