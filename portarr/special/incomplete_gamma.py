"""The formulas of the regularised incomplete gamma functions.

Every element takes the same steps: a power series, a continued fraction and Temme's expansion. One
of them is then chosen, so the others may overflow. The smaller tail is never found by subtraction.
"""

import math
from typing import Any

from portarr.dispatch.backend import Array
from portarr.primitives.elementwise import stop_gradient
from portarr.special.incomplete_terms import (
    CENTRAL,
    deviance,
    gamma_coefficients,
    lengths_for,
    log_factorial,
    stirling_error,
    temme_tail,
)

_ROOT_TWO_PI = math.sqrt(2 * math.pi)


def _series(a: Array, x: Array) -> Array:
    """The sum of `(-x)**n / (n! (a + n))` from `n = 1`."""
    total: Any = 0.0
    for n in range(lengths_for(a).series, 0, -1):
        total = ((-1) ** n / math.factorial(n) / (a + n) + total) * x
    return total


def _fraction(xp: Any, a: Array, x: Array, above: Array) -> Array:
    """`x**a exp(-x) / Γ(a)` over the upper tail where `x` is `above`, and else over the lower.

    The first is Legendre's continued fraction. The second has the terms `n x / (a - x + n)`.
    """
    first = xp.where(above, (x - a) + 1, a - x)
    # Terms in this unit cannot overflow with no division between them. It cancels in the result.
    unit = stop_gradient(1 / (1 + first))
    factor, fall = xp.where(above, a, x) * unit * unit, xp.where(above, unit * unit, 0.0)
    first, step = first * unit, xp.where(above, 2 * unit, unit)
    top: Any = 0.0
    bottom: Any = 1.0
    for n in range(lengths_for(a).fraction, 0, -1):
        top, bottom = n * (factor - n * fall) * bottom, (first + n * step) * bottom + top
    return (first + top / bottom) / unit


def gamma_tail(xp: Any, a: Array, x: Array, upper: bool) -> Array:
    """`gammaincc(a, x)` if `upper`, and else `gammainc(a, x)`."""
    lengths = lengths_for(a)
    large, above = a >= lengths.large, x >= a
    u = (x - a) / a
    distance, curvature = deviance(xp, u, x / a)
    log_power = a * xp.log(x) - log_factorial(xp, a)
    exponent = xp.where(large, -a * distance, log_power - x)
    scale = xp.where(large, xp.sqrt(a) * xp.exp(-stirling_error(a)) / _ROOT_TWO_PI, a)

    # The tail on the side of `x`, away from the mean.
    central = temme_tail(xp, gamma_coefficients(lengths), u * xp.sqrt(curvature), a, scale, above)
    outer = scale / _fraction(xp, a, x, above)
    tail = xp.exp(exponent) * xp.where(large & (xp.abs(u) < CENTRAL), central, outer)
    tail = xp.where((exponent < lengths.vanishing) | (x == math.inf), 0.0, tail)
    y = xp.where(above if upper else ~above, tail, 1 - tail)

    power, rest = xp.exp(log_power), a * _series(a, x)
    near_zero = -xp.expm1(log_power) - power * rest if upper else power * (1 + rest)
    y = xp.where((a < lengths.small) & (x < lengths.small), near_zero, y)
    y = xp.where(y > 1, 1.0, y)

    y = xp.where((x == 0) | (a == math.inf), float(upper), y)
    return xp.where(_is_defined(a, x), y, math.nan)


def _is_defined(a: Array, x: Array) -> Array:
    return (a >= 0) & (x >= 0) & ((a > 0) | (x > 0)) & ((a < math.inf) | (x < math.inf))


def gamma_density(xp: Any, a: Array, x: Array) -> Array:
    """The derivative of `gammainc(a, x)` in `x`."""
    lengths = lengths_for(a)
    large, log_x = a >= lengths.large, xp.log(x)
    by_stirling = -a * deviance(xp, (x - a) / a, x / a)[0] - stirling_error(a)
    exponent = xp.where(large, by_stirling - log_x, (a - 1) * log_x - x - log_factorial(xp, a))
    y = xp.exp(exponent) * xp.where(large, xp.sqrt(a) / _ROOT_TWO_PI, a)
    y = xp.where((exponent < lengths.vanishing) | (x == math.inf) | (a == math.inf), 0.0, y)
    y = xp.where(x == 0, density_at_zero(xp, a, x, 1 - x, 1.0), y)
    return xp.where(_is_defined(a, x), y, math.nan)


def density_at_zero(xp: Any, a: Array, x: Array, if_one: Array, slope_if_two: Any) -> Array:
    """The value and the slope at `x = 0` of a density that goes as `x**(a - 1)`."""
    steep = xp.where(a < 1, math.inf, xp.sqrt(x))  # whose slope is infinite
    return xp.where(a == 1, if_one, xp.where(a < 2, steep, xp.where(a == 2, slope_if_two * x, 0.0)))
