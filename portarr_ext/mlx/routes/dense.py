"""Products and network operations on MLX."""

import math
from typing import Any

import mlx.core as mx

import portarr as pa
from portarr.dispatch.known_routes import by_signature
from portarr.ops.activations import TANH_CUBIC, TANH_SCALE, gelu_within_bounds
from portarr.ops.attention import SCORES, with_one_mask
from portarr.ops.cross_entropy import reduced
from portarr.plugin import HALF, Array, dtype_of, operation_of, route
from portarr_ext.mlx.arrays import on_gpu
from portarr_ext.mlx.operands import (
    declines_empty,
    declines_float64_or_empty,
    has_long_sums,
    in_range,
    normalised,
    where,
    widened,
)


@by_signature
def _no_product(a: Array, *rest: Any) -> str | None:
    if not mx.issubdtype(a.dtype, mx.inexact):
        return "MLX has no integer product"
    return declines_empty(a, *rest)


@route(pa.matmul, "mlx", declines=_no_product)
def matmul(a: Array, b: Array) -> Array:
    return a @ b


@route(pa.batched_matmul, "mlx", declines=_no_product)
def batched_matmul(a: Array, b: Array, c: Array, alpha: Any, beta: Any, out: Array) -> Array:
    if c is None and alpha == 1:
        return a @ b
    if c is not None and alpha != 0 and a.dtype != mx.complex64 and a.dtype != mx.float64:
        return mx.addmm(widened(c), widened(a), widened(b), alpha, beta).astype(a.dtype)
    return operation_of(pa.batched_matmul).generic(a, b, c, alpha, beta, None)


@route(pa.linear, "mlx", declines=_no_product)
def linear(x: Array, w: Array, bias: Array) -> Array:
    return x @ w.T if bias is None else mx.addmm(bias, x, w.T)


@route(pa.relu, "mlx")
def relu(x: Array) -> Array:
    return where(x <= 0, 0, x)


@route(pa.gelu, "mlx")
def gelu(x: Array, approximate: bool) -> Array:
    def formula(x: Array) -> Array:
        if approximate:
            return x * mx.sigmoid(x * (x * x * TANH_CUBIC + 1) * TANH_SCALE)
        return x * (1 + mx.erf(x * math.sqrt(0.5))) / 2

    return gelu_within_bounds(formula, x)


@route(pa.softmax, "mlx", declines=declines_empty)
def softmax(x: Array, axis: int) -> Array:
    if has_long_sums(x, axis):
        return operation_of(pa.softmax).generic(x, axis)
    return mx.softmax(widened(x), axis).astype(x.dtype)


def _log_softmax(x: Array, axis: int) -> Array:
    if has_long_sums(x, axis):
        return operation_of(pa.log_softmax).generic(widened(x), axis)
    # Without the shift, the subtraction would lose the digits that a large x takes up.
    shifted = widened(x) - mx.stop_gradient(mx.max(x, axis, keepdims=True))
    return shifted - mx.logsumexp(shifted, axis, keepdims=True)


@route(pa.log_softmax, "mlx", declines=declines_empty)
def log_softmax(x: Array, axis: int) -> Array:
    return _log_softmax(x, axis).astype(x.dtype)


@route(pa.layer_norm, "mlx", declines=declines_float64_or_empty)
def layer_norm(x: Array, weight: Array, bias: Array, eps: float) -> Array:
    if has_long_sums(x):
        return operation_of(pa.layer_norm).generic(x, weight, bias, eps)
    return normalised(mx.fast.layer_norm(widened(x), widened(weight), widened(bias), eps), x)


@mx.custom_function
def _half_rows(table: Array, ids: Array) -> Array:
    return mx.take(table, mx.stop_gradient(ids), axis=0)


@_half_rows.vjp
def _summed_in_float32(primals: Any, dy: Array, y: Array) -> tuple[Array, Array]:
    table, ids = primals
    return mx.zeros(table.shape).at[ids].add(widened(dy)).astype(table.dtype), mx.zeros_like(ids)


@route(pa.embedding, "mlx", declines=declines_empty)
def embedding(table: Array, ids: Array) -> Array:
    safe, valid = in_range(ids, table.shape[0])
    wrong = math.nan if mx.issubdtype(table.dtype, mx.inexact) else False
    rows = _half_rows(table, safe) if dtype_of(table) in HALF else mx.take(table, safe, axis=0)
    return mx.where(valid[..., None], rows, wrong)


@route(pa.cross_entropy, "mlx", declines=declines_empty)
def cross_entropy(logits: Array, target: Array, reduction: str) -> Array:
    logs = _log_softmax(logits, -1)
    if target.ndim == logits.ndim:
        losses = -mx.sum(mx.where(mx.isneginf(logs) & (target == 0), 0, logs) * target, axis=-1)
    else:
        safe, valid = in_range(target, logits.shape[-1])
        losses = mx.where(valid, -mx.take_along_axis(logs, safe[..., None], -1)[..., 0], math.nan)
    return reduced(losses, reduction).astype(logits.dtype)


def _attention_declines(q: Array, k: Array, *rest: Any) -> str | None:
    if not on_gpu() and math.prod(q.shape[:-1]) * k.shape[-2] > SCORES:
        return "on a CPU, MLX would hold the whole score matrix"
    return (
        "MLX's attention needs four axes" if q.ndim != 4 else declines_float64_or_empty(q, k, *rest)
    )


@route(pa.attention, "mlx", declines=_attention_declines)
def attention(q: Array, k: Array, v: Array, mask: Array, causal: bool, scale: float) -> Array:
    wide = [*map(widened, (q, k, v))]  # where MLX has no fused kernel, its scores would be half

    def native(mask: Any) -> Array:
        return mx.fast.scaled_dot_product_attention(*wide, scale=scale, mask=mask)

    # MLX's causal mask ends at the bottom right, and its fully masked rows are not zeros.
    if mask is None and (not causal or q.shape[-2] == k.shape[-2]):
        return native("causal" if causal else None).astype(q.dtype)
    return with_one_mask(native, wide[0], k, mask, causal).astype(q.dtype)
