"""Each primitive on complex arrays, as array code on their real and imaginary parts.

The formulas give what NumPy gives at infinities, NaN and signed zeros, which for the
functions is Annex G of C99. A primitive that has no formula stays with the library.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from portarr import namespace
from portarr.dispatch.dtypes import real_part
from portarr.dispatch.op import Op
from portarr.plugin import COMPLEX, Array, Kernels, Nested, Primitive, Rows, Type, astype, dtype_of
from portarr.primitives import elementwise


class Pair(NamedTuple):
    """The parts of a complex array."""

    re: Array
    im: Array


# Arithmetic


def _product(z: Pair, w: Pair, times: Callable[..., Array] = elementwise.multiply) -> Pair:
    return Pair(times(z.re, w.re) - times(z.im, w.im), times(z.re, w.im) + times(z.im, w.re))


def _quotient(z: Pair, w: Pair) -> Pair:
    """Smith's method (1962), which squares nothing and so does not overflow early."""
    xp = namespace(z.re)
    flat = xp.abs(w.re) >= xp.abs(w.im)
    larger, smaller = xp.where(flat, w.re, w.im), xp.where(flat, w.im, w.re)
    zero, ratio = flat & (larger == 0), smaller / larger
    scale = xp.where(zero, math.inf, 1 / (larger + smaller * ratio))
    y = _product(z, Pair(xp.where(flat, 1, ratio), -xp.where(flat, ratio, 1)))
    return Pair(xp.where(zero, z.re, y.re) * scale, xp.where(zero, z.im, y.im) * scale)


def _power(z: Pair, exponent: complex) -> Pair:
    """A whole power, by NumPy's products in NumPy's order, on which infinities depend."""
    xp, count = namespace(z.re), int(exponent.real)
    if count == 2:
        return _product(z, z)
    one = Pair(xp.ones_like(z.re), xp.zeros_like(z.re))
    y, square = None if count in (1, 3) else one, z
    for bit in reversed(f"{abs(count):b}"):
        if bit == "1":
            y = _product(y, square) if y else square
        square = _product(square, square)
    assert y is not None
    zero, at_zero = (z.re == 0) & (z.im == 0), 0 if count > 0 else math.nan
    return Pair(*(xp.where(zero, at_zero, x) for x in (y if count > 0 else _quotient(one, y))))


def _sign(z: Pair) -> Pair:
    xp = namespace(z.re)
    size = xp.hypot(*z)
    wide, tall = xp.isinf(z.re), xp.isinf(z.im)

    def share(x: Array, is_infinite: Array) -> Array:
        far = xp.where(wide & tall, math.nan, xp.where(is_infinite, xp.sign(x), 0))
        return xp.where(size == 0, 0, xp.where(size == math.inf, far, x / size))

    return Pair(share(z.re, wide), share(z.im, ~wide))


def _cast(x: Any, dtype: str) -> Any:
    if dtype not in COMPLEX:
        return astype(x.re, dtype)
    if type(x) is Pair:
        return Pair(*(astype(part, real_part(dtype)) for part in x))
    return Pair(re := astype(x, real_part(dtype)), namespace(x).zeros_like(re))


# Exponentials, logarithms and roots


def _grown(power: Array, factors: Sequence[Array], scale: float = 1) -> list[Array]:
    """Each factor times `scale * exp(power)`, which may overflow where their product does not."""
    xp, most = namespace(power), int(math.log(np.finfo(dtype_of(power)).max))
    once, twice = power > most, power > 2 * most
    first = xp.exp(power - xp.where(twice, 2 * most, xp.where(once, most, xp.zeros_like(power))))
    second, third = (xp.where(x, math.exp(most), xp.ones_like(first)) for x in (once, twice))
    return [x * third * second * (first * scale) for x in factors]


def _exp(z: Pair) -> Pair:
    xp = namespace(z.re)
    re, im = _grown(z.re, [xp.cos(z.im), xp.sin(z.im)])
    lost, gone = ~xp.isfinite(z.im), z.re == -math.inf
    re = xp.where(lost & xp.isinf(z.re), xp.maximum(z.re, 0), re)
    return Pair(re, xp.where((z.im == 0) | (lost & gone), xp.copysign(0.0, z.im), im))


def _hyperbolic(x: Array, y: Array, odd: bool) -> Pair:
    """`sinh` of `x + iy` if `odd`, and else `cosh`."""
    xp, size = namespace(x), abs(x)
    side, cosine, sine = xp.copysign(1.0, x), xp.cos(y), xp.sin(y)
    factors = [cosine * side, sine] if odd else [cosine, sine * side]
    near = [xp.sinh(size), xp.cosh(size)][:: 1 if odd else -1]
    far = _grown(size, factors, 0.5)
    re, im = (xp.where(size > 40, a, b * c) for a, b, c in zip(far, near, factors, strict=True))
    lost = ~xp.isfinite(y)
    re, im = xp.where(lost & xp.isinf(x), size, re), xp.where(y == 0, factors[1], im)
    axial = lost & (x == 0)
    return Pair(xp.where(axial, x, re), im) if odd else Pair(re, xp.where(axial, 0, im))


def _sin(z: Pair) -> Pair:
    return Pair(*_hyperbolic(z.im, z.re, odd=True)[::-1])


def _scaled(z: Pair) -> tuple[Pair, Array]:
    """`z` times an even power of 2 with which its size is neither infinite nor subnormal.

    The root of that factor comes with it.
    """
    xp, limits = namespace(z.re), np.finfo(dtype_of(z.re))
    size = xp.maximum(xp.abs(z.re), xp.abs(z.im))
    root = xp.where(size > float(limits.max) / 4, 0.5, xp.ones_like(size))
    root = xp.where(size < 4 * float(limits.smallest_normal), 2.0**32, root)
    return Pair(z.re * (root * root), z.im * (root * root)), root


def _log(z: Pair) -> Pair:
    xp, (w, root) = namespace(z.re), _scaled(z)
    size = xp.hypot(*w)
    a, b = (pick(xp.abs(z.re), xp.abs(z.im)) for pick in (xp.maximum, xp.minimum))
    near_one = xp.log1p((a - 1) * (a + 1) + b * b) / 2
    re = xp.where((size > 0.71) & (size < 1.73), near_one, xp.log(size) - 2 * xp.log(root))
    return Pair(re, xp.atan2(z.im, z.re))


def _sqrt(z: Pair) -> Pair:
    """The larger part has no difference in it, and the smaller follows from their product."""
    xp, (w, root) = namespace(z.re), _scaled(z)
    larger = xp.sqrt((xp.abs(w.re) + xp.hypot(*w)) / 2) / root
    smaller = xp.where(larger == 0, 0, xp.abs(z.im) / (2 * larger))
    re, im = xp.where(z.re < 0, smaller, larger), xp.where(z.re < 0, larger, smaller)
    re, im = (xp.where(xp.isinf(z.im), math.inf, x) for x in (re, im))
    return Pair(re, xp.copysign(im, z.im))


_FORMULAS: dict[str, Callable[..., Any]] = {
    "real": lambda z: z.re,
    "imag": lambda z: z.im,
    "conj": lambda z: Pair(z.re, -z.im),
    "equal": lambda z, w: (z.re == w.re) & (z.im == w.im),
    "not_equal": lambda z, w: (z.re != w.re) | (z.im != w.im),
    "abs": lambda z: elementwise.hypot(*z),
    "astype": _cast,
    "multiply": _product,
    "matmul": lambda z, w: _product(z, w, namespace(z.re).matmul),
    "divide": _quotient,
    "pow": _power,
    "sign": _sign,
    "exp": _exp,
    "sinh": lambda z: _hyperbolic(z.re, z.im, odd=True),
    "cosh": lambda z: _hyperbolic(z.re, z.im, odd=False),
    "sin": _sin,
    "cos": lambda z: _hyperbolic(-z.im, z.re, odd=False),
    "log": _log,
    "sqrt": _sqrt,
}
_WHOLE = {*range(-99, 100)} - {0}
"""The exponents for which NumPy multiplies."""
_PART_BY_PART = {
    *("add", "subtract", "negative", "round", "where", "stop_gradient", "materialise"),
    *("reshape", "permute_dims", "broadcast_to", "flip", "part", "concat", "replace"),
    *("take", "scatter", "embedding_grad", "sum", "cumulative_sum"),
}


def is_held_whole(primitive: Primitive) -> bool:
    """Whether its rule takes complex views, as that of a loop or a branch does."""
    if isinstance(primitive, Nested | Kernels):
        return not isinstance(primitive, Rows)
    return primitive.name in ("full", "literal", "fft")


def is_complex(x: Any) -> bool:
    """Whether an argument is a complex array, its type, or the name of such a dtype."""
    return isinstance(dtype := getattr(x, "dtype", x), str) and dtype in COMPLEX


def _dots(a: Array, b: Array) -> Array:
    """A product with a vector, which reads the matrix once where four real products would not."""
    return namespace(a).sum(a[..., None] * b[..., None, :, :], axis=-2)


def complex_body(primitive: Primitive) -> Callable[..., Any] | None:
    """For a primitive that has no `Formula`, array code in other complex primitives, if any."""
    if primitive.name == "matmul":
        return _dots
    # An operation that infers its own types has a generic body that is itself again.
    return primitive.generic if isinstance(primitive, Op) and primitive.infer is None else None


@dataclass(frozen=True)
class Formula:
    """A primitive as a function that takes two real arrays in place of each complex one."""

    primitive: Primitive
    paired: tuple[bool, ...]
    """For each of the primitive's arguments, whether it comes in two parts."""

    @classmethod
    def of(cls, primitive: Primitive, args: Sequence[Any]) -> "Formula | None":
        """The formula for these arguments, if there is one. Arrays are views or types."""
        name = primitive.name
        if name not in _FORMULAS and name not in _PART_BY_PART:
            return None
        if name == "matmul" and 1 in (args[0].shape[-2], args[1].shape[-1]):
            return None
        if name == "pow" and not (type(args[1]) in elementwise.NUMBERS and args[1] in _WHOLE):
            return None
        numbers = elementwise.NUMBERS if primitive.elementwise and name != "pow" else ()
        paired = (type(x) in numbers or (is_complex(x) and type(x) is not str) for x in args)
        return cls(primitive, tuple(paired))

    @property
    def computes(self) -> bool:
        """Whether it is elementwise work, whose operands should all be in one region."""
        is_part = self.primitive in (elementwise.real, elementwise.imag)
        return isinstance(self.primitive, elementwise.Elementwise) and not is_part

    def split(self, args: Sequence[Any], parts: Callable[[Any, str], Sequence[Any]]) -> list[Any]:
        """Its arguments, from the primitive's. `parts` splits an array or a number of a dtype."""
        arrays = [x for x in itertools.compress(args, self.paired) if is_complex(x)]
        pairs = zip(args, self.paired, strict=True)
        return [y for x, paired in pairs for y in (parts(x, arrays[0].dtype) if paired else [x])]

    def types(self, args: Sequence[Any]) -> list[Any]:
        """`split`, for arguments with a `Type` for each array."""
        return self.split(args, lambda x, dtype: [Type(np.shape(x), real_part(dtype))] * 2)

    def __call__(self, *split: Any) -> Any:
        given = iter(split)
        args = [Pair(next(given), next(given)) if paired else next(given) for paired in self.paired]
        if formula := _FORMULAS.get(self.primitive.name):
            return formula(*args)
        halves = ([x[i] if type(x) is Pair else x for x in args] for i in range(2))
        return Pair(*(self.primitive(*half) for half in halves))
