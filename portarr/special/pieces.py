"""What the formulas of several special functions are made of.

A compiler may fuse a product into a sum. So extra digits are kept by rounding to a grid, on which
products are exact either way.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from portarr.dispatch.arrays import dtype_of
from portarr.dispatch.backend import Array
from portarr.dispatch.protocol import Namespace
from portarr.ops.activations import polynomial
from portarr.special.coefficients import COTANGENT, SINE

Table = Mapping[str, tuple[Sequence[float], Sequence[float]]]
"""For each dtype, the coefficients of a numerator and of a denominator."""


def fitted(table: Table, x: Array) -> Array:
    """The value at `x` of one of the approximations in `coefficients`."""
    above, below = table[dtype_of(x)]
    top = polynomial(above, x)
    return top / polynomial(below, x) if len(below) > 1 else top


def by_dtype(x: Array, float32: Any, float64: Any) -> Any:
    """The one of two values that suits the dtype of `x`."""
    return float64 if dtype_of(x) == "float64" else float32


def at_most(xp: Namespace[Array], x: Array, bound: float) -> Array:
    """The lesser of the two. NaN stays, and at the bound `x` keeps its whole gradient."""
    return xp.where(x > bound, bound, x)


def on_grid(xp: Namespace[Array], x: Array, bits: int) -> Array:
    """`x`, rounded to so many binary places."""
    return xp.round(x * 2.0**bits) * 2.0**-bits


def exp_of_sum(xp: Namespace[Array], large: Array, small: Array) -> tuple[Array, Array]:
    """`exp(large + small)` as `power * (1 + lost)`, which makes up for the rounding of the sum."""
    total = large + small
    return xp.exp(total), (large - total) + small


def sine_over_pi(xp: Namespace[Array], x: Array) -> Array:
    """`sin(pi x) / pi`, which is exactly 0 at the integers."""
    nearest = xp.round(x)
    r = x - nearest
    square = r * r
    size = r + r * (square * fitted(SINE, square))
    return xp.where(xp.round(nearest * 0.5) * 2 == nearest, size, -size)


def pi_cotangent(xp: Namespace[Array], x: Array) -> Array:
    """`pi cot(pi x)`, which is exactly 0 half way between the integers."""
    r = x - xp.round(x)
    return (1 - 2 * r) * (1 + 2 * r) * fitted(COTANGENT, r * r) / r


def flat_from(x: Array) -> float:
    """The size from which a series in `1 / x` is only its first term, in the dtype of `x`."""
    return by_dtype(x, 2.0**24, 2.0**53)
