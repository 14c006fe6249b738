"""Pausing the watch that a capture keeps on Python, for work that runs none of a user's code.

While any tracing function is set, all Python is two or three times slower.
"""

import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from portarr.dispatch.op import Op
from portarr.dispatch.primitive import PRIMITIVES, Primitive

R = TypeVar("R")
_QUICK_TO_PAUSE = sys.version_info < (3, 12)
"""Later, a pause has all code instrumented again, which only a whole backward pass repays."""


class _Tracing(threading.local):
    function: Any = None
    """That of the capture which is open in this thread, if it may be paused."""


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
    if (watched := has_users_code(primitive)) or _QUICK_TO_PAUSE:
        return run_watched(watched, apply, primitive, args)
    return apply(primitive, args)


def has_users_code(primitive: Primitive) -> bool:
    """False if its rules and its generic body are all portarr's own."""
    if not isinstance(primitive, Op):
        return PRIMITIVES.get(primitive.name) is not primitive
    rule = primitive.gradient_rule
    return not (primitive.ours and (rule is None or str(rule.__module__).startswith("portarr.")))
