"""`scatter`, the inverse of `take`.

A route gets one axis of int32 or int64 indices, all in range and at least one, an `axis` that is
not negative, and `values` of the dtype of `x` and of the shape that `take` would give.
"""

import math
from collections.abc import Sequence
from typing import Any

from portarr.dispatch.arrays import dtype_of, namespace
from portarr.dispatch.backend import Array
from portarr.dispatch.batches import merged, parted, spread_over
from portarr.dispatch.dtypes import INEXACT
from portarr.dispatch.interpreter import type_of
from portarr.dispatch.op import op
from portarr.dispatch.registry import backend_of
from portarr.ops.lookup import by_id, into_one_table
from portarr.ops.operands import narrowed, reshaped, widened


def _rows(x: Array, axis: int) -> Array:
    x = namespace(x).moveaxis(x, axis, 0)
    return reshaped(x, (x.shape[0], math.prod(x.shape[1:])))


@op
def _scatter(x: Array, index: Array, values: Array, axis: int) -> Array:
    xp = namespace(x)
    table, found = by_id(widened(_rows(values, axis)), index, x.shape[axis], None)
    rows = xp.where(found, narrowed(table, x), _rows(x, axis))
    turned = (x.shape[axis], *x.shape[:axis], *x.shape[axis + 1 :])
    return xp.moveaxis(reshaped(rows, turned), 0, axis)


@_scatter.gradient
def _scatter_rule(
    dy: Array, y: Array, x: Array, index: Array, values: Array, axis: int
) -> tuple[Any, ...]:
    xp, backend = namespace(dy), backend_of(index)

    def of_values() -> Array:
        turns = xp.arange(index.shape[0], dtype=index.dtype, device=backend.device_argument(index))
        last = _scatter(backend.full(index, (x.shape[axis],), dtype_of(index), 0), index, turns, 0)
        wins = reshaped(xp.take(last, index) == turns, (-1, *(1,) * (x.ndim - 1 - axis)))
        picked = xp.take(dy, index, axis=axis)
        return xp.where(wins, picked, xp.zeros_like(picked))

    return lambda: _scatter(dy, index, xp.zeros_like(values), axis), None, of_values


def _scatter_batch(size: int, mapped: Sequence[bool], *args: Any) -> Array:
    x, index, values, axis = spread_over(size, mapped, args)
    if not mapped[1]:
        return _scatter(x, args[1], values, axis + 1)
    length = x.shape[axis + 1]
    y = _scatter(merged(x, axis), merged(into_one_table(index, length)), merged(values, axis), axis)
    return parted(y, size, length, axis)


_scatter.infer, _scatter.batch = lambda x, *rest: type_of(x), _scatter_batch


def scattered(x: Array, index: Array, values: Array, axis: int) -> Array:
    """`_scatter`, for indices that had no check as they could not be read.

    One that is out of range spoils the last slice, so that the result is never a plausible one.
    """
    xp, last = namespace(x, index, values), x.shape[axis] - 1
    if not index.shape[0]:
        return xp.astype(x, x.dtype, copy=True)
    if not backend_of(index).concrete(index):
        valid, dtype = (index >= 0) & (index <= last), dtype_of(x)
        index = xp.where(valid, index, xp.full_like(index, last))
        if dtype != "bool":
            spoilt = math.nan if dtype in INEXACT else xp.iinfo(x.dtype).max
            valid = reshaped(valid, (-1, *(1,) * (x.ndim - 1 - axis)))
            values = xp.where(valid, values, xp.full_like(values, spoilt))
    return _scatter(x, index, values, axis)
