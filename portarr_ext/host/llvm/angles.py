"""The trigonometric functions and their inverses, on vectors."""

import functools
import math
from fractions import Fraction
from typing import Any

from portarr_ext.host.llvm.code import BITS, Lanes
from portarr_ext.host.llvm.floats import (
    FORMATS,
    Series,
    cancelled,
    exact_product,
    exact_sum,
    or_from_libm,
    parts,
    sign_flipped,
    size_of,
)

_PI = Fraction("3.14159265358979323846264338327950288419716939937510582097494459")
_QUARTER = {dtype: parts(-_PI / 2, dtype, 3) for dtype in FORMATS}
_LARGEST = {"float32": 2.0**18, "float64": 2.0**45}
"""Beyond this, three floats hold too few digits of π, and the C library reduces the angle."""


@functools.cache
def _of_tangent(k: int) -> float:
    """Return the coefficient of the power 2k + 1, given that the slope is 1 + tan²."""
    return sum(_of_tangent(i) * _of_tangent(k - 1 - i) for i in range(k)) / (2 * k + 1) if k else 1


# Each is a series in x², for what follows the function's first term, or the cosine's first two.
_REDUCED = 0, 0.66
_SINE = Series(lambda k: -((-1) ** k) / math.factorial(2 * k + 3), _REDUCED, (3, 6))
_COSINE = Series(lambda k: (-1) ** k / math.factorial(2 * k + 4), _REDUCED, (3, 6))
_TANGENT = Series(lambda k: _of_tangent(k + 1), _REDUCED, (7, 15))
_ARCSINE = Series(
    lambda k: math.comb(2 * k + 2, k + 1) / 4 ** (k + 1) / (2 * k + 3), (0, 0.25), (5, 13)
)
_ARCTANGENT = Series(lambda k: -((-1) ** k) / (2 * k + 3), (0, 0.25), (5, 12))


def _quarter_turns(x: Lanes) -> tuple[Lanes, Lanes, Lanes]:
    """Count those nearest to |x|, as a float and in an integer's low bits, and give what is left.

    What is left is exact for the first float of π/2, so two more floats must yet be taken from it.
    """
    integer, mantissa, _ = FORMATS[x.dtype]
    rounder = 1.5 * 2**mantissa  # adding it leaves the nearest integer in the low bits
    rounded = size_of(x).times_plus(2 / math.pi, rounder)
    n = rounded - rounder
    return n, rounded.view(integer), cancelled(n, _QUARTER[x.dtype][0], size_of(x))


def _at_any_angle(y: Lanes, name: str, x: Lanes) -> Lanes:
    return or_from_libm(y, size_of(x) > _LARGEST[x.dtype], name, x)


def _sine(x: Lanes, ahead: int) -> Lanes:
    """Return the sine of |x| plus so many quarter turns."""
    (n, bits, r), (_, second, third) = _quarter_turns(x), _QUARTER[x.dtype]
    r = n.times_plus(third, cancelled(n, second, r))
    z, bits = r * r, bits + ahead
    sine = (z * r).times_plus(_SINE(z), r)
    cosine = z.times_plus(z.times_plus(_COSINE(z), -0.5), 1)
    return sign_flipped(((bits & 1) != 0).select(cosine, sine), bits << (BITS[x.dtype] - 2))


def sin(x: Lanes) -> Lanes:
    return _at_any_angle(sign_flipped(_sine(x, 0), x), "sin", x)


def cos(x: Lanes) -> Lanes:
    return _at_any_angle(_sine(x, 1), "cos", x)


def tan(x: Lanes) -> Lanes:
    (n, bits, r), (_, second, third) = _quarter_turns(x), _QUARTER[x.dtype]
    # The tangent would magnify the rounding of the angle, so that is carried as a tail.
    product, lost = exact_product(n, second)
    r, tail = exact_sum(r, product)
    z, tail = r * r, tail + n.times_plus(third, lost)
    tangent, lost = exact_sum(r, z.times_plus(r.times_plus(_TANGENT(z), tail), tail))
    inverse = -1 / tangent
    y = ((bits & 1) != 0).select(inverse.times_plus(inverse * lost, inverse), tangent)
    return _at_any_angle(sign_flipped(y, x), "tan", x)


def _turned(eighths: Lanes, factor: Any, first: Lanes, rest: Lanes) -> Lanes:
    """Return so many eighths of a turn, plus `factor * (first + rest)`. The factor is exact."""
    high, low = parts(_PI / 4, first.dtype, spare=2)
    return first.times_plus(factor, eighths * high) + rest.times_plus(factor, eighths * low)


def _arcsine(x: Lanes) -> tuple[Lanes, Lanes, Lanes]:
    """Return where |x| > ½, and as two terms asin |x|, or in those lanes half of acos |x|."""
    steep = size_of(x) > 0.5
    z = steep.select(size_of(x).times_plus(-0.5, 0.5), x * x)
    first = steep.select(z.intrinsic("sqrt"), size_of(x))
    return steep, first, first * z * _ARCSINE(z)


def asin(x: Lanes) -> Lanes:
    steep, first, rest = _arcsine(x)
    return sign_flipped(steep.select(_turned(x.lift(2), -2, first, rest), first + rest), x)


def acos(x: Lanes) -> Lanes:
    steep, first, rest = _arcsine(x)
    eighths = steep.select((x < 0).select(x.lift(4), 0), 2)
    return _turned(eighths, sign_flipped(steep.select(x.lift(2), -1), x), first, rest)


def atan2(y: Lanes, x: Lanes) -> Lanes:
    integer, _, bias = FORMATS[x.dtype]
    steep = size_of(y) > size_of(x)
    a, b = steep.select(size_of(x), size_of(y)), steep.select(size_of(y), size_of(x))
    # Near the diagonal, the angle is measured from there.
    diagonal = (a + a > b) | (a == math.inf)
    scale = (b > 2.0 ** (bias - 1)).select(x.lift(0.5), 1)  # or a + b could overflow
    run = diagonal.select(a.times_plus(scale, b * scale), b)
    t = (a == b).select(0, diagonal.select((a - b) * scale, a) / run)
    eighths, backwards = diagonal.select(x.lift(1), 0), x.view(integer) < 0
    eighths = steep.select(2 - eighths, eighths)
    eighths = backwards.select(4 - eighths, eighths)
    factor, z = sign_flipped(steep.select(x.lift(-1), 1), x), t * t
    return sign_flipped(_turned(eighths, factor, t, t * z * _ARCTANGENT(z)), y)


def atan(x: Lanes) -> Lanes:
    return atan2(x, x.lift(1))
