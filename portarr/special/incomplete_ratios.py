"""The formulas of the F and t distributions, each a beta distribution of odds `x / (1 - x)`."""

import math
from typing import Any

from portarr.dispatch.backend import Array
from portarr.special.incomplete_beta import Point, beta_density, beta_tail
from portarr.special.incomplete_gamma import density_at_zero
from portarr.special.incomplete_terms import lengths_for, log_rising

_NORMAL_FROM = 1e22
"""With more degrees of freedom than this, the t distribution is the normal to every digit."""


def _point(
    xp: Any, a: Array, b: Array, f: Array, odds: Array, against: Array, log_f: Array
) -> Point:
    """The point whose `odds` are `a f / b`. Either they or their reciprocal may have overflowed."""
    right = odds > 1
    lesser, log_odds = xp.where(right, against, odds), log_f + xp.log(a / b)
    underflowed = lesser < lengths_for(f).tiny
    log_lesser = xp.where(underflowed, xp.where(right, -log_odds, log_odds), xp.log(lesser))
    y, log_y = 1 / (1 + lesser), -xp.log1p(lesser)
    gap = y * xp.where(right, b * xp.where(f > 2, 1 - 1 / f, (f - 1) / f), a * (1 - f))
    first, second = xp.where(right, b, a), xp.where(right, a, b)
    point = Point(first, second, lesser * y, y, log_lesser + log_y, log_y, gap)
    return point.mirrored_where(xp, right)


def _f_point(xp: Any, dfn: Array, dfd: Array, x: Array) -> Point:
    return _point(xp, dfn / 2, dfd / 2, x, dfn / dfd * x, dfd / dfn / x, xp.log(x))


def _f_is_defined(dfn: Array, dfd: Array, x: Array) -> Array:
    tiny = lengths_for(x).tiny
    comparable = (dfn / dfd >= tiny) & (dfd / dfn >= tiny)  # and so finite
    return (dfn > 0) & (dfd > 0) & (x >= 0) & (comparable | (x == math.inf))


def f_tail(xp: Any, dfn: Array, dfd: Array, x: Array, upper: bool) -> Array:
    """`fdtrc(dfn, dfd, x)` if `upper`, and else `fdtr(dfn, dfd, x)`."""
    point = _f_point(xp, dfn, dfd, x)
    y = beta_tail(xp, point.mirrored() if upper else point)
    y = xp.where(x == 0, float(upper), xp.where(x == math.inf, float(not upper), y))
    return xp.where(_f_is_defined(dfn, dfd, x), y, math.nan)


def f_density(xp: Any, dfn: Array, dfd: Array, x: Array) -> Array:
    """The derivative of `fdtr(dfn, dfd, x)` in `x`."""
    point = _f_point(xp, dfn, dfd, x)
    y = beta_density(xp, point, 2 * point.log_y + xp.log(dfn / dfd))
    end = density_at_zero(xp, point.a, x, 1 - (1 + 2 / dfd) * x, 4 + 8 / dfd)
    y = xp.where(x == 0, end, xp.where(x == math.inf, 0.0, y))
    return xp.where(_f_is_defined(dfn, dfd, x), y, math.nan)


def _t_point(xp: Any, df: Array, t: Array) -> Point:
    df = xp.where(df > _NORMAL_FROM, _NORMAL_FROM, df)
    half = xp.full((), 0.5)
    return _point(xp, half, df / 2, t * t, t / df * t, df / t / t, 2 * xp.log(xp.abs(t)))


def t_value(xp: Any, df: Array, t: Array) -> Array:
    """`stdtr(df, t)`."""
    beyond = beta_tail(xp, _t_point(xp, df, t).mirrored(), both_may_be_large=False) / 2
    beyond = xp.where(t == 0, 0.5, xp.where(xp.abs(t) == math.inf, 0.0, beyond))
    return xp.where(df > 0, xp.where(t > 0, 1 - beyond, beyond), math.nan)


def t_density(xp: Any, df: Array, t: Array) -> Array:
    """The derivative of `stdtr(df, t)` in `t`."""
    half, b, _, _, _, log_y, _ = _t_point(xp, df, t)
    rest, base = log_rising(xp, b, half)
    y = xp.exp(rest + (b + 0.5) * log_y) * xp.sqrt(base / b / (2 * math.pi))
    return xp.where(df > 0, xp.where(xp.abs(t) == math.inf, 0.0, y), math.nan)
