"""Writes to slices, and the gradient of a lookup, on JAX."""

import jax.numpy as jnp

from portarr.plugin import Array, embedding_grad, route
from portarr.primitives import shapes


@shapes.replace.spelt("jax")
def replace(x: Array, values: Array, spans: shapes.Spans) -> Array:
    return x.at[shapes.key_of(spans)].set(values)


@route(embedding_grad, "jax")
def summed_by_id(dy: Array, ids: Array, count: int) -> Array:
    table = jnp.zeros((count, dy.shape[-1]), jnp.promote_types(dy.dtype, jnp.float32))
    ids = jnp.where(ids < 0, count, ids)  # a traced id has had no check
    return table.at[ids].add(dy.astype(table.dtype), mode="drop").astype(dy.dtype)
