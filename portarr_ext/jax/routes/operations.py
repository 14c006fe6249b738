"""Normalisation, pools, `scatter`, `top_k` and the like on JAX. Each is one launch of a jit.

JAX's own gradient of a pool's maximum fails with dilation, and misplaces that of NaN and of -inf.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

import portarr as pa
from portarr.ops.channels import channel_affine, channel_moments, channel_sums
from portarr.ops.operands import widened
from portarr.plugin import Array, Window, operation_of, route
from portarr_ext.jax.namespace import materialise


def _jit_generic(function: Callable[..., Any], *static: int) -> None:
    """Route an operation to its generic body, jitted with the arguments at `static` fixed."""
    generic = operation_of(function).generic

    def compiled(*args: Any) -> Any:
        return generic(*args)

    route(function, "jax", kind="kernel")(jax.jit(compiled, static_argnums=static))


_jit_generic(pa.relu)  # JAX's own would pass no gradient back through a NaN
_jit_generic(pa.layer_norm)
_jit_generic(pa.rms_norm)
_jit_generic(pa.group_norm, 1, 5)
_jit_generic(pa.batch_norm, 6)
_jit_generic(pa.batch_norm_train, 7)
_jit_generic(pa.logsumexp, 1)
_jit_generic(pa.cross_entropy, 2)
_jit_generic(pa.avg_pool, 1, 2)
_jit_generic(pa.adaptive_avg_pool, 1)
_jit_generic(pa.max_pool_grad, 2)
_jit_generic(pa.avg_pool_grad, 2, 3)
_jit_generic(pa.adaptive_max_pool_grad, 2)
_jit_generic(pa.adaptive_avg_pool_grad, 2)
_jit_generic(pa.lp_pool, 1, 2)
_jit_generic(pa.lp_pool_grad, 2, 3)
_jit_generic(pa.resize, 1)
_jit_generic(pa.pad, 1, 2, 3)
_jit_generic(channel_moments, 1)
_jit_generic(channel_affine, 4)
_jit_generic(channel_sums, 3)


# A gradient finds the winners by comparing, so each comparison must see one rounding of `x`.
_rounded_once = jax.custom_jvp(lambda x: x)
_rounded_once.defjvp(lambda xs, dxs: (materialise(*xs), *dxs))


@route(pa.max_pool, "jax", kind="kernel")
@route(pa.adaptive_max_pool, "jax", kind="kernel")
@functools.partial(jax.jit, static_argnums=1)
def max_pool(x: Array, window: Window) -> Array:
    return operation_of(pa.max_pool).generic(_rounded_once(x), window)


@route(pa.erf, "jax")
@jax.jit
def erf(x: Array) -> Array:
    return jax.lax.erf(widened(x)).astype(x.dtype)


def _scattered(x: Array, index: Array, values: Array, axis: int, reduce: str) -> Array:
    before, count = (slice(None),) * axis, x.shape[axis]
    if reduce != "set":
        at = widened(x).at[*before, index]
        return getattr(at, "add" if reduce == "sum" else reduce)(widened(values)).astype(x.dtype)
    if len(index) > 1:  # XLA lets any of repeated indices win, so all but the last go past the end
        turns = jnp.arange(len(index), dtype=index.dtype)
        last = jnp.zeros(count, index.dtype).at[index].max(turns)
        index = jnp.where(last[index] == turns, index, count + turns)
    return x.at[*before, index].set(values, mode="drop", unique_indices=True)


_keeping = jax.jit(_scattered, static_argnums=(3, 4))
_donating = jax.jit(_scattered, static_argnums=(3, 4), donate_argnums=0)


def _unordered(
    x: Array, index: Array, values: Array, axis: int, reduce: str, _: bool
) -> str | None:
    if reduce == "sum" and jnp.issubdtype(x.dtype, jnp.inexact) and jax.default_backend() == "gpu":
        return "a GPU's atomic sums would round differently from run to run"
    return None


@route(pa.scatter, "jax", declines=_unordered)
def scatter(x: Array, index: Array, values: Array, axis: int, reduce: str, spare: bool) -> Array:
    traced = any(isinstance(a, jax.core.Tracer) for a in (x, index, values))
    donate = spare and not traced and x is not values and x is not index
    return (_donating if donate else _keeping)(x, index, values, axis, reduce)


@route(pa.top_k, "jax")
@functools.partial(jax.jit, static_argnums=1)
def top_k(x: Array, k: int) -> Array:
    if jnp.issubdtype(x.dtype, jnp.floating):  # XLA orders zeros and NaNs by their signs
        x = jnp.where(x == 0, 0, jnp.where(jnp.isnan(x), jnp.nan, jax.lax.stop_gradient(x)))
    return jax.lax.top_k(x, k)[1].astype(int)
