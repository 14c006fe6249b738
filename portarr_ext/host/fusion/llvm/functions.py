"""Each operation of a graph, on vectors."""

import math
import operator
from collections.abc import Callable, Sequence

from portarr_ext.host.fusion.llvm.lanes import F32, I32, Lanes


def maximum(a: Lanes, b: Lanes) -> Lanes:
    return ((a > b) | (a != a)).select(a, b)


def minimum(a: Lanes, b: Lanes) -> Lanes:
    return ((a < b) | (a != a)).select(a, b)


def _remainder(a: Lanes, b: Lanes) -> Lanes:
    rest = a.libm("fmod", b)  # which has the sign of a, and not of b
    rest = ((rest != 0) & ((rest < 0) ^ (b < 0))).select(rest + b, rest)
    return (rest == 0).select(rest.intrinsic("copysign", b), rest)


def _in_range(count: Lanes) -> Lanes:
    return (count & ~31) == 0  # LLVM leaves any other shift undefined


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
    "logical_and": operator.and_,
    "logical_or": operator.or_,
    "logical_xor": operator.xor,
    "logical_not": lambda x: x ^ 1,
    "where": Lanes.select,
    "broadcast": lambda x: x,
    "maximum": maximum,
    "minimum": minimum,
    "remainder": _remainder,
    "sign": lambda x: (x > 0).select(1, (x < 0).select(-1, x + 0)),
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "bitwise_invert": lambda x: x ^ -1,
    "bitwise_left_shift": lambda x, count: _in_range(count).select(x << count, 0),
    "bitwise_right_shift": lambda x, count: x >> _in_range(count).select(count, 31),
    "from_float": lambda x: x.cast("fptosi", I32),
}
_INTRINSICS = {"abs": "fabs", "round": "rint"}
_INTRINSICS |= {name: name for name in ("sqrt", "floor", "ceil", "trunc", "copysign")}

# The C library takes one number at a time, and is slower than NumPy's vector code by more than
# fusion gains. So the commonest functions have float32 series here, good to a few last places.

_ROUNDER = 1.5 * 2**23  # adding it leaves a number's nearest integer in the low bits


def _series(x: Lanes, coefficients: Sequence[float]) -> Lanes:
    total = x.lift(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total


def _exp_parts(x: Lanes) -> tuple[Lanes, Lanes, Lanes]:
    """exp(x) = (1 + q) a b, where q is small and a and b are powers of 2."""
    x = minimum(maximum(x, x.lift(-104)), x.lift(89))
    rounded = x * math.log2(math.e) + _ROUNDER
    n, count = rounded - _ROUNDER, rounded.cast("bitcast", I32) - 0x4B400000
    r = x - n * 0.693359375 - n * (math.log(2) - 0.693359375)  # the first product is exact
    q = r + r * r * _series(r, [1 / math.factorial(k) for k in range(2, 8)])
    a, b = (((k + 127) << 23).cast("bitcast", F32) for k in (count >> 1, count - (count >> 1)))
    return q, a, b


def _exp(x: Lanes) -> Lanes:
    q, a, b = _exp_parts(x)
    return (1 + q) * a * b


def _expm1(x: Lanes) -> Lanes:
    q, a, b = _exp_parts(x)
    return (x == 0).select(x, (x > 20).select((1 + q) * a * b, q * (a * b) + (a * b - 1)))


def _tanh(x: Lanes) -> Lanes:
    grown = _expm1(2 * minimum(x.intrinsic("fabs"), x.lift(10)))
    return (grown / (grown + 2)).intrinsic("copysign", x)


def _log(x: Lanes) -> Lanes:
    tiny = x < 2.0**-126
    bits = tiny.select(x * 2**23, x).cast("bitcast", I32)
    count = (bits - 0x3F3504F3) >> 23  # so that the rest is between √½ and √2
    rest = (bits - (count << 23)).cast("bitcast", F32)
    n, s = tiny.select(count - 23, count).cast("sitofp", F32), (rest - 1) / (rest + 1)
    finite = n * math.log(2) + s * _series(s * s, [2 / k for k in range(1, 11, 2)])
    return (x > 0).select(
        (x < math.inf).select(finite, x), (x == 0).select(-math.inf, x.lift(math.nan))
    )


def _log1p(x: Lanes) -> Lanes:
    u = 1 + x  # x / (u − 1) makes up for the rounding of this sum
    return ((u == 1) | (u == math.inf)).select(x, _log(u) * (x / (u - 1)))


_FLOAT32 = {"exp": _exp, "expm1": _expm1, "tanh": _tanh, "log": _log, "log1p": _log1p}


def compute(op: str, first: Lanes, *rest: Lanes) -> Lanes:
    if op in _EXACT:
        return _EXACT[op](first, *rest)
    if op == "abs" and not first.floating:
        return (first < 0).select(-first, first)
    if op in _INTRINSICS:
        return first.intrinsic(_INTRINSICS[op], *rest)
    if op in _FLOAT32 and first.element == F32:
        return _FLOAT32[op](first)
    return first.libm(op, *rest)
