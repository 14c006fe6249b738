"""Pools on MLX, which has none below `mlx.nn`: the generic bodies, and MLX's gradients of them.

`mx.max` and `mx.maximum` would share a gradient among equal maxima, and send none to NaN.
"""

from collections.abc import Callable
from typing import Any

import mlx.core as mx

from portarr.plugin import Array, Window, operation_of, route
from portarr_ext.mlx.operands import declines_empty, widened
from portarr_ext.pools import GRADIENTS


def _register(function: Callable[..., Any], gradient: Callable[..., Any]) -> None:
    @route(function, "mlx", kind="kernel")
    def pool(*args: Any) -> Array:
        return operation_of(function).generic(*args)

    def declines(dy: Array, x: Array, window: Window, *options: bool) -> str | None:
        if window.uneven:
            return "slices cannot follow windows of several sizes"
        return declines_empty(x)

    @route(gradient, "mlx", declines=declines)
    def pool_grad(dy: Array, x: Array, *args: Any) -> Array:
        wide = widened(x)
        _, (dx,) = mx.vjp(lambda x: pool(x, *args), [wide], [dy.astype(wide.dtype)])
        return dx.astype(x.dtype)


for _function, _gradient in GRADIENTS.items():
    _register(_function, _gradient)
