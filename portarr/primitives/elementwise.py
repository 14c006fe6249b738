"""The elementwise primitives. Operands broadcast, and all but one may be Python numbers."""

import importlib
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from portarr.dispatch import autodiff
from portarr.dispatch.arrays import as_array, dtype_of
from portarr.dispatch.backend import Array, Backend
from portarr.dispatch.batches import aligned
from portarr.dispatch.dtypes import (
    COMPLEX,
    HALF,
    INEXACT,
    INTEGER,
    complex_of,
    host_dtype,
    real_part,
)
from portarr.dispatch.interpreter import Type, type_of
from portarr.dispatch.primitive import Primitive, Pullbacks, entry
from portarr.dispatch.registry import backend_of, type_backend
from portarr.errors import ArgumentError
from portarr.ops.operands import broadcast

# By name, or every user's type checker would follow it into torch, JAX and Dask.
host = importlib.import_module("array_api_compat.numpy")

NUMBERS = frozenset({bool, int, float, complex})
_QUICK = {name: getattr(math, name) for name in ("exp", "expm1", "cos", "log", "sqrt")}
_WIDE = frozenset({"float32", "float64"})


def on_numbers(name: str, *args: Any) -> Any:
    """An elementwise function of numbers alone, in double precision and with no warnings."""
    if name in _QUICK and type(args[0]) is float:
        try:
            return _QUICK[name](args[0])
        except (OverflowError, ValueError):  # where an array would get an infinity or NaN
            pass
    if not name.startswith("bitwise"):
        args = tuple(float(a) if type(a) is int else a for a in args)
    with np.errstate(all="ignore"):
        result = getattr(host, name)(*args)
    # A NumPy scalar may be a 0-d array's value, and must go on dividing by zero as arrays do.
    return result[()] if any(isinstance(a, np.generic) for a in args) else result.item()


def rounded(number: Any, dtype: str) -> Any:
    """A number as `dtype` would hold it, since some libraries refuse one that overflows."""
    large = dtype == "float32" and (1e38 <= number < math.inf or -math.inf < number <= -1e38)
    if large or dtype in HALF:
        with np.errstate(over="ignore"):
            return float(np.array(float(number), host_dtype(dtype)))
    return number


def broadcast_shape(name: str, shapes: Sequence[tuple[int, ...]]) -> tuple[int, ...]:
    """The shape to which all broadcast."""
    whole: tuple[int, ...] | None = shapes[0] if shapes else ()
    for shape in shapes:
        if whole is not None and shape != whole:
            whole = broadcast(whole, shape)
    if whole is None:
        listed = " and ".join(map(str, shapes))
        raise ArgumentError(f"{name} cannot broadcast shapes {listed} together")
    return whole


class Elementwise(Primitive):
    """A function of each element by itself. Its last array has the dtype in which it computes."""

    elementwise = True

    def __init__(
        self,
        name: str,
        pullbacks: Callable[..., Pullbacks] | None = None,
        *,
        gives: Callable[[str], str] | None = None,
        symbol: Callable[..., Any] | None = None,
        holomorphic: bool = True,
    ) -> None:
        """`gives` maps the operands' dtype to the result's, and `symbol` is the Python operator."""
        super().__init__(
            name, infer=self._infer, pullbacks=pullbacks, batch=self._batch, holomorphic=holomorphic
        )
        self.gives, self.symbol = gives, symbol
        entry(self)

    def _infer(self, *args: Any) -> Type:
        types = [type_of(x) for x in args if type(x) not in NUMBERS]
        dtype = types[-1].dtype
        shape = broadcast_shape(self.name, [given.shape for given in types])
        return Type(shape, self.gives(dtype) if self.gives else dtype)

    def _batch(self, size: int, mapped: Sequence[bool], *args: Any) -> Array:
        return self(*aligned(mapped, args))

    def compute(self, *args: Any) -> Any:
        for like in reversed(args):
            if type(like) not in NUMBERS:
                break
        else:
            return on_numbers(self.name, *args)
        backend: Any = type_backend(like)
        # Operators are quicker than functions and take numbers, but differ in other dtypes.
        if self.symbol and backend.dtype_name(like) in _WIDE and backend.scope is None:
            return as_array(self.symbol(*args))
        return super().compute(*args)

    def _on(self, backend: Backend, *args: Any) -> Any:
        like = next(x for x in reversed(args) if type(x) not in NUMBERS)
        dtype = backend.dtype_name(like)
        return super()._on(backend, *[_array(x, backend, like, dtype) for x in args])


def _array(x: Any, backend: Backend, like: Array, dtype: str) -> Array:
    return backend.full(like, (), dtype, rounded(x, dtype)) if type(x) in NUMBERS else x


def _boolean(dtype: str) -> str:
    return "bool"


def _same(g: Array) -> Array:
    return g


def _of_input(derivative: Callable[[Array], Array]) -> Callable[..., Pullbacks]:
    return lambda y, x: (lambda g: g * derivative(x),)


def _of_result(derivative: Callable[[Array], Array]) -> Callable[..., Pullbacks]:
    return lambda y, x: (lambda g: g * derivative(y),)


def zeros(g: Array) -> Array:
    """The gradient of what is constant between its steps."""
    return backend_of(g).full(g, type_of(g).shape, dtype_of(g), 0)


def _flat(y: Array, *args: Any) -> Pullbacks:
    return (zeros,) * len(args)


def nonzero_or_one(x: Array) -> Array:
    """A divisor for a numerator that is 0 wherever `x` is."""
    return where(equal(x, 0), 1, x)


def conjugate(x: Array) -> Array:
    """`conj`, of any dtype."""
    return conj(x) if type(x) not in NUMBERS and type_of(x).dtype in COMPLEX else x


# Comparisons and logic

equal = Elementwise("equal", gives=_boolean, symbol=operator.eq)
not_equal = Elementwise("not_equal", gives=_boolean, symbol=operator.ne)
less = Elementwise("less", gives=_boolean, symbol=operator.lt)
less_equal = Elementwise("less_equal", gives=_boolean, symbol=operator.le)
greater = Elementwise("greater", gives=_boolean, symbol=operator.gt)
greater_equal = Elementwise("greater_equal", gives=_boolean, symbol=operator.ge)

logical_and, logical_or = Elementwise("logical_and"), Elementwise("logical_or")
logical_xor, logical_not = Elementwise("logical_xor"), Elementwise("logical_not")
bitwise_and, bitwise_or = Elementwise("bitwise_and"), Elementwise("bitwise_or")
bitwise_xor, bitwise_invert = Elementwise("bitwise_xor"), Elementwise("bitwise_invert")
bitwise_left_shift = Elementwise("bitwise_left_shift")
bitwise_right_shift = Elementwise("bitwise_right_shift")

where: Elementwise = Elementwise(
    "where",
    lambda y, chosen, a, b: (None, lambda g: where(chosen, g, 0), lambda g: where(chosen, 0, g)),
    holomorphic=False,
)

# Arithmetic

add = Elementwise("add", lambda y, a, b: (_same, _same), symbol=operator.add, holomorphic=False)
subtract = Elementwise("subtract", lambda y, a, b: (_same, operator.neg), symbol=operator.sub)
negative = Elementwise("negative", lambda y, x: (operator.neg,), symbol=operator.neg)
multiply = Elementwise(
    "multiply", lambda y, a, b: (lambda g: g * b, lambda g: g * a), symbol=operator.mul
)
# No operator stands for it, as some libraries' multiply by the reciprocal of a number.
divide = Elementwise("divide", lambda y, a, b: (lambda g: g / b, lambda g: -g * (y / b)))


class _Dividing(Elementwise):
    """`floor_divide` or `remainder`. An integer over 0 gives 0, and the least one over -1 wraps."""

    def _on(self, backend: Backend, *args: Any) -> Any:
        a, b = args
        like = a if type(b) in NUMBERS else b
        if dtype_of(like) not in INTEGER or (type(b) in NUMBERS and b not in (0, -1)):
            return super()._on(backend, a, b)
        # For these two divisors, one library raises, one gives any number and one traps.
        a, b = (_array(x, backend, like, dtype_of(like)) for x in args)
        zero = equal(b, 0)
        negates = equal(b, -1) if dtype_of(like).startswith("int") else None
        y = super()._on(
            backend, a, where(zero if negates is None else logical_or(zero, negates), 1, b)
        )
        if self is remainder:
            return y
        return where(zero, 0, y if negates is None else where(negates, negative(y), y))


floor_divide = _Dividing("floor_divide", _flat)
remainder = _Dividing("remainder", lambda y, a, b: (_same, lambda g: -g * floor_divide(a, b)))


def _pow(y: Array, a: Any, b: Any) -> Pullbacks:
    if type(b) in NUMBERS:
        if b == 0:
            return (zeros,)
        return (_same if b == 1 else lambda g: g * (b * (a if b == 2 else pow(a, b - 1))),)

    # a**0 does not change with a, nor 0**b with b, though the formulas give NaN there.
    def of_b(g: Array) -> Array:
        if type(a) in NUMBERS:
            return g * y * (0.0 if a == 0 else log(complex(a) if dtype_of(y) in COMPLEX else a))
        flat = equal(a, 0) & greater_equal(real(b) if dtype_of(y) in COMPLEX else b, 0)
        return g * y * log(where(flat, 1, a))

    return (lambda g: g * b * pow(a, where(equal(b, 0) & equal(a, 0), b, b - 1))), of_b


def negative_power() -> ArgumentError:
    return ArgumentError("pow of integers needs a power of 0 or more; cast them to floats")


class _Pow(Elementwise):
    def _infer(self, *args: Any) -> Type:
        made = super()._infer(*args)
        if type(args[1]) is int and args[1] < 0 and made.dtype in INTEGER:
            raise negative_power()
        return made

    def compute(self, *args: Any) -> Any:
        x, power = args
        if type(power) is float and type(x) not in NUMBERS:
            # Libraries are quicker with a plain exponent, but some then take a half power for a
            # root, which differs at -0 and -inf. A half is a root here, as in NumPy and torch.
            if power == 0.5:
                return sqrt(x)
            if power not in (0, -0.5) and dtype_of(x) in _WIDE and backend_of(x).scope is None:
                return as_array(x**power)
        if type(power) is int and power < 0 and type(x) not in NUMBERS and dtype_of(x) in INTEGER:
            raise negative_power()
        return super().compute(x, power)


pow: Elementwise = _Pow("pow", _pow)


def _root(x: Array) -> Array:
    """The root for a fractional power, which at -0 and at -inf is that of their size."""
    return abs(sqrt(where(equal(x, -math.inf), math.inf, x)))


POWERS: dict[float, Callable[[Array], Array]] = {
    1: lambda x: astype(x, dtype_of(x)),
    2: lambda x: multiply(x, x),
    3: lambda x: multiply(multiply(x, x), x),
    4: lambda x: multiply(square := multiply(x, x), square),
    0.5: lambda x: sqrt(x),
    1.5: lambda x: multiply(abs(x), _root(x)),
    -0.5: lambda x: divide(1.0, _root(x)),
    -1.5: lambda x: divide(divide(1.0, abs(x)), _root(x)),
    -1: lambda x: divide(1.0, x),
    -2: lambda x: divide(1.0, multiply(x, x)),
}
"""The powers that kernels spell out, since a general one costs as much as fifty products."""


def _extreme(loses: Elementwise) -> Callable[..., Pullbacks]:
    def share(g: Array, this: Any, other: Any) -> Array:
        return where(loses(this, other), 0, where(equal(this, other), g / 2, g))

    return lambda y, a, b: (lambda g: share(g, a, b), lambda g: share(g, b, a))


maximum, minimum = Elementwise("maximum", _extreme(less)), Elementwise("minimum", _extreme(greater))

# Signs and steps


def _sign(y: Array, x: Array) -> Pullbacks:
    if dtype_of(x) not in COMPLEX:
        return (zeros,)
    return (lambda g: where(equal(x, 0), 0, (g - y * y * conj(g)) / (2 * nonzero_or_one(abs(x)))),)


sign = Elementwise("sign", _sign, holomorphic=False)
abs: Elementwise = Elementwise("abs", _of_input(sign), gives=real_part, holomorphic=False)
copysign = Elementwise("copysign", lambda y, a, b: (lambda g: g * sign(a) * sign(y), zeros))
nextafter = Elementwise("nextafter", lambda y, a, b: (lambda g: where(equal(a, b), 0, g), zeros))
floor, ceil = Elementwise("floor", _flat), Elementwise("ceil", _flat)
trunc, round = Elementwise("trunc", _flat), Elementwise("round", _flat)

# Powers, logarithms and angles

sqrt: Elementwise = Elementwise("sqrt", _of_result(lambda y: 0.5 / y))
exp = Elementwise("exp", _of_result(_same))
expm1 = Elementwise("expm1", _of_input(exp))
log = Elementwise("log", lambda y, x: (lambda g: g / x,))
log1p = Elementwise("log1p", lambda y, x: (lambda g: g / (1 + x),))
log2 = Elementwise("log2", lambda y, x: (lambda g: g / (x * math.log(2)),))
log10 = Elementwise("log10", lambda y, x: (lambda g: g / (x * math.log(10)),))

sin: Elementwise = Elementwise("sin", _of_input(lambda x: cos(x)))
cos: Elementwise = Elementwise("cos", _of_input(lambda x: -sin(x)))
tan = Elementwise("tan", _of_result(lambda y: 1 + y * y))
asin = Elementwise("asin", _of_input(lambda x: 1 / sqrt((1 - x) * (1 + x))))
acos = Elementwise("acos", _of_input(lambda x: -1 / sqrt((1 - x) * (1 + x))))
atan = Elementwise("atan", _of_input(lambda x: 1 / (1 + x * x)))
sinh: Elementwise = Elementwise("sinh", _of_input(lambda x: cosh(x)))
cosh: Elementwise = Elementwise("cosh", _of_input(sinh))
tanh = Elementwise("tanh", _of_result(lambda y: 1 - y * y))
asinh = Elementwise(
    "asinh", _of_input(lambda x: 1 / (sqrt(1 + x * x) if dtype_of(x) in COMPLEX else hypot(x, 1)))
)
acosh = Elementwise("acosh", _of_input(lambda x: 1 / (sqrt(x - 1) * sqrt(x + 1))))
atanh = Elementwise("atanh", _of_input(lambda x: 1 / ((1 - x) * (1 + x))))

hypot: Elementwise = Elementwise(
    "hypot",
    lambda y, a, b: (lambda g: g * (a / nonzero_or_one(y)), lambda g: g * (b / nonzero_or_one(y))),
)


def _atan2(y: Array, a: Any, b: Any) -> Pullbacks:
    def scaled(x: Any) -> Array:
        radius = nonzero_or_one(hypot(a, b))
        return x / radius / radius

    return (lambda g: g * scaled(b)), (lambda g: -g * scaled(a))


atan2 = Elementwise("atan2", _atan2)

# Complex numbers

real: Elementwise = Elementwise("real", lambda y, z: (_same,), gives=real_part, holomorphic=False)
conj: Elementwise = Elementwise("conj", lambda y, z: (conj,), holomorphic=False)
imag = Elementwise(
    "imag",
    lambda y, z: (lambda g: astype(g, complex_of(dtype_of(g))) * 1j,),
    gives=real_part,
    holomorphic=False,
)

# Casts and copies


def _unary(name: str, run: Any, infer: Any = type_of, pullbacks: Any = None) -> Primitive:
    def batch(size: int, mapped: Sequence[bool], *args: Any) -> Array:
        return primitive(*args)

    primitive = entry(Primitive(name, run=run, infer=infer, pullbacks=pullbacks, batch=batch))
    primitive.elementwise = True
    return primitive


def _stopped(xp: Any, x: Array) -> Array:
    library = autodiff.registered.get(backend_of(x).name)
    return x if library is None or dtype_of(x) not in INEXACT else library.stop_gradient(x)


astype: Primitive = _unary(
    "astype",
    lambda xp, x, dtype: xp.astype(x, backend_of(x).dtype(dtype), copy=True),
    lambda x, dtype: Type(type_of(x).shape, dtype),
    lambda y, x, dtype: (_same,),
)
"""`astype(x, dtype)` is always a new array."""

stop_gradient = _unary("stop_gradient", _stopped)

materialise = _unary("materialise", lambda xp, x: x, pullbacks=lambda y, x: (_same,))
"""`x`, of which a compiler must give every use the same bits, and so not compute it again."""

for _primitive in (real, imag, stop_gradient, materialise):
    _primitive.may_pass_on = True
