"""Elementwise activations. A route's array has at least one axis."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from portarr.dispatch.arrays import dtype_of, namespace
from portarr.dispatch.backend import A, Array
from portarr.dispatch.batches import leading
from portarr.dispatch.dtypes import FLOATING
from portarr.dispatch.interpreter import type_of
from portarr.dispatch.op import Op, checks_for
from portarr.ops.operands import REAL, checked_dtype, flag, narrowed, reshaped, widened

# Hendrycks and Gimpel's approximation, with 0.5 * (1 + tanh(z)) written as sigmoid(2 * z).
TANH_SCALE, TANH_CUBIC = 2 * math.sqrt(2 / math.pi), 0.044715
TAIL_SCALE = 3.5
GELU_BOUND = 40.0
"""Beyond this size `gelu` is `x` or 0, and the powers in its formulas would at last overflow."""


def polynomial(coefficients: Sequence[float], x: Array) -> Array:
    """The value at `x` of the polynomial with these coefficients, highest first."""
    return functools.reduce(lambda total, coefficient: total * x + coefficient, coefficients)


@functools.cache
def tail_polynomial(dtype: str) -> tuple[float, ...]:
    """The coefficients, highest first, of a `p` that gives the normal distribution's tail.

    For `a >= 0` and `t = s / (s + a)`, where `s` is `TAIL_SCALE`, the tail beyond `a` is
    `exp(-a * a / 2) * t * p(t - 0.5)` to the precision of `dtype`. The array API has no `erf`.
    """

    def exact(centred: float) -> float:
        a = TAIL_SCALE / (centred + 0.5) - TAIL_SCALE
        return math.erfc(a / math.sqrt(2)) / 2 * math.exp(a * a / 2) / (centred + 0.5)

    degree, reach = (22, 12) if dtype == "float64" else (5, 5)
    domain = (TAIL_SCALE / (TAIL_SCALE + reach) - 0.5, 0.5)
    fit = np.polynomial.Chebyshev.interpolate(np.vectorize(exact), degree, domain)
    return tuple(fit.convert(kind=np.polynomial.Polynomial).coef[::-1].tolist())


def _bounded(x: Array) -> Array:
    xp = namespace(x)
    return xp.where(x > GELU_BOUND, GELU_BOUND, xp.where(x < -GELU_BOUND, -GELU_BOUND, x))


def gelu_within_bounds(gelu: Callable[[Array], Array], x: Array) -> Array:
    """A library's `gelu`, kept from the large values at which it or its gradient is NaN."""
    wide = widened(x)
    return narrowed(namespace(x).where(wide > GELU_BOUND, wide, gelu(_bounded(wide))), x)


def _gate(x: Array, approximate: bool) -> tuple[Array, Callable[[], Array]]:
    """`gelu(x) / x`, and a function that gives `x` times its derivative, for a bounded `x`."""
    xp = namespace(x)
    square = x * x
    if approximate:
        gate = 0.5 + 0.5 * xp.tanh(x * (square * TANH_CUBIC + 1) * (TANH_SCALE / 2))
        return gate, lambda: x * gate * (1 - gate) * (square * (3 * TANH_CUBIC) + 1) * TANH_SCALE
    t = TAIL_SCALE / (TAIL_SCALE + xp.where(x < 0, -x, x))  # abs has no slope at 0
    centred, bell = t - 0.5, xp.exp(square * -0.5)
    tail = polynomial(tail_polynomial(dtype_of(x)), centred) * t * bell
    return xp.where(x < 0, tail, 1 - tail), lambda: x * bell * (2 * math.pi) ** -0.5


def _with_an_axis(operation: Callable[..., Array], x: Array, *rest: Any) -> Array:
    # NumPy's arithmetic on a 0-d array gives a scalar, which is no array.
    return operation(x, *rest) if x.ndim else reshaped(operation(reshaped(x, (1,)), *rest), ())


@Op
def _gelu(x: Array, approximate: bool) -> Array:
    return gelu_within_bounds(lambda near: near * _gate(near, approximate)[0], x)


@Op
def gelu_grad(dy: Array, x: Array, approximate: bool) -> Array:
    """The gradient of `gelu` with respect to `x`."""
    gate, slope = _gate(_bounded(widened(x)), approximate)
    return narrowed(widened(dy) * (gate + slope()), x)


_gelu.result_types = lambda x, approximate: type_of(x)
gelu_grad.result_types = lambda dy, x, approximate: type_of(x)


@_gelu.gradient
def _gelu_rule(dy: Array, y: Array, x: Array, approximate: bool) -> tuple[Array]:
    return (gelu_grad(dy, x, approximate),)


@checks_for(_gelu)
def gelu(x: A, approximate: bool = False) -> A:
    """`x` times the normal distribution function of `x`, or its tanh approximation.

    >>> gelu(np.array([-1.0, 0.0, 1.0])).round(4)
    array([-0.1587,  0.    ,  0.8413])
    """
    checked_dtype("gelu", "x", x, FLOATING)
    return _with_an_axis(_gelu, x, flag("gelu", "approximate", approximate))


@Op
def _relu(x: Array) -> Array:
    xp = namespace(x)
    return xp.where(x <= 0, xp.zeros_like(x), x)  # maximum would have a slope of 0.5 at 0


@Op
def relu_grad(dy: Array, y: Array) -> Array:
    """The gradient of `relu` with respect to its input, from its result `y`."""
    xp = namespace(y)
    return xp.where(y <= 0, xp.zeros_like(dy), dy)


@_relu.gradient
def _relu_rule(dy: Array, y: Array, x: Array) -> tuple[Array]:
    return (relu_grad(dy, y),)


@checks_for(_relu)
def relu(x: A) -> A:
    """The larger of `x` and 0. NaN stays NaN, and the gradient at 0 is 0.

    >>> relu(np.array([-1.0, 2.0]))
    array([0., 2.])
    """
    checked_dtype("relu", "x", x, REAL)
    return _with_an_axis(_relu, x)


for _operation in (_gelu, gelu_grad, _relu, relu_grad):
    _operation.batch = leading(_operation)
