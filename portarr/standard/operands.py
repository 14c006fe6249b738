"""Bringing a function's arguments to the form that primitives take, and listing the functions."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from portarr.dispatch.backend import Array
from portarr.dispatch.dtypes import (
    COMPLEX,
    DTYPES,
    HALF,
    INEXACT,
    NARROWER,
    complex_of,
    host_dtype,
    promote,
    spell,
)
from portarr.dispatch.interpreter import Site, Traced, Type, current, site_of, type_of
from portarr.dispatch.late import Late
from portarr.dispatch.namespace import FUNCTIONS
from portarr.dispatch.registry import backend_of, find_backend
from portarr.errors import ArgumentError, ArgumentTypeError, PrecisionWarning, warn
from portarr.primitives import elementwise, shapes
from portarr.primitives.elementwise import NUMBERS

F = TypeVar("F", bound=Callable[..., Any])

BOOL_KIND, INT_KIND, FLOAT_KIND, COMPLEX_KIND = range(4)
"""The kinds of dtype, in the order in which they promote."""
_KINDS = {bool: BOOL_KIND, int: INT_KIND, float: FLOAT_KIND, complex: COMPLEX_KIND}
SCALARS = NUMBERS | {Late}


def standard(function: F) -> F:
    """List a function under its name, and under that of its module if that is an extension."""
    extension = function.__module__.rpartition(".")[2]
    prefix = f"{extension}." if extension in ("linalg", "fft") else ""
    FUNCTIONS[prefix + function.__name__] = function
    return function


# Dtypes


def kind_of(dtype: str) -> int:
    """The kind of a dtype, from `BOOL_KIND` up to `COMPLEX_KIND`."""
    if dtype in COMPLEX:
        return COMPLEX_KIND
    return FLOAT_KIND if "float" in dtype else BOOL_KIND if dtype == "bool" else INT_KIND


def default_dtype(site: Site, kind: int, traced: bool = True) -> str:
    """The dtype that a number of that kind has where no array says otherwise."""
    if kind < FLOAT_KIND:
        return site.integer if kind == INT_KIND else "bool"
    innermost = current.get() if traced else None
    floating = innermost and innermost.floating
    floating = floating or site.backend.dtype_name(site.backend.xp.asarray(0.0))
    return floating if kind == FLOAT_KIND else held(site, complex_of(floating), quietly=True)


def held(site: Site, dtype: str, quietly: bool = False) -> str:
    """`dtype`, or its narrower twin on a device that has only that."""
    if dtype not in NARROWER or dtype in site.dtypes:
        return dtype
    if dtype in INEXACT and not quietly:
        warn(PrecisionWarning(f"{site} has no {dtype}, so {NARROWER[dtype]} is used"))
    return NARROWER[dtype]


def named(site: Site, dtype: Any) -> str:
    """The name of a `dtype=` argument."""
    name = spell(dtype)
    if name not in DTYPES and name not in site.dtypes:
        raise ArgumentTypeError(f"dtype={dtype!r} is not a dtype of numbers; use one of xp's")
    return held(site, name)


def common_dtype(dtypes: Sequence[str], kind: int, like: Array) -> str:
    """The dtype in which arrays meet each other, and numbers up to that kind."""
    dtype = dtypes[0] if dtypes.count(dtypes[0]) == len(dtypes) else promote(*dtypes)
    if kind > kind_of(dtype):
        if dtype not in INEXACT:
            return default_dtype(site_of(like), kind, isinstance(like, Traced))
        dtype = complex_of(dtype)
    return dtype if dtype in dtypes else held(site_of(like), dtype, quietly=True)


def cast(x: Array, dtype: str) -> Array:
    """`x` in that dtype; `x` itself if it has it already."""
    have = type_of(x).dtype
    if have == dtype:
        return x
    if have in COMPLEX and dtype not in COMPLEX:
        if dtype != "bool":
            raise ArgumentTypeError(
                f"a cast of {have} to {dtype} would drop the imaginary part; take xp.real(x) first"
            )
        return elementwise.not_equal(x, 0)
    return elementwise.astype(x, dtype)


def copy(x: Array) -> Array:
    """The same values as a new array."""
    return elementwise.astype(x, type_of(x).dtype)


def fresh(y: Array, x: Array) -> Array:
    """A result that must be a new array, though it may be `x` or a view of it so far."""
    memory = y.memory if isinstance(y, Traced) else None
    return copy(y) if y is x or (memory and isinstance(x, Traced) and memory is x.memory) else y


def inexact(x: Array) -> Array:
    """`x`, cast to the default floating dtype if it holds integers."""
    return cast(x, common_dtype([type_of(x).dtype], FLOAT_KIND, x))


def widened(x: Array) -> Array:
    """`x` in the dtype in which it accumulates."""
    return elementwise.astype(x, "float32") if type_of(x).dtype in HALF else x


# Numbers and lists as arrays


def kind_of_number(number: Any) -> int:
    return _KINDS[number.kind if type(number) is Late else type(number)]


def as_number(number: Any, dtype: str) -> Any:
    """A number as the Python value of that dtype's kind."""
    return (bool, int, float, complex)[kind_of(dtype)](number)


def filled(like: Array, shape: tuple[int, ...], dtype: str, number: Any) -> Array:
    """An array of one number, beside `like`."""
    if type(number) is Late:
        return number.as_array(Type(shape, dtype))
    return shapes.full_on_device_of(like, Type(shape, dtype), as_number(number, dtype))


def from_python(site: Site, value: Any, dtype: str | None = None, traced: bool = True) -> Array:
    """A number or nested lists as an array. The lists may hold arrays."""
    value = value.item() if isinstance(value, np.generic) and dtype else value
    if type(value) is Late:
        return value.as_array(Type((), dtype or default_dtype(site, kind_of_number(value))))
    if type(value) in NUMBERS:
        dtype = dtype or default_dtype(site, _KINDS[type(value)], traced)
        return shapes.full(site, Type((), dtype), as_number(value, dtype))
    if _holds_stand_ins(value):
        items = [x if type(x) in SCALARS else as_operand(x, site) for x in value]
        if all(type(x) in SCALARS for x in items):
            items[0] = from_python(site, items[0], dtype or default_dtype(site, FLOAT_KIND))
        rows = [shapes.reshape(x, (1, *x.shape)) for x in together(items)]
        if len({tuple(x.shape) for x in rows}) > 1:
            raise ArgumentError("the items of a list must have one shape to make an array")
        return cast(shapes.concat(0, *rows), dtype or type_of(rows[0]).dtype)
    host = np.array(value, host_dtype(dtype) if dtype else None)
    if host.dtype.name not in DTYPES:
        raise ArgumentTypeError(f"a {type(value).__name__} of {host.dtype} is no array of numbers")
    if dtype is None:
        given = held(site, host.dtype.name) if hasattr(value, "dtype") else None
        dtype = given or default_dtype(site, kind_of(host.dtype.name), traced)
        host = np.array(value, host_dtype(dtype))
    return shapes.literal(site, shapes.Literal(np.asarray(host, order="C")))


def _holds_stand_ins(value: Any) -> bool:
    return isinstance(value, list | tuple) and any(
        type(x) is Late or find_backend(x) or _holds_stand_ins(x) for x in value
    )


def as_operand(x: Any, site: Site | None = None) -> Any:
    """An array, or a Python number: NumPy's scalars count as those, and lists as arrays."""
    if type(x) in SCALARS or isinstance(x, Traced):
        return x
    if isinstance(x, np.generic):
        return float(x) if x.dtype.name in HALF else x.item()
    if site is not None and isinstance(x, list | tuple | range):
        return from_python(site, x)
    kind: Any
    for kind in (int, float, complex):
        if isinstance(x, kind):  # a subclass, such as an enumeration
            return kind(x)
    backend_of(x, "an operand")
    return x


def promoted(values: Sequence[Any], kind: int = BOOL_KIND) -> tuple[list[Any], str]:
    """The values with their arrays in one dtype, of at least that kind, and the dtype.

    Python numbers stay numbers, and widen nothing. At least one value is an array.
    """
    like = None
    for x in values:
        if isinstance(x, Traced) or (like is None and find_backend(x)):
            like = x
    if like is None:
        raise ArgumentTypeError("no argument is an array; make one with xp.asarray")
    operands, dtypes = [], []
    for x in values:
        x = as_operand(x, site_of(like) if isinstance(x, list | tuple | range) else None)
        if type(x) in SCALARS:
            kind = max(kind, kind_of_number(x))
        else:
            dtypes.append(type_of(x).dtype)
        operands.append(x)
    dtype = common_dtype(dtypes, kind, like)
    for i, x in enumerate(operands):
        if type(x) is Late:
            holds = kind_of(dtype) != INT_KIND or Late.apply(_holds, dtype, x)
            operands[i] = filled(like, (), dtype, x) if holds else Late.read(x)
        else:
            operands[i] = as_number(x, dtype) if type(x) in NUMBERS else cast(x, dtype)
    return operands, dtype


def _holds(dtype: str, number: int) -> bool:
    return np.iinfo(dtype).min <= number <= np.iinfo(dtype).max


def together(values: Sequence[Any], kind: int = BOOL_KIND) -> list[Array]:
    """`promoted`, with the numbers as 0-d arrays too."""
    operands, dtype = promoted(values, kind)
    like = next(x for x in operands if type(x) not in NUMBERS)
    return [filled(like, (), dtype, x) if type(x) in NUMBERS else x for x in operands]


# Axes and shapes


class AxisError(ArgumentError, IndexError):
    """An array has no such axis."""


def axis_of(axis: Any, ndim: int) -> int:
    """An `axis` argument, counted from 0 up."""
    axis = operator.index(axis)
    if not -ndim <= axis < ndim:
        raise AxisError(f"axis {axis} is out of range for an array of {ndim} axes")
    return axis % ndim


def axes_of(axis: Any, ndim: int) -> tuple[int, ...]:
    """The axes that an `axis` argument names, in its order; None names all."""
    if axis is None:
        return tuple(range(ndim))
    axes = tuple(axis_of(i, ndim) for i in as_tuple(axis))
    if len(set(axes)) < len(axes):
        raise ArgumentError(f"axis={axis} names an axis twice")
    return axes


def as_tuple(sizes: Any) -> tuple[int, ...]:
    """An integer, or a sequence of them, as a tuple of Python's."""
    listed = type(sizes) is tuple or np.iterable(sizes)  # torch.compile cannot follow the second
    return tuple(map(operator.index, sizes if listed else (sizes,)))


def shape_of(shape: Any) -> tuple[int, ...]:
    """A `shape` argument as a tuple of sizes, none of them negative."""
    sizes = as_tuple(shape)
    if min(sizes, default=0) < 0:
        raise ArgumentError(f"shape must have no negative size: {sizes}")
    return sizes
