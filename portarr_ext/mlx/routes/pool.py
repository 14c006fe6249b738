"""Pools on MLX, which has none below `mlx.nn`: strided slices of a padded array, axis by axis.

`mx.max` and `mx.maximum` would share a gradient among equal maxima, and send none to NaN.
"""

import functools
from collections.abc import Callable
from typing import Any

import mlx.core as mx

from portarr.ops import pool_generic
from portarr.ops.pool_generic import divided, lowest
from portarr.plugin import Array, Axis, Window, dtype_of, route
from portarr_ext import pools
from portarr_ext.mlx.operands import declines_empty, where, widened


def _taps(x: Array, position: int, axis: Axis, fill: float) -> list[Array]:
    if axis.before or axis.reach > 0:
        widths = [(0, 0)] * x.ndim
        widths[position] = (axis.before, max(axis.reach, 0))
        x = mx.pad(x, widths, constant_values=mx.array(fill, x.dtype))
    front, last = (slice(None),) * position, (axis.out - 1) * axis.stride
    starts = range(0, axis.span, axis.dilation)
    return [x[(*front, slice(k, k + last + 1, axis.stride))] for k in starts]


def max_pool(x: Array, window: Window) -> Array:
    if window.large:
        return pool_generic.max_pool.generic(x, window)
    y = widened(x)
    for position, axis in reversed(window.placed()):
        y, *taps = _taps(y, position, axis, lowest(dtype_of(y)))
        for k, tap in enumerate(taps):
            better = (tap > y) | mx.isnan(tap)
            if k * axis.dilation < axis.before:  # padding gives way even to -inf
                start = mx.arange(axis.out) * axis.stride + k * axis.dilation
                better = better | (start < axis.before).reshape(-1, *[1] * (x.ndim - 1 - position))
            y = where(better, tap, y)
    return y.astype(x.dtype)


def avg_pool(x: Array, window: Window, count_include_pad: bool = True) -> Array:
    if window.large:
        return pool_generic.avg_pool.generic(x, window, count_include_pad)
    y = widened(x)
    for position, axis in window.placed():
        if axis.size == axis.length and not (axis.before or axis.after):
            y = y.sum(position, keepdims=True)
        else:
            y = functools.reduce(mx.add, _taps(y, position, axis, 0))
    return divided(y, window, count_include_pad).astype(x.dtype)


def _pull(pool: Callable[..., Array], dy: Array, x: Array, *args: Any) -> Array:
    wide = widened(x)
    return mx.vjp(lambda x: pool(x, *args), [wide], [dy.astype(wide.dtype)])[1][0].astype(x.dtype)


def max_pool_grad(dy: Array, x: Array, window: Window) -> Array:
    return _pull(max_pool, dy, x, window)


def avg_pool_grad(dy: Array, x: Array, window: Window, count_include_pad: bool = True) -> Array:
    return _pull(avg_pool, dy, x, window, count_include_pad)


def _declines(x: Array, window: Window) -> str | None:
    return "slices cannot follow windows of several sizes" if window.uneven else declines_empty(x)


for _function, _run, _unless in pools.routes(
    max_pool, avg_pool, max_pool_grad, avg_pool_grad, _declines
):
    route(_function, "mlx", declines=_unless)(_run)
