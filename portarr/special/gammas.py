"""The gamma function, its logarithm, and the derivatives of that."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from portarr.dispatch.backend import A, Array
from portarr.dispatch.namespace import SPECIAL
from portarr.dispatch.protocol import Namespace
from portarr.errors import ArgumentError
from portarr.ops.activations import polynomial
from portarr.primitives.elementwise import add, subtract
from portarr.special.coefficients import DIGAMMA, DIGAMMA_FAR, LOG_GAMMA, STIRLING, STIRLING_FAR
from portarr.special.function import (
    Real,
    Special,
    formula,
    listed,
    public,
    set_slopes,
    taking_any_reals,
)
from portarr.special.pieces import (
    at_most,
    by_dtype,
    exp_of_sum,
    fitted,
    on_grid,
    pi_cotangent,
    sine_over_pi,
)

FAR = 8.0
"""From here on, series in `1 / x` serve."""
LOG_ROOT_TWO_PI = 0.9189385332046728
_LOG_ROOT_PARTS = 235 / 256, 0.0009697832046727417  # a short part of that, and the rest
_LOG_2 = 0.693359375, -2.1219444005469057e-4  # a short part, and the rest
_DIGAMMA_ZERO = 1.4616321325302124, 1.2438149938918909e-08  # a float32, and the rest
_BERNOULLI = 1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510


def stirling_remainder(x: Array) -> Array:
    """`gammaln(x) - ((x - 1/2) log(x) - x + log(2 pi) / 2)`, for `x` of at least 1."""
    r = 1 / x
    return r * fitted(STIRLING, r)


def digamma_less_log(x: Array) -> Array:
    """`digamma(x) - log(x)`, for `x` of at least `FAR`."""
    r = 1 / x
    return r * (-0.5 - r * fitted(DIGAMMA_FAR, r * r))


@formula
def gammaln(xp: Namespace[Array], x: Real) -> Real:
    """The logarithm of the size of `gamma(x)`.

    >>> gammaln(np.array([1.0, 0.5, 1000.0])).round(4).tolist()
    [0.0, 0.5724, 5905.2204]
    """
    size = xp.abs(x)
    small, reflected = size < 0.5, x <= -0.5
    z = xp.where(small, x + 1, size)
    zeros = xp.where(small, x, size - 2) * (xp.where(small, x, size) - 1)
    near = zeros / (1 + (0.5 * z + fitted(LOG_GAMMA, z)))
    r = 1 / size
    rest = (LOG_ROOT_TWO_PI - 0.5) + r * fitted(STIRLING_FAR, r * r)
    y = xp.where(size < FAR, near, (size - 0.5) * (xp.log(size) - 1) + rest)
    poles = xp.where(reflected, size * xp.abs(sine_over_pi(xp, x)), xp.where(small, size, 1.0))
    y = xp.where(reflected, -y, y) - xp.log(poles)
    y = xp.where(poles == 0, math.inf, xp.where(x == 1, 0.0, y))  # and not -0
    return xp.where(size == math.inf, x, y)


def _log_in_two_parts(xp: Namespace[Array], x: Array, short: Array) -> tuple[Array, Array]:
    """`log(x)` from 1 to 200, as a number of few digits and the rest. `short` is `x` on a grid."""
    power, count = xp.ones(()), xp.zeros(())
    for bits in (4, 2, 1):
        beyond = x > power * 2 ** (bits - 0.5)
        power = xp.where(beyond, power * 2.0**bits, power)
        count = xp.where(beyond, count + bits, count)
    # log(x / power) is 2 atanh(s).
    r = 1 / (x + power)
    high = on_grid(xp, (x - power) * r, by_dtype(x, 10, 20))
    low = (((short - power) - high * (short + power)) + (x - short) * (1 - high)) * r
    s = high + low
    series = [2 / (2 * k + 1) for k in range(by_dtype(x, 5, 12), 0, -1)]
    rest = (count * _LOG_2[1] + 2 * low) + s * (s * s) * polynomial(series, s * s)
    return count * _LOG_2[0] + 2 * high, rest


@formula
def gamma(xp: Namespace[Array], x: Real) -> Real:
    """The gamma function, which is `(x - 1)!` at the positive integers and NaN at the negative.

    >>> gamma(np.array([5.0, 0.0, -1.0]))
    array([24., inf, nan])
    """
    # Stirling's formula. Its exponent is in the hundreds, and so is computed in two parts.
    size = at_most(xp, xp.abs(x), by_dtype(x, 50.0, 200.0))
    small = size < 1
    z = xp.where(small, size + 1, size)
    short = on_grid(xp, z, by_dtype(x, 5, 16))
    high, low = _log_in_two_parts(xp, z, short)
    held_back = xp.where(z > 30, xp.full((), 32), 0.0)  # from the exponent, lest it overflow
    large = (short - 0.5) * high - (short + held_back - _LOG_ROOT_PARTS[0])
    rest = (z - short) * (high - 1) + (stirling_remainder(z) + _LOG_ROOT_PARTS[1])
    power, lost = exp_of_sum(xp, large, (z - 0.5) * low + rest)
    scaled, scale = power + power * lost, xp.where(z > 30, xp.full((), math.exp(32)), 1.0)
    scaled = xp.where(power == math.inf, power, scaled)
    sine = sine_over_pi(xp, x)
    below = xp.where(x < 0, sine * xp.where(small, 1.0, size) * scaled, xp.where(small, x, 1.0))
    y = xp.where(x < 0, 1.0, scaled) / below * xp.where(x < 0, 1 / scale, scale)
    return xp.where(x == xp.round(x), xp.where(x < 0, math.nan, xp.round(y)), y)


@Special
def _digamma(xp: Namespace[Array], x: Array) -> Array:
    z = xp.where(x < 0, 1 - x, x)
    line = ((z - _DIGAMMA_ZERO[0]) - _DIGAMMA_ZERO[1]) / z
    y = xp.where(z < FAR, line * (1 + fitted(DIGAMMA, z)), xp.log(z) + digamma_less_log(z))
    return xp.where(x < 0, xp.where(x == xp.round(x), math.nan, y - pi_cotangent(xp, x)), y)


def _zeta(order: Any, x: Array, term: Callable[[Array, bool], Array]) -> Array:
    """The sum of `term(x + k)` for all `k` from 0, by Euler and Maclaurin's formula.

    `x` is positive, and `term(x, times_x)` is a multiple of `x ** -(order + 1)`, or `x` times that.
    """
    count, corrections = by_dtype(x, (4, 4), (9, 8))
    end = x + count
    r = 1 / end
    series: Any = 0.0
    for j in range(corrections, 0, -1):
        growth = (order + 2 * j) * (order + 2 * j + 1)
        series = _BERNOULLI[j - 1] / math.factorial(2 * j) + series * growth * (r * r)
    total = term(end, True) * (1 / order + r * (0.5 + (order + 1) * r * series))
    for k in range(count - 1, -1, -1):
        total = total + term(x + k if k else x, False)
    return total


def _power(x: Array, n: int) -> Array:
    if n == 1:
        return x
    root = _power(x, n // 2)
    return root * root * x if n % 2 else root * root


def _polygamma_of_order(n: int) -> Special:
    # Each term has its share of n!, lest it underflow long before the result.
    scale = 2.0 ** math.floor(math.log2(math.factorial(n)) / (n + 1))
    factor = math.factorial(n) / scale ** (n + 1)
    # The nth derivative of pi cot(pi x) is a polynomial in that function.
    derivative = np.array([1.0, 0.0])
    for _ in range(n):
        derivative = np.convolve(np.polyder(derivative), [-1.0, 0.0, -(math.pi**2)])
    terms = derivative[::2].tolist()

    def term(x: Array, times_x: bool) -> Array:
        return scale * _power(scale / x, n) if times_x else _power(scale / x, n + 1)

    @Special
    def _polygamma(xp: Namespace[Array], x: Array) -> Array:
        y = factor * _zeta(n, xp.where(x < 0, 1 - x, xp.abs(x)), term)
        cotangent = pi_cotangent(xp, x)
        poles = polynomial(terms, cotangent * cotangent) * (1.0 if n % 2 else cotangent)
        y = xp.where(x < 0, -y - poles, y if n % 2 else -y)
        return xp.where((x <= 0) & (x == xp.round(x)), math.inf if n % 2 else -math.inf, y)

    _polygamma.slopes(lambda xp, y, x: _of_any_order(xp, n + 1, x))
    return _polygamma


POLYGAMMAS = [_digamma, *map(_polygamma_of_order, range(1, 17))]
"""By order, those that have a formula of their own, which needs no `pow`."""


def _of_any_order(xp: Namespace[Array], n: int, x: Array) -> Array:
    return POLYGAMMAS[n](x) if n < len(POLYGAMMAS) else _polygamma(xp.full((), n), x)


@Special
def _polygamma(xp: Namespace[Array], n: Array, x: Array) -> Array:
    order = xp.where(n == 0, 1.0, n)
    scale = xp.exp(gammaln(order + 1) / (order + 1))

    def term(x: Array, times_x: bool) -> Array:
        return scale * xp.pow(scale / x, order) if times_x else xp.pow(scale / x, order + 1)

    # Left of 0, the terms are those on both sides of 0, less those that lie beyond x.
    sign = xp.where(xp.round(n * 0.5) * 2 == n, xp.full((), -1), 1.0)
    direct = _zeta(order, xp.where(x < 0, 1 - x, xp.abs(x)), term)
    right, left = _zeta(order, x - xp.floor(x), term), _zeta(order, xp.ceil(x) - x, term)
    y = xp.where(x < 0, (sign * right + left) - direct, sign * direct)
    y = xp.where((x <= 0) & (x == xp.round(x)), sign * math.inf, y)
    return xp.where((n >= 0) & (n == xp.round(n)), xp.where(n == 0, _digamma(x), y), math.nan)


set_slopes(gammaln, lambda xp, y, x: _digamma(x))
set_slopes(gamma, lambda xp, y, x: y * _digamma(x))
_digamma.slopes(lambda xp, y, x: POLYGAMMAS[1](x))
_polygamma.slopes(lambda xp, y, n, x: xp.zeros_like(y), lambda xp, y, n, x: _polygamma(n + 1, x))


@formula
def gammasgn(xp: Namespace[Array], x: Real) -> Real:
    """The sign of `gamma(x)`.

    >>> gammasgn([-1.5, -0.5, 2])
    array([ 1., -1.,  1.])
    """
    sine = sine_over_pi(xp, x)
    signed = xp.where(x < 0, xp.where(sine == 0, math.nan, sine), xp.where(x == 0, 1 / x, x))
    return xp.where(signed > 0, 1.0, xp.where(signed < 0, -1.0, signed))


@formula
def loggamma(xp: Namespace[Array], x: Real) -> Real:
    """`gammaln` of a real `x`, but NaN where `x` is negative.

    >>> loggamma([-0.5, 3]).round(4)
    array([   nan, 0.6931])
    """
    return xp.where(x < 0, math.nan, gammaln(x))


set_slopes(gammasgn, lambda xp, y, x: xp.zeros_like(y))


@listed
def multigammaln(a: A, d: int) -> A:
    """The logarithm of the gamma function of `d` dimensions. It is NaN for `a < (d - 1) / 2`.

    >>> round(multigammaln(2.0, 2), 4)
    0.4516
    """
    if not isinstance(d, int | np.integer) or d < 1:
        raise ArgumentError(f"multigammaln: d must be an int of at least 1, not {d!r}")

    def total(a: Array) -> Array:
        terms = [loggamma(subtract(a, j / 2)) for j in range(d)]
        return functools.reduce(add, terms, int(d * (d - 1)) / 4 * math.log(math.pi))

    return taking_any_reals("multigammaln", total)(a)


@public
def digamma(x: A) -> A:
    """The derivative of `gammaln`. It is also called `psi`.

    >>> digamma(np.array([1.0, 10.0])).round(4)
    array([-0.5772,  2.2518])
    """
    return _digamma(x)


psi = SPECIAL["psi"] = digamma


def _checked(operation: Special) -> Callable[..., Any]:
    return taking_any_reals("polygamma", lambda x: operation(x))


_OF_ONE_ORDER = [*map(_checked, POLYGAMMAS)]
_OF_MANY_ORDERS = taking_any_reals("polygamma", lambda n, x: _polygamma(n, x))


@listed
def polygamma(n: Any, x: A) -> A:
    """The `n`th derivative of `digamma`.

    `n` may be an array, which is slower than an int. Where it is not 0, 1, 2, ..., it gives NaN.

    >>> polygamma(1, np.array([1.0, 2.0])).round(4)
    array([1.6449, 0.6449])
    """
    if isinstance(n, int | float | np.integer):
        if not (n >= 0 and n % 1 == 0):
            raise ArgumentError(f"polygamma: n must be a whole number of at least 0, not {n}")
        if n < len(POLYGAMMAS):
            return _OF_ONE_ORDER[int(n)](x)
    return _OF_MANY_ORDERS(n, x)
