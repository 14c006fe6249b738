"""What MLX's routes ask of their arrays, and how they prepare them."""

from typing import Any

import mlx.core as mx

from portarr.plugin import Array

_HALF = mx.float16, mx.bfloat16


def widened(x: Array) -> Array:
    """`x`, which may be None, in float32 if it is in half precision."""
    half = x is not None and x.itemsize == 2 and x.dtype in _HALF  # dtypes are slow to compare
    return x.astype(mx.float32) if half else x


def in_range(ids: Array, count: int) -> tuple[Array, Array]:
    """Ids that are safe to use, and which were. A traced id has had no check, and MLX has none."""
    safe = mx.stop_gradient(mx.clip(ids, 0, count - 1))
    return safe, safe == ids


def declines_empty(*args: Any) -> str | None:
    if any(isinstance(x, mx.array) and x.size == 0 for x in args):
        return "MLX needs arrays that are not empty"
    return None


def declines_float64_or_empty(x: Array, *rest: Any) -> str | None:
    return "MLX's own rounds to float32" if x.dtype == mx.float64 else declines_empty(x, *rest)
