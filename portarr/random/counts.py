"""The Poisson and binomial distributions, by their quantile functions.

Every device computes in float32, which cannot hold a large count. So a mean is an int32 and a
float32 rest, and only the distance from it is rounded.
"""

import itertools
from collections.abc import Sequence
from typing import Any

from portarr.dispatch.arrays import as_array, astype, dtype_of
from portarr.dispatch.backend import A, Array
from portarr.dispatch.dtypes import INTEGER, working_dtype
from portarr.dispatch.late import Late
from portarr.dispatch.routes import explainable
from portarr.errors import ArgumentError
from portarr.ops.operands import REAL
from portarr.primitives.elementwise import floor, stop_gradient
from portarr.random.arguments import (
    MOST,
    checked_shape,
    is_array,
    parameter,
    real,
    require,
    whole_number,
    words_of,
)
from portarr.random.discrete import probability, upper_word
from portarr.random.draw import Recipe
from portarr.random.normals import quantile
from portarr.random.series import count_quantile
from portarr.random.threefry import MANTISSA, Words, open_unit
from portarr.random.uniforms import without_bits
from portarr.standard.elementwise import where
from portarr.standard.operands import filled
from portarr.standard.rule_namespace import RuleNamespace

_LARGE = 24
"""From this mean up, the series gives the distribution function within 1e-8."""
_TERMS = 62
"""With a smaller mean, a count above this is less likely than the least tail, which is 2**-34."""
_MOST_RATE = 2_000_000_000


def _by_summing(xp: RuleNamespace, words: Words, growths: Sequence[Array]) -> Array:
    """A count of small mean, where `growths[k]` is `(k + 1) P(k + 1) / P(k)`.

    Each tail is summed from its own end, so that rounding cannot make an outlier.
    """
    terms = [xp.ones(())]
    for k, growth in enumerate(growths, 1):
        term = terms[-1] * (growth * (1 / k))
        terms.append(term if k % 4 else xp.where(term < 1e-15, 0.0, term))  # subnormals are slow
    *beyond, total = itertools.accumulate(reversed(terms))
    tail = open_unit(xp, words[:1]) * (total / 2)
    from_above = sum([xp.astype(mass > tail, xp.int32) for mass in beyond])
    before = itertools.accumulate(terms[:_LARGE])
    from_below = sum([xp.astype(mass < tail, xp.int32) for mass in before])
    return xp.where(words[1] < 0, from_above, from_below)


def _by_series(xp: RuleNamespace, words: Words, whole: Array, rest: Array, p: Any) -> Array:
    """A count of the large mean `whole + rest`. `p` is at most a half, and 0 for a Poisson's."""
    tails = open_unit(xp, words[:1])
    size = quantile(xp, 1 - tails, tails * (2 - tails))
    variance = xp.maximum(xp.astype(whole, xp.float32) + rest, float(_LARGE)) * (1 - p)
    distance = count_quantile(xp.where(words[1] < 0, size, -size), xp.sqrt(variance), 1 - 2 * p)
    return whole + xp.astype(xp.floor(distance + (rest + 0.5)), xp.int32)


def _poisson(xp: RuleNamespace, words: Words, whole: Array, rest: Array) -> Array:
    small = whole < _LARGE
    rate = xp.where(small, xp.astype(whole, xp.float32) + rest, 0.0)
    count = xp.where(
        small, _by_summing(xp, words, [rate] * _TERMS), _by_series(xp, words, whole, rest, 0.0)
    )
    return xp.where(whole < 0, -1, count)


_POISSON = Recipe("poisson", _poisson, "int32")


def _natural(x: Array, most: int, demand: str) -> Array:
    """An array of integers as int32, with -1 for each that is not from 0 to `most`."""
    rough, exact = astype(x, "float32"), astype(x, "int32")  # the second may have wrapped
    valid = (rough >= 0) & (rough <= 2.0**31) & (exact >= 0) & (exact <= most)
    require(valid, demand)
    return where(valid, exact, -1)


def _within(x: Array, most: int, demand: str) -> Array:
    """An array of real numbers as float32 or float64, with -1 for each not from 0 to `most`."""
    x = astype(stop_gradient(x), working_dtype(dtype_of(x)))
    valid = (x >= 0) & (x <= most)
    require(valid, demand)
    return where(valid, x, -1.0)


@explainable
def poisson(key: A, shape: Any, *, rate: Any) -> A:
    """Counts from the Poisson distribution of mean `rate`, which may be an array that broadcasts.

    A rate that is not from 0 to 2e9 raises where values can be read, and elsewhere gives -1.

    >>> import portarr as pa
    >>> poisson(pa.random.key(0), 4, rate=3.5)
    array([5, 6, 3, 4], dtype=int32)
    """
    words, shape = words_of("poisson", key), checked_shape("poisson", shape)
    demand = f"poisson: rate must be from 0 to {_MOST_RATE}"
    if not is_array(rate):
        number = real("poisson", "rate", rate)
        if not 0 <= number <= _MOST_RATE:
            raise ArgumentError(f"{demand}, not {number}")
        whole = filled(words[0], (), "int32", Late.apply(int, number))
        rest = filled(words[0], (), "float32", number % 1)
    elif dtype_of(rate := parameter("poisson", "rate", rate, REAL, words[0], shape)) in INTEGER:
        whole, rest = _natural(rate, _MOST_RATE, demand), filled(words[0], (), "float32", 0.0)
    else:
        rate = _within(rate, _MOST_RATE, demand)
        whole, rest = astype(floor(rate), "int32"), as_array(rate - floor(rate))
    return _POISSON.draw(shape, *words, whole, rest)[0]


def _mean(xp: RuleNamespace, n: Array, p: Array, lost: Array) -> tuple[Array, Array]:
    """`n * (p + lost)` as an integer and a small rest, by an exact product with 31 bits of `p`."""
    scaled = p * 2.0**31
    bits, twice = xp.floor(scaled), n << 1
    factor = xp.astype(bits, xp.int32)
    # With its lower word read as signed, the product is split at the nearest integer.
    lower = twice * factor
    whole = upper_word(twice, factor) + xp.astype(lower < 0, xp.int32)
    beyond = xp.astype(n, xp.float32) * ((scaled - bits) * 2.0**-31 + lost)
    return whole, xp.astype(lower, xp.float32) * 2.0**-32 + beyond


def _binomial(xp: RuleNamespace, words: Words, n: Array, p: Array, lost: Array) -> Array:
    invalid, mirrored = (n < 0) | (p < 0), p > 0.5
    p, lost = xp.maximum(xp.where(mirrored, 1 - p, p), 0.0), xp.where(mirrored, -lost, lost)
    trials, chance = xp.astype(n, xp.float32), p + lost
    small = trials * chance < _LARGE
    odds = xp.where(small, chance / (1 - chance), 0.0)
    summed = _by_summing(xp, words, [(trials - k) * odds for k in range(_TERMS)])
    count = xp.where(small, summed, _by_series(xp, words, *_mean(xp, n, p, lost), chance))
    return xp.where(invalid, -1, xp.where(mirrored, n - count, count))


_BINOMIAL = Recipe("binomial", _binomial, "int32")


@explainable
def binomial(key: A, shape: Any, *, n: Any, p: Any) -> A:
    """The successes in `n` trials of probability `p`. Either may be an array that broadcasts.

    A parameter out of range raises where values can be read, and elsewhere gives -1.

    >>> import portarr as pa
    >>> binomial(pa.random.key(0), 4, n=10, p=0.5)
    array([6, 7, 5, 6], dtype=int32)
    """
    words, shape = words_of("binomial", key), checked_shape("binomial", shape)
    if is_array(n):
        n = parameter("binomial", "n", n, INTEGER, words[0], shape)
        n = _natural(n, MOST, f"binomial: n must be from 0 to {MOST}")
    else:
        n = filled(words[0], (), "int32", whole_number("binomial", "n", n, range(MOST + 1)))
    if is_array(p):
        p = parameter("binomial", "p", p, REAL, words[0], shape)
        p = _within(p, 1, "binomial: p must be from 0 to 1")
        lost = as_array(p - astype(astype(p, "float32"), dtype_of(p)))
    else:
        number = probability("binomial", "p", p)
        held = without_bits(MANTISSA["float64"] - MANTISSA["float32"], number)
        p, lost = (filled(words[0], (), "float32", x) for x in (held, number - held))
    return _BINOMIAL.draw(shape, *words, n, p, lost)[0]
