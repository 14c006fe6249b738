"""Exponentials, logarithms, powers and the hyperbolic functions, on vectors."""

import math
from fractions import Fraction
from typing import Any

from portarr_ext.host.llvm.code import Lanes
from portarr_ext.host.llvm.floats import (
    FORMATS,
    Series,
    cancelled,
    exact_product,
    exact_sum,
    horner,
    parts,
    sign_flipped,
    size_of,
)

_LOG_2 = Fraction("0.6931471805599453094172321214581765680755")
_LOG_10 = Fraction("2.3025850929940456840179914546843642076011")
_EXPONENT_BITS = 11
"""A constant that ends in so many zero bits is exact when it is multiplied by any exponent."""

_REDUCED = -math.log(2) / 2, math.log(2) / 2
_EXP_FROM_1 = Series(lambda k: 1 / math.factorial(k + 1), _REDUCED, (6, 12))
_EXP_FROM_2 = Series(lambda k: 1 / math.factorial(k + 2), _REDUCED, (6, 11))
# These are series in x², for the terms of 2 atanh(x) or of sinh(x) from that power on.
_ATANH_FROM_3 = Series(lambda k: 2 / (2 * k + 3), (0, 0.0295), (3, 7))
_ATANH_FROM_5 = Series(lambda k: 2 / (2 * k + 5), (0, 0.0295), (3, 7))
_SINH_FROM_3 = Series(lambda k: 1 / math.factorial(2 * k + 3), (0, 1), (4, 7))


def _limits(x: Lanes) -> tuple[Lanes, Lanes]:
    """Return where `exp` has become 0, and where even half of it is infinite."""
    _, mantissa, bias = FORMATS[x.dtype]
    return x.lift(-(bias + mantissa) * math.log(2)), x.lift((bias + 2.4) * math.log(2))


def _doublings(x: Lanes) -> tuple[Lanes, Lanes, Lanes]:
    """Return the integer n nearest to x / log 2, and two powers of 2 whose product is 2ⁿ."""
    integer, mantissa, bias = FORMATS[x.dtype]
    rounder = x.lift(1.5 * 2**mantissa)  # adding it leaves the nearest integer in the low bits
    rounded = x.times_plus(math.log2(math.e), rounder)
    both = (rounded.view(integer) - (rounder.view(integer) - 2 * bias)).astype(f"u{integer}")
    a, b = ((k << mantissa).view(x.dtype) for k in (both >> 1, both - (both >> 1)))
    return rounded - rounder, a, b


def _less_doublings(x: Lanes, n: Lanes) -> Lanes:
    high, low = parts(-_LOG_2, x.dtype, spare=_EXPONENT_BITS)
    return n.times_plus(low, n.times_plus(high, x))


def _exp_parts(x: Lanes) -> tuple[Lanes, Lanes, Lanes]:
    """Write exp(x) as (1 + q) a b, where q is small and a and b are powers of 2."""
    n, a, b = _doublings(x)
    r = _less_doublings(x, n)
    return (r * r).times_plus(_EXP_FROM_2(r), r), a, b


def exp(x: Lanes) -> Lanes:
    low, high = _limits(x)
    gone = x < low  # to compute that 0 would take many CPUs a hundred cycles
    q, a, b = _exp_parts(gone.select(0, high.at_most(x)))
    return gone.select(0, q.times_plus(a, a) * b)


def loose_exp(x: Lanes) -> Lanes:
    """Compute `exp` in fewer steps, with 0 for a result that is subnormal or nearly so."""
    integer, mantissa, bias = FORMATS[x.dtype]
    gone, rounder = x < (2 - bias) * math.log(2), x.lift(1.5 * 2**mantissa + bias - 1)
    x = x.lift((bias + 1.4) * math.log(2)).at_most(x)
    rounded = x.times_plus(math.log2(math.e), rounder)  # its low bits are half the power of 2
    r = _less_doublings(x, rounded - rounder)
    twice = horner(r, [2.0, *(2 * c for c in _EXP_FROM_1.economised(x.dtype))])
    return gone.select(0, twice * (rounded.view(integer) << mantissa).view(x.dtype))


def expm1(x: Lanes) -> Lanes:
    q, a, b = _exp_parts(x.lift(-40).at_least(_limits(x)[1].at_most(x)))
    near = q.times_plus(a * b, a * b - 1)
    return (x == 0).select(x, (x > 40).select(q.times_plus(a, a) * b, near))


def tanh(x: Lanes) -> Lanes:
    q, a, b = _exp_parts(2 * x.lift(20).at_most(size_of(x)))
    grown = q.times_plus(a * b, a * b - 1)
    return (grown / (grown + 2)).intrinsic("copysign", x)


def _half_exp(x: Lanes) -> Lanes:
    q, a, b = _exp_parts(_limits(x)[1].at_most(size_of(x)))
    return q.times_plus(a, a) * (b * 0.5)


def cosh(x: Lanes) -> Lanes:
    half = _half_exp(x)
    return half + 0.25 / half


def sinh(x: Lanes) -> Lanes:
    half, z = _half_exp(x), x * x
    near = (x * z).times_plus(_SINH_FROM_3(z), x)
    return (z < 1).select(near, sign_flipped(half - 0.25 / half, x))


def _binade(x: Lanes) -> tuple[Lanes, Lanes]:
    """Write a positive number as 2ⁿ m, with m from √½ to √2."""
    integer, mantissa, bias = FORMATS[x.dtype]
    tiny = x < 2.0 ** (1 - bias)
    bits = tiny.select(x * 2**mantissa, x).view(integer)
    count = (bits - x.lift(0.5**0.5).view(integer)) >> mantissa
    n = tiny.select(count - mantissa, count).astype("int32").astype(x.dtype)
    return n, (bits - (count << mantissa)).view(x.dtype)


def _log_parts(x: Lanes) -> tuple[Lanes, Lanes, Lanes, Lanes]:
    """Write log(x) as n log 2 + excess + s × rest, where n and the excess are exact."""
    n, m = _binade(x)
    # log(m) is 2 atanh(s), and 2 s is excess − s × excess.
    excess = m - 1
    s = excess / (m + 1)
    return n, excess, s, (s * s).times_plus(_ATANH_FROM_3(s * s), -excess)


def _at_any_number(logarithm: Lanes, x: Lanes) -> Lanes:
    """Complete a logarithm of `x` that is right for positive, finite numbers."""
    edge = (x == 0).select(-math.inf, x.lift(math.nan))
    return (x > 0).select((x < math.inf).select(logarithm, x), edge)


def log(x: Lanes) -> Lanes:
    n, excess, s, rest = _log_parts(x)
    return _at_any_number(n.times_plus(math.log(2), s.times_plus(rest, excess)), x)


def _log_to(x: Lanes, log_of_base: Fraction) -> Lanes:
    """Compute a logarithm that is exact at the powers of its base."""
    n, excess, s, rest = _log_parts(x)
    high, low = parts(1 / log_of_base, x.dtype)
    whole, fraction = parts(_LOG_2 / log_of_base, x.dtype, spare=_EXPONENT_BITS)
    small = (s * rest).times_plus(high, excess.times_plus(low, n * fraction))
    return _at_any_number(n.times_plus(whole, excess.times_plus(high, small)), x)


def log2(x: Lanes) -> Lanes:
    return _log_to(x, _LOG_2)


def log10(x: Lanes) -> Lanes:
    return _log_to(x, _LOG_10)


def _log_of_sum(larger: Any, smaller: Lanes, doublings: Any = 0) -> Lanes:
    """Return log((larger + smaller) × 2 ** doublings), as if the sum were not rounded."""
    total, lost = exact_sum(larger, smaller)
    n, excess, s, rest = _log_parts(total)
    high, low = parts(_LOG_2, total.dtype, spare=_EXPONENT_BITS)
    n += doublings
    small = s.times_plus(rest, n.times_plus(low, lost / total))
    return _at_any_number(n.times_plus(high, excess + small), total)


def log1p(x: Lanes) -> Lanes:
    return (x == 0).select(x, _log_of_sum(1, x))


def _is_huge(x: Lanes) -> Lanes:
    """Return where 1 is lost beside x²."""
    return x > 2.0 ** (FORMATS[x.dtype].mantissa // 2 + 2)


def asinh(x: Lanes) -> Lanes:
    size, huge = size_of(x), _is_huge(size_of(x))
    bend = size / (1 + x.times_plus(x, 1).intrinsic("sqrt"))
    excess = huge.select(size - 1, size.times_plus(bend, size))
    return sign_flipped(_log_of_sum(1, excess, huge.select(x.lift(1), 0)), x)


def acosh(x: Lanes) -> Lanes:
    t, huge = x - 1, _is_huge(x)
    root = huge.select(0, t.times_plus(t, t + t).intrinsic("sqrt"))
    return _log_of_sum((x < 1).select(math.nan, x), root, huge.select(x.lift(1), 0))


def atanh(x: Lanes) -> Lanes:
    twice = 2 * size_of(x)
    excess = twice.times_plus(size_of(x) / (1 - size_of(x)), twice)
    return sign_flipped(0.5 * _log_of_sum(1, (twice > 2).select(math.nan, excess)), x)


def _long_log(x: Lanes) -> tuple[Lanes, Lanes]:
    """Return log(x) as two floats, with the ten or so more bits that a large power needs."""
    n, m = _binade(x)
    # log(m) = 2 atanh(s) = 2 s + ⅔ s³ + …, of which two terms are carried with their tails.
    excess, inverse = m - 1, 1 / (m + 1)
    s = excess * inverse
    s_tail = cancelled(-s, excess, s.times_plus(-2, excess)) * inverse
    z, z_tail = exact_product(s, s)
    cube, cube_tail = exact_product(z, s)
    third, third_tail = parts(Fraction(2, 3), x.dtype)
    second, tail = exact_product(cube, third)
    tail = z_tail.times_plus(s, cube_tail).times_plus(third, tail)
    tail = s_tail.times_plus(z.times_plus(2, 2), tail)
    rest = cube.times_plus(z.times_plus(_ATANH_FROM_5(z), third_tail), tail)
    high, low = parts(_LOG_2, x.dtype, spare=_EXPONENT_BITS)
    total, lost = exact_sum(n * high, s + s)
    total, also_lost = exact_sum(total, second)
    return exact_sum(total, n.times_plus(low, lost + also_lost) + rest)


def _long_exp(x: Lanes, tail: Lanes) -> Lanes:
    """Return exp(x + tail) with little more than its last rounding, so 10 ** 2 is exactly 100."""
    low, high = _limits(x)
    gone, tail = x < low - 1, (size_of(x) < 2 * high).select(tail, 0)
    x = gone.select(0, high.at_most(x))
    n, a, b = _doublings(x)
    first, second = parts(-_LOG_2, x.dtype)
    r = cancelled(n, first, x)
    near, lost = exact_sum(1, r)
    rest = (r * r).times_plus(_EXP_FROM_2(r), lost)
    y = near + n.times_plus(second, tail).times_plus(near + rest, rest)
    return gone.select(0, y * a * b)


def power(x: Lanes, y: Lanes) -> Lanes:
    size = size_of(x)
    logarithm, tail = _long_log(size)
    product, lost = exact_product(_at_any_number(logarithm, size), y)
    result = _long_exp(product, tail.times_plus(y, lost))
    result = ((y == 0) | (size == 1)).select(1, result)
    whole, half = y.intrinsic("rint") == y, y * 0.5
    result = (whole & (half.intrinsic("rint") != half)).select(sign_flipped(result, x), result)
    return (~whole & (x < 0) & (x > -math.inf)).select(math.nan, result)
