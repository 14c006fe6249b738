"""Convolution in array-API terms: one matrix product for each tap, and no im2col buffer.

A route's arrays all have one dtype.
"""

import functools
import math
import operator
from collections.abc import Iterator

import numpy as np

from portarr.dispatch.arrays import astype, dtype_of, namespace
from portarr.dispatch.backend import Array
from portarr.dispatch.dtypes import INTEGER
from portarr.dispatch.op import Op
from portarr.ops.operands import widened
from portarr.ops.products import matmul
from portarr.ops.taps import pick
from portarr.ops.window import Axis, Window


def _grouped(x: Array, window: Window, groups: int) -> Array:
    """`x` as `(groups, batch, *space, channels / groups)`."""
    xp, at = namespace(x), window.channel_axis
    split = xp.reshape(x, (*x.shape[:at], groups, x.shape[at] // groups, *x.shape[at + 1 :]))
    others = [position for position in range(split.ndim) if position not in (at, at + 1)]
    return xp.permute_dims(split, (at, *others, at + 1))


def _ungrouped(y: Array, window: Window) -> Array:
    xp, space = namespace(y), range(2, y.ndim - 1)
    batch, channels = y.shape[1], y.shape[0] * y.shape[-1]
    if window.channels_last:
        y, shape = xp.permute_dims(y, (1, *space, 0, y.ndim - 1)), (batch, *y.shape[2:-1], channels)
    else:
        y, shape = xp.permute_dims(y, (1, 0, y.ndim - 1, *space)), (batch, channels, *y.shape[2:-1])
    return xp.reshape(y, shape)


def _matrices(w: Array, groups: int) -> Array:
    """`w` as `(*window, groups, out / groups, in / groups)`."""
    xp = namespace(w)
    split = xp.reshape(w, (groups, w.shape[0] // groups, *w.shape[1:]))
    return xp.permute_dims(split, (*range(3, split.ndim), 0, 1, 2))


def _rows(x: Array) -> Array:
    return namespace(x).reshape(x, (x.shape[0], math.prod(x.shape[1:-1]), x.shape[-1]))


def _taps(x: Array, axes: tuple[Axis, ...]) -> Iterator[Array]:
    """What each tap of the window sees of a grouped `x`, as rows, in row-major order."""
    if not axes:
        yield _rows(x)
        return
    axis = axes[0]
    start = np.arange(axis.out) * axis.stride - axis.before
    for k in range(axis.size):
        yield from _taps(pick(x, x.ndim - 1 - len(axes), start + k * axis.dilation), axes[1:])


def _spread(dy: Array, w: Array, axes: tuple[Axis, ...]) -> Array:
    """The transpose of the sum over taps."""
    xp = namespace(dy)
    if not axes:
        return xp.reshape(xp.matmul(_rows(dy), w), (*dy.shape[:-1], w.shape[-1]))
    axis = axes[0]

    def part(k: int) -> Array:
        o, off = np.divmod(np.arange(axis.length) + axis.before - k * axis.dilation, axis.stride)
        inner = _spread(dy, w[k, ...], axes[1:])
        return pick(inner, dy.ndim - 1 - len(axes), np.where(off, -1, o))

    return functools.reduce(operator.add, map(part, range(axis.size)))


@Op
def _conv(x: Array, w: Array, bias: Array | None, window: Window, groups: int) -> Array:
    """The sum over taps of what each sees of `x`, times its matrix of `w`, plus `bias`."""
    xp, dtype = namespace(x), dtype_of(x)
    x, w = widened(x), widened(w)
    matrices = xp.matrix_transpose(_matrices(w, groups))
    taps = zip(
        _taps(_grouped(x, window, groups), window.axes), np.ndindex(window.size), strict=True
    )
    product = matmul if dtype in INTEGER else xp.matmul  # not every device multiplies integers
    y = functools.reduce(operator.add, (product(tap, matrices[(*k, ...)]) for tap, k in taps))
    if bias is not None:
        y = y + xp.reshape(widened(bias), (groups, 1, y.shape[-1]))
    y = xp.reshape(y, (groups, x.shape[0], *window.out, y.shape[-1]))
    return astype(_ungrouped(y, window), dtype)


@Op
def _conv_grad(
    dy: Array, x: Array, w: Array, window: Window, groups: int, needs: tuple[bool, bool]
) -> tuple[Array, Array]:
    """`needs` says which of `(dx, dw)` to compute; the other may come back as None."""
    xp, dy = namespace(x), _grouped(widened(dy), window, groups)
    dx = dw = None
    if needs[0]:
        dx = _spread(dy, _matrices(widened(w), groups), window.axes)
        dx = astype(_ungrouped(dx, window), dtype_of(x))
    if needs[1]:
        columns = xp.matrix_transpose(_rows(dy))
        taps = _taps(_grouped(widened(x), window, groups), window.axes)
        dw = xp.stack([xp.matmul(columns, tap) for tap in taps], axis=-1)
        dw = astype(xp.reshape(dw, tuple(w.shape)), dtype_of(w))
    return dx, dw
