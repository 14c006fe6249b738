"""The standard's functions that rearrange elements."""

import math
import operator
from collections.abc import Sequence
from typing import Any

from portarr.dispatch.backend import Array
from portarr.dispatch.interpreter import site_of, type_of
from portarr.errors import ArgumentError
from portarr.ops.operands import broadcast
from portarr.primitives import elementwise as each
from portarr.primitives import shapes
from portarr.standard import operands
from portarr.standard.elementwise import not_equal, subtract
from portarr.standard.operands import (
    as_tuple,
    axes_of,
    axis_of,
    filled,
    fresh,
    shape_of,
    standard,
    together,
)


def span(x: Array, axis: int, *bounds: int) -> Array:
    """The elements at `range(*bounds)` along one axis."""
    return shapes.part(x, shapes.along(tuple(x.shape), axis, range(*bounds)))


@standard
def reshape(x: Array, /, shape: Any, *, copy: bool | None = None) -> Array:
    sizes, old = as_tuple(shape), tuple(x.shape)
    if sizes.count(-1) == 1 and (known := -math.prod(sizes)):
        sizes = tuple(math.prod(old) // known if n == -1 else n for n in sizes)
    if min(sizes, default=0) < 0 or math.prod(sizes) != math.prod(old):
        raise ArgumentError(f"an array of shape {old} cannot be reshaped to {as_tuple(shape)}")
    y = shapes.reshape(x, sizes)
    return operands.copy(y) if copy else y


def flat(x: Array) -> Array:
    """`x` with one axis."""
    return x if x.ndim == 1 else shapes.reshape(x, (math.prod(x.shape),))


def with_axis(x: Array, axis: int | None) -> tuple[Array, int]:
    """`x` and an `axis` argument from 0 up; for None, `x` flattened and its one axis."""
    return (flat(x), 0) if axis is None else (x, axis_of(axis, x.ndim))


@standard
def permute_dims(x: Array, /, axes: Any = None) -> Array:
    order = tuple(range(x.ndim))[::-1] if axes is None else axes_of(axes, x.ndim)
    if len(order) != x.ndim:
        raise ArgumentError(f"axes={axes} is no order of the axes of shape {tuple(x.shape)}")
    return shapes.permute_dims(x, order)


@standard
def matrix_transpose(x: Array, /) -> Array:
    if x.ndim < 2:
        raise ArgumentError(f"matrix_transpose needs two axes or more, not shape {tuple(x.shape)}")
    return shapes.permute_dims(x, (*range(x.ndim - 2), x.ndim - 1, x.ndim - 2))


@standard
def moveaxis(x: Array, source: Any, destination: Any, /) -> Array:
    sources, places = axes_of(source, x.ndim), axes_of(destination, x.ndim)
    if len(sources) != len(places):
        raise ArgumentError(f"moveaxis needs a destination for each of {source}: {destination}")
    order = [axis for axis in range(x.ndim) if axis not in sources]
    for place, axis in sorted(zip(places, sources, strict=True)):
        order.insert(place, axis)
    return shapes.permute_dims(x, tuple(order))


@standard
def expand_dims(x: Array, /, axis: Any = 0) -> Array:
    rank = x.ndim + len(as_tuple(axis))
    new, sizes = axes_of(axis, rank), iter(x.shape)
    return shapes.reshape(x, tuple(1 if i in new else next(sizes) for i in range(rank)))


@standard
def squeeze(x: Array, /, axis: Any = None) -> Array:
    ones = [i for i, n in enumerate(x.shape) if n == 1]
    gone = ones if axis is None else axes_of(axis, x.ndim)
    if not set(gone) <= set(ones):
        raise ArgumentError(f"squeeze: axis {axis} of shape {tuple(x.shape)} is not of length 1")
    return shapes.reshape(x, tuple(n for i, n in enumerate(x.shape) if i not in gone))


@standard
def flip(x: Array, /, axis: Any = None) -> Array:
    axes = axes_of(axis, x.ndim)
    return shapes.flip(x, axes) if axes else x


def broadcast_shapes(*given: Any) -> tuple[int, ...]:
    return each.broadcast_shape("broadcast_shapes", [*map(shape_of, given)])


@standard
def broadcast_to(x: Array, /, shape: Any) -> Array:
    sizes = shape_of(shape)
    if broadcast(x.shape, sizes) != sizes:
        raise ArgumentError(f"an array of shape {tuple(x.shape)} does not broadcast to {sizes}")
    return shapes.broadcast_to(x, sizes)


@standard
def broadcast_arrays(*arrays: Array) -> tuple[Array, ...]:
    shape = each.broadcast_shape("broadcast_arrays", [tuple(x.shape) for x in arrays])
    return tuple(x if tuple(x.shape) == shape else shapes.broadcast_to(x, shape) for x in arrays)


@standard
def concat(arrays: Sequence[Array], /, axis: int | None = 0) -> Array:
    pieces = together(list(arrays))
    if axis is None:
        pieces, axis = [*map(flat, pieces)], 0
    axis = axis_of(axis, pieces[0].ndim)
    if len({(*x.shape[:axis], x.ndim, *x.shape[axis + 1 :]) for x in pieces}) > 1:
        listed = ", ".join(str(tuple(x.shape)) for x in pieces)
        raise ArgumentError(f"concat needs shapes that differ only along axis {axis}: {listed}")
    return shapes.concat(axis, *pieces)


@standard
def stack(arrays: Sequence[Array], /, axis: int = 0) -> Array:
    pieces = together(list(arrays))
    if len(found := {tuple(x.shape) for x in pieces}) > 1:
        raise ArgumentError(f"stack needs arrays of one shape, not of {sorted(found)}")
    axis = axis_of(axis, pieces[0].ndim + 1)
    return shapes.concat(axis, *(expand_dims(x, axis) for x in pieces))


@standard
def unstack(x: Array, /, *, axis: int = 0) -> tuple[Array, ...]:
    axis = axis_of(axis, x.ndim)
    return tuple(squeeze(span(x, axis, i, i + 1), axis) for i in range(x.shape[axis]))


@standard
def roll(x: Array, /, shift: Any, axis: Any = None) -> Array:
    if axis is None:
        return shapes.reshape(roll(flat(x), sum(as_tuple(shift)), 0), tuple(x.shape))
    shifts, axes = as_tuple(shift), [axis_of(i, x.ndim) for i in as_tuple(axis)]
    shifts = shifts * len(axes) if len(shifts) == 1 else shifts
    axes = axes * len(shifts) if len(axes) == 1 else axes
    if len(shifts) != len(axes):
        raise ArgumentError(f"roll needs a shift for each of the axes {axis}, not {shift}")
    y = x
    for steps, i in zip(shifts, axes, strict=True):
        if (n := x.shape[i]) and (cut := -steps % n):
            y = shapes.concat(i, span(y, i, cut, n), span(y, i, cut))
    return fresh(y, x)


def repeated(x: Array, counts: Sequence[int], whole: bool) -> Array:
    """Each axis of `x` that many times: as a whole, or else element by element."""

    def pairs(outer: Sequence[int], inner: Sequence[int]) -> tuple[int, ...]:
        both = zip(outer, inner, strict=True) if whole else zip(inner, outer, strict=True)
        return tuple(n for pair in both for n in pair)

    y = shapes.reshape(x, pairs([1] * x.ndim, x.shape))
    y = operands.copy(shapes.broadcast_to(y, pairs(counts, x.shape)))
    return shapes.reshape(y, tuple(map(operator.mul, counts, x.shape)))


@standard
def tile(x: Array, repetitions: Any, /) -> Array:
    counts = shape_of(repetitions)
    x = shapes.reshape(x, (*(1,) * (len(counts) - x.ndim), *x.shape))
    return repeated(x, (*(1,) * (x.ndim - len(counts)), *counts), whole=True)


@standard
def meshgrid(*arrays: Array, indexing: str = "xy") -> tuple[Array, ...]:
    if indexing not in ("xy", "ij"):
        raise ArgumentError(f"indexing must be 'xy' or 'ij', not {indexing!r}")
    axes = list(range(len(arrays)))
    if indexing == "xy":
        axes[:2] = axes[:2][::-1]
    lines = [
        reshape(x, tuple(-1 if i == axis else 1 for i in range(len(axes))))
        for x, axis in zip(arrays, axes, strict=True)
    ]
    return tuple(map(operands.copy, broadcast_arrays(*lines)))


def _triangle(x: Array, keeps: each.Elementwise, k: int) -> Array:
    if x.ndim < 2:
        x = broadcast_to(x, (*x.shape, *x.shape))  # as NumPy does
    rows, columns = x.shape[-2:]
    down, across = (shapes.arange(site_of(x), n, "int32") for n in (rows, columns))
    diagonals = each.subtract(across, shapes.reshape(down, (rows, 1)))  # column less row
    kept = keeps(diagonals, max(-rows - 1, min(operator.index(k), columns + 1)))
    return each.where(kept, x, filled(x, (), type_of(x).dtype, 0))


@standard
def tril(x: Array, /, k: int = 0) -> Array:
    return _triangle(x, each.less_equal, k)


@standard
def triu(x: Array, /, k: int = 0) -> Array:
    return _triangle(x, each.greater_equal, k)


@standard
def diff(x: Array, /, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None) -> Array:
    axis = axis_of(axis, x.ndim)
    if n < 0:
        raise ArgumentError(f"diff: n must be 0 or more, not {n}")
    edge = shapes.with_length(x.shape, axis, 1)
    pieces = together([piece for piece in (prepend, x, append) if piece is not None])
    y = concat([piece if piece.ndim else broadcast_to(piece, edge) for piece in pieces], axis)
    difference = not_equal if type_of(y).dtype == "bool" else subtract
    for length in range(y.shape[axis], max(y.shape[axis] - n, 0), -1):
        y = difference(span(y, axis, 1, length), span(y, axis, length - 1))
    return y
