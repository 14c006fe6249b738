"""The distribution functions of counts, each an incomplete gamma or beta function.

Counts are rounded down, so the derivative in them is 0.
"""

import math

from portarr.dispatch.backend import A, Array
from portarr.dispatch.protocol import Namespace
from portarr.special.distributions import _betainc, _betaincc, _gammainc, _gammaincc
from portarr.special.function import Real, Special, formula, public


@Special
def _successor(xp: Namespace[Array], k: Array) -> Array:
    """The next whole number above a count, or NaN for a negative one."""
    return xp.where(k < 0, math.nan, xp.floor(k) + 1)


@Special
def _whole(xp: Namespace[Array], n: Array) -> Array:
    return xp.floor(n)


def _binomial_tail(xp: Namespace[Array], k: Array, n: Array, p: Array, upper: bool) -> Array:
    k, n = xp.floor(k), xp.floor(n)
    # No count lies below 0 or above n. SciPy gives only the upper tail of a negative one.
    certain = (k == n) | (k < 0) if upper else (k == n) & (k >= 0)
    a, b = xp.where(certain, 1.0, _successor(k)), xp.where(certain & (k <= n), 1.0, n - k)
    y = (_betainc if upper else _betaincc)(a, b, p)
    ends = xp.where(k < 0, xp.ones(()), float(not upper))
    return xp.where(certain & (y == y), ends, y)


@formula
def bdtr(xp: Namespace[Array], k: Real | float, n: Real | float, p: Real | float) -> Real:
    """The chance of at most `k` successes in `n` trials, each with the chance `p`.

    >>> bdtr([0, 1, 2], 2, 0.5).round(4)
    array([0.25, 0.75, 1.  ])
    """
    return _binomial_tail(xp, k, n, p, upper=False)


@formula
def bdtrc(xp: Namespace[Array], k: Real | float, n: Real | float, p: Real | float) -> Real:
    """`1 - bdtr(k, n, p)`, which keeps its digits where it is small.

    >>> bdtrc([0, 1, 2], 2, 0.5).round(4)
    array([0.75, 0.25, 0.  ])
    """
    return _binomial_tail(xp, k, n, p, upper=True)


@public
def pdtr(k: A | float, m: A | float) -> A:
    """The chance that a Poisson count with the mean `m` is at most `k`.

    >>> round(pdtr(1, 2.0), 4)
    0.406
    """
    return _gammaincc(_successor(k), m)


@public
def pdtrc(k: A | float, m: A | float) -> A:
    """`1 - pdtr(k, m)`, which keeps its digits where it is small.

    >>> round(pdtrc(1, 2.0), 4)
    0.594
    """
    return _gammainc(_successor(k), m)


@public
def nbdtr(k: A | float, n: A | float, p: A | float) -> A:
    """The chance of at most `k` failures before the `n`th success, whose chance is `p`.

    >>> round(nbdtr(1, 1, 0.5), 4)
    0.75
    """
    return _betainc(_whole(n), _successor(k), p)


@public
def nbdtrc(k: A | float, n: A | float, p: A | float) -> A:
    """`1 - nbdtr(k, n, p)`, which keeps its digits where it is small.

    >>> round(nbdtrc(1, 1, 0.5), 4)
    0.25
    """
    return _betaincc(_whole(n), _successor(k), p)
