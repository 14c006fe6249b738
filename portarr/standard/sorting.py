"""The standard's functions that sort and search. NaN sorts last."""

from typing import Any

from portarr.dispatch.backend import Array
from portarr.dispatch.dtypes import COMPLEX
from portarr.dispatch.interpreter import site_of, type_of
from portarr.dispatch.protocol import UniqueAll, UniqueCounts, UniqueInverse
from portarr.errors import ArgumentError
from portarr.primitives import elementwise as each
from portarr.primitives import indexing, reductions, shapes
from portarr.standard import elementwise, statistics
from portarr.standard.elementwise import isnan, logical_and, logical_not, logical_or, where
from portarr.standard.indexing import nonzero, take, take_along_axis
from portarr.standard.manipulation import (
    broadcast_to,
    concat,
    diff,
    flat,
    repeated,
    span,
    with_axis,
)
from portarr.standard.operands import (
    SCALARS,
    as_operand,
    cast,
    filled,
    shape_of,
    standard,
    together,
)


def _order(x: Array, axis: int) -> Array:
    dtype = type_of(x).dtype
    if dtype in COMPLEX:  # by real parts, and equal ones by imaginary parts
        first = _order(each.imag(x), axis)
        second = _order(take_along_axis(each.real(x), first, axis), axis)
        return take_along_axis(first, second, axis)
    return reductions.argsort(cast(x, "int32") if dtype == "bool" else x, axis, site_of(x).integer)


@standard
def argsort(
    x: Array, /, axis: int | None = -1, *, descending: bool = False, stable: bool | None = True
) -> Array:
    x, axis = with_axis(x, axis)
    if not descending:
        return _order(x, axis)
    backwards = shapes.flip(_order(shapes.flip(x, (axis,)), axis), (axis,))
    return elementwise.subtract(x.shape[axis] - 1, backwards)


@standard
def sort(
    x: Array, /, axis: int | None = -1, *, descending: bool = False, stable: bool | None = True
) -> Array:
    return take_along_axis(x, argsort(x, axis, descending=descending), axis)


def _precedes(a: Array, b: Array) -> Array:
    if type_of(a).dtype in COMPLEX:
        tied = logical_and(
            each.equal(each.real(a), each.real(b)), _precedes(*map(each.imag, (a, b)))
        )
        return logical_or(_precedes(each.real(a), each.real(b)), tied)
    return logical_or(elementwise.less(a, b), logical_and(isnan(b), logical_not(isnan(a))))


@standard
def searchsorted(x1: Array, x2: Any, /, side: str = "left", sorter: Array | None = None) -> Array:
    if side not in ("left", "right") or x1.ndim != 1:
        raise ArgumentError(
            f"searchsorted needs an x1 of one axis and a side of 'left' or 'right'; got shape "
            f"{tuple(x1.shape)} and {side!r}"
        )
    x1, x2 = together([x1 if sorter is None else take(x1, sorter), x2])
    wanted, size = flat(x2), x1.shape[0]
    passed = filled(x1, tuple(wanted.shape), site_of(x1).integer, 0)
    for bit in reversed(range(size.bit_length())):
        further = each.minimum(each.add(passed, 1 << bit), size)
        last = indexing.take(x1, each.subtract(further, 1), 0)
        before = _precedes(last, wanted) if side == "left" else logical_not(_precedes(wanted, last))
        passed = each.where(before, further, passed)
    return shapes.reshape(passed, tuple(x2.shape))


@standard
def isin(x1: Any, x2: Any, /, *, invert: bool = False) -> Array:
    x1, x2 = together([x1, x2])
    if 0 in x2.shape:
        return filled(x1, tuple(x1.shape), "bool", invert)
    known = sort(x2, None)
    nearest = take(known, elementwise.minimum(searchsorted(known, x1), known.shape[0] - 1))
    return (elementwise.not_equal if invert else elementwise.equal)(nearest, x1)


@standard
def repeat(x: Array, repeats: Any, /, axis: int | None = None) -> Array:
    x, axis = with_axis(x, axis)
    site = site_of(x)
    repeats = as_operand(repeats, site)
    if type(repeats) in SCALARS:
        (count,) = shape_of(repeats)
        return repeated(x, [count if i == axis else 1 for i in range(x.ndim)], whole=False)
    counts = broadcast_to(cast(repeats, site.integer), (x.shape[axis],))
    ends = statistics.cumulative_sum(counts, include_initial=True)
    places = shapes.arange(site, int(ends[-1]), site.integer)
    return take(x, each.subtract(searchsorted(ends, places, "right"), 1), axis)


@standard
def unique_all(x: Array, /) -> UniqueAll[Array]:
    line = flat(x)
    order, size = _order(line, 0), line.shape[0]
    ordered = take(line, order)
    changes = elementwise.not_equal(
        span(ordered, 0, min(1, size), size), span(ordered, 0, size - 1)
    )
    first = concat([filled(x, (min(1, size),), "bool", True), changes])
    (starts,) = nonzero(first)
    groups = each.subtract(statistics.cumulative_sum(where(first, 1, 0)), 1)
    inverse = shapes.reshape(take(groups, _order(order, 0)), tuple(x.shape))
    return UniqueAll(take(ordered, starts), take(order, starts), inverse, diff(starts, append=size))


@standard
def unique_counts(x: Array, /) -> UniqueCounts[Array]:
    found = unique_all(x)
    return UniqueCounts(found.values, found.counts)


@standard
def unique_inverse(x: Array, /) -> UniqueInverse[Array]:
    found = unique_all(x)
    return UniqueInverse(found.values, found.inverse_indices)


@standard
def unique_values(x: Array, /) -> Array:
    return unique_all(x).values
