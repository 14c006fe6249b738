"""What MLX's routes ask of their arrays, and how they prepare them."""

from typing import Any

import mlx.core as mx

from portarr import namespace
from portarr.dispatch.backend import LONG_SUM
from portarr.plugin import Array
from portarr_ext.mlx.arrays import on_gpu

_HALF = mx.float16, mx.bfloat16


def widened(x: Array) -> Array:
    """`x`, which may be None, in float32 if it is in half precision."""
    half = x is not None and x.itemsize == 2 and x.dtype in _HALF  # dtypes are slow to compare
    return x.astype(mx.float32) if half else x


def in_range(ids: Array, count: int) -> tuple[Array, Array]:
    """The ids clipped to the range, and which were in it. Nothing else checks a traced id."""
    safe = mx.stop_gradient(mx.clip(ids, 0, count - 1))
    return safe, safe == ids


def declines_empty(*args: Any) -> str | None:
    if any(isinstance(x, mx.array) and x.size == 0 for x in args):
        return "MLX needs arrays that are not empty"
    return None


def declines_float64_or_empty(x: Array, *rest: Any) -> str | None:
    return "MLX's own rounds to float32" if x.dtype == mx.float64 else declines_empty(x, *rest)


def where(condition: Array, a: Any, b: Any) -> Array:
    """`mx.where`, whose own gradient would take an infinity to the side not chosen, as NaN."""
    return namespace(condition).where(condition, a, b)


def has_long_sums(x: Array, axis: int = -1) -> bool:
    """Whether MLX's own kernels would add along this axis in one running total that drifts."""
    return x.shape[axis] > LONG_SUM and not on_gpu()


def normalised(y: Array, x: Array) -> Array:
    """`y`, which MLX made by normalising the rows of `x`, with NaN if that overflowed."""
    squares = mx.stop_gradient(mx.sum(mx.square(widened(x)), axis=-1, keepdims=True))
    return mx.where(mx.isinf(squares), mx.nan, y).astype(x.dtype)
