"""Keeping Python's cycle collector out of loops that make an object for each node."""

import functools
import gc
from collections.abc import Callable
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")


def uncollected(f: Callable[P, R]) -> Callable[P, R]:
    """`f`, with collections put off until it returns.

    Nothing that such a loop makes is garbage yet, and in a large tree its number alone would set
    off searches of the process's whole heap.
    """

    @functools.wraps(f)
    def paused(*args: P.args, **kwargs: P.kwargs) -> R:
        if not gc.isenabled():
            return f(*args, **kwargs)
        try:
            gc.disable()
            return f(*args, **kwargs)
        finally:
            gc.enable()

    return paused
