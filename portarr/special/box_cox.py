"""The Box-Cox power transformations and their inverses, which are smooth where `lmbda` is 0."""

import math

from portarr.dispatch.backend import Array
from portarr.dispatch.protocol import Namespace
from portarr.ops.activations import polynomial
from portarr.special.elementary import EXPREL_SERIES
from portarr.special.function import Real, formula, set_slopes

_EXPREL_SLOPE_SERIES = [k / math.factorial(k + 1) for k in range(18, 0, -1)]
_LOG1P_RATIO_SERIES = [(-1) ** k / (k + 1) for k in range(20, -1, -1)]
"""Of `log1p(u) / u`, for `u` of up to a tenth."""


def _product(xp: Namespace[Array], lmbda: Array, x: Array) -> Array:
    """`lmbda * x`, but 0 where `lmbda` is 0 and `x` is infinite."""
    return lmbda * xp.where((lmbda == 0) & (xp.abs(x) == math.inf), 0.0, x)


def _of_logarithm(xp: Namespace[Array], log: Array, lmbda: Array) -> Array:
    t = _product(xp, lmbda, log)
    half = xp.exp(0.5 * t)  # exp(t) overflows before the quotient does
    far = xp.where(t > 64, half / lmbda * half, xp.expm1(t) / lmbda)
    return xp.where(xp.abs(t) < 0.5, log * polynomial(EXPREL_SERIES, t), far)


def _slope_in_lmbda(xp: Namespace[Array], log: Array, lmbda: Array) -> Array:
    t = _product(xp, lmbda, log)
    near = xp.abs(t) < 0.5
    small = xp.where(near, log, 0.0)
    series = small * small * polynomial(_EXPREL_SLOPE_SERIES, xp.where(near, t, 0.0))
    t, divisor = xp.where(t < -1e4, -1e4, t), xp.where(near, 1.0, lmbda)
    return xp.where(near, series, (xp.exp(t) * (t - 1) + 1) / (divisor * divisor))


@formula
def boxcox(xp: Namespace[Array], x: Real | float, lmbda: Real | float) -> Real:
    """`(x**lmbda - 1) / lmbda`, which is `log(x)` where `lmbda` is 0.

    >>> boxcox(4.0, [0, 0.5]).round(4)
    array([1.3863, 2.    ])
    """
    return _of_logarithm(xp, xp.log(x), lmbda)


@formula
def boxcox1p(xp: Namespace[Array], x: Real | float, lmbda: Real | float) -> Real:
    """`boxcox(1 + x, lmbda)`, which keeps its digits for a small `x`.

    >>> boxcox1p(1e-20, 2)
    1e-20
    """
    return _of_logarithm(xp, xp.log1p(x), lmbda)


set_slopes(
    boxcox,
    lambda xp, y, x, lmbda: xp.pow(x, lmbda - 1),
    lambda xp, y, x, lmbda: _slope_in_lmbda(xp, xp.log(x), lmbda),
)
set_slopes(
    boxcox1p,
    lambda xp, y, x, lmbda: xp.pow(1 + x, lmbda - 1),
    lambda xp, y, x, lmbda: _slope_in_lmbda(xp, xp.log1p(x), lmbda),
)


def _logarithm_of_inverse(xp: Namespace[Array], y: Array, lmbda: Array) -> Array:
    u = _product(xp, lmbda, y)
    near = xp.abs(u) < 0.1
    series = y * polynomial(_LOG1P_RATIO_SERIES, xp.where(near, u, 0.0))
    huge = (u == math.inf) & xp.isfinite(y)  # the product has overflowed, and its logarithm has not
    apart = xp.log(xp.abs(xp.where(huge, lmbda, 1.0))) + xp.log(xp.abs(xp.where(huge, y, 1.0)))
    return xp.where(near, series, xp.where(huge, apart, xp.log1p(u)) / xp.where(near, 1.0, lmbda))


@formula
def inv_boxcox(xp: Namespace[Array], y: Real | float, lmbda: Real | float) -> Real:
    """The `x` for which `boxcox(x, lmbda)` is `y`.

    >>> round(inv_boxcox(2.0, 0.5), 4)
    4.0
    """
    return xp.exp(_logarithm_of_inverse(xp, y, lmbda))


@formula
def inv_boxcox1p(xp: Namespace[Array], y: Real | float, lmbda: Real | float) -> Real:
    """The `x` for which `boxcox1p(x, lmbda)` is `y`.

    >>> round(inv_boxcox1p(2.0, 0.5), 4)
    3.0
    """
    return xp.expm1(_logarithm_of_inverse(xp, y, lmbda))
