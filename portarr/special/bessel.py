"""The modified Bessel functions of the first kind, of orders 0 and 1."""

import math

from portarr.dispatch.backend import Array
from portarr.dispatch.protocol import Namespace
from portarr.ops.activations import polynomial
from portarr.special.coefficients import I0, I1
from portarr.special.function import Real, formula, set_slopes
from portarr.special.pieces import at_most, by_dtype, fitted, flat_from

_I1_SLOPE_SERIES = [
    (2 * k + 1) / (2 * 4**k * math.factorial(k) * math.factorial(k + 1)) for k in range(9, -1, -1)
]


@formula
def i0e(xp: Namespace[Array], x: Real) -> Real:
    """`exp(-abs(x)) * i0(x)`, which does not overflow.

    >>> i0e([0, 1000]).round(4)
    array([1.    , 0.0126])
    """
    size = xp.abs(x)
    z = at_most(xp, size, flat_from(x))
    return (0.5 + fitted(I0, z) * z) / xp.sqrt(size + 0.25)


@formula
def i1e(xp: Namespace[Array], x: Real) -> Real:
    """`exp(-abs(x)) * i1(x)`, which does not overflow.

    >>> i1e([0, 1000]).round(4)
    array([0.    , 0.0126])
    """
    size = xp.abs(x)
    z = at_most(xp, size, flat_from(x))
    y = z * (0.5 + fitted(I1, z) * z) / ((z + 1) * xp.sqrt(size + 1))
    return xp.where(x == 0, x, xp.where(x < 0, -y, y))


def _unscaled(xp: Namespace[Array], scaled: Array, x: Array) -> Array:
    """`scaled * exp(abs(x))`, which overflows only where the product does."""
    size = xp.abs(x)
    large = size > 64
    y = scaled * xp.exp(xp.where(large, size - 32, size))
    return xp.where(large, y * math.exp(32), y)


@formula
def i0(xp: Namespace[Array], x: Real) -> Real:
    """The modified Bessel function of order 0.

    >>> i0([0, 1]).round(4)
    array([1.    , 1.2661])
    """
    return _unscaled(xp, i0e(x), x)


@formula
def i1(xp: Namespace[Array], x: Real) -> Real:
    """The modified Bessel function of order 1.

    >>> i1([0, 1]).round(4)
    array([0.    , 0.5652])
    """
    return _unscaled(xp, i1e(x), x)


def _near_zero(xp: Namespace[Array], x: Array) -> tuple[Array, Array, Array]:
    """Where `x` is near 0, the slope of `i1` there, and a divisor that is `x` elsewhere."""
    near = xp.abs(x) < 1
    z = xp.where(near, x, 0.0)
    return near, polynomial(_I1_SLOPE_SERIES, z * z), xp.where(near, 1.0, x)


def _i1_slope(xp: Namespace[Array], y: Array, x: Array) -> Array:
    near, series, divisor = _near_zero(xp, x)
    return xp.where(near, series, i0(x) - y / divisor)


def _far_out(xp: Namespace[Array], order: int, x: Array, nearer: Array) -> Array:
    """The slope of `i0e` or `i1e`. Far out the terms of `nearer` cancel, and a series serves."""
    start, count = by_dtype(x, (12.0, 10), (30.0, 17))
    terms, term = [], (2 * math.pi) ** -0.5
    for k in range(count):
        terms.append(-(k + 0.5) * term)
        term *= ((2 * k + 1) ** 2 - 4 * order**2) / (8 * (k + 1))
    far = xp.abs(x) > start
    size = xp.where(far, xp.abs(x), start)
    slope = polynomial(terms[::-1], 1 / size) / size / xp.sqrt(size)
    return xp.where(far, slope if order else xp.sign(x) * slope, nearer)


def _i1e_slope(xp: Namespace[Array], y: Array, x: Array) -> Array:
    near, series, divisor = _near_zero(xp, x)
    scaled = xp.where(near, series * xp.exp(-xp.abs(x)), i0e(x) - y / divisor)
    return _far_out(xp, 1, x, scaled - xp.sign(x) * y)


set_slopes(i0, lambda xp, y, x: i1(x))
set_slopes(i1, _i1_slope)
set_slopes(i0e, lambda xp, y, x: _far_out(xp, 0, x, i1e(x) - xp.sign(x) * y))
set_slopes(i1e, _i1e_slope)
