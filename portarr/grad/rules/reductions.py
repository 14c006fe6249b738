"""Derivatives of the reductions and running totals."""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from portarr.dispatch.arrays import as_array, astype, dtype_of
from portarr.dispatch.backend import Array
from portarr.dispatch.dtypes import HALF
from portarr.grad.rules.elementwise import Pullbacks, Rule, nonzero_or_one


def axes_of(axis: Any, ndim: int) -> tuple[int, ...]:
    """The non-negative axes that an `axis` argument names; None names all."""
    if axis is None or ndim == 0:
        return tuple(range(ndim))
    return tuple(operator.index(i) % ndim for i in (axis if np.iterable(axis) else (axis,)))


def along(axis: int, start: Any, stop: Any) -> tuple[Any, ...]:
    """The index of a slice along one non-negative axis."""
    return (*(slice(None),) * axis, slice(start, stop), ...)


class _Reduced:
    """The axes that a reduction removed."""

    def __init__(self, xp: Any, x: Array, axis: Any) -> None:
        self.xp, self.shape, self.axes = xp, x.shape, axes_of(axis, x.ndim)
        self.count = math.prod(x.shape[i] for i in self.axes)

    def kept(self, y: Array) -> Array:
        """`y` with those axes back, of length 1."""
        shape = tuple(1 if i in self.axes else n for i, n in enumerate(self.shape))
        return self.xp.reshape(y, shape)

    def spread(self, y: Array) -> Array:
        return self.xp.broadcast_to(self.kept(y), self.shape)

    def shared(self, g: Array, chosen: Array) -> Array:
        """`g` divided evenly among the chosen elements."""
        weights = _cast(chosen, dtype_of(_wide(g)))
        return weights * (self.kept(g) / self.xp.sum(weights, axis=self.axes, keepdims=True))


def _wide(x: Array) -> Array:
    """Half precision can neither count nor add up many elements."""
    return _cast(x, "float32") if dtype_of(as_array(x)) in HALF else as_array(x)


def _cast(x: Array, dtype: str) -> Array:
    return astype(as_array(x), dtype)


def _sum(
    xp: Any, y: Array, x: Array, axis: Any = None, dtype: Any = None, *, keepdims: bool = False
) -> Pullbacks:
    return (_Reduced(xp, x, axis).spread,)


def _mean(
    xp: Any, y: Array, x: Array, axis: Any = None, dtype: Any = None, *, keepdims: bool = False
) -> Pullbacks:
    over = _Reduced(xp, x, axis)
    return (lambda g: over.spread(_wide(g) / max(over.count, 1)),)


def _extreme(xp: Any, y: Array, x: Array, axis: Any = None, *, keepdims: bool = False) -> Pullbacks:
    over = _Reduced(xp, x, axis)
    return (lambda g: over.shared(g, (x == over.kept(y)) | xp.isnan(x)),)


def _prod(
    xp: Any, y: Array, x: Array, axis: Any = None, dtype: Any = None, *, keepdims: bool = False
) -> Pullbacks:
    over = _Reduced(xp, x, axis)

    def pull(g: Array) -> Array:
        # The product of all the other elements, without dividing by a zero.
        zero, safe = _cast(x == 0, "int32"), nonzero_or_one(xp, astype(x, dtype_of(y)))
        others = xp.prod(safe, axis=over.axes, keepdims=True) / safe
        alive = xp.sum(zero, axis=over.axes, keepdims=True, dtype=zero.dtype) == zero
        return over.kept(g) * xp.where(alive, others, xp.zeros_like(others))

    return (pull,)


def _var(
    xp: Any, y: Array, x: Array, axis: Any = None, *, correction: Any = 0, keepdims: bool = False
) -> Pullbacks:
    over = _Reduced(xp, x, axis)
    scale = 2 / (over.count - correction) if over.count > correction else math.nan

    def pull(g: Array) -> Array:
        wide = _wide(x)
        return (wide - xp.mean(wide, axis=over.axes, keepdims=True)) * over.kept(_wide(g) * scale)

    return (pull,)


def _std(xp: Any, y: Array, x: Array, *args: Any, **options: Any) -> Pullbacks:
    pull: Any = _var(xp, y, x, *args, **options)[0]
    return (lambda g: pull(g / (2 * nonzero_or_one(xp, y))),)


def _vector_norm(
    xp: Any, y: Array, x: Array, *, axis: Any = None, keepdims: bool = False, ord: Any = 2
) -> Pullbacks:
    over = _Reduced(xp, x, axis)

    def pull(g: Array) -> Array:
        if ord == 0:
            return xp.zeros_like(x)
        if math.isinf(ord):
            return xp.sign(x) * over.shared(g, (xp.abs(x) == over.kept(y)) | xp.isnan(x))
        ratio = x / nonzero_or_one(xp, over.kept(y))
        if ord != 2:
            ratio = xp.sign(ratio) * nonzero_or_one(xp, xp.abs(ratio)) ** (ord - 1)
        return over.kept(g) * ratio

    return (pull,)


def _running(pull: Callable[[Any, Array, Array, Array, int], Array], needs_values: bool) -> Rule:
    def rule(
        xp: Any,
        y: Array,
        x: Array,
        *,
        axis: Any = None,
        dtype: Any = None,
        include_initial: bool = False,
    ) -> Pullbacks:
        if x.ndim == 0:
            return (lambda g: g[-1],)
        axis = (axis or 0) % x.ndim
        own = along(axis, int(include_initial), None)
        x, y = (astype(x, dtype_of(y)), y[own]) if needs_values else (None, None)
        return (lambda g: pull(xp, g[own], x, y, axis),)

    return rule


def _totals_from_the_end(xp: Any, g: Array, axis: int) -> Array:
    flipped = xp.flip(_wide(g), axis=axis)
    return xp.flip(xp.cumulative_sum(flipped, axis=axis), axis=axis)


def _cumulative_prod(xp: Any, g: Array, x: Array, y: Array, axis: int) -> Array:
    # Before the first zero, divide. At it, leave it out of the product. After it, nothing moves.
    zero = _cast(x == 0, "int32")
    zeros_so_far = xp.cumulative_sum(zero, axis=axis, dtype=zero.dtype)
    first = (x == 0) & (zeros_so_far == 1)
    without = xp.cumulative_prod(xp.where(first, xp.ones_like(x), x), axis=axis)
    before = _totals_from_the_end(xp, g * y, axis) / nonzero_or_one(xp, x)
    return xp.where(first, _totals_from_the_end(xp, g * without, axis), before)


RULES: dict[str, Rule] = {
    "sum": _sum,
    "mean": _mean,
    "max": _extreme,
    "min": _extreme,
    "prod": _prod,
    "var": _var,
    "std": _std,
    "linalg.vector_norm": _vector_norm,
    "cumulative_sum": _running(lambda xp, g, x, y, axis: _totals_from_the_end(xp, g, axis), False),
    "cumulative_prod": _running(_cumulative_prod, True),
}
