"""Checking the arguments of a draw, and bringing them to the form that its kernel takes."""

import math
import numbers
import operator
from typing import Any

import numpy as np

from portarr.dispatch.arrays import as_array, astype, common_backend, namespace
from portarr.dispatch.backend import Array
from portarr.dispatch.dtypes import FLOATING, parse_dtype
from portarr.dispatch.interpreter import site_of
from portarr.dispatch.late import Late
from portarr.dispatch.registry import find_backend
from portarr.errors import ArgumentError, ArgumentTypeError
from portarr.ops.lookup import in_range
from portarr.ops.operands import broadcast, checked_dtype
from portarr.random.threefry import Words
from portarr.transfer.similar import sizes_of

MOST = 2**31 - 1
"""The most elements of one draw, so that an int32 counts them."""


def is_array(x: Any) -> bool:
    """Whether `x` is an array. NumPy's scalars count as numbers."""
    return not isinstance(x, np.generic) and find_backend(x) is not None


def words_of(name: str, key: Any) -> Words:
    """The two words of a key, as 0-d arrays."""
    remedy = "make one with portarr.random.key(seed, device)"
    backend = find_backend(key)
    if backend is None or isinstance(key, np.generic):
        remedy = "pass one of the keys that split returns" if type(key) is tuple else remedy
        raise ArgumentTypeError(f"{name}: key must be an array, not {type(key).__name__}; {remedy}")
    if special := backend.special(key):
        raise ArgumentTypeError(f"{name}: key is {special}")
    shape, dtype = tuple(key.shape), backend.dtype_name(key)
    if dtype not in ("int32", "uint32"):
        raise ArgumentTypeError(f"{name}: key must be int32, not {dtype}; {remedy}")
    if shape != (2,):
        remedy = "draw from many keys with portarr.vmap" if shape[-1:] == (2,) else remedy
        raise ArgumentError(f"{name}: key must have shape (2,), not {shape}; {remedy}")
    key = astype(key, "int32")
    return key[0, ...], key[1, ...]


def whole_number(name: str, what: str, value: Any, allowed: range) -> int:
    """`value` as a Python int."""
    if not isinstance(value, int | numbers.Integral) or isinstance(value, bool):
        raise ArgumentTypeError(f"{name}: {what} must be an int, not {type(value).__name__}")
    if (number := operator.index(value)) not in allowed:
        raise ArgumentError(
            f"{name}: {what} must be from {allowed.start} to {allowed.stop - 1}, not {number}"
        )
    return number


def checked_shape(name: str, shape: Any) -> tuple[int, ...]:
    """A `shape` argument or an array's shape, as a tuple of ints whose product fits an int32."""
    sizes = sizes_of(name, shape)
    if math.prod(sizes) > MOST:
        raise ArgumentError(
            f"{name}: shape {sizes} has 2**31 elements or more; draw it in parts, each with a key "
            "from fold_in"
        )
    return sizes


def floating_dtype(name: str, dtype: Any, like: Array) -> str:
    """The name of a `dtype=` argument, for a draw beside `like`."""
    parsed, site = parse_dtype(dtype), site_of(like)
    if parsed not in FLOATING:
        raise ArgumentTypeError(f"{name}: dtype must be a real floating one, not {parsed}")
    if parsed != "float32" and parsed not in site.dtypes:
        raise ArgumentTypeError(f"{name}: {site} has no {parsed}; leave out dtype, for float32")
    return parsed


def real(name: str, what: str, value: Any) -> Any:
    """`value` as a Python float, which stays an input of a program that is being captured."""
    if not isinstance(value, float | int | numbers.Real):
        raise ArgumentTypeError(f"{name}: {what} must be a real number, not {type(value).__name__}")
    return Late.apply(float, value)


def parameter(
    name: str, what: str, x: Array, allowed: frozenset[str], like: Array, shape: tuple[int, ...]
) -> Array:
    """An array that gives each element of a draw its own parameter."""
    checked_dtype(name, what, x, allowed)
    common_backend(name, [like, x])
    if broadcast(x.shape, shape) != shape:
        raise ArgumentError(
            f"{name}: {what} has shape {tuple(x.shape)}, which does not broadcast to shape {shape}"
        )
    return as_array(x)


def require(valid: Array, demand: str) -> None:
    """Raise unless all of `valid` is true, if it can be read. Callers mark the wrong elements."""
    every = as_array(namespace(valid).all(valid))
    in_range(astype(every, "int32"), range(1, 2), f"{demand}.")
