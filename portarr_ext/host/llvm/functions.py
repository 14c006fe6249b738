"""The standard's elementwise functions, on vectors."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from portarr_ext.host.llvm.code import BITS, Lanes


def _maximum(a: Lanes, b: Lanes) -> Lanes:
    return (b != b).select(b, b.at_least(a)) if a.floating else a.at_least(b)


def _minimum(a: Lanes, b: Lanes) -> Lanes:
    return (b != b).select(b, b.at_most(a)) if a.floating else a.at_most(b)


def _divisor(a: Lanes, b: Lanes) -> Lanes:
    """`b`, or 1 where dividing by it could trap."""
    return ((b == 0) | (b == -1) if a.signed else b == 0).select(1, b)


def _remainder(a: Lanes, b: Lanes) -> Lanes:
    rest = a.libm("fmod", b) if a.floating else a % _divisor(a, b)  # which has the sign of a
    rest = ((rest != 0) & ((rest < 0) ^ (b < 0))).select(rest + b, rest)
    return (rest == 0).select(rest.intrinsic("copysign", b), rest) if a.floating else rest


def _floor_divide(a: Lanes, b: Lanes) -> Lanes:
    if a.floating:
        rest, ratio = _remainder(a, b), a / b
        whole = ((a - rest) / b).intrinsic("rint").intrinsic("copysign", ratio)
        edge = (_abs(rest) == math.inf).select(-1, ratio.intrinsic("floor"))
        edge = ((rest != rest) & (b != 0)).select(rest, edge)  # of an infinity, as in Python
        return (_abs(whole) < math.inf).select(whole, edge)
    whole = a // (safe := _divisor(a, b))
    if a.signed:
        whole = (b == -1).select(-a, ((whole * safe != a) & ((a ^ b) < 0)).select(whole - 1, whole))
    return (b == 0).select(0, whole)


def _abs(x: Lanes) -> Lanes:
    return x.intrinsic("fabs") if x.floating else (x < 0).select(-x, x)


def _in_range(count: Lanes) -> Lanes:
    return (count & -BITS[count.dtype]) == 0  # LLVM leaves any other shift undefined


def _right_shift(x: Lanes, count: Lanes) -> Lanes:
    if x.signed:
        return x >> _in_range(count).select(count, BITS[x.dtype] - 1)
    return _in_range(count).select(x >> count, 0)


_EXACT: dict[str, Callable[..., Lanes]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "negative": operator.neg,
    "equal": operator.eq,
    "not_equal": operator.ne,
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
    **{f"{kind}_and": operator.and_ for kind in ("logical", "bitwise")},
    **{f"{kind}_or": operator.or_ for kind in ("logical", "bitwise")},
    **{f"{kind}_xor": operator.xor for kind in ("logical", "bitwise")},
    "logical_not": operator.invert,
    "bitwise_invert": operator.invert,
    "bitwise_left_shift": lambda x, count: _in_range(count).select(x << count, 0),
    "bitwise_right_shift": _right_shift,
    "where": Lanes.select,
    "abs": _abs,
    "maximum": _maximum,
    "minimum": _minimum,
    "remainder": _remainder,
    "floor_divide": _floor_divide,
    "sign": lambda x: (x > 0).select(1, (x < 0).select(-1, x + 0)),
}
_INTRINSICS = {"round": "rint"}
_INTRINSICS |= {name: name for name in ("sqrt", "floor", "ceil", "trunc", "copysign")}

# The C library takes one number at a time, and is slower than NumPy's vector code by more than
# fusion gains. So the commonest functions have series here, good to a few last places.


class _Format(NamedTuple):
    integer: str
    mantissa: int
    bias: int
    exp_terms: int
    log_terms: int


_FORMATS = {
    "float32": _Format("int32", 23, 127, 7, 5),
    "float64": _Format("int64", 52, 1023, 13, 11),
}
_LOG_2_HIGH, _LOG_2_LOW = 0.693359375, -2.1219444005469057e-4  # a multiple of the first is exact


def _series(x: Lanes, coefficients: Sequence[float]) -> Lanes:
    total = x.lift(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total.times_plus(x, coefficient)
    return total


def _exp_parts(x: Lanes) -> tuple[Lanes, Lanes, Lanes]:
    """exp(x) = (1 + q) a b, where q is small and a and b are powers of 2. `x` is not far out."""
    integer, mantissa, bias, terms, _ = _FORMATS[x.dtype]
    rounder = x.lift(1.5 * 2**mantissa)  # adding it leaves the nearest integer in the low bits
    rounded = x.times_plus(math.log2(math.e), rounder)
    n = rounded - rounder
    r = n.times_plus(-_LOG_2_LOW, n.times_plus(-_LOG_2_HIGH, x))
    q = (r * r).times_plus(_series(r, [1 / math.factorial(k) for k in range(2, terms + 1)]), r)
    both = (rounded.view(integer) - (rounder.view(integer) - 2 * bias)).astype(f"u{integer}")
    a, b = ((k << mantissa).view(x.dtype) for k in (both >> 1, both - (both >> 1)))
    return q, a, b


def _limits(x: Lanes) -> tuple[Lanes, Lanes]:
    """Where `exp` has become 0, and where infinite."""
    _, mantissa, bias, _, _ = _FORMATS[x.dtype]
    return x.lift(-(bias + mantissa) * math.log(2)), x.lift((bias + 1.4) * math.log(2))


def _exp(x: Lanes) -> Lanes:
    low, high = _limits(x)
    gone = x < low  # to compute that 0 would take many CPUs a hundred cycles
    q, a, b = _exp_parts(gone.select(0, high.at_most(x)))
    return gone.select(0, q.times_plus(a, a) * b)


@functools.cache
def _economised(count: int) -> list[float]:
    """So many coefficients for `expm1(r) / r` within ±log(2) / 2, where Taylor's need one more."""
    reach = math.log(2) / 2
    taylor = [1 / math.factorial(k + 1) for k in range(count + 1)]
    chebyshev = np.polynomial.Chebyshev.basis(count, (-reach, reach))
    ripple = chebyshev.convert(kind=np.polynomial.Polynomial).coef
    return (taylor - ripple * (taylor[-1] / ripple[-1]))[:-1].tolist()


def loose_exp(x: Lanes) -> Lanes:
    """`exp`, in fewer steps: it is 0 for a result that is subnormal or nearly so."""
    integer, mantissa, bias, terms, _ = _FORMATS[x.dtype]
    gone, rounder = x < (2 - bias) * math.log(2), x.lift(1.5 * 2**mantissa + bias - 1)
    x = _limits(x)[1].at_most(x)
    rounded = x.times_plus(math.log2(math.e), rounder)  # its low bits are half the power of 2
    n = rounded - rounder
    r = n.times_plus(-_LOG_2_LOW, n.times_plus(-_LOG_2_HIGH, x))
    twice = _series(r, [2.0, *(2 * c for c in _economised(terms - 1))])
    return gone.select(0, twice * (rounded.view(integer) << mantissa).view(x.dtype))


def _expm1(x: Lanes) -> Lanes:
    q, a, b = _exp_parts(x.lift(-40).at_least(_limits(x)[1].at_most(x)))
    near = q.times_plus(a * b, a * b - 1)
    return (x == 0).select(x, (x > 40).select(q.times_plus(a, a) * b, near))


def _tanh(x: Lanes) -> Lanes:
    q, a, b = _exp_parts(2 * x.lift(20).at_most(_abs(x)))
    grown = q.times_plus(a * b, a * b - 1)
    return (grown / (grown + 2)).intrinsic("copysign", x)


def _log(x: Lanes) -> Lanes:
    integer, mantissa, bias, _, terms = _FORMATS[x.dtype]
    tiny = x < 2.0 ** (1 - bias)
    bits = tiny.select(x * 2**mantissa, x).view(integer)
    count = (bits - x.lift(0.5**0.5).view(integer)) >> mantissa  # the rest is from √½ to √2
    rest = (bits - (count << mantissa)).view(x.dtype)
    n = tiny.select(count - mantissa, count).astype("int32").astype(x.dtype)
    # log(rest) is 2 atanh(s), and 2 s is excess − s × excess, whose first term has no rounding.
    excess = rest - 1
    s = excess / (rest + 1)
    series = _series(s * s, [2 / (2 * k + 1) for k in range(1, terms)])
    finite = n.times_plus(math.log(2), s.times_plus((s * s).times_plus(series, -excess), excess))
    return (x > 0).select(
        (x < math.inf).select(finite, x), (x == 0).select(-math.inf, x.lift(math.nan))
    )


def _log1p(x: Lanes) -> Lanes:
    u = 1 + x  # x / (u − 1) makes up for the rounding of this sum
    return ((u == 1) | (u == math.inf)).select(x, _log(u) * (x / (u - 1)))


_SERIES = {"exp": _exp, "expm1": _expm1, "tanh": _tanh, "log": _log, "log1p": _log1p}
VECTORED = frozenset({*_EXACT, *_INTRINSICS, *_SERIES})
"""The functions that are not the C library's."""


def compute(name: str, first: Lanes, *rest: Lanes) -> Lanes:
    """The standard's function of that name."""
    if name in _EXACT:
        return _EXACT[name](first, *rest)
    if name in _INTRINSICS:
        return first.intrinsic(_INTRINSICS[name], *rest)
    return _SERIES[name](first) if name in _SERIES else first.libm(name, *rest)
