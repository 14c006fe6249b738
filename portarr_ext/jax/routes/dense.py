"""Products and network operations on JAX. Each is jitted, so that an eager call is one launch."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import portarr as pa
from portarr.ops.activations import gelu_within_bounds
from portarr.ops.attention import SCORES
from portarr.ops.operands import widened
from portarr.plugin import Array, operation_of, route
from portarr_ext.jax.namespace import precision


def _accumulator(x: Array) -> Any:
    return np.dtype(np.float32) if x.dtype in (jnp.float16, jnp.bfloat16) else x.dtype


def _product(a: Array, b: Array) -> Array:
    return jnp.matmul(a, b, precision=precision(), preferred_element_type=_accumulator(a))


@route(pa.matmul, "jax")
@jax.jit
def matmul(a: Array, b: Array) -> Array:
    return _product(a, b).astype(a.dtype)


@jax.jit
def _scaled(a: Array, b: Array, c: Array, alpha: Array, beta: Array) -> Array:
    y = _product(a, b)
    y = y if alpha is None else y * alpha
    return (y if c is None else y + c * beta).astype(a.dtype)


@route(pa.batched_matmul, "jax")
def batched_matmul(a: Array, b: Array, c: Array, alpha: Any, beta: Any, out: None) -> Array:
    scalar = _accumulator(a).type
    return _scaled(
        a, b, c, None if alpha == 1 else scalar(alpha), None if c is None else scalar(beta)
    )


@route(pa.linear, "jax")
@jax.jit
def linear(x: Array, w: Array, bias: Array) -> Array:
    y = _product(x, w.T)
    return (y if bias is None else y + bias).astype(x.dtype)


@route(pa.gelu, "jax")
@functools.partial(jax.jit, static_argnums=1)
def gelu(x: Array, approximate: bool) -> Array:
    if approximate:  # JAX's own has a NaN gradient where the cube overflows
        return operation_of(pa.gelu).generic(x, True)
    return gelu_within_bounds(lambda x: jax.nn.gelu(x, approximate=False), x)


@route(pa.softmax, "jax")
@functools.partial(jax.jit, static_argnums=1)
def softmax(x: Array, axis: int) -> Array:
    return jax.nn.softmax(widened(x), axis).astype(x.dtype)


@route(pa.log_softmax, "jax")
@functools.partial(jax.jit, static_argnums=1)
def log_softmax(x: Array, axis: int) -> Array:
    return jax.nn.log_softmax(widened(x), axis).astype(x.dtype)


def _no_rows(table: Array, ids: Array) -> str | None:
    return None if table.shape[0] else "JAX cannot index an empty axis"


@route(pa.embedding, "jax", declines=_no_rows)
@jax.jit
def embedding(table: Array, ids: Array) -> Array:
    # Along explicit mesh axes, JAX must be told how the rows are to be sharded.
    rows, picks = jax.typeof(table).sharding, jax.typeof(ids).sharding
    layout = None
    if any(picks.spec):
        layout = picks.update(spec=jax.P(*picks.spec, None))
    elif rows.spec[0]:
        layout = rows.update(spec=jax.P(*picks.spec, rows.spec[1]))
    # Widened for the gradient's sum; XLA converts only the rows that it picks. A traced id has had
    # no check. It gives NaN, where plain indexing would clamp or wrap it.
    picked = (
        widened(table).at[ids].get(mode="fill", wrap_negative_indices=False, out_sharding=layout)
    )
    return picked.astype(table.dtype)


@route(pa.attention, "jax", kind="kernel")
@functools.partial(jax.jit, static_argnums=4)
def attention(q: Array, k: Array, v: Array, mask: Array, causal: bool, scale: float) -> Array:
    """The generic body, since JAX's own gives no zeros for a fully masked row."""
    generic = operation_of(pa.attention).generic
    length, per_query = q.shape[-2], math.prod(q.shape[:-2]) * k.shape[-2]

    def one(i: Array) -> Array:
        row = mask if mask is None or mask.shape[-2] == 1 else mask[..., i, None, :]
        if causal:
            seen = jnp.arange(k.shape[-2])[None, :] <= i
            hidden = False if row is None or row.dtype == bool else -math.inf
            row = seen if row is None else jnp.where(seen, row, hidden)
        return generic(q[..., i, None, :], k, v, row, False, scale)[..., 0, :]

    with jax.default_matmul_precision(precision()):
        if length * per_query <= SCORES:
            return generic(q, k, v, mask, causal, scale)
        # XLA would run the generic body's blocks side by side, and keep them all for gradients.
        step = max(32, SCORES // per_query)
        rows = jax.lax.map(jax.checkpoint(one), jnp.arange(length), batch_size=step)
        return jnp.moveaxis(rows, 0, -2)
