"""`grid_sample`: each point is a weighted sum of the elements around it, which are its *taps*."""

import functools
import itertools
import math
import operator
from typing import Literal, NamedTuple

from portarr.dispatch.arrays import astype, common_backend, dtype_of, namespace
from portarr.dispatch.backend import A, Array
from portarr.dispatch.calls import lifted
from portarr.dispatch.dtypes import FLOATING
from portarr.dispatch.interpreter import site_of
from portarr.dispatch.op import checks_for, operation_of
from portarr.dispatch.registry import backend_of
from portarr.ops.composite import Composite
from portarr.ops.lookup import embedding, positions_of
from portarr.ops.operands import (
    all_of,
    flag,
    kept_or,
    misfit,
    narrowed,
    one_of,
    promoted,
    reshaped,
    widened,
)

_SHARPNESS = -0.75
"""The free parameter of cubic convolution, as torch sets it."""


class _Tap(NamedTuple):
    """For each point, an element that it reads along one axis."""

    index: Array
    inside: Array
    weight: Array | None


def _clipped(at: Array, low: float, high: float) -> Array:
    """`clip`, with no gradient at the bounds themselves."""
    return kept_or(at < high, kept_or(at > low, at, low), high)


def _reflected(at: Array, length: int, corners: bool) -> Array:
    """Places folded back into the image, whose edges are mirrors."""
    xp = namespace(at)
    edge, span = (0.0, length - 1.0) if corners else (-0.5, float(length))
    if not span:
        return at * 0
    turn = xp.abs(at - edge)
    turn = turn - xp.floor(turn / (2 * span)) * (2 * span)
    return xp.where(turn < span, turn, 2 * span - turn) + edge


def _padded(at: Array, length: int, padding: str, corners: bool) -> Array:
    """The places that are read in place of these."""
    if padding == "zeros":
        return at
    return _clipped(
        _reflected(at, length, corners) if padding == "reflection" else at, 0, length - 1
    )


def _cubic_weights(share: Array) -> list[Array]:
    """The weights of the four elements around a place that is a `share` past the second."""

    def near(distance: Array) -> Array:
        return ((_SHARPNESS + 2) * distance - (_SHARPNESS + 3)) * distance * distance + 1

    rest = 1 - share
    outer = _SHARPNESS * share * rest
    return [outer * rest, near(share), near(rest), outer * share]


def _taps(at: Array, length: int, mode: str, padding: str, corners: bool) -> list[_Tap]:
    """The taps along one axis, for places that are counted in elements."""
    xp = namespace(at)

    def tap(place: Array, weight: Array | None) -> _Tap:
        index = astype(place, site_of(at).integer)
        return _Tap(index, (index >= 0) & (index < length), weight)

    if padding != "reflection":  # further out nothing changes, and integers would overflow
        at = _clipped(at, -3, length + 2)
    if mode == "cubic":
        first = xp.floor(at)
        weights = enumerate(_cubic_weights(at - first), -1)
        return [tap(_padded(first + i, length, padding, corners), weight) for i, weight in weights]
    at = _padded(at, length, padding, corners)
    if mode == "nearest":
        return [tap(xp.round(at), None)]
    first = xp.floor(at)
    share = at - first
    return [tap(first, 1 - share), tap(first + 1, share)]


@Composite
def _grid_sample(x: Array, grid: Array, mode: str, padding: str, corners: bool) -> Array:
    """`grid` is `(batch, points, axes)`, and the result `(batch, channels, points)`."""
    x, grid = lifted([x, grid])
    xp, (batch, channels, *space) = namespace(x), x.shape
    count = batch * math.prod(space)
    # A row of channels for each element, and then one of zeros for the taps that lie outside.
    rows = reshaped(xp.permute_dims(x, (0, *range(2, x.ndim), 1)), (count, channels))
    table = xp.concat([rows, backend_of(x).full(x, (1, channels), dtype_of(x), 0)])
    known, taps = [], []
    for axis, length in enumerate(space):
        given = grid[:, :, len(space) - 1 - axis]
        at = (given + 1) * ((length - 1) / 2) if corners else ((given + 1) * length - 1) / 2
        known.append(xp.isfinite(at) if padding == "reflection" else at == at)
        taps.append(_taps(kept_or(known[-1], at, 0), length, mode, padding, corners))

    def term(corner: tuple[_Tap, ...]) -> Array:
        index = positions_of(batch, corner[0].index)[:, None]
        for tap, length in zip(corner, space, strict=True):
            index = index * length + tap.index
        inside = all_of(*[tap.inside for tap in corner])
        values = operation_of(embedding)(table, kept_or(inside, index, count))
        if mode == "nearest":
            return values
        weight: Array = functools.reduce(operator.mul, [tap.weight for tap in corner])
        return values * weight[:, :, None]

    y = functools.reduce(operator.add, map(term, itertools.product(*taps)))
    y = kept_or(all_of(*known)[:, :, None], y, math.nan)
    return xp.permute_dims(y, (0, 2, 1))


@checks_for(_grid_sample)
def grid_sample(
    x: A,
    grid: A,
    *,
    mode: Literal["linear", "nearest", "cubic"] = "linear",
    padding: Literal["zeros", "border", "reflection"] = "zeros",
    align_corners: bool = False,
) -> A:
    """`x`, of shape `(batch, channels, *space)`, read at the points of `grid`, as torch does.

    `grid` is `(batch, *points, len(space))`, and the result `(batch, channels, *points)`. A point's
    coordinates go from -1 to 1 across `x`, and the first is along the *last* axis.

    >>> import numpy as np
    >>> image = np.array([[[[0.0, 4.0], [8.0, 12.0]]]])
    >>> grid_sample(image, np.array([[[0.0, -1.0], [1.0, 0.5]]]), align_corners=True)
    array([[[ 2., 10.]]])
    """
    name = "grid_sample"
    image, points = promoted(name, FLOATING, {"x": x, "grid": grid})
    common_backend(name, (x, grid))
    one_of(name, "mode", mode, ("linear", "nearest", "cubic"))
    one_of(name, "padding", padding, ("zeros", "border", "reflection"))
    corners, rank = flag(name, "align_corners", align_corners), image.ndim - 2
    if rank < 1 or points.ndim < 2 or (points.shape[0], points.shape[-1]) != (image.shape[0], rank):
        rule = "need x (batch, channels, *space) and grid (batch, *points, len(space))"
        raise misfit(name, rule, x=x, grid=grid)
    if 0 in image.shape[2:]:
        raise misfit(name, "x has nothing to read, as a spatial axis is empty", x=x)
    batch, *shape, _ = points.shape
    points = reshaped(widened(points), (batch, math.prod(shape), rank))
    y = _grid_sample(widened(image), points, mode, padding, corners)
    return reshaped(narrowed(y, image), (batch, image.shape[1], *shape))
