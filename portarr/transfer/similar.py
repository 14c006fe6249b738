"""New arrays beside existing ones."""

import numbers
import operator
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np

from portarr.dispatch.device import array_device
from portarr.dispatch.dtypes import COMPLEX, INEXACT, host_dtype, parse_dtype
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
    sizes = tuple(like.shape) if shape is None else _shape(shape)
    return backend.full(x, sizes, name, None if fill is None else _scalar(fill, name))


def _shape(shape: Any) -> tuple[int, ...]:
    try:
        sizes = tuple(map(operator.index, shape if np.iterable(shape) else (shape,)))
    except TypeError:
        raise ArgumentTypeError(f"shape must be an int or a sequence of ints: {shape!r}") from None
    if min(sizes, default=0) < 0:
        raise ArgumentError(f"shape must have no negative size: {sizes}")
    return sizes


def _scalar(fill: Any, dtype: str) -> Any:
    """`fill` as the Python number of the dtype's kind, which every backend takes alike."""
    value = fill.item() if isinstance(fill, np.generic) else fill
    if not isinstance(value, numbers.Complex if dtype in COMPLEX else numbers.Real):
        raise ArgumentTypeError(f"fill must be a number that {dtype} can hold, not {fill!r}")
    number: Any = value
    if dtype in INEXACT or dtype.startswith("float"):
        with np.errstate(over="ignore"):  # rounded here, as some backends refuse an overflow
            rounded = np.array(number if dtype in COMPLEX else float(number), host_dtype(dtype))
        return complex(rounded) if dtype in COMPLEX else float(rounded)
    low, high = (0, 1) if dtype == "bool" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    if not (low <= number <= high and number == int(number)):
        raise ArgumentError(f"fill={fill!r} does not fit {dtype}; pass a dtype that holds it")
    return bool(number) if dtype == "bool" else int(number)
