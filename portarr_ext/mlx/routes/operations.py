"""`rms_norm`, `logsumexp` and `scatter` on MLX. Its own `erf` has few digits near 0."""

import mlx.core as mx

import portarr as pa
from portarr.ops.scatter import COMBINE, along
from portarr.plugin import Array, operation_of, route
from portarr_ext.mlx.arrays import on_gpu
from portarr_ext.mlx.operands import (
    declines_float64_or_empty,
    has_long_sums,
    normalised,
    where,
    widened,
)


@route(pa.rms_norm, "mlx", declines=declines_float64_or_empty)
def rms_norm(x: Array, weight: Array, eps: float) -> Array:
    if has_long_sums(x):
        return operation_of(pa.rms_norm).generic(x, weight, eps)
    return normalised(mx.fast.rms_norm(widened(x), widened(weight), eps), x)


@route(pa.logsumexp, "mlx", declines=declines_float64_or_empty)
def logsumexp(x: Array, axis: int) -> Array:
    """The generic body. MLX's own gradient is NaN for a row that holds an infinity."""
    return operation_of(pa.logsumexp).generic(x, axis)


def _declines(x: Array, index: Array, values: Array, axis: int, reduce: str, _: bool) -> str | None:
    if not on_gpu():
        return None
    if x.itemsize == 8:
        return "Metal cannot scatter 64 bits"
    return None if reduce == "set" else "Metal's atomic operations do not repeat, or keep NaN"


@route(pa.scatter, "mlx", declines=_declines)
def scatter(x: Array, index: Array, values: Array, axis: int, reduce: str, spare: bool) -> Array:
    index = mx.stop_gradient(index)
    key = (*(slice(None),) * axis, index)
    if reduce != "set":
        y = getattr(widened(x).at[key], COMBINE[reduce])(widened(values))
        if reduce != "sum" and mx.issubdtype(x.dtype, mx.floating):  # MLX's comparisons drop NaN
            nans = mx.isnan(x).astype(mx.int32).at[key].add(mx.isnan(values).astype(mx.int32))
            y = mx.where(nans > 0, mx.nan, y)
        return y.astype(x.dtype)
    if index.size > 1:  # repeated indices all get the last one's values, so that any may win
        turns = mx.arange(index.size)
        last = mx.stop_gradient(mx.zeros(x.shape[axis], mx.int32).at[index].maximum(turns)[index])
        picked = mx.stop_gradient(mx.take(values, last, axis))
        values = where(along(last == turns, x, axis), values, picked)
    y = mx.array(x)  # MLX reuses the memory of x by itself, once nothing else holds it
    y[key] = values
    return y
