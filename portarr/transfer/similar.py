"""New arrays beside existing ones."""

import operator
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np

from portarr.dispatch.device import array_device
from portarr.dispatch.dtypes import host_dtype, number_for, parse_dtype
from portarr.dispatch.registry import backend_of
from portarr.errors import ArgumentError, ArgumentTypeError

A = TypeVar("A")


def similar(
    x: A, shape: int | Sequence[int] | None = None, *, dtype: Any = None, fill: Any = None
) -> A:
    """A new array on the backend and device of `x`, by default of its shape and dtype.

    Its values are `fill`; with no `fill` they are unspecified.

    >>> similar(np.ones(2, np.float32), (1, 3), fill=0)
    array([[0., 0., 0.]], dtype=float32)
    """
    like: Any = x
    backend = backend_of(x, "x")
    name = backend.dtype_name(x) if dtype is None else parse_dtype(dtype)
    if dtype is not None and name not in (device := array_device(x)).dtypes:
        raise ArgumentTypeError(
            f"{device} has no {name}; give dtype one of {', '.join(sorted(device.dtypes))}"
        )
    sizes = tuple(like.shape) if shape is None else sizes_of("similar", shape)
    return backend.full(x, sizes, name, None if fill is None else _scalar(fill, name))


def sizes_of(name: str, shape: Any) -> tuple[int, ...]:
    """The `shape` argument of the function `name`, as a tuple of ints."""
    try:
        listed = isinstance(shape, tuple | list) or (type(shape) is not int and np.iterable(shape))
        sizes = tuple(map(operator.index, shape if listed else (shape,)))
    except TypeError:
        raise ArgumentTypeError(
            f"{name}: shape must be an int or a sequence of known ints, not {shape!r}"
        ) from None
    if any(size < 0 for size in sizes):
        raise ArgumentError(f"{name}: shape must have no negative size, as {sizes} has")
    return sizes


def _scalar(fill: Any, dtype: str) -> Any:
    """`fill` as a Python number, rounded to `dtype`, since some backends refuse an overflow."""
    number = number_for("fill", fill.item() if isinstance(fill, np.generic) else fill, dtype)
    if isinstance(number, int):
        return number
    with np.errstate(over="ignore"):
        return type(number)(np.array(number, host_dtype(dtype)))
