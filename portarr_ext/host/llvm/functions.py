"""The standard's elementwise functions, on vectors."""

import math
import operator
from collections.abc import Callable

from portarr_ext.host.llvm import angles, exponentials
from portarr_ext.host.llvm.code import BITS, Lanes
from portarr_ext.host.llvm.floats import FORMATS, cancelled, or_from_libm


def _maximum(a: Lanes, b: Lanes) -> Lanes:
    return (b != b).select(b, b.at_least(a)) if a.floating else a.at_least(b)


def _minimum(a: Lanes, b: Lanes) -> Lanes:
    return (b != b).select(b, b.at_most(a)) if a.floating else a.at_most(b)


def _divisor(a: Lanes, b: Lanes) -> Lanes:
    """`b`, or 1 where dividing by it could trap."""
    return ((b == 0) | (b == -1) if a.signed else b == 0).select(1, b)


def _fmod(a: Lanes, b: Lanes) -> Lanes:
    _, mantissa, bias = FORMATS[a.dtype]
    size, unit = _abs(a), _abs(b)
    count = (size / unit).intrinsic("trunc")  # which is one too many if the ratio was rounded up
    rest = cancelled(-count, unit, size)
    rest = (rest < 0).select(rest + unit, rest).intrinsic("copysign", a)
    rare = (count > 2.0**mantissa) | (size.at_least(unit) > 2.0**bias)
    return or_from_libm(rest, rare, "fmod", a, b)


def _differs_in_sign(rest: Lanes, b: Lanes) -> Lanes:
    return (rest != 0) & ((rest < 0) ^ (b < 0))


def _remainder(a: Lanes, b: Lanes) -> Lanes:
    rest = _fmod(a, b) if a.floating else a % _divisor(a, b)  # which has the sign of a
    rest = _differs_in_sign(rest, b).select(rest + b, rest)
    return (rest == 0).select(rest.intrinsic("copysign", b), rest) if a.floating else rest


def _floor_divide(a: Lanes, b: Lanes) -> Lanes:
    if a.floating:
        # These are Python's steps. To take away the remainder with the sign of b could overflow.
        rest, ratio = _fmod(a, b), a / b
        near = (a - rest) / b
        near = _differs_in_sign(rest, b).select(near - 1, near)
        below = near.intrinsic("floor")
        whole = (near - below > 0.5).select(below + 1, below).intrinsic("copysign", ratio)
        return (b == 0).select(ratio, whole)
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


def _integer_power(x: Lanes, power: Lanes) -> Lanes:
    """Multiply by repeated squares, until no lane's power has a bit left. None is negative."""
    x, power = x.meet(power.astype("u" + power.dtype.lstrip("u")))
    result, square, bits = map(x.code.variable, (x.lift(1), x, power))
    with x.code.as_long_as(lambda: (bits.value != 0).any()):
        result.value *= ((bits.value & 1) != 0).select(square.value, 1)
        square.value *= square.value
        bits.value >>= 1
    return result.value


def _hypot(a: Lanes, b: Lanes) -> Lanes:
    _, mantissa, bias = FORMATS[a.dtype]
    larger, far, shift = (
        _abs(a).at_least(_abs(b)),
        2.0 ** (bias // 3),
        2.0 ** (bias // 2 + mantissa),
    )
    huge, tiny = larger > far, larger < 1 / far
    scale = huge.select(1 / shift, tiny.select(shift, a.lift(1)))
    root = (a * scale).times_plus(a * scale, (b * scale) * (b * scale)).intrinsic("sqrt")
    y = root * huge.select(shift, tiny.select(1 / shift, a.lift(1)))
    return ((_abs(a) == math.inf) | (_abs(b) == math.inf)).select(math.inf, y)


def _nextafter(a: Lanes, b: Lanes) -> Lanes:
    bits = a.view(FORMATS[a.dtype].integer)
    moved = ((a < b) ^ (a < 0)).select(bits + 1, bits - 1).view(a.dtype)
    moved = (a == 0).select(bits.lift(1).view(a.dtype).intrinsic("copysign", b), moved)
    return ((a < b) | (a > b)).select(moved, (a == b).select(b, a + b))


def _intrinsic(name: str) -> Callable[..., Lanes]:
    return lambda first, *rest: first.intrinsic(name, *rest)


_FUNCTIONS: dict[str, Callable[..., Lanes]] = {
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
    "hypot": _hypot,
    "nextafter": _nextafter,
    "pow": lambda x, y: exponentials.power(x, y) if x.floating else _integer_power(x, y),
    "round": _intrinsic("rint"),
    **{name: _intrinsic(name) for name in ("sqrt", "floor", "ceil", "trunc", "copysign")},
    **{name: getattr(angles, name) for name in ("sin", "cos", "tan")},
    **{name: getattr(angles, name) for name in ("asin", "acos", "atan", "atan2")},
    **{name: getattr(exponentials, name) for name in ("exp", "expm1", "log", "log1p")},
    **{name: getattr(exponentials, name) for name in ("log2", "log10", "sinh", "cosh", "tanh")},
    **{name: getattr(exponentials, name) for name in ("asinh", "acosh", "atanh")},
}


def compute(name: str, *operands: Lanes) -> Lanes:
    """The standard's function of that name."""
    return _FUNCTIONS[name](*operands)
