"""Pools on JAX: `reduce_window` for even windows, and the generic bodies compiled for the rest.

JAX's own gradient of a maximum fails with dilation, and misplaces that of NaN and of -inf.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import portarr as pa
from portarr.ops.operands import widened
from portarr.ops.pool_generic import divided, lowest
from portarr.plugin import FLOATING, Array, Window, dtype_of, operation_of, route
from portarr_ext.jax.namespace import has_nan, materialise

_maximum = operation_of(pa.max_pool).generic
_average = operation_of(pa.avg_pool).generic


def _reduce(x: Array, start: Any, combine: Any, window: Window) -> Array:
    def full(values: Any, other: Any) -> tuple[Any, ...]:
        return (other, *values, other) if window.channels_last else (other, other, *values)

    padding = full([(axis.before, max(axis.reach, 0)) for axis in window.axes], (0, 0))
    size, stride, dilation = (full(v, 1) for v in (window.size, window.stride, window.dilation))
    return lax.reduce_window(
        x, np.array(start, x.dtype), combine, size, stride, padding, None, dilation
    )


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _largest(x: Array, window: Window) -> Array:
    y = _reduce(x, lowest(dtype_of(x)), lax.max, window)
    if dtype_of(x) not in FLOATING:
        return y

    def with_nans() -> Array:  # which XLA loses in a large array
        return jnp.where(jnp.isnan(_reduce(jnp.abs(x), 0, lax.add, window)), jnp.nan, y)

    return lax.cond(has_nan(x), with_nans, lambda: y)


@_largest.defjvp
def _largest_jvp(window: Window, primals: Any, tangents: Any) -> Any:
    return jax.jvp(lambda x: _maximum(x, window), (materialise(*primals),), tangents)


@route(pa.max_pool, "jax")
@route(pa.adaptive_max_pool, "jax")
@functools.partial(jax.jit, static_argnums=1)
def max_pool(x: Array, window: Window) -> Array:
    return _maximum(x, window) if window.uneven else _largest(x, window)


@route(pa.avg_pool, "jax")
@route(pa.adaptive_avg_pool, "jax")
@functools.partial(jax.jit, static_argnums=(1, 2))
def avg_pool(x: Array, window: Window, count_include_pad: bool = True) -> Array:
    if window.uneven or window.large:  # one running total would drift
        return _average(x, window, count_include_pad)
    sums = _reduce(widened(x), 0, lax.add, window)
    return divided(sums, window, count_include_pad).astype(x.dtype)
