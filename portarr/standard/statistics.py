"""The standard's reductions and running totals. Half precision accumulates in float32."""

import math
from collections.abc import Callable
from typing import Any

from portarr.dispatch.backend import Array
from portarr.dispatch.dtypes import COMPLEX, INEXACT, promote, real_part
from portarr.dispatch.interpreter import site_of, type_of
from portarr.dispatch.primitive import Primitive
from portarr.errors import ArgumentError, ArgumentTypeError
from portarr.primitives import elementwise as each
from portarr.primitives import reductions, shapes
from portarr.standard import elementwise
from portarr.standard.elementwise import logical_not, truth
from portarr.standard.manipulation import flat, with_axis
from portarr.standard.operands import (
    axes_of,
    axis_of,
    cast,
    copy,
    filled,
    inexact,
    named,
    standard,
    widened,
)


def _reduced(primitive: Primitive, x: Array, axis: Any, keepdims: bool) -> Array:
    # With no axis and no keepdims nothing asks for the shape, so one kernel serves any.
    axes = None if axis is None else tuple(sorted(axes_of(axis, x.ndim)))
    y = copy(x) if axes == () or type_of(x).shape == () else primitive(x, axes)
    if not keepdims:
        return y
    return reductions.kept(y, tuple(x.shape), tuple(range(x.ndim)) if axes is None else axes)


def count_of(x: Array, axis: Any) -> int:
    """How many elements a reduction takes for each of its results."""
    return math.prod(x.shape[i] for i in axes_of(axis, x.ndim))


def _accumulating(x: Array, dtype: Any) -> Array:
    """`x` in the dtype of its sum."""
    site, have = site_of(x), type_of(x).dtype
    if dtype is not None:
        return cast(x, named(site, dtype))
    if have in INEXACT:
        return x
    return cast(x, promote(have, "u" * have.startswith("u") + site.integer))


def _widely(x: Array, f: Callable[[Array], Array]) -> Array:
    """`f(x)`, computed in float32 if `x` is narrower."""
    return cast(f(widened(x)), type_of(x).dtype)


@standard
def sum(x: Array, /, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Array:
    return _widely(_accumulating(x, dtype), lambda x: _reduced(reductions.sum, x, axis, keepdims))


@standard
def prod(x: Array, /, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Array:
    return _widely(_accumulating(x, dtype), lambda x: _reduced(reductions.prod, x, axis, keepdims))


def _ordered(name: str, x: Array, axis: Any) -> Array:
    shape, dtype = type_of(x)
    if dtype in COMPLEX:
        raise ArgumentTypeError(f"{name} is not supported for {dtype}; it takes real numbers")
    if 0 in shape and not count_of(x, axis):
        raise ArgumentError(f"{name} of no elements has no value; got shape {shape}, axis={axis}")
    return x


@standard
def max(x: Array, /, axis: Any = None, *, keepdims: bool = False) -> Array:
    if type_of(_ordered("max", x, axis)).dtype == "bool":
        return any(x, axis, keepdims=keepdims)
    return _reduced(reductions.max, x, axis, keepdims)


@standard
def min(x: Array, /, axis: Any = None, *, keepdims: bool = False) -> Array:
    if type_of(_ordered("min", x, axis)).dtype == "bool":
        return all(x, axis, keepdims=keepdims)
    return _reduced(reductions.min, x, axis, keepdims)


@standard
def any(x: Array, /, axis: Any = None, *, keepdims: bool = False) -> Array:
    return _reduced(reductions.any, truth(x), axis, keepdims)


@standard
def all(x: Array, /, axis: Any = None, *, keepdims: bool = False) -> Array:
    return logical_not(any(logical_not(x), axis, keepdims=keepdims))


@standard
def count_nonzero(x: Array, /, axis: Any = None, *, keepdims: bool = False) -> Array:
    return sum(truth(x), axis, keepdims=keepdims)


def _over(total: Array, count: float) -> Array:
    return each.divide(total, float(count)) if count > 0 else each.multiply(total, math.nan)


@standard
def mean(x: Array, /, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Array:
    x = inexact(x if dtype is None else _accumulating(x, dtype))
    return _widely(x, lambda x: _over(sum(x, axis, keepdims=keepdims), count_of(x, axis)))


def squared(x: Array) -> Array:
    """The square of the magnitude."""
    if type_of(x).dtype in COMPLEX:
        return each.add(squared(each.real(x)), squared(each.imag(x)))
    return each.multiply(x, x)


def root(total: Array, power: float = 0.5) -> Array:
    """`total ** power`, whose gradient is 0 and not NaN where `total` is 0."""
    zero = each.equal(total, 0.0)
    safe = each.where(zero, 1.0, total)
    y = each.sqrt(safe) if power == 0.5 else each.pow(safe, power)
    return each.where(zero, 0.0 if power > 0 else math.inf, y)


def _variance(x: Array, axis: Any, correction: float, keepdims: bool) -> Array:
    centred = elementwise.subtract(x, mean(x, axis, keepdims=axis is not None))
    return _over(sum(squared(centred), axis, keepdims=keepdims), count_of(x, axis) - correction)


@standard
def var(x: Array, /, axis: Any = None, *, correction: float = 0.0, keepdims: bool = False) -> Array:
    x = inexact(x)
    return cast(_variance(widened(x), axis, correction, keepdims), real_part(type_of(x).dtype))


@standard
def std(x: Array, /, axis: Any = None, *, correction: float = 0.0, keepdims: bool = False) -> Array:
    x = inexact(x)
    variance = _variance(widened(x), axis, correction, keepdims)
    return cast(root(variance), real_part(type_of(x).dtype))


def _running(primitive: Primitive, x: Array, axis: Any, dtype: Any, initial: int | None) -> Array:
    if axis is None and x.ndim > 1:
        raise ArgumentError(f"{primitive.name} needs an axis for shape {tuple(x.shape)}")
    x = _accumulating(x if x.ndim else flat(x), dtype)
    axis = axis_of(axis or 0, x.ndim)
    y = _widely(x, lambda x: primitive(x, axis))
    if initial is None:
        return y
    first = filled(y, shapes.with_length(y.shape, axis, 1), type_of(y).dtype, initial)
    return shapes.concat(axis, first, y)


@standard
def cumulative_sum(
    x: Array, /, *, axis: Any = None, dtype: Any = None, include_initial: bool = False
) -> Array:
    return _running(reductions.cumulative_sum, x, axis, dtype, 0 if include_initial else None)


@standard
def cumulative_prod(
    x: Array, /, *, axis: Any = None, dtype: Any = None, include_initial: bool = False
) -> Array:
    return _running(reductions.cumulative_prod, x, axis, dtype, 1 if include_initial else None)


def _place_of(primitive: Primitive, x: Array, axis: Any, keepdims: bool) -> Array:
    x = _ordered(primitive.name, x, axis)
    x = cast(x, "int32") if type_of(x).dtype == "bool" else x
    line, i = with_axis(x, axis)
    y = primitive(line, i, site_of(x).integer)
    return reductions.kept(y, tuple(x.shape), axes_of(axis, x.ndim)) if keepdims else y


@standard
def argmax(x: Array, /, axis: int | None = None, *, keepdims: bool = False) -> Array:
    return _place_of(reductions.argmax, x, axis, keepdims)


@standard
def argmin(x: Array, /, axis: int | None = None, *, keepdims: bool = False) -> Array:
    return _place_of(reductions.argmin, x, axis, keepdims)
