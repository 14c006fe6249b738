"""The error function and the normal distribution, with their tails and their inverses."""

import math
from typing import Any

from portarr.dispatch.backend import A, Array
from portarr.dispatch.op import checks_for
from portarr.dispatch.protocol import Namespace
from portarr.special.coefficients import ERF, ERF_FAR, ERFCX, ERFCX_DECAY, ERFINV
from portarr.special.function import Real, Special, formula, public, set_slopes
from portarr.special.pieces import at_most, by_dtype, exp_of_sum, fitted, flat_from, on_grid

_ROOT_PI, _ROOT_HALF = math.sqrt(math.pi), math.sqrt(0.5)
_GONE = 40.0
"""From here on, the normal density is 0 in every dtype."""


def _exp_of_square(xp: Namespace[Array], x: Array, factor: Any) -> Array:
    """`exp(factor * x * x)`, for a power of 2. To round the square would lose 700 last places."""
    size = at_most(xp, xp.abs(x), _GONE)
    short = on_grid(xp, size, 8)
    large, small = factor * (short * short), factor * ((size - short) * (size + short))
    power, lost = exp_of_sum(xp, large, small)
    return xp.where(power == math.inf, power, power + power * lost)


def _scaled_tail(xp: Namespace[Array], size: Array) -> Array:
    """`erfcx`, from 0 up."""
    x = at_most(xp, size, flat_from(size))
    return (0.5 + fitted(ERFCX, x) * x) / (size + 0.5)


def _decay(xp: Namespace[Array], x: Array) -> Array:
    """`1 / (sqrt(pi) erfcx(x)) - x` from 0 up, whose terms nearly cancel. Below 0, any number."""
    t = 2 / (2 + xp.where(x < 0, 0.0, x))
    return t * fitted(ERFCX_DECAY, t)


def _bounded(xp: Namespace[Array], x: Array) -> Array:
    return at_most(xp, xp.where(x < -_GONE, -_GONE, x), _GONE)


@Special
def _erf(xp: Namespace[Array], x: Array) -> Array:
    size = at_most(xp, xp.abs(x), by_dtype(x, 4.0, 6.0))
    square = size * size
    far = 1 - xp.exp(fitted(ERF_FAR, size - 1) - square)
    return xp.where(size < 1, x + x * fitted(ERF, square), xp.where(x < 0, -far, far))


@formula
def erfc(xp: Namespace[Array], x: Real) -> Real:
    """`1 - erf(x)`, which keeps its digits for a large `x`.

    >>> f"{erfc(10.0):.4e}"
    '2.0885e-45'
    """
    tail = _scaled_tail(xp, xp.abs(x)) * _exp_of_square(xp, x, -1.0)
    return xp.where(x < 0, 2 - tail, tail)


@formula
def erfcx(xp: Namespace[Array], x: Real) -> Real:
    """`exp(x * x) * erfc(x)`, which does not underflow.

    >>> erfcx([0.0, 100.0]).round(4)
    array([1.    , 0.0056])
    """
    tail = _scaled_tail(xp, xp.abs(x))
    return xp.where(x < 0, 2 * _exp_of_square(xp, x, 1.0) - tail, tail)


@formula
def ndtr(xp: Namespace[Array], x: Real) -> Real:
    """The probability that a standard normal variable is below `x`.

    >>> ndtr([0.0, 1.96]).round(4)
    array([0.5  , 0.975])
    """
    tail = 0.5 * _scaled_tail(xp, xp.abs(x) * _ROOT_HALF) * _exp_of_square(xp, x, -0.5)
    return xp.where(x < 0, tail, 1 - tail)


@formula
def log_ndtr(xp: Namespace[Array], x: Real) -> Real:
    """The logarithm of `ndtr`, which keeps its digits in both tails.

    >>> round(log_ndtr(-40.0), 4)
    -804.6084
    """
    scaled = 0.5 * _scaled_tail(xp, xp.abs(x) * _ROOT_HALF)
    tail = scaled * _exp_of_square(xp, x, -0.5)
    rest = 1 - tail
    lost = ((1 - rest) - tail) * (1 + tail)  # to the rounding of `rest`
    return xp.log(xp.where(x < 0, scaled, rest)) + xp.where(x < 0, -0.5 * x * x, lost)


@Special
def _bell(xp: Namespace[Array], x: Array) -> Array:
    return _exp_of_square(xp, x, -1.0) * (2 / _ROOT_PI)


@Special
def _normal_density(xp: Namespace[Array], x: Array) -> Array:
    return _exp_of_square(xp, x, -0.5) * (_ROOT_HALF / _ROOT_PI)


def _erfcx_slope(xp: Namespace[Array], y: Array, x: Array) -> Array:
    left = 2 * xp.where(x < 0, x, 0.0) * y - 2 / _ROOT_PI
    return xp.where(x < 0, left, -2 * _decay(xp, x) * xp.where(x < 0, 0.0, y))


def _log_ndtr_slope(xp: Namespace[Array], y: Array, x: Array) -> Array:
    right = xp.where(x > 0, x, 0.0)
    left = math.sqrt(2) * _decay(xp, x * -_ROOT_HALF) - x
    return xp.where(x > 0, _normal_density(right) / ndtr(right), left)


def inverse_erf(xp: Namespace[Array], u: Array, rest: Array) -> Array:
    """`erfinv(u)`, where `rest` is `1 - u * u` to full precision.

    `erfinv(u) / u` is a smooth function of `log(rest)` (Giles, "Approximating the erfinv
    function", 2011).
    """
    s = xp.sqrt(1 - xp.log(rest))
    return u * (s + fitted(ERFINV, at_most(xp, s - 2, by_dtype(s, 8.3, 25.5))))


@formula
def erfinv(xp: Namespace[Array], y: Real) -> Real:
    """The inverse of `erf`, from -1 to 1.

    >>> erfinv([0.5, 1.0]).round(4)
    array([0.4769,    inf])
    """
    return inverse_erf(xp, y, (1 - y) * (1 + y))


@formula
def erfcinv(xp: Namespace[Array], y: Real) -> Real:
    """The inverse of `erfc`, from 0 to 2.

    >>> round(erfcinv(1e-300), 4)
    26.2095
    """
    return inverse_erf(xp, 1 - y, y * (2 - y))


@formula
def ndtri(xp: Namespace[Array], p: Real) -> Real:
    """The inverse of `ndtr`: the standard normal distribution's quantile.

    >>> ndtri([0.5, 0.975]).round(2)
    array([0.  , 1.96])
    """
    return inverse_erf(xp, 2 * p - 1, 4 * p * (1 - p)) * math.sqrt(2)


_bell.slopes(lambda xp, y, x: -2 * _bounded(xp, x) * y)
_normal_density.slopes(lambda xp, y, x: -_bounded(xp, x) * y)
_erf.slopes(lambda xp, y, x: _bell(x))
set_slopes(erfc, lambda xp, y, x: -_bell(x))
set_slopes(erfcx, _erfcx_slope)
set_slopes(ndtr, lambda xp, y, x: _normal_density(x))
set_slopes(log_ndtr, _log_ndtr_slope)
set_slopes(erfinv, lambda xp, y, x: 1 / _bell(y))
set_slopes(erfcinv, lambda xp, y, x: -1 / _bell(y))
set_slopes(ndtri, lambda xp, y, x: 1 / _normal_density(y))


@checks_for(_erf)
@public
def erf(x: A) -> A:
    """The error function.

    >>> erf([0.0, 1.0]).round(4)
    array([0.    , 0.8427])
    """
    return _erf(x)
