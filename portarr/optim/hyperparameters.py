"""Hyperparameters as plain Python numbers, and their limits."""

import math
import numbers
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from portarr.dispatch.registry import find_backend
from portarr.errors import ArgumentError, ArgumentTypeError

Limit: TypeAlias = tuple[Callable[[Any], bool], str]
NOT_NEGATIVE: Limit = (lambda v: 0 <= v < math.inf, "finite and at least 0")
COUNT: Limit = (lambda v: isinstance(v, int) and v >= 1, "an int of at least 1")


def require(what: str, value: Any, limit: Limit) -> None:
    """Raise unless `value` is a number within `limit`."""
    if not isinstance(value, numbers.Real) or isinstance(value, bool):
        raise ArgumentTypeError(f"{what} must be a number, not {type(value).__name__}")
    if not limit[0](value):
        raise ArgumentError(f"{what} must be {limit[1]}, not {value!r}")


def plain(value: Any, what: str) -> Any:
    """A hyperparameter as Python's own values, which widen no array and can be stored."""
    if isinstance(value, np.generic):
        return value.item()
    if type(value) in (tuple, list):
        return tuple(plain(item, what) for item in value)
    if (backend := find_backend(value)) is not None and value.ndim <= 1:
        if not backend.concrete(value):
            raise ArgumentTypeError(f"{what} must be a Python number; to vary lr, use a schedule")
        return plain(backend.to_host(value).tolist(), what)
    return value


def scheduled(schedule: Callable[[Any], Any], t: Any) -> Any:
    """The schedule's rate at step `t`: a checked float, unless a jit is tracing `t`."""
    try:
        lr = schedule(t)
    except TypeError as error:
        traced = "" if isinstance(t, int) else ", which a jit traces, so that `if` cannot read it"
        raise ArgumentTypeError(
            f"lr must be a number or a function of the step{traced}; calling {schedule!r} "
            f"raised: {error}"
        ) from error
    if not isinstance(t, int):
        return lr
    what = f"the lr of {schedule!r} at step {t}"
    lr = plain(lr, what)
    require(what, lr, NOT_NEGATIVE)
    return float(lr)
