"""Checking an operation's arguments, and bringing its arrays to one dtype."""

import functools
import numbers
import operator
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from portarr.dispatch.arrays import astype, dtype_of, namespace
from portarr.dispatch.backend import Array, Host
from portarr.dispatch.device import array_device
from portarr.dispatch.dtypes import FLOATING, HALF, INEXACT, INTEGER, promote
from portarr.dispatch.registry import backend_of, find_backend
from portarr.errors import ArgumentError, ArgumentTypeError

REAL = FLOATING | INTEGER
NUMERIC = INEXACT | INTEGER
_FLAGS = int, np.bool_, np.integer


def checked_dtype(op: str, name: str, x: Any, allowed: frozenset[str]) -> str:
    """The dtype of the argument `name`, which must be a plain array of an allowed one."""
    backend = find_backend(x) or backend_of(x, f"{op}: {name}")
    special, dtype = backend.special(x), backend.dtype_name(x)
    if special:
        raise ArgumentTypeError(f"{op}: {name} is {special}")
    if dtype not in allowed:
        kinds = ", ".join(sorted({d.rstrip("0123456789") for d in allowed} - {"bfloat", "uint"}))
        raise ArgumentTypeError(f"{op}: {name} is {dtype}; cast it to one of the {kinds} dtypes")
    return dtype


def promoted(
    op: str, allowed: frozenset[str], required: Mapping[str, Any], **optional: Any
) -> list[Array]:
    """The required arrays and then the optional ones (which may be None), in their common dtype."""
    arrays, dtypes = [], []
    for name, x in (*required.items(), *optional.items()):
        arrays.append(x)
        if x is not None or name in required:
            dtypes.append(checked_dtype(op, name, x, allowed))
    if dtypes.count(dtypes[0]) == len(dtypes):
        return arrays
    dtype = promote(*dtypes)
    integers = all(name in INTEGER for name in dtypes)
    if integers and (dtype not in INTEGER or dtype not in array_device(arrays[0]).dtypes):
        raise ArgumentTypeError(f"{op}: no integer dtype here holds all of {dtypes}; cast to one")
    return [None if x is None else astype(x, dtype) for x in arrays]


def misfit(op: str, rule: str, **arrays: Array) -> ArgumentError:
    """The error for shapes that break `rule`."""
    shapes = ", ".join(f"{name} {tuple(x.shape)}" for name, x in arrays.items() if x is not None)
    return ArgumentError(f"{op}: {rule}; got {shapes}")


def broadcast(first: Sequence[int], second: Sequence[int]) -> tuple[int, ...] | None:
    """The shape to which both broadcast, if any. Unlike NumPy's, it takes a tracer's sizes."""
    a, b = tuple(first), tuple(second)
    if a == b:
        return a
    a, b = (1,) * (len(b) - len(a)) + a, (1,) * (len(a) - len(b)) + b
    if any(m != n and m != 1 and n != 1 for m, n in zip(a, b, strict=True)):
        return None
    return tuple(n if m == 1 else m for m, n in zip(a, b, strict=True))


def real_number(op: str, name: str, value: Any) -> float:
    """`value` as a Python float, which widens no array."""
    if not isinstance(value, (float, int, numbers.Real)):
        raise ArgumentTypeError(f"{op}: {name} must be a real number, not {type(value).__name__}")
    return float(value)


def integer(op: str, x: Array, name: str, value: Any, least: int = 1) -> int:
    """`value` as a Python int of at least `least`. An error shows the shape of `x`."""
    if type(value) is not int:
        try:
            if isinstance(value, bool) or getattr(value, "ndim", None):
                raise TypeError
            value = operator.index(value)
        except TypeError:
            raise ArgumentTypeError(f"{op}: {name} takes ints, not {value!r}") from None
    if value < least:
        raise ArgumentError(
            f"{op}: {name} must be at least {least}, not {value} (x has shape {tuple(x.shape)})"
        )
    return value


def flag(op: str, name: str, value: Any) -> bool:
    """`value` as a bool. A string such as "none" is refused, since it would count as True."""
    if not isinstance(value, _FLAGS):
        raise ArgumentTypeError(f"{op}: {name} must be True or False, not {value!r}")
    return bool(value)


def one_of(op: str, name: str, value: Any, choices: Collection[str]) -> str:
    """`value`, which must be one of the strings `choices`."""
    if not isinstance(value, str) or value not in choices:
        *others, last = map(repr, choices)
        raise ArgumentError(f"{op}: {name} must be {', '.join(others)} or {last}, not {value!r}")
    return value


def check_functions(op: str, **functions: Any) -> None:
    """Raise unless each of these arguments can be called."""
    for name, f in functions.items():
        if not callable(f):
            raise ArgumentTypeError(f"{op}: {name} must be a function, not {type(f).__name__}")


def checked_axis(op: str, x: Array, axis: Any, least: int = 0) -> int:
    """An axis of `x`, from 0 up. `x` counts as having at `least` that many."""
    if not isinstance(axis, (int, numbers.Integral)) or isinstance(axis, (bool, np.bool_)):
        raise ArgumentTypeError(f"{op}: axis must be an int, not {axis!r}")
    rank = max(x.ndim, least)
    if not -rank <= int(axis) < rank:
        raise misfit(op, f"x has no axis {axis}", x=x)
    return int(axis) % rank


def checked_axes(op: str, x: Array, axis: Any) -> list[int]:
    """The axes of `x` that an int, several or None (for all) name, from 0 up and in order."""
    given = [*range(x.ndim)] if axis is None else axis
    listed = given if isinstance(given, tuple | list) else [given]
    axes = sorted({checked_axis(op, x, one) for one in listed})
    if len(axes) < len(listed):
        raise ArgumentError(f"{op}: axis={axis} names an axis twice")
    return axes


def readable(x: Array) -> Host | None:
    """The values of `x`, or None if they cannot be read now, as under a jit."""
    backend = backend_of(x)
    if not backend.concrete(x):
        return None
    try:
        return backend.to_host(x)
    except ValueError:  # a lazy backend finds that an array is traced only by trying to read it
        return None


def require(holds: Array, message: str) -> None:
    """Raise if these booleans can be read, and one is false."""
    if (host := readable(holds)) is not None and not host.all():
        raise ArgumentError(message)


def all_of(*conditions: Array) -> Array:
    """Where all of these hold. Under `mx.vmap`, `&` is wrong if only some operands are mapped."""
    return functools.reduce(namespace(*conditions).logical_and, conditions)


def kept_or(keep: Array, x: Array, fill: float) -> Array:
    """`x` where `keep` holds, and `fill` elsewhere."""
    return namespace(keep, x).where(keep, x, backend_of(x).full(x, (), dtype_of(x), fill))


def as_float(x: Array) -> Array:
    """`x`, cast to its library's default float if it holds integers."""
    if dtype_of(x) in INEXACT:
        return x
    backend = backend_of(x)
    return astype(x, dtype_of(backend.xp.zeros((), device=backend.device_argument(x))))


def reshaped(x: Array, shape: Sequence[int]) -> Array:
    """`x` in that shape; `x` itself if it has it already."""
    if tuple(x.shape) == tuple(shape):
        return x
    x = x.A if type(x) is np.matrix else x  # which would keep its two axes
    return namespace(x).reshape(x, tuple(shape))


def widened(x: Array) -> Array:
    """`x` in the dtype in which it accumulates: float32 for half precision."""
    return astype(x, "float32") if dtype_of(x) in HALF else x


def narrowed(y: Array, like: Array) -> Array:
    """`y` in the dtype of `like`."""
    return astype(y, dtype_of(like))
