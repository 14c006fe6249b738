"""Convolution on MLX, which keeps the channels of both `x` and `w` last."""

from typing import Any

import mlx.core as mx

import portarr as pa
from portarr.plugin import HALF, Array, Window, dtype_of, route
from portarr_ext.mlx.operands import declines_empty
from portarr_ext.padding import shared_out


def _declines(x: Array, w: Array, bias: Array | None, window: Window, groups: int) -> str | None:
    if dtype_of(x) not in (*HALF, "float32"):
        return "MLX convolves neither integers nor float64"
    if groups > 1 and x.ndim == 5:
        return "MLX has no groups in three dimensions"
    return declines_empty(x, w)


@route(pa.conv, "mlx", declines=_declines)
def conv(x: Array, w: Array, bias: Array | None, window: Window, groups: int) -> Array:
    planes = x if window.channels_last else mx.moveaxis(x, 1, -1)
    # Metal is told only the leading padding. Where that is 0, its depthwise kernel for one axis
    # checks no bounds (conv_1D_gpu in mlx/backend/metal/conv.cpp).
    first, padding = shared_out(window)
    y = mx.conv_general(
        mx.pad(planes, [(0, 0), *first, (0, 0)]) if any(map(any, first)) else planes,
        mx.moveaxis(w, 1, -1),
        window.stride,
        [both for both, _ in padding],
        window.dilation,
        groups=groups,
    )
    if bias is not None:
        y = y + bias
    return y if window.channels_last else mx.moveaxis(y, -1, 1)


def _declines_grad(dy: Array, x: Array, w: Array, window: Window, groups: int, _: Any) -> Any:
    return _declines(x, w, None, window, groups)


@route(pa.conv_grad, "mlx", declines=_declines_grad)
def conv_grad(
    dy: Array, x: Array, w: Array, window: Window, groups: int, needs: tuple[bool, bool]
) -> tuple[Array, Array]:
    dy, *wide = (a.astype(mx.float32) for a in (dy, x, w))
    dx, dw = mx.vjp(lambda x, w: conv(x, w, None, window, groups), wide, [dy])[1]
    return dx.astype(x.dtype), dw.astype(w.dtype)
