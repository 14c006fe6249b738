"""Pausing the watch that a capture keeps on Python, for work that runs none of a user's code.

While any tracing function is set, all Python is two or three times slower.
"""

import functools
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import numpy as np

from portarr.dispatch import routes
from portarr.dispatch.interpreter import Traced
from portarr.dispatch.late import Late
from portarr.dispatch.lines import blamed, user_line
from portarr.dispatch.primitive import Primitive

P = ParamSpec("P")
R = TypeVar("R")
_QUICK_TO_PAUSE = sys.version_info < (3, 12)
"""From Python 3.12, each pause instruments all code again. Only a backward pass repays that."""
_PLAIN = frozenset({bool, int, float, str, type(None), type(...), Late})
_INERT = Traced, np.dtype


class _Tracing(threading.local):
    function: Any = None
    """The tracing function of the capture that is open in this thread, if it may be paused."""


tracing = _Tracing()


def run_watched(watched: bool, f: Callable[..., R], *args: Any) -> R:
    """`f(*args)`, with the watch on or off. What turns it off must turn it on for a user's code."""
    before, during = (None, tracing.function) if watched else (tracing.function, None)
    if before is during or sys.gettrace() is not before:  # as when a debugger has taken over
        return f(*args)
    try:
        sys.settrace(during)
        return f(*args)
    finally:
        if sys.gettrace() is during:
            sys.settrace(before)


def run_for(primitive: Primitive, apply: Callable[..., R], args: Sequence[Any]) -> R:
    """`apply(primitive, args)`, under the watch if that needs it."""
    if primitive.has_users_code:
        return run_watched(True, apply, primitive, args)
    if blamed.get() and sys.gettrace() is None:
        return apply(primitive, args)
    return _run_for_a_line(apply, (primitive, args), {})


def run_ours(f: Callable[..., R], /, *args: Any, **options: Any) -> R:
    """Call a function of portarr's, unwatched if its arguments can lead to no code of a user's."""
    if sys.gettrace() is None or tracing.function is None or (routes.traps and routes.trap()):
        return f(*args, **options)
    return _run_for_a_line(f, args, options, if_plain=True)


def unwatched(f: Callable[P, R]) -> Callable[P, R]:
    """A function of portarr's that a capture calls by `run_ours`."""

    def call(*args: P.args, **options: P.kwargs) -> R:
        return run_ours(f, *args, **options) if routes.watchers else f(*args, **options)

    # A compiler that traces Python keeps its programs with the code, and only a few with each.
    call.__code__ = call.__code__.replace(co_name=f.__name__, co_qualname=f.__qualname__)
    return functools.wraps(f)(call)


def _are_plain(values: Sequence[Any]) -> bool:
    for x in values:
        if (cls := type(x)) in _PLAIN or issubclass(cls, _INERT):
            continue
        if cls is slice:
            if not _PLAIN.issuperset(map(type, (x.start, x.stop, x.step))):
                return False
        elif not ((cls is tuple or cls is list) and _are_plain(x)):
            return False
    return True


def _run_for_a_line(
    f: Callable[..., R], args: Sequence[Any], options: dict[str, Any], if_plain: bool = False
) -> R:
    """Call `f` unwatched, and search the stack for the user's line once for all of its nodes.

    With `if_plain`, it is an ordinary call unless the arguments are. That test is unwatched too.
    """
    watch, line = sys.gettrace() if _QUICK_TO_PAUSE else None, blamed.get()
    pauses = watch is not None and watch is tracing.function
    try:
        if pauses:
            sys.settrace(None)
        if not if_plain or _are_plain((*args, *options.values()) if options else args):
            blamed.set(line or user_line())
            return f(*args, **options)
    finally:
        blamed.set(line)
        if pauses and sys.gettrace() is None:
            sys.settrace(watch)
    return f(*args, **options)
