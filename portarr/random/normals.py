"""The normal distribution, by its quantile function."""

import math
import operator
from typing import Any

import numpy as np

from portarr.dispatch.backend import A, Array
from portarr.dispatch.constant_result import constant_result
from portarr.dispatch.dtypes import host_dtype, working_dtype
from portarr.dispatch.late import Late
from portarr.dispatch.routes import explainable
from portarr.errors import ArgumentError
from portarr.random.arguments import checked_shape, floating_dtype, real, words_of
from portarr.random.draw import Recipe
from portarr.random.threefry import MANTISSA, Words, unit
from portarr.special.normal import inverse_erf
from portarr.standard.operands import filled
from portarr.standard.rule_namespace import RuleNamespace

_FARTHEST = 10.0
"""How far out a truncated range may begin, for float32 to hold its probabilities."""


def quantile(xp: Any, u: Array, rest: Array) -> Array:
    """√2 erfinv(u), where `rest` is 1 − u² to full precision."""
    return inverse_erf(xp, u, rest) * math.sqrt(2)


def _normal(xp: RuleNamespace, words: Words, dtype: str) -> Array:
    nearly_one = 1 - 2.0 ** -(MANTISSA[dtype] + 1)
    u = 2 * unit(xp, words, dtype) - nearly_one
    return quantile(xp, u, (1 - u) * (1 + u))


@explainable
def normal(key: A, shape: Any, *, dtype: Any = "float32") -> A:
    """Numbers from the normal distribution with mean 0 and variance 1.

    >>> import portarr as pa
    >>> normal(pa.random.key(0), 3).round(4)
    array([ 1.6226,  2.0253, -0.4336], dtype=float32)
    """
    words, shape = words_of("normal", key), checked_shape("normal", shape)
    dtype = floating_dtype("normal", dtype, words[0])
    return Recipe("normal", _normal, dtype, (dtype,)).draw(shape, *words)[0]


def _inside(bound: float, towards: float, dtype: str) -> float:
    """The number of `dtype` that is next to `bound`, on that side."""
    with np.errstate(over="ignore"):
        nearest, end = np.array([bound, towards], host_dtype(dtype))
    outside = float(nearest) <= bound if towards > 0 else float(nearest) >= bound
    return float(np.nextafter(nearest, end) if outside else nearest)


@constant_result
def _truncation(low: float, high: float, dtype: str) -> tuple[float, ...]:
    """The parameters of `_truncated`. Each probability is worked out from its own tail."""
    least, most = _inside(low, math.inf, dtype), _inside(high, -math.inf, dtype)
    if not least <= most:
        raise ArgumentError(
            f"truncated_normal: low must be below high, with a {dtype} between them; got {low} "
            f"and {high}"
        )
    if low > _FARTHEST or high < -_FARTHEST:
        raise ArgumentError(
            f"truncated_normal: low must be at most {_FARTHEST:g} and high at least "
            f"{-_FARTHEST:g}, in standard deviations; got {low} and {high}"
        )
    a, b = low / math.sqrt(2), high / math.sqrt(2)
    near, far = sorted(map(abs, (a, b)))
    in_a_tail = a * b > 0 and near > 0.5
    width = math.erfc(near) - math.erfc(far) if in_a_tail else math.erf(b) - math.erf(a)
    return math.erf(a), width, math.erfc(-a), math.erfc(b), least, most


def _truncated(xp: RuleNamespace, words: Words, *parameters: Any) -> Array:
    start, width, before, after, least, most, wide = parameters
    share = unit(xp, words, wide) + 2.0 ** -(MANTISSA[wide] + 1)  # never 0 or 1
    rest = (before + share * width) * (after + (1 - share) * width)
    return xp.minimum(xp.maximum(quantile(xp, start + share * width, rest), least), most)


@explainable
def truncated_normal(
    key: A, shape: Any, *, low: float = -2, high: float = 2, dtype: Any = "float32"
) -> A:
    """Numbers from the normal distribution, given that they lie strictly between `low` and `high`.

    >>> import portarr as pa
    >>> truncated_normal(pa.random.key(0), 3, low=0, high=math.inf).round(4)
    array([1.9404, 2.3005, 0.4293], dtype=float32)
    """
    name = "truncated_normal"
    words, shape = words_of(name, key), checked_shape(name, shape)
    dtype = floating_dtype(name, dtype, words[0])
    found = Late.apply(_truncation, real(name, "low", low), real(name, "high", high), dtype)
    numbers = [Late.apply(operator.getitem, found, i) for i in range(6)]
    parameters = [filled(words[0], (), working_dtype(dtype), number) for number in numbers]
    recipe = Recipe(name, _truncated, dtype, (working_dtype(dtype),))
    return recipe.draw(shape, *words, *parameters)[0]
