"""The standard's elementwise functions. Given only numbers, each returns a number."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from portarr.dispatch.backend import Array
from portarr.dispatch.dtypes import COMPLEX, FLOATING, INEXACT
from portarr.dispatch.interpreter import Traced, site_of, type_of
from portarr.dispatch.late import Late
from portarr.dispatch.primitive import bind
from portarr.errors import ArgumentError, ArgumentTypeError
from portarr.ops.composite import Composite
from portarr.primitives import elementwise as each
from portarr.primitives.elementwise import NUMBERS, Elementwise, on_numbers
from portarr.standard.operands import (
    BOOL_KIND,
    COMPLEX_KIND,
    FLOAT_KIND,
    FUNCTIONS,
    INT_KIND,
    SCALARS,
    as_operand,
    cast,
    copy,
    default_dtype,
    filled,
    kind_of,
    kind_of_number,
    promoted,
    together,
    widened,
)

ELEMENTWISE: dict[str, int] = {}
"""How many operands each elementwise function takes."""

_REAL = (float, int)


def _is_number(x: Any) -> bool:
    return type(x) in SCALARS or isinstance(x, np.generic)


def _of_numbers(name: str, *args: Any) -> Any:
    return Late.apply(on_numbers, name, *args)


def _listed(name: str, count: int, body: Callable[..., Any]) -> Callable[..., Any]:
    def of_one(x: Any, /) -> Any:
        return _of_numbers(name, x) if _is_number(x) else body(x)

    def of_two(x1: Any, x2: Any, /) -> Any:
        return _of_numbers(name, x1, x2) if _is_number(x1) and _is_number(x2) else body(x1, x2)

    function = of_one if count == 1 else of_two
    function.__name__ = function.__qualname__ = name
    FUNCTIONS[name], ELEMENTWISE[name] = function, count
    return function


def _composite(body: Callable[..., Any]) -> Callable[..., Any]:
    return _listed(body.__name__, body.__code__.co_argcount, body)


def _checked(name: str, args: Any, least: int, most: int) -> tuple[list[Any], str]:
    operands, dtype = promoted(args, least)
    if kind_of(dtype) > most:
        kinds = ("booleans", "integers", "real numbers")[most]
        raise ArgumentTypeError(f"{name} is not supported for {dtype}; it takes {kinds}")
    return operands, dtype


def _with_integer(primitive: Elementwise, operands: list[Any], dtype: str) -> Array:
    """A Python int that the array's dtype cannot hold would wrap on some backends."""
    limits, (x,) = np.iinfo(dtype), (value for value in operands if type(value) is not int)
    number = next(value for value in operands if type(value) is int)
    if limits.min <= number <= limits.max:
        return bind(primitive, operands)
    if primitive.gives is None:
        raise ArgumentError(f"{primitive.name}: {dtype} cannot hold {number}; cast the array first")
    same = on_numbers(primitive.name, *(value if type(value) is int else 0 for value in operands))
    return filled(x, type_of(x).shape, "bool", same)


def _direct(
    primitive: Elementwise,
    count: int,
    least: int = BOOL_KIND,
    most: int = COMPLEX_KIND,
    booleans: Callable[..., Array] | None = None,
) -> Callable[..., Any]:
    """The function that is this primitive. Operands below the kind `least` are cast up to it."""
    name, quick = primitive.name, FLOATING if most >= FLOAT_KIND else frozenset()

    def body(*args: Any) -> Array:
        first, last = args[0], args[-1]
        if isinstance(first, Traced) and first.type.dtype in quick:
            if type(last) in _REAL:
                return bind(primitive, (first, float(last)))
            if isinstance(last, Traced) and last.type.dtype == first.type.dtype:
                return bind(primitive, args)
        elif type(first) in _REAL and isinstance(last, Traced) and last.type.dtype in quick:
            return bind(primitive, (float(first), last))
        operands, dtype = _checked(name, args, least, most)
        if kind_of(dtype) == INT_KIND and int in map(type, operands):
            return _with_integer(primitive, operands, dtype)
        if dtype != "bool":
            return bind(primitive, operands)
        if booleans is None:
            raise ArgumentTypeError(f"{name} is not supported for booleans; cast them to numbers")
        return booleans(*together(operands))

    return _listed(name, count, body)


def truth(x: Any) -> Any:
    """Whether each element of an operand is nonzero."""
    x = as_operand(x)
    if type(x) in SCALARS:
        return x != 0
    return x if type_of(x).dtype == "bool" else each.not_equal(x, 0)


def _logical(primitive: Elementwise, count: int) -> Callable[..., Any]:
    return _listed(primitive.name, count, lambda *args: primitive(*together([*map(truth, args)])))


logical_and, logical_or = _logical(each.logical_and, 2), _logical(each.logical_or, 2)
logical_xor, logical_not = _logical(each.logical_xor, 2), _logical(each.logical_not, 1)

equal = _direct(each.equal, 2, booleans=lambda a, b: logical_not(logical_xor(a, b)))
not_equal = _direct(each.not_equal, 2, booleans=logical_xor)
less, less_equal, greater, greater_equal = (
    _direct(primitive, 2, INT_KIND, FLOAT_KIND)
    for primitive in (each.less, each.less_equal, each.greater, each.greater_equal)
)

add = _direct(each.add, 2, booleans=logical_or)
subtract, negative = _direct(each.subtract, 2), _direct(each.negative, 1)
multiply = _direct(each.multiply, 2, booleans=logical_and)
divide, _pow = _direct(each.divide, 2, FLOAT_KIND), _direct(each.pow, 2, INT_KIND)
floor_divide = _direct(each.floor_divide, 2, INT_KIND, FLOAT_KIND)
remainder = _direct(each.remainder, 2, INT_KIND, FLOAT_KIND)
maximum = _direct(each.maximum, 2, most=FLOAT_KIND, booleans=logical_or)
minimum = _direct(each.minimum, 2, most=FLOAT_KIND, booleans=logical_and)
abs, sign = _direct(each.abs, 1, booleans=copy), _direct(each.sign, 1)

bitwise_and = _direct(each.bitwise_and, 2, most=INT_KIND, booleans=logical_and)
bitwise_or = _direct(each.bitwise_or, 2, most=INT_KIND, booleans=logical_or)
bitwise_xor = _direct(each.bitwise_xor, 2, most=INT_KIND, booleans=logical_xor)
bitwise_invert = _direct(each.bitwise_invert, 1, most=INT_KIND, booleans=logical_not)
bitwise_left_shift = _direct(each.bitwise_left_shift, 2, INT_KIND, INT_KIND)
bitwise_right_shift = _direct(each.bitwise_right_shift, 2, INT_KIND, INT_KIND)

sqrt, exp, expm1, log, log1p, log2, log10 = (
    _direct(primitive, 1, FLOAT_KIND)
    for primitive in (each.sqrt, each.exp, each.expm1, each.log, each.log1p, each.log2, each.log10)
)
sin, cos, tan, asin, acos, atan = (
    _direct(primitive, 1, FLOAT_KIND)
    for primitive in (each.sin, each.cos, each.tan, each.asin, each.acos, each.atan)
)
sinh, cosh, tanh, asinh, acosh, atanh = (
    _direct(primitive, 1, FLOAT_KIND)
    for primitive in (each.sinh, each.cosh, each.tanh, each.asinh, each.acosh, each.atanh)
)
atan2, hypot, copysign, nextafter = (
    _direct(primitive, 2, FLOAT_KIND, FLOAT_KIND)
    for primitive in (each.atan2, each.hypot, each.copysign, each.nextafter)
)


def _stepping(primitive: Elementwise, most: int = FLOAT_KIND) -> Callable[..., Any]:
    def body(x: Array) -> Array:
        (x,), dtype = _checked(primitive.name, [x], BOOL_KIND, most)
        return primitive(x) if dtype in INEXACT else copy(x)

    return _listed(primitive.name, 1, body)


floor, ceil, trunc = _stepping(each.floor), _stepping(each.ceil), _stepping(each.trunc)
round = _stepping(each.round, COMPLEX_KIND)


def _is_complex(x: Array) -> bool:
    return type_of(x).dtype in COMPLEX


def _listed_power(power: float) -> float | None:
    return power if power in each.POWERS else None


@_composite
def pow(x1: Any, x2: Any) -> Array:
    if type(x2) is Late:  # one of `POWERS` must mean what it does as a plain number
        x2 = Late.read(Late.apply(_listed_power, x2)) or x2
    return _pow(x1, x2)


@_composite
def positive(x: Array) -> Array:
    return copy(x)


@_composite
def real(x: Array) -> Array:
    return each.real(x) if _is_complex(x) else copy(x)


@_composite
def imag(x: Array) -> Array:
    return each.imag(x) if _is_complex(x) else filled(x, *type_of(x), 0)


@_composite
def conj(x: Array) -> Array:
    return each.conj(x) if _is_complex(x) else copy(x)


@_composite
def square(x: Array) -> Array:
    return multiply(x, x)


@_composite
def reciprocal(x: Array) -> Array:
    return divide(1.0, x)


@_composite
def isnan(x: Array) -> Array:
    return not_equal(x, x)


@_composite
def isinf(x: Array) -> Array:
    if _is_complex(x):
        return logical_or(isinf(real(x)), isinf(imag(x)))
    return equal(abs(x), math.inf)


@_composite
def isfinite(x: Array) -> Array:
    if _is_complex(x):
        return logical_and(isfinite(real(x)), isfinite(imag(x)))
    return less(abs(x), math.inf)


@_composite
def signbit(x: Array) -> Array:
    return less(copysign(1.0, x), 0.0)


def _ratio_of_powers(a: Array, b: Array) -> tuple[Array, Array, Array]:
    """Where `a` is the larger, the larger, and `exp(smaller - larger)`, or 0 at an infinity."""
    # Not by maximum and abs, whose kinks would spoil the second derivative where the two are equal.
    first = each.greater(a, b)
    larger, smaller = each.where(first, a, b), each.where(first, b, a)
    endless = each.logical_and(each.equal(a, b), isinf(larger))
    gap = each.subtract(smaller, each.where(endless, 0.0, larger))
    return first, larger, each.exp(each.where(endless, -math.inf, gap))


@Composite
def _logaddexp(a: Array, b: Array) -> Array:
    _, larger, ratio = _ratio_of_powers(a, b)
    return each.add(larger, each.log1p(ratio))


@_logaddexp.gradient
def _logaddexp_rule(dy: Array, y: Array, a: Array, b: Array) -> tuple[Any, ...]:
    first, _, ratio = _ratio_of_powers(a, b)
    of_larger = each.divide(dy, each.add(ratio, 1.0))
    of_smaller = each.multiply(of_larger, ratio)
    return (
        lambda: each.where(first, of_larger, of_smaller),
        lambda: each.where(first, of_smaller, of_larger),
    )


@_composite
def logaddexp(x1: Any, x2: Any) -> Array:
    x1, x2 = together(_checked("logaddexp", [x1, x2], FLOAT_KIND, FLOAT_KIND)[0])
    return cast(_logaddexp(widened(x1), widened(x2)), type_of(x1).dtype)


def where(condition: Any, x1: Any, x2: Any, /) -> Any:
    if _is_number(condition):
        if _is_number(x1) and _is_number(x2):
            return _of_numbers("where", condition, x1, x2)
        condition = filled(x2 if _is_number(x1) else x1, (), "bool", truth(condition))
    condition = truth(condition)
    if _is_number(x1) and _is_number(x2):
        x1, x2 = as_operand(x1), as_operand(x2)
        kind = max(kind_of_number(x1), kind_of_number(x2))
        dtype = default_dtype(site_of(condition), kind, isinstance(condition, Traced))
        x2 = filled(condition, (), dtype, x2)
    operands, dtype = promoted([x1, x2])
    return each.where(condition, *(together(operands) if dtype == "bool" else operands))


def clip(x: Any, /, min: Any = None, max: Any = None) -> Any:
    if _is_number(x) and all(bound is None or _is_number(bound) for bound in (min, max)):
        x = x if min is None else maximum(x, min)
        return x if max is None else minimum(x, max)
    y = x
    # At a bound, x keeps the whole gradient. A bound of NaN gives NaN.
    for bound, beyond in ((min, less), (max, greater)):
        if bound is not None and not _unreachable(bound, x, beyond is less):
            y = where(logical_or(beyond(y, bound), isnan(bound)), bound, y)
    if y is x:
        return copy(x)
    keeps = not _is_number(x) and kind_of(type_of(x).dtype) == kind_of(type_of(y).dtype)
    return cast(y, type_of(x).dtype) if keeps else y


def _unreachable(bound: Any, x: Array, lower: bool) -> bool:
    """Whether an integer bound lies beyond all that the dtype of `x` holds."""
    if type(bound) is not int or type(x) in NUMBERS or kind_of(type_of(x).dtype) != INT_KIND:
        return False
    limits = np.iinfo(type_of(x).dtype)
    return bound <= limits.min if lower else bound >= limits.max


FUNCTIONS.update(where=where, clip=clip)
ELEMENTWISE.update(where=3)
