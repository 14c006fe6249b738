"""The primitives that combine or order elements along axes. None stands for all axes."""

import builtins
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from portarr.dispatch.arrays import as_array, dtype_of
from portarr.dispatch.backend import Array
from portarr.dispatch.dtypes import HALF, wide_dtype
from portarr.dispatch.interpreter import Type, type_of
from portarr.dispatch.namespace import dtype_for_sum
from portarr.dispatch.primitive import Primitive, Pullbacks, entry
from portarr.dispatch.registry import backend_of
from portarr.primitives import elementwise as each
from portarr.primitives.shapes import (
    Shape,
    along,
    broadcast_to,
    concat,
    flip,
    full_on_device_of,
    inverse,
    part,
    permute_dims,
    reshape,
    shifted,
    with_length,
)

Axes: TypeAlias = tuple[int, ...] | None


def kept(y: Array, shape: Shape, axes: Axes) -> Array:
    """A reduction of an array of that shape, fit to broadcast against it."""
    if axes is None:
        return y
    return reshape(y, tuple(1 if i in axes else n for i, n in enumerate(shape)))


def _sum_in_parts(xp: Any, x: Array, axes: Sequence[int], part: int = 256) -> Array:
    for axis in sorted(axes, reverse=True):
        before = (slice(None),) * axis
        while (length := x.shape[axis]) > part:
            whole = length - length % part
            shape = (*x.shape[:axis], -1, part, *x.shape[axis + 1 :])
            sums = [xp.sum(xp.reshape(x[(*before, slice(whole), ...)], shape), axis=axis + 1)]
            if whole < length:
                sums.append(xp.sum(x[(*before, slice(whole, None), ...)], axis=axis, keepdims=True))
            x = xp.concat(sums, axis=axis)
        x = as_array(xp.sum(x, axis=axis))
    return x


def _adding(xp: Any, name: str, x: Array, axis: Any, **options: Any) -> Array:
    """The library's function of that name. A sum that would drift is made in parts, or wider."""
    backend = backend_of(x)
    if wider := name.endswith("sum") and dtype_for_sum(backend, name, x, axis):
        if name == "sum" and backend.concrete(x):
            return _sum_in_parts(xp, x, range(x.ndim) if axis is None else axis)
        y = getattr(xp, name)(x, axis=axis, dtype=backend.dtype(wider))
        return xp.astype(as_array(y), x.dtype)
    return getattr(xp, name)(x, axis=axis, **options)


def _reduction(
    name: str, pullbacks: Callable[..., Pullbacks] | None, names_dtype: bool = False
) -> Primitive:
    def run(xp: Any, x: Array, axes: Axes) -> Array:
        options = {"dtype": x.dtype} if names_dtype and dtype_of(x)[0] in "iu" else {}
        return _adding(xp, name, x, axes, **options)

    def infer(x: Array, axes: Axes) -> Type:
        shape, dtype = type_of(x)
        left = () if axes is None else (n for i, n in enumerate(shape) if i not in axes)
        return Type(tuple(left), dtype)

    def batch(size: int, mapped: Sequence[bool], x: Array, axes: Axes) -> Array:
        return primitive(x, shifted(range(x.ndim - 1) if axes is None else axes))

    primitive = Primitive(name, run=run, infer=infer, pullbacks=pullbacks, batch=batch)
    return entry(primitive)


def _sum(y: Array, x: Array, axes: Axes) -> Pullbacks:
    shape = type_of(x).shape
    return (lambda g: broadcast_to(kept(g, shape, axes), shape),)


def _extreme(y: Array, x: Array, axes: Axes) -> Pullbacks:
    def pull(g: Array) -> Array:
        shape, dtype = type_of(x)
        wide = wide_dtype(dtype)  # half precision cannot count far
        chosen = each.logical_or(each.equal(x, kept(y, shape, axes)), each.not_equal(x, x))
        weights = each.astype(chosen, wide)
        share = (each.astype(g, wide) if dtype in HALF else g) / sum(weights, axes)
        return weights * kept(share, shape, axes)

    return (pull,)


def _before(x: Array, axis: int, step: int, fill: float) -> Array:
    """For each element, the one that lies `step` before it along the axis, or else `fill`."""
    shape, dtype = type_of(x)
    step = builtins.min(step, shape[axis])
    front = full_on_device_of(x, Type(with_length(shape, axis, step), dtype), fill)
    return concat(axis, front, part(x, along(shape, axis, range(shape[axis] - step))))


def _prod(y: Array, x: Array, axes: Axes) -> Pullbacks:
    def pull(g: Array) -> Array:
        # The product of all the other elements, with no division: one of them may be 0.
        shape = type_of(x).shape
        reduced = tuple(range(len(shape))) if axes is None else axes
        order = (*reduced, *(i for i in range(len(shape)) if i not in reduced))
        turned = tuple(shape[i] for i in order)
        rows = reshape(
            permute_dims(x, order), (math.prod(turned[: len(reduced)]), *turned[len(reduced) :])
        )
        left, right = (cumulative_prod(_before(z, 0, 1, 1), 0) for z in (rows, flip(rows, (0,))))
        others = permute_dims(reshape(left * flip(right, (0,)), turned), inverse(order))
        return kept(g, shape, axes) * others

    return (pull,)


sum = _reduction("sum", _sum, names_dtype=True)
prod = _reduction("prod", _prod, names_dtype=True)
prod.holomorphic = True
max, min = _reduction("max", _extreme), _reduction("min", _extreme)
any = _reduction("any", None)


def _along_one(name: str, run: Any, infer: Any, pullbacks: Any = None) -> Primitive:
    def batch(size: int, mapped: Sequence[bool], x: Array, axis: int, *rest: Any) -> Array:
        return primitive(x, axis + 1, *rest)

    primitive = Primitive(name, run=run, infer=infer, pullbacks=pullbacks, batch=batch)
    return entry(primitive)


def _running(name: str, pullbacks: Callable[..., Pullbacks]) -> Primitive:
    def run(xp: Any, x: Array, axis: int) -> Array:
        return _adding(xp, name, x, axis, dtype=x.dtype)

    return _along_one(name, run, lambda x, axis: type_of(x), pullbacks)


def _cumulative_prod(y: Array, x: Array, axis: int) -> Pullbacks:
    def pull(g: Array) -> Array:
        # r[i] = g[i] + x[i + 1] r[i + 1], solved by doubling, since dividing by x fails at a 0.
        total, factor = flip(g, (axis,)), _before(flip(x, (axis,)), axis, 1, 0)
        for step in (2**n for n in range((x.shape[axis] - 1).bit_length())):
            total = total + factor * _before(total, axis, step, 0)
            factor = factor * _before(factor, axis, step, 0)
        return flip(total, (axis,)) * _before(y, axis, 1, 1)

    return (pull,)


cumulative_sum: Primitive = _running(
    "cumulative_sum",
    lambda y, x, axis: (lambda g: flip(cumulative_sum(flip(g, (axis,)), axis), (axis,)),),
)
cumulative_prod: Primitive = _running("cumulative_prod", _cumulative_prod)
cumulative_prod.holomorphic = True


def _ordering(name: str, drops: bool, **options: Any) -> Primitive:
    def run(xp: Any, x: Array, axis: int, dtype: str) -> Array:
        found = getattr(xp, name)(x, axis=axis, **options)
        return xp.astype(xp.asarray(found), backend_of(x).dtype(dtype), copy=False)

    def infer(x: Array, axis: int, dtype: str) -> Type:
        return Type(tuple(n for i, n in enumerate(x.shape) if not (drops and i == axis)), dtype)

    return _along_one(name, run, infer)


argmax, argmin = _ordering("argmax", drops=True), _ordering("argmin", drops=True)
argsort = _ordering("argsort", drops=False, stable=True)
