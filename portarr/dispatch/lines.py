"""The line of the user's code that a primitive, or an error, comes from."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import FrameType, TracebackType
from typing import NamedTuple

from portarr.errors import is_portarr, user_frame


class Line(NamedTuple):
    file: str
    number: int

    def __str__(self) -> str:
        return f"{self.file}:{self.number}"


class GradientLine(Line):
    """The line of some work, as the line of that work's gradient."""

    def __str__(self) -> str:
        return f"{super().__str__()} (gradient)"


blamed: ContextVar[Line | None] = ContextVar("portarr_line", default=None)
"""The line that answers for what is being done, where that is not on the stack."""


def user_line() -> Line:
    """The innermost line outside portarr."""
    if (line := blamed.get()) is not None:
        return line
    frame = user_frame()[0]
    return Line(frame.f_code.co_filename, frame.f_lineno)


def _is_installed(frame: FrameType) -> bool:
    return is_portarr(frame) or "site-packages" in frame.f_code.co_filename


@contextmanager
def blaming(line: Line | TracebackType | None) -> Iterator[None]:
    """Make `user_line` give `line` inside the block, or a traceback's last line in no library."""
    if isinstance(line, TracebackType):
        users = [(f, n) for f, n in traceback.walk_tb(line) if not _is_installed(f)]
        line = Line(users[-1][0].f_code.co_filename, users[-1][1]) if users else None
    token = blamed.set(line)
    try:
        yield
    finally:
        blamed.reset(token)
