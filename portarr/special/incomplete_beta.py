"""The formulas of the regularised incomplete beta function, by the methods of the gamma's.

The continued fraction is the even part of DLMF 8.17.22. As DiDonato and Morris showed (ACM TOMS 18,
1992), its terms do not cancel when they are written in the distance from the mean.
"""

import math
from typing import Any, NamedTuple

from portarr.dispatch.backend import Array
from portarr.special.incomplete_gamma import density_at_zero
from portarr.special.incomplete_terms import (
    CENTRAL,
    beta_coefficients,
    deviance,
    lengths_for,
    log_factorial,
    log_rising,
    stirling_error,
    temme_tail,
)

_SERIES_REACH = 0.15
"""The greatest `x` for the power series. Beyond it the fraction is quick, however small `b` is."""


class Point(NamedTuple):
    """The arguments of `betainc`, with all that would lose digits if it were found from `x`."""

    a: Array
    b: Array
    x: Array
    y: Array
    """`1 - x`."""
    log_x: Array
    log_y: Array
    gap: Array
    """`a - (a + b) x`, which is positive below the mean."""

    def mirrored(self) -> "Point":
        """The same point of the distribution of `1 - x`, whose lower tail is this one's upper."""
        return Point(self.b, self.a, self.y, self.x, self.log_y, self.log_x, -self.gap)

    def mirrored_where(self, xp: Any, chosen: Array) -> "Point":
        pairs = zip(self.mirrored(), self, strict=True)
        return Point(*[xp.where(chosen, *pair) for pair in pairs])


def _halves(x: Array) -> tuple[Array, Array]:
    """Veltkamp's two short parts of `x`. The product is exact, so fusing it changes nothing."""
    scaled = x * lengths_for(x).split + x
    high = scaled - (scaled - x)
    return high, x - high


def _gap(xp: Any, a: Array, b: Array, x: Array) -> Array:
    """`a - (a + b) x`, with no error from the rounding of the sum or the product."""
    total = a + b
    lost = xp.where(a > b, b - (total - a), a - (total - b))
    (high, low), (x_high, x_low) = _halves(total), _halves(x)
    exact = a - high * x_high - high * x_low - low * x_high - low * x_low - lost * x
    return xp.where(xp.abs(exact) < math.inf, exact, a - total * x)


def beta_point(xp: Any, a: Array, b: Array, x: Array) -> Point:
    """The point of `betainc(a, b, x)`."""
    y, left = 1 - x, x < 0.5
    gap = _gap(xp, xp.where(left, a, b), xp.where(left, b, a), xp.where(left, x, y))
    return Point(a, b, x, y, xp.log(x), xp.log1p(-x), xp.where(left, gap, -gap))


class _Large(NamedTuple):
    """For large parameters, `x**a y**b / B(a, b)` is `exp(exponent) * scale`."""

    exponent: Array
    scale: Array
    size: Array
    eta: Array


def _by_stirling(xp: Any, point: Point) -> _Large:
    a, b, x, y, _, _, gap = point
    total = a + b
    mean, complement = a / total, b / total
    of_x, x_curvature = deviance(xp, -gap / a, x / mean)
    of_y, y_curvature = deviance(xp, gap / b, y / complement)
    size = a * complement
    errors = stirling_error(total) - stirling_error(a) - stirling_error(b)
    scale = xp.sqrt(size / (2 * math.pi)) * xp.exp(errors)
    eta = -gap / size * xp.sqrt(complement * x_curvature + mean * y_curvature)
    return _Large(-(a * of_x + b * of_y), scale, size, eta)


def _log_power(xp: Any, point: Point, lowered: bool) -> Array:
    """The logarithm of `x**a / (a B(a, b))`, or if `lowered` of that over `x`, for a small `a`."""
    a, b, x = point[:3]
    rest, base = log_rising(xp, b, a)
    log_base = xp.log(base)
    scaled = xp.where(x < lengths_for(a).tiny, point.log_x + log_base, xp.log(x * base))
    power = (a - 1) * scaled + log_base if lowered else a * scaled
    return power + rest - log_factorial(xp, a)


def _series(a: Array, b: Array, x: Array) -> Array:
    """The sum of `(1 - b)ₙ x**n / (n! (a + n))` from `n = 1`."""
    total: Any = 0.0
    for n in range(lengths_for(a).series, 0, -1):
        total = (1 / math.factorial(n) / (a + n) + total) * ((n - b) * x)
    return total


def _fraction(point: Point) -> Array:
    """`x**a y**b / (a B(a, b))` over the lower tail, for a point below the mean."""
    a, b, x, y, _, _, gap = point
    total, first, step, count = a + b, gap + 1, 1 + y, lengths_for(a).fraction
    rest: Any = 0.0
    inverse = 1 / (a + (2 * count + 1))
    for n in range(count, 0, -1):
        odd = (a + n) * inverse * (first + n * step + rest)
        inverse = 1 / (a + (2 * n - 1))
        even = (b - n) * inverse * x * n
        rest = (total + (n - 1)) * x * (even / (n + even + odd))
    return (first + rest) * inverse


def beta_tail(xp: Any, point: Point, *, both_may_be_large: bool = True) -> Array:
    """The lower tail at a point strictly inside the interval, for finite, positive parameters."""
    upper = point.a > point.b
    point = point.mirrored_where(xp, upper)  # so that `a` is the smaller
    a, b, x, _, _, log_y, gap = point
    lengths, above = lengths_for(a), gap < 0

    # The tail on the side of `x`, away from the mean.
    below, log_power = point.mirrored_where(xp, above), _log_power(xp, point, lowered=False)
    divisor = below.a * _fraction(below)
    exponent, scale = log_power + b * log_y, a / divisor
    if both_may_be_large:
        large, stirling = a >= lengths.large, _by_stirling(xp, point)
        exponent = xp.where(large, stirling.exponent, exponent)
        scale = xp.where(large, stirling.scale / divisor, scale)
        coefficients = beta_coefficients((b - a) / (b + a))
        central = temme_tail(xp, coefficients, stirling.eta, stirling.size, stirling.scale, above)
        scale = xp.where(large & (xp.abs(gap) < CENTRAL * a), central, scale)
    tail = xp.exp(exponent) * scale
    tail = xp.where(exponent < lengths.vanishing, 0.0, tail)
    found = xp.where(above ^ upper, 1 - tail, tail)

    power, rest = xp.exp(log_power), a * _series(a, b, x)
    near_zero = xp.where(upper, -xp.expm1(log_power) - power * rest, power * (1 + rest))
    small = (a < lengths.small) & (b * x < lengths.small) & (x < _SERIES_REACH)
    found = xp.where(small, near_zero, found)
    return xp.where(found > 1, 1.0, found)


def beta_density(xp: Any, point: Point, log_factor: Any = 0.0) -> Array:
    """The density times `exp(log_factor)`, at a point such as `beta_tail` takes."""
    point = point.mirrored_where(xp, point.a > point.b)
    a, b, _, _, log_x, log_y, _ = point
    lengths, stirling = lengths_for(a), _by_stirling(xp, point)
    large, by_shifting = a >= lengths.large, _log_power(xp, point, lowered=True) + (b - 1) * log_y
    exponent = xp.where(large, stirling.exponent - log_x - log_y, by_shifting) + log_factor
    found = xp.exp(exponent) * xp.where(large, stirling.scale, a)
    return xp.where(exponent < lengths.vanishing, 0.0, found)


def _ends(a: Array, b: Array, x: Array) -> tuple[Array, Array, Array]:
    """Where all of the mass is at 0, where it is all at 1, and where `betainc` is defined."""
    at_zero, at_one = (a == 0) | (b == math.inf), (b == 0) | (a == math.inf)
    return at_zero, at_one, (a >= 0) & (b >= 0) & (x >= 0) & (x <= 1) & ~(at_zero & at_one)


def betainc_value(xp: Any, a: Array, b: Array, x: Array, upper: bool = False) -> Array:
    """`betaincc(a, b, x)` if `upper`, and else `betainc(a, b, x)`."""
    defined, point = _ends(a, b, x)[2], beta_point(xp, a, b, x)
    y, first, last = beta_tail(xp, point.mirrored() if upper else point), float(upper), 1.0 - upper
    y = xp.where(b == math.inf, last, xp.where(a == math.inf, first, y))
    y = xp.where(x == 0, first, xp.where(x == 1, last, y))
    return xp.where(defined, y, math.nan)


def betainc_density(xp: Any, a: Array, b: Array, x: Array) -> Array:
    """The derivative of `betainc(a, b, x)` in `x`."""
    at_zero, at_one, defined = _ends(a, b, x)
    point = beta_point(xp, a, b, x)
    near, far, distance = point.mirrored_where(xp, x == 1)[:3]
    end = density_at_zero(xp, near, distance, far * (1 - (far - 1) * distance), far * (far + 1))
    y = xp.where(distance == 0, end, beta_density(xp, point))
    return xp.where(defined, xp.where(at_zero | at_one, 0.0, y), math.nan)
