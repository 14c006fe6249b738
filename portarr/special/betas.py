"""The beta function and its logarithm."""

import math

from portarr.dispatch.backend import Array
from portarr.dispatch.protocol import Namespace
from portarr.special.function import Real, Special, formula, set_slopes
from portarr.special.gammas import (
    FAR,
    LOG_ROOT_TWO_PI,
    POLYGAMMAS,
    _digamma,
    digamma_less_log,
    stirling_remainder,
)
from portarr.special.pieces import sine_over_pi


def _of_positive(xp: Namespace[Array], a: Array, b: Array) -> Array:
    """`betaln` of positive numbers, by Stirling's formula with its large terms cancelled."""
    p, q = xp.where(a < b, a, b), xp.where(a < b, b, a)
    # An argument below 1 is raised by 1, as beta(p, q) is beta(p + 1, q) (p + q) / p.
    above = xp.where(p < 1, (p + q) * xp.where(q < 1, (p + q + 1) / q, 1.0), 1.0)
    u, v = xp.where(p < 1, p + 1, p), xp.where(q < 1, q + 1, q)
    share = u / v
    grown = xp.log1p(share)
    remainders = stirling_remainder(u) + stirling_remainder(v) - stirling_remainder(u + v)
    # Where p was raised, one power of `share` cancels most of `above`.
    scale = xp.where(p < 1, above * share / (1 + share), 1.0) / xp.sqrt(u)
    rest = xp.log(scale) - xp.log(xp.where(p < 1, p, 1.0)) + (LOG_ROOT_TWO_PI + remainders)
    y = rest + p * (xp.log(share) - grown) - (v - 0.5) * grown
    return xp.where(q == math.inf, -q + 0 * xp.sign(p), y)


def _log_size_and_sign(xp: Namespace[Array], a: Array, b: Array) -> tuple[Array, Array]:
    """`betaln`, and a number with the sign of `beta`. Negative arguments are reflected."""
    p, q = xp.where(a < b, a, b), xp.where(a < b, b, a)
    total = p + q
    lost = (p - total) + q  # to rounding, where the sum is negative; it matters beside a pole
    positive, inverted = p > 0, (q <= 0) | (total > 0)
    first = xp.where(positive, p, 1 - xp.where(inverted, p, total))
    second = xp.where(positive | ~inverted, q, xp.where(q > 0, total, 1 - q))
    nearest = xp.round(total)
    of_p, of_q = sine_over_pi(xp, p), sine_over_pi(xp, q)
    of_total = sine_over_pi(xp, (total - nearest) + lost) * _parity(xp, nearest)
    factor = xp.where(total > 0, 1 / q, xp.where(q > 0, of_total, of_total / (of_q * (1 - total))))
    factor = xp.where(positive, 1.0, factor / of_p)
    # At a pole of gamma(p), only a pole of gamma(p + q) leaves a limit.
    limit = (q > 0) & (q == xp.round(q)) & (total <= 0) & (p > -math.inf)
    pole = (~positive & (p == xp.round(p))) | ((q <= 0) & (of_q == 0))
    factor = xp.where(pole, xp.where(limit, _parity(xp, q), math.inf), factor)
    y = _of_positive(xp, first, second)
    y = xp.log(xp.abs(factor)) + xp.where(inverted & ~positive, -y, y)
    grows = ~positive & ~pole & (q == math.inf)
    infinite = (pole & ~limit & (a == a) & (b == b)) | (grows & (p == p))
    return xp.where(infinite, math.inf, y), xp.where(grows, of_p, factor)


def _parity(xp: Namespace[Array], n: Array) -> Array:
    """`(-1) ** n`, for a whole number."""
    return 1 - 2 * xp.abs(n - 2 * xp.round(n * 0.5))


@formula
def betaln(xp: Namespace[Array], a: Real | float, b: Real | float) -> Real:
    """The logarithm of the size of `beta(a, b)`, which keeps its digits for large arguments.

    >>> betaln([2, 1e15], 3).round(4)
    array([  -2.4849, -102.9232])
    """
    return _log_size_and_sign(xp, a, b)[0]


@formula
def beta(xp: Namespace[Array], a: Real | float, b: Real | float) -> Real:
    """`gamma(a) * gamma(b) / gamma(a + b)`.

    >>> beta([1, 2], 3).round(4)
    array([0.3333, 0.0833])
    """
    log_size, sign = _log_size_and_sign(xp, a, b)
    size = xp.exp(log_size)
    return xp.where(sign < 0, -size, size)


@Special
def _digamma_drop(xp: Namespace[Array], a: Array, b: Array) -> Array:
    """`digamma(a) - digamma(a + b)`, which keeps its digits where `a` is much the larger."""
    far = (digamma_less_log(a) - digamma_less_log(a + b)) - xp.log1p(b / a)
    return xp.where((a >= FAR) & (a + b >= FAR), far, _digamma(a) - _digamma(a + b))


_trigamma = POLYGAMMAS[1]
_digamma_drop.slopes(
    lambda xp, y, a, b: _trigamma(a) - _trigamma(a + b), lambda xp, y, a, b: -_trigamma(a + b)
)
set_slopes(betaln, lambda xp, y, a, b: _digamma_drop(a, b), lambda xp, y, a, b: _digamma_drop(b, a))
set_slopes(
    beta, lambda xp, y, a, b: y * _digamma_drop(a, b), lambda xp, y, a, b: y * _digamma_drop(b, a)
)
