"""`scatter`, the inverse of `take`.

A route gets one axis of int32 or int64 indices, all in range and at least one, an `axis` that is
not negative, and `values` of the dtype of `x` and of the shape that `take` would give. If `spare`,
it may write its result over `x`.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

from portarr.dispatch import autodiff
from portarr.dispatch.arrays import astype, common_backend, dtype_of, namespace
from portarr.dispatch.backend import A, Array, Backend, Wrapper
from portarr.dispatch.batches import merged, parted, spread_over
from portarr.dispatch.calls import with_rule
from portarr.dispatch.dtypes import COMPLEX, DTYPES, INEXACT, INTEGER
from portarr.dispatch.interpreter import staging, type_of
from portarr.dispatch.op import Op, checks_for
from portarr.dispatch.primitive import PRIMITIVES
from portarr.dispatch.registry import backend_of
from portarr.errors import ArgumentTypeError
from portarr.ops.lookup import by_id, by_part, checked_ids, into_one_table, parts_for_sum
from portarr.ops.operands import (
    NUMERIC,
    REAL,
    broadcast,
    checked_axis,
    checked_dtype,
    flag,
    misfit,
    narrowed,
    one_of,
    reshaped,
    widened,
)

COMBINE = {"sum": "add", "max": "maximum", "min": "minimum"}
"""The standard's function for each `reduce` but "set"."""
_TAKES = {"set": DTYPES, "sum": NUMERIC, "max": REAL, "min": REAL}


class _Scatter(Op[..., Array]):
    def choose(self, backend: Backend, args: Any, kwargs: Any) -> Callable[..., Any]:
        run, library = super().choose(backend, args, kwargs), autodiff.registered.get(backend.name)
        if library is None or args[4] not in ("max", "min"):
            return run

        # Each library shares the gradient among equals in its own way. The rule needs the old x,
        # and compares the result with the very values that went into it.
        def ruled(x: Array, index: Array, values: Array, axis: int, reduce: str, _: bool) -> Array:
            x, values = map(PRIMITIVES["materialise"], (x, values))
            return with_rule(library, self, run, (x, index, values, axis, reduce, False), {})

        return ruled


class _Overwriting(Op[..., Array]):
    def choose(self, backend: Backend, args: Any, kwargs: Any) -> Callable[..., Any]:
        run = _scatter.choose(backend, (*args[:-1], True), kwargs)
        return lambda *args: _scatter.take(run, backend, (*args[:-1], True), {})


def _rows(x: Array, axis: int) -> Array:
    x = namespace(x).moveaxis(x, axis, 0)
    return reshaped(x, (x.shape[0], math.prod(x.shape[1:])))


def along(flags: Array, x: Array, axis: int) -> Array:
    """A vector with an element for each slice of `x` along `axis`, shaped to broadcast with `x`."""
    return reshaped(flags, (flags.shape[0], *(1,) * (x.ndim - 1 - axis)))


@_Scatter
def _scatter(x: Array, index: Array, values: Array, axis: int, reduce: str, spare: bool) -> Array:
    xp, old = namespace(x), _rows(x, axis)
    combine = None if reduce == "set" else getattr(xp, COMBINE[reduce])
    rows, found = by_id(widened(_rows(values, axis)), index, x.shape[axis], combine)
    rows = rows if combine is None else combine(widened(old), rows)
    turned = (x.shape[axis], *x.shape[:axis], *x.shape[axis + 1 :])
    return xp.moveaxis(reshaped(xp.where(found, narrowed(rows, x), old), turned), 0, axis)


@_scatter.gradient
def _scatter_rule(
    dy: Array, y: Array, x: Array, index: Array, values: Array, axis: int, reduce: str, spare: bool
) -> tuple[Any, ...]:
    xp, backend = namespace(dy), backend_of(index)
    if reduce == "sum":
        return dy, None, lambda: xp.take(dy, index, axis=axis)
    if reduce != "set":
        # The elements that equal the result have equal shares.
        dy, pairs = widened(dy), ((x, y), (values, xp.take(y, index, axis=axis)))
        kept, won = (narrowed((a == b) | (a != a), dy) for a, b in pairs)
        share = dy / _scatter(kept, index, won, axis, "sum", False)
        return lambda: share * kept, None, lambda: xp.take(share, index, axis=axis) * won

    def of_values() -> Array:
        turns = xp.arange(index.shape[0], dtype=index.dtype, device=backend.device_argument(index))
        last = backend.full(index, (x.shape[axis],), dtype_of(index), 0)
        wins = xp.take(_scatter(last, index, turns, 0, "set", False), index) == turns
        picked = xp.take(dy, index, axis=axis)
        return xp.where(along(wins, x, axis), picked, xp.zeros_like(picked))

    return lambda: _scatter(dy, index, xp.zeros_like(values), axis, "set", False), None, of_values


def _scatter_batch(size: int, mapped: Sequence[bool], *args: Any) -> Array:
    x, index, values, axis, *how = spread_over(size, mapped, args)
    if not mapped[1]:
        return _scatter(x, args[1], values, axis + 1, *how)
    length = x.shape[axis + 1]
    index = merged(into_one_table(index, length))
    y = _scatter(merged(x, axis), index, merged(values, axis), axis, *how)
    return parted(y, size, length, axis)


_scatter.infer, _scatter.batch = lambda x, *rest: type_of(x), _scatter_batch
_scatter.overwriting = _Overwriting(_scatter.generic), (0,)


def scattered(
    x: Array, index: Array, values: Array, axis: int, reduce: str = "set", spare: bool = False
) -> Array:
    """`_scatter`, for indices that had no check as they could not be read.

    One that is out of range spoils the last slice, so that the result is never a plausible one.
    """
    xp, last = namespace(x, index, values), x.shape[axis] - 1
    if not index.shape[0] or 0 in x.shape:
        return xp.astype(x, x.dtype, copy=True)
    if not backend_of(index).concrete(index):
        valid, dtype = (index >= 0) & (index <= last), dtype_of(x)
        index = xp.where(valid, index, xp.full_like(index, last))
        if dtype != "bool":
            end = "min" if reduce == "min" else "max"
            spoilt = math.nan if dtype in INEXACT else getattr(xp.iinfo(x.dtype), end)
            values = xp.where(along(valid, x, axis), values, xp.full_like(values, spoilt))
    if reduce == "sum" and (parts := parts_for_sum(x, index.shape[0], last + 1)) > 1:
        return _summed_in_parts(x, index, values, axis, parts)
    return _scatter(x, index, values, axis, reduce, spare)


def _summed_in_parts(x: Array, index: Array, values: Array, axis: int, parts: int) -> Array:
    before, rows, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    values, places = widened(values), by_part(index, rows, parts)
    zeros = backend_of(values).full(values, (*before, parts * rows, *after), dtype_of(values), 0)
    tables = reshaped(
        _scatter(zeros, places, values, axis, "sum", False), (*before, parts, rows, *after)
    )
    return narrowed(widened(x) + namespace(tables).sum(tables, axis=axis), x)


def _kind(dtype: str) -> int:
    return (dtype != "bool") + (dtype in INEXACT) + (dtype in COMPLEX)


def cast_to_fit(name: str, values: Array, dtype: str) -> Array:
    """`values` in the dtype of the array `x` that they go into, which must be able to hold them."""
    if _kind(given := checked_dtype(name, "values", values, DTYPES)) > _kind(dtype):
        raise ArgumentTypeError(f"{name}: x is {dtype} and cannot hold values of {given}; cast one")
    return astype(values, dtype)


@checks_for(_scatter)
def scatter(
    x: A,
    index: A,
    values: A,
    *,
    axis: int = 0,
    reduce: Literal["set", "sum", "max", "min"] = "set",
    inplace: bool = False,
) -> A:
    """`x`, with slice `i` of `values` put in slice `index[i]` along `axis`, or combined with it.

    With "set", the last of repeated indices wins. An index out of range raises, a negative one
    included. `inplace=True` lets it overwrite or donate `x`; use what it returns either way.

    >>> import numpy as np
    >>> scatter(np.zeros(3), np.array([2, 0, 2]), np.array([1.0, 2.0, 3.0]), reduce="sum")
    array([2., 0., 4.])
    """
    name = "scatter"
    old: Array = x
    places: Array = index
    dtype = checked_dtype(name, "x", x, _TAKES[one_of(name, "reduce", reduce, _TAKES)])
    checked_dtype(name, "index", index, INTEGER)
    new = cast_to_fit(name, values, dtype)
    backend = common_backend(name, (x, index, values))
    axis, inplace = checked_axis(name, x, axis), flag(name, "inplace", inplace)
    shape = (*old.shape[:axis], *places.shape, *old.shape[axis + 1 :])
    if places.ndim != 1 or broadcast(shape, new.shape) != shape:
        rule = f"index must have one axis, and values must broadcast to what it takes, {shape}"
        raise misfit(name, rule, x=x, index=index, values=values)
    new = new if tuple(new.shape) == shape else namespace(new).broadcast_to(new, shape)
    places = checked_ids(name, "index", places, old.shape[axis])
    if not inplace or backend.follows_python():  # a library's compiler plans its own memory
        return scattered(old, places, new, axis, reduce)
    spare = not isinstance(backend, Wrapper) and staging() is None
    y, donate = scattered(old, places, new, axis, reduce, spare), getattr(staging(), "donate", None)
    return donate(x, y) if donate else y
