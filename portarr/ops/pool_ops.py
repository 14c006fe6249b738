"""The pools as operations on checked arguments, each with its gradient rule."""

import math
from typing import Any

from portarr.dispatch.arrays import astype, dtype_of, namespace
from portarr.dispatch.backend import Array
from portarr.dispatch.batches import folding
from portarr.dispatch.interpreter import Type, type_of
from portarr.dispatch.op import op
from portarr.ops import pool_generic as generic
from portarr.ops.operands import widened
from portarr.ops.taps import matched
from portarr.ops.window import Window


@op
def max_pool(x: Array, window: Window) -> Array:
    return generic.maximum(x, window)


@op
def max_pool_grad(dy: Array, x: Array, window: Window) -> Array:
    return generic.maximum_grad(dy, x, window)


@op
def avg_pool(x: Array, window: Window, count_include_pad: bool) -> Array:
    return generic.average(x, window, count_include_pad)


@op
def avg_pool_grad(dy: Array, x: Array, window: Window, count_include_pad: bool) -> Array:
    return generic.average_grad(dy, x, window, count_include_pad)


@op
def adaptive_max_pool(x: Array, window: Window) -> Array:
    return generic.maximum(x, window)


@op
def adaptive_max_pool_grad(dy: Array, x: Array, window: Window) -> Array:
    return generic.maximum_grad(dy, x, window)


@op
def adaptive_avg_pool(x: Array, window: Window) -> Array:
    return generic.average(x, window, True)


@op
def adaptive_avg_pool_grad(dy: Array, x: Array, window: Window) -> Array:
    return generic.average_grad(dy, x, window, True)


@op
def lp_pool(x: Array, window: Window, p: float) -> Array:
    return generic.power_pool(avg_pool, max_pool, x, window, p)


@op
def lp_pool_grad(dy: Array, x: Array, window: Window, p: float) -> Array:
    return generic.power_pool_grad(avg_pool, avg_pool_grad, max_pool_grad, dy, x, window, p)


max_pool.gradient(lambda dy, y, *args: (max_pool_grad(dy, *args),))
avg_pool.gradient(lambda dy, y, *args: (avg_pool_grad(dy, *args),))
adaptive_max_pool.gradient(lambda dy, y, *args: (adaptive_max_pool_grad(dy, *args),))
adaptive_avg_pool.gradient(lambda dy, y, *args: (adaptive_avg_pool_grad(dy, *args),))
lp_pool.gradient(lambda dy, y, *args: (lp_pool_grad(dy, *args),))


def _flat(x: Array) -> Any:
    return lambda: namespace(x).zeros_like(x)


# A gradient function can be a layer too: that of a maximum unpools, that of an average upsamples.
avg_pool_grad.gradient(lambda g, dx, dy, x, *args: (avg_pool(g, *args), _flat(x)))
adaptive_avg_pool_grad.gradient(lambda g, dx, dy, x, *args: (adaptive_avg_pool(g, *args), _flat(x)))


@max_pool_grad.gradient
@adaptive_max_pool_grad.gradient
def _unpool_rule(g: Array, dx: Array, dy: Array, x: Array, window: Window) -> tuple[Any, ...]:
    return generic.at_maxima(x, window, g)[1], _flat(x)


@lp_pool_grad.gradient
def _lp_grad_rule(
    g: Array, dx: Array, dy: Array, x: Array, window: Window, p: float
) -> tuple[Any, ...]:
    xp = namespace(x)
    if math.isinf(p):
        return _unpool_rule(g * xp.sign(x), dx, dy, xp.abs(x) if p > 0 else -xp.abs(x), window)
    wide, weights, g = widened(x), matched(dy, x), matched(g, x)
    size = float(math.prod(window.size))
    total = generic.power_sum(avg_pool, wide, window, p)
    slope = size * generic.root(total, 1 / p - 1)
    seen = avg_pool(g * wide ** (p - 1), window, True)
    bend = size * size * (1 - p) * generic.root(total, 1 / p - 2) * seen * weights
    of_x = wide ** (p - 1) * avg_pool_grad(bend, wide, window, True)
    if p != 1:
        direct = avg_pool_grad(weights * slope, wide, window, True)
        of_x = of_x + (p - 1) * g * wide ** (p - 2) * direct
    return astype(seen * slope, dtype_of(dy)), astype(of_x, dtype_of(x))


def _pooled_type(x: Array, window: Window, *rest: Any) -> Type:
    return Type(window.result_shape(tuple(x.shape)), dtype_of(x))


_operation: Any
for _operation in (max_pool, avg_pool, adaptive_max_pool, adaptive_avg_pool, lp_pool):
    _operation.batch, _operation.infer = folding(_operation), _pooled_type
for _operation in (
    *(max_pool_grad, avg_pool_grad, adaptive_max_pool_grad, adaptive_avg_pool_grad, lp_pool_grad),
):
    _operation.batch, _operation.infer = folding(_operation), lambda dy, x, *rest: type_of(x)
