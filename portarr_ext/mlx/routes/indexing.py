"""Writes to slices, and the gradient of a lookup, on MLX."""

import mlx.core as mx

from portarr.plugin import Array, embedding_grad, route
from portarr.primitives import shapes
from portarr_ext.mlx.arrays import on_gpu
from portarr_ext.mlx.operands import in_range, widened


@shapes.replace.spelt("mlx")
def replace(x: Array, values: Array, spans: shapes.Spans) -> Array:
    y = mx.array(x)
    if all(spans):
        # A write may be a scatter, which Metal refuses for 64 bits (`scatter` in mlx/ops.cpp).
        with mx.stream(mx.cpu if x.itemsize == 8 else mx.default_device()):
            y[shapes.key_of(spans)[:-1]] = values
    return y


def _declines(dy: Array, ids: Array, count: int) -> str | None:
    if on_gpu():
        return "Metal's atomic sums would round differently from run to run"
    return None if dy.size and count else "MLX needs arrays that are not empty"


@route(embedding_grad, "mlx", declines=_declines)
def summed_by_id(dy: Array, ids: Array, count: int) -> Array:
    safe, valid = in_range(ids, count)
    rows = mx.where(valid[..., None], widened(dy), 0)
    return mx.zeros((count, dy.shape[-1]), rows.dtype).at[safe].add(rows).astype(dy.dtype)
