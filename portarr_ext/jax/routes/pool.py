"""Pools on JAX: `reduce_window` for values, and the generic bodies compiled for the rest.

JAX's own gradient of a maximum fails with dilation, and misplaces that of NaN and of -inf.
"""

import functools
from typing import Any

import jax
import numpy as np
from jax import lax

import portarr as pa
from portarr.ops.pool_generic import divided, lowest, power_pool, power_pool_grad
from portarr.plugin import HALF, Array, Window, dtype_of, operation_of, route

_maximum = operation_of(pa.max_pool).generic
_average = operation_of(pa.avg_pool).generic
_maximum_grad = operation_of(pa.max_pool_grad).generic
_average_grad = operation_of(pa.avg_pool_grad).generic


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
    return _reduce(x, lowest(dtype_of(x)), lax.max, window)


@_largest.defjvp
def _largest_jvp(window: Window, primals: Any, tangents: Any) -> Any:
    return jax.jvp(lambda x: _maximum(x, window), primals, tangents)


def max_pool(x: Array, window: Window) -> Array:
    return _maximum(x, window) if window.uneven else _largest(x, window)


def avg_pool(x: Array, window: Window, count_include_pad: bool = True) -> Array:
    if window.uneven:
        return _average(x, window, count_include_pad)
    sums = _reduce(x.astype("float32") if dtype_of(x) in HALF else x, 0, lax.add, window)
    return divided(sums, window, count_include_pad).astype(x.dtype)


def lp_pool(x: Array, window: Window, p: float) -> Array:
    return power_pool(avg_pool, max_pool, x, window, p)


def max_pool_grad(dy: Array, x: Array, window: Window) -> Array:
    return _maximum_grad(dy, x, window)


def avg_pool_grad(dy: Array, x: Array, window: Window, count_include_pad: bool = True) -> Array:
    return _average_grad(dy, x, window, count_include_pad)


def lp_pool_grad(dy: Array, x: Array, window: Window, p: float) -> Array:
    return power_pool_grad(avg_pool, avg_pool_grad, max_pool_grad, dy, x, window, p)


for _forward, _backward, _run, _run_grad, _static in (
    (pa.max_pool, pa.max_pool_grad, max_pool, max_pool_grad, []),
    (pa.avg_pool, pa.avg_pool_grad, avg_pool, avg_pool_grad, ["count_include_pad"]),
    (pa.lp_pool, pa.lp_pool_grad, lp_pool, lp_pool_grad, ["p"]),
    (pa.adaptive_max_pool, pa.adaptive_max_pool_grad, max_pool, max_pool_grad, []),
    (pa.adaptive_avg_pool, pa.adaptive_avg_pool_grad, avg_pool, avg_pool_grad, []),
):
    _jit = functools.partial(jax.jit, static_argnames=["window", *_static])
    route(_forward, "jax")(_jit(_run))
    route(_backward, "jax", kind="kernel")(_jit(_run_grad))
