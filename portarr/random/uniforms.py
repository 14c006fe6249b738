"""The uniform distribution.

Some compilers join a product and a sum into one operation with one rounding, and others do not.
Every product here is exact or stands alone, so that all give the same bits.
"""

import math
from typing import Any

from portarr.compiler.fuse import fuse
from portarr.dispatch.arrays import astype
from portarr.dispatch.backend import A, Array
from portarr.dispatch.dtypes import HALF
from portarr.dispatch.late import Late
from portarr.dispatch.routes import explainable
from portarr.errors import ArgumentError
from portarr.ops.operands import REAL
from portarr.primitives.elementwise import rounded
from portarr.random.arguments import (
    checked_shape,
    floating_dtype,
    is_array,
    parameter,
    real,
    words_of,
)
from portarr.random.draw import Recipe
from portarr.random.threefry import MANTISSA, Words, unit
from portarr.standard.operands import filled
from portarr.standard.rule_namespace import RuleNamespace


def without_bits(bits: int, x: Array) -> Array:
    """`x` rounded to so many bits fewer, with ties to even: Veltkamp's splitting."""
    spread = x * 2.0**bits + x
    return spread - (spread - x)


def _as_half(xp: RuleNamespace, x: Array, dtype: str) -> Array:
    y = without_bits(MANTISSA["float32"] - MANTISSA[dtype], x)
    if dtype == "float16":  # whose subnormal numbers are within float32's normal ones
        return xp.where(xp.abs(x) < 2.0**-14, xp.round(x * 2.0**24) * 2.0**-24, y)
    return y


def _multiply_add(a: Array, b: Array, c: Array, dtype: str) -> Array:
    """`a * b + c` with the product not rounded, by Dekker's exact product and Knuth's exact sum."""
    bits = MANTISSA[dtype] // 2 + 1
    a_high, b_high = without_bits(bits, a), without_bits(bits, b)
    a_low, b_low = a - a_high, b - b_high
    first, cross = a_high * b_high, a_high * b_low + a_low * b_high
    product = first + cross
    product_error = ((first - product) + cross) + a_low * b_low
    total = product + c
    of_c = total - product
    return total + (((product - (total - of_c)) + (c - of_c)) + product_error)


def _stretched(xp: RuleNamespace, share: Array, low: Array, high: Array, dtype: str) -> Array:
    """`low + share * (high - low)`, rounded as JAX rounds it where the CPU has a multiply-add."""
    shrink = xp.where(xp.maximum(xp.abs(low), xp.abs(high)) > 1e30, 2.0**-32, xp.ones_like(low))
    start, span = low * shrink, high * shrink - low * shrink  # or the splitting might overflow
    if dtype in HALF:
        y = _as_half(xp, share * _as_half(xp, span, dtype), dtype) + start
    else:
        y = _multiply_add(share, span, start, dtype)
    return xp.maximum(y * (1 / shrink), low)


_stretched.__name__ = "uniform"  # for its route
_fused_stretch = fuse(_stretched)


def _between(xp: RuleNamespace, words: Words, low: Array, high: Array, dtype: str) -> Array:
    return _stretched(xp, unit(xp, words, dtype), low, high, dtype)


def _bound(what: str, value: float, dtype: str) -> float:
    if not math.isfinite(rounded(value, dtype)):
        raise ArgumentError(f"uniform: {what} must be finite in {dtype}, not {value}")
    return value


@explainable
def uniform(key: A, shape: Any, *, low: Any = 0, high: Any = 1, dtype: Any = "float32") -> A:
    """Numbers spread evenly from `low` up to `high`, which may be arrays that broadcast to `shape`.

    They are below 1 by default; another `high` may be reached by rounding.

    >>> import portarr as pa
    >>> uniform(pa.random.key(0), 3)
    array([0.947667  , 0.9785799 , 0.33229148], dtype=float32)
    """
    words, shape = words_of("uniform", key), checked_shape("uniform", shape)
    dtype = floating_dtype("uniform", dtype, words[0])
    recipe = Recipe("uniform", unit, dtype, (dtype,))
    if type(low) in (int, float) and type(high) in (int, float) and (low, high) == (0, 1):
        return recipe.draw(shape, *words)[0]

    def as_bound(what: str, x: Any) -> Array:
        if is_array(x):
            return astype(parameter("uniform", what, x, REAL, words[0], shape), dtype)
        number = Late.apply(_bound, what, real("uniform", what, x), dtype)
        return filled(words[0], (), dtype, number)

    bounds = as_bound("low", low), as_bound("high", high)
    if is_array(low) or is_array(high):  # a step of its own, which has their gradients
        (x,) = recipe.draw(shape, *words)
        return _fused_stretch(x, *bounds, dtype)
    if low > high:
        raise ArgumentError(f"uniform: low must be at most high, but {low} > {high}; swap them")
    return recipe._replace(formula=_between).draw(shape, *words, *bounds)[0]
