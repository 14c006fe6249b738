"""Seeing which route a call takes: `explain`, `record` and `strict`."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any, Literal, Protocol, TypeAlias, TypeVar

from portarr.dispatch.forks import ShortLock
from portarr.dispatch.lines import blamed, user_line
from portarr.errors import (
    ArgumentTypeError,
    FallbackError,
    LeftBehindError,
    LeftBehindWarning,
    warn,
)

Kind: TypeAlias = Literal["native", "kernel", "generic"]
F = TypeVar("F", bound=Callable[..., Any])


@dataclass(frozen=True)
class Route:
    """How one call runs.

    `kind` is "native" (the backend's own), "kernel" (portarr's) or "generic" (array-API code).
    `reason` says why, including why each faster route declined. `file` and `line` are the caller's.
    """

    op: str
    backend: str
    kind: Kind
    reason: str
    file: str = ""
    line: int = 0

    def __str__(self) -> str:
        return f"{self.file}:{self.line}: {self.op} on {self.backend}: {self.kind} ({self.reason})"


class Trap(Protocol):
    """The watcher that `trap_nans` opens, to which the user's calls are handed."""

    def call(self, name: str, f: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """`f(*args, **kwargs)`, checked as a whole. Inside it, `trap()` is None."""

    def bind(self, primitive: Any, args: Sequence[Any]) -> Any:
        """The result of a primitive that is in no other call, such as an operator's."""

    def namespace(self, xp: Any) -> Any:
        """A namespace of real arrays, whose functions are checked."""

    def search(self, given: Any, made: Any, again: Callable[[], object]) -> None:
        """If the tree `made` has a NaN and `given` has none, raise; from `again` if it can."""


@dataclass(frozen=True)
class _Watch:
    logs: tuple[list[Route], ...] = ()
    strict: bool = False
    """Whether a generic route raises."""
    strict_trees: bool = False
    """Whether an array left behind raises."""
    explain: bool = False
    trap: Trap | None = None


class _Explained(BaseException):
    """Carries a route out of the call that was about to take it."""


_watch = ContextVar("portarr_watch", default=_Watch())  # noqa: B039  (frozen)
_counting = ShortLock()

# How many watches are open in any thread. Calls test this before the context variable: it is
# quicker, and tracing compilers can follow it.
watchers = 0
traps = 0
"""How many of those watches are traps. Every capture is a watch, and few are in a trap."""

revision = 0
"""A count of the routes and rules that users add. If it changes, programs choose routes again."""


@contextmanager
def _watching(**changes: Any) -> Iterator[None]:
    global watchers, traps
    trapping = changes.get("trap") is not None
    token = _watch.set(replace(_watch.get(), **changes))
    with _counting.lock:
        watchers, traps = watchers + 1, traps + trapping
    try:
        yield
    finally:
        with _counting.lock:
            watchers, traps = watchers - 1, traps - trapping
        _watch.reset(token)


def announce(op: str, backend: str, kind: Kind, reason: str) -> None:
    """Tell the watchers of a route, after all checks and before anything runs or is written."""
    if watchers:
        tell([Route(op, backend, kind, reason, *user_line())])


def tell(taken: Sequence[Route]) -> None:
    """`announce`, for the routes of a whole program. `explain` gets a generic one, or the first."""
    watch = _watch.get()
    generic = [route for route in taken if route.kind == "generic"]
    if watch.explain and taken:
        raise _Explained((generic or taken)[0])
    for log in watch.logs:
        log.extend(taken)
    if watch.strict and generic:
        route = generic[0]
        raise FallbackError(
            f"{route.op} would take its generic route on {route.backend} inside strict(): "
            f"{route.reason}"
        )


@contextmanager
def withheld() -> Iterator[list[Route]]:
    """List the routes announced inside the block, and keep them from all other watchers."""
    taken: list[Route] = []
    with _watching(logs=(taken,), explain=False, strict=False, trap=None):
        yield taken


def trapping(trap: Trap) -> AbstractContextManager[None]:
    """A context in which the user's calls go to this trap."""
    return _watching(trap=trap)


def trap() -> Trap | None:
    """The open trap, unless this is portarr's own work for some line. Test `traps` first."""
    return _watch.get().trap if blamed.get() is None else None


def left_behind(message: str) -> None:
    """Warn that part of a tree was passed over, or raise inside `strict()`."""
    if _watch.get().strict_trees:
        raise LeftBehindError(message)
    warn(LeftBehindWarning(message))


def explainable(function: F) -> F:
    """Mark a function that does nothing but check its arguments before it announces a route."""
    vars(function)["explainable"] = True
    return function


def explain(op: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Route:
    """The route that `op(*args, **kwargs)` would take. Its checks run; it does not.

    >>> import numpy as np, portarr as pa
    >>> explain(pa.matmul, np.eye(64), np.eye(64)).kind
    'native'
    """
    if getattr(op, "explainable", False):
        try:
            with _watching(explain=True):
                op(*args, **kwargs)
        except _Explained as explained:
            route: Route = explained.args[0]
            return route
    raise ArgumentTypeError(
        f"explain needs a call that takes a route, such as one of portarr.matmul, not of {op!r}; "
        "to see the routes inside other code, use record()"
    )


@contextmanager
def record() -> Iterator[list[Route]]:
    """List the routes taken inside the block, each with the file and line that asked for it.

    >>> import numpy as np, portarr as pa
    >>> with record() as calls:
    ...     y = pa.matmul(np.eye(64), np.eye(64))
    >>> [(call.op, call.kind) for call in calls]
    [('matmul', 'native')]
    """
    calls: list[Route] = []
    with _watching(logs=(*_watch.get().logs, calls)):
        yield calls


@contextmanager
def strict() -> Iterator[None]:
    """Inside the block, a generic route raises `FallbackError`, and an array left behind raises.

    >>> import numpy as np, portarr as pa
    >>> with strict():
    ...     y = pa.matmul(np.eye(64), np.eye(64))
    """
    with _watching(strict=True, strict_trees=True):
        yield
