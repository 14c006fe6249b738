"""What the vector functions are built from: polynomials, and sums and products that lose nothing.

`times_plus` rounds twice on a CPU with no fused instruction, so only `cancelled` may rely on one.
"""

import functools
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial

from portarr_ext.host.llvm import jit
from portarr_ext.host.llvm.code import Lanes


class Format(NamedTuple):
    integer: str
    mantissa: int
    bias: int


FORMATS = {"float32": Format("int32", 23, 127), "float64": Format("int64", 52, 1023)}
_TAYLOR_TERMS = 48


def size_of(x: Lanes) -> Lanes:
    return x.intrinsic("fabs")


def sign_flipped(x: Lanes, by: Lanes) -> Lanes:
    """Negate `x` where the top bit of `by` is set."""
    integer = FORMATS[x.dtype].integer
    return (x.view(integer) ^ (by.view(integer) & np.iinfo(integer).min)).view(x.dtype)


def parts(constant: Fraction, dtype: str, count: int = 2, spare: int = 0) -> list[float]:
    """Split a constant into floats that add up to it. The first ends in `spare` zero bits."""
    found: list[float] = []
    for _ in range(count):
        fraction, exponent = np.frexp(float(constant - sum(map(Fraction, found))))
        bits = FORMATS[dtype].mantissa + 1 - spare * (not found)
        found.append(float(np.ldexp(np.rint(np.ldexp(fraction, bits)), exponent - bits)))
    return found


def horner(x: Lanes, coefficients: Sequence[float]) -> Lanes:
    total = x.lift(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total.times_plus(x, coefficient)
    return total


class Series(NamedTuple):
    """A power series, which is evaluated as its interpolant at Chebyshev's nodes."""

    coefficient: Callable[[int], float]
    interval: tuple[float, float]
    counts: tuple[int, int]
    """How many terms the interpolant has in float32 and in float64."""

    def __call__(self, x: Lanes) -> Lanes:
        return horner(x, self.economised(x.dtype))

    @functools.cache  # noqa: B019, as every series is a global
    def economised(self, dtype: str) -> list[float]:
        nodes = Chebyshev.basis(self.counts[dtype == "float64"], self.interval)
        taylor = Polynomial([self.coefficient(k) for k in range(_TAYLOR_TERMS)])
        return np.array((taylor % nodes.convert(kind=Polynomial)).coef, np.float64).tolist()


def exact_sum(larger: Any, smaller: Lanes) -> tuple[Lanes, Lanes]:
    """Return the rounded sum, and what the rounding lost."""
    total = larger + smaller
    return total, (larger - total) + smaller


def _halves(x: Lanes) -> tuple[Lanes, Lanes]:
    integer, mantissa, _ = FORMATS[x.dtype]
    unit = 1 << (mantissa + 2) // 2
    high = ((x.view(integer) + unit // 2) & -unit).view(x.dtype)
    return high, x - high


def cancelled(a: Lanes, b: Any, c: Lanes) -> Lanes:
    """Compute `a * b + c` with one rounding on any CPU, where `c` is close to `-a * b`."""
    if jit.cpu().fuses:
        return a.intrinsic("fma", b, c)
    # Dekker, "A floating-point technique for extending the available precision", 1971.
    (a1, a2), (b1, b2), product = _halves(a), _halves(a.lift(b)), a * b
    return (product + c) + ((a1 * b1 - product) + a1 * b2 + a2 * b1 + a2 * b2)


def exact_product(a: Lanes, b: Any) -> tuple[Lanes, Lanes]:
    """Return the rounded product, and what the rounding lost."""
    product = a * b
    return product, cancelled(a, b, -product)


def or_from_libm(usual: Lanes, rare: Lanes, name: str, *args: Lanes) -> Lanes:
    """Return `usual`, with the result of the C library's function in the lanes that are `rare`."""
    code, result = usual.code, usual.code.variable(usual)
    with code.when(rare.any(), seldom=True):
        found = code.variable(usual)
        for i in code.range(0, usual.width):
            scalars = [x.lane(i) for x in args]
            y = code.call(name + "f" * (usual.dtype == "float32"), scalars, usual.dtype)
            found.value = (code.numbers(range(usual.width), "int32") == i.astype("int32")).select(
                y, found.value
            )
        result.value = rare.select(found.value, usual)
    return result.value
