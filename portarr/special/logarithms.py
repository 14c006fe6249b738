"""Log odds, and products with a logarithm that are 0 where the factor is."""

import math

from portarr.dispatch.backend import A, Array
from portarr.dispatch.protocol import Namespace
from portarr.ops.fused_activations import log_sigmoid, sigmoid
from portarr.special.function import Real, formula, public, set_slopes
from portarr.special.pieces import by_dtype


@formula
def logit(xp: Namespace[Array], p: Real) -> Real:
    """`log(p / (1 - p))`, the inverse of `expit`.

    >>> logit([0, 0.5, 0.75]).round(4)
    array([  -inf, 0.    , 1.0986])
    """
    # Near a half, the odds are 1 + excess, and the rounding of that sum is made up for.
    middle = xp.abs(p - 0.5) < 0.25
    excess = xp.where(middle, 2 * p - 1, p) / (1 - p)
    odds = xp.where(middle, 1 + excess, excess)
    return xp.log(odds) + xp.where(middle, (excess - (odds - 1)) * (3 - 4 * p), 0.0)


def _where_needed(xp: Namespace[Array], x: Array, y: Array, least: float) -> Array:
    """`y`, but 1 more than `least` where `x` is 0 and a logarithm would not be finite."""
    return xp.where((x == 0) & ((y <= least) | (y == math.inf)), least + 1, y)


@formula
def xlogy(xp: Namespace[Array], x: Real | float, y: Real | float) -> Real:
    """`x * log(y)`, but 0 where `x` is 0 and `y` is not NaN.

    >>> xlogy([0, 2], [0, 10]).round(4)
    array([0.    , 4.6052])
    """
    return x * xp.log(_where_needed(xp, x, y, 0.0)) + 0.0


@formula
def xlog1py(xp: Namespace[Array], x: Real | float, y: Real | float) -> Real:
    """`x * log1p(y)`, but 0 where `x` is 0 and `y` is not NaN.

    >>> xlog1py([0, 2], [-1, 9]).round(4)
    array([0.    , 4.6052])
    """
    return x * xp.log1p(_where_needed(xp, x, y, -1.0)) + 0.0


@formula
def entr(xp: Namespace[Array], x: Real) -> Real:
    """`-x * log(x)`, which is 0 at 0 and `-inf` below.

    >>> entr([0, 0.5]).round(4)
    array([0.    , 0.3466])
    """
    return xp.where(x < 0, -math.inf, xp.where(x == 0, 0.0, -x * xp.log(x)))


def _log_of_ratio(xp: Namespace[Array], x: Array, y: Array) -> Array:
    """`log(x / y)`, even where that ratio is near 1, or beyond the dtype's range."""
    near = xp.abs(x - y) < 0.5 * y
    part = xp.where(near, x - y, x) / y
    ratio = xp.where(near, 1 + part, part)
    lost = xp.where(near, (part - (ratio - 1)) * (1 - part), 0.0)
    # Out of range, it is scaled by 4 ** shift.
    most, shift = by_dtype(x, (2.0**120, 80), (2.0**1000, 600))
    high, low = (ratio > most) & (x < math.inf), (ratio < 1 / most) & (y < math.inf)
    scale = xp.where(high, xp.full((), 2.0**-shift), 2.0**shift)
    ratio = xp.where(high | low, (x * scale) * (scale / y), ratio)
    lost = xp.where(high, shift * math.log(4), xp.where(low, -shift * math.log(4), lost))
    return xp.log(ratio) + lost


@formula
def rel_entr(xp: Namespace[Array], x: Real | float, y: Real | float) -> Real:
    """`x * log(x / y)` for positive arguments, 0 where `x` is 0 and `y` at least 0, and else `inf`.

    >>> rel_entr([0, 0.5, 0.5], [0, 0.25, 0]).round(4)
    array([0.    , 0.3466,    inf])
    """
    edge = xp.where((x == 0) & (y >= 0), 0.0, xp.abs(x) + xp.abs(y) + math.inf)  # or NaN
    return xp.where((x > 0) & (y > 0), x * _log_of_ratio(xp, x, y), edge)


@formula
def kl_div(xp: Namespace[Array], x: Real | float, y: Real | float) -> Real:
    """`rel_entr(x, y) - x + y`, which is never negative.

    >>> kl_div([0, 1], 2).round(4)
    array([2.    , 0.3069])
    """
    return rel_entr(x, y) + xp.where(((x > 0) & (y > 0)) | ((x == 0) & (y >= 0)), y - x, 0.0)


def _at_the_origin_one(xp: Namespace[Array], x: Array, y: Array) -> Array:
    return xp.where((x == 0) & (y == 0), 1.0, y)


set_slopes(logit, lambda xp, y, p: 1 / (p * (1 - p)))
set_slopes(entr, lambda xp, y, x: -1 - xp.log(x))
set_slopes(
    rel_entr,
    lambda xp, result, x, y: 1 + xp.log(x) - xp.log(_at_the_origin_one(xp, x, y)),
    lambda xp, result, x, y: -x / _at_the_origin_one(xp, x, y),
)


@public
def expit(x: A) -> A:
    """`1 / (1 + exp(-x))`, which is `portarr.sigmoid`.

    >>> expit(0.0)
    0.5
    """
    return sigmoid(x)


@public
def log_expit(x: A) -> A:
    """The logarithm of `expit`, which is `portarr.log_sigmoid`.

    >>> log_expit(-1000.0)
    -1000.0
    """
    return log_sigmoid(x)
