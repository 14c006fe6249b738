"""Triangular solves, Cholesky and LU on JAX."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from portarr.plugin import PRIMITIVES, Array


@PRIMITIVES["solve_triangular"].spelt("jax")
def solve_triangular(a: Array, b: Array, lower: bool, unit: bool) -> Array:
    return lax.linalg.triangular_solve(a, b, left_side=True, lower=lower, unit_diagonal=unit)


# By default JAX would read both triangles.
PRIMITIVES["cholesky"].spelt("jax")(
    jax.jit(functools.partial(lax.linalg.cholesky, symmetrize_input=False))
)


@PRIMITIVES["lu"].spelt("jax")
@jax.jit
def lu(a: Array) -> tuple[Array, Array, Array]:
    packed, _, order = lax.linalg.lu(a)
    rows, size = a.shape[-2], min(a.shape[-2:])
    p = jnp.arange(rows, dtype=order.dtype)[:, None] == order[..., None, :]
    lower = jnp.tril(packed[..., :size], -1) + jnp.eye(rows, size, dtype=a.dtype)
    return p.astype(a.dtype), lower, jnp.triu(packed[..., :size, :])
