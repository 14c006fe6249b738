"""Draws of booleans and of integers. The integers are int32, which every device has."""

import math
from typing import Any

from portarr.dispatch.arrays import as_array, astype, common_backend, namespace
from portarr.dispatch.backend import A, Array
from portarr.dispatch.dtypes import FLOATING, INTEGER, working_dtype
from portarr.dispatch.routes import explainable
from portarr.errors import ArgumentError
from portarr.ops.lookup import in_range
from portarr.ops.operands import REAL, checked_dtype
from portarr.primitives.elementwise import stop_gradient
from portarr.random.arguments import (
    MOST,
    checked_shape,
    is_array,
    parameter,
    real,
    whole_number,
    words_of,
)
from portarr.random.draw import Recipe
from portarr.random.keys import split
from portarr.random.threefry import TOP_BIT, Words, top, unit
from portarr.standard.operands import filled
from portarr.standard.rule_namespace import RuleNamespace

_INT32 = range(TOP_BIT, 2**31)


def chosen(xp: RuleNamespace, words: Words, p: Array) -> Array:
    """True with probability `p`, rounded up to a multiple of 2**-23."""
    return unit(xp, words, "float32", p) < p


def probability(name: str, what: str, value: Any) -> Any:
    """`value` as a float, which must be from 0 to 1."""
    p = real(name, what, value)
    if not 0 <= p <= 1:
        raise ArgumentError(f"{name}: {what} must be from 0 to 1, not {p}")
    return p


_BERNOULLI = Recipe("bernoulli", chosen, "bool")


@explainable
def bernoulli(key: A, shape: Any, *, p: Any = 0.5) -> A:
    """Booleans that are true with probability `p`, which may be an array that broadcasts.

    >>> import portarr as pa
    >>> bernoulli(pa.random.key(0), 4)
    array([False, False,  True,  True])
    """
    words, shape = words_of("bernoulli", key), checked_shape("bernoulli", shape)
    if is_array(p):
        p = astype(stop_gradient(parameter("bernoulli", "p", p, REAL, words[0], shape)), "float32")
    else:
        p = filled(words[0], (), "float32", probability("bernoulli", "p", p))
    return _BERNOULLI.draw(shape, *words, p)[0]


def upper_word(a: Array, b: Array) -> Array:
    """The upper word of the 64-bit product of two words, from their halves."""
    a_high, a_low, b_high, b_low = top(a, 16), a & 0xFFFF, top(b, 16), b & 0xFFFF
    first = a_high * b_low + top(a_low * b_low, 16)
    second = a_low * b_high + (first & 0xFFFF)
    return a_high * b_high + top(first, 16) + top(second, 16)


def _randint(xp: RuleNamespace, words: Words, low: Array, last: Array) -> Array:
    """`low`, plus the number of choices times a fraction of 64 bits, rounded down."""
    (upper, lower), count = words, last - low + 1
    middle = upper * count
    carried = ((middle + upper_word(lower, count)) ^ TOP_BIT) < (middle ^ TOP_BIT)
    offset = upper_word(upper, count) + xp.astype(carried, xp.int32)
    return low + xp.where(count == 0, upper, offset)  # a count of 2**32 wraps to 0


_RANDINT = Recipe("randint", _randint, "int32")


@explainable
def randint(key: A, shape: Any, *, low: Any = 0, high: Any) -> A:
    """Integers from `low` to `high - 1`, all as likely. Either may be an array that broadcasts.

    >>> import portarr as pa
    >>> randint(pa.random.key(0), 4, low=1, high=7)
    array([3, 2, 6, 4], dtype=int32)
    """
    words, shape = words_of("randint", key), checked_shape("randint", shape)

    def as_bound(what: str, x: Any, less: int) -> Array:
        allowed = range(_INT32.start + less, _INT32.stop + less)
        if not is_array(x):
            return filled(words[0], (), "int32", whole_number("randint", what, x, allowed) - less)
        x = parameter("randint", what, x, INTEGER, words[0], shape)
        x = astype(in_range(x, allowed, f"randint: {what} holds the bound"), "int32")
        # NumPy's 0-d difference is a scalar, which has no memory for a kernel to read.
        return as_array(namespace(x).subtract(x, filled(x, (), "int32", less)))

    first, last = as_bound("low", low, 0), as_bound("high", high, 1)
    if is_array(low) or is_array(high):
        xp = namespace(first, last)
        count = xp.where(last < first, xp.zeros_like(last), xp.ones_like(last))
        in_range(count, range(1, 2**32 + 1), "randint: high must be above low; it leaves a count")
    elif low >= high:
        raise ArgumentError(f"randint: high must be above low, but {high} <= {low}")
    return _RANDINT.draw(shape, *words, first, last)[0]


def _with_gumbel_noise(xp: RuleNamespace, words: Words, logits: Array, largest: Array) -> Array:
    # With the largest taken off, no logit is so large that the noise is rounded away.
    lead = xp.where(logits == largest, 0.0, logits - largest)
    share = xp.maximum(unit(xp, words, "float32", logits), 2.0**-126)
    return lead - xp.log(-xp.log(share))


@explainable
def categorical(key: A, logits: Any, *, axis: int = -1) -> A:
    """For each row along `axis`, an index that is drawn with the probabilities `softmax(logits)`.

    A logit of `-inf` is never picked. A row with no other, or with a NaN, raises where values can
    be read; elsewhere its index is the row's length, which is out of range.

    >>> import numpy as np, portarr as pa
    >>> categorical(pa.random.key(0), np.array([[0, -np.inf], [-np.inf, 0]]))
    array([0, 1], dtype=int32)
    """
    words = words_of("categorical", key)
    dtype = checked_dtype("categorical", "logits", logits, FLOATING)
    common_backend("categorical", [key, logits])
    shape = checked_shape("categorical", tuple(logits.shape))
    if not shape:
        raise ArgumentError("categorical: logits must have an axis of choices, and is 0-d")
    axis = whole_number("categorical", "axis", axis, range(-len(shape), len(shape)))
    if not (count := shape[axis]):
        raise ArgumentError(f"categorical: logits of shape {shape} has no choices on axis {axis}")
    logits = stop_gradient(logits)
    largest = namespace(logits).max(logits, axis=axis, keepdims=True)
    recipe = Recipe("categorical", _with_gumbel_noise, working_dtype(dtype))
    (scores,) = recipe.draw(shape, *words, logits, largest)
    xp = namespace(scores)
    picked = xp.astype(xp.argmax(scores, axis=axis, keepdims=True), xp.int32)
    picked = xp.where(largest > -math.inf, picked, xp.full_like(picked, count))
    what = "categorical: a row of logits is all -inf or holds NaN, and so has the index"
    return in_range(xp.squeeze(picked, axis=axis), range(count), what)


def _sortable(xp: RuleNamespace, words: Words) -> Array:
    return words[0] ^ words[1] ^ TOP_BIT  # which orders as the word with no sign does


_SORTABLE = Recipe("permutation", _sortable, "int32")


@explainable
def permutation(key: A, n: int) -> A:
    """The integers from 0 to `n - 1` in a random order. `xp.take(x, order, axis=0)` shuffles `x`.

    >>> import portarr as pa
    >>> permutation(pa.random.key(0), 5)
    array([0, 1, 4, 3, 2], dtype=int32)
    """
    words_of("permutation", key)
    n = whole_number("permutation", "n", n, range(MOST + 1))
    order: Array = None
    # Stable sorts by new words, until two elements are unlikely to have tied in all of them.
    for _ in range(max(1, math.ceil(3 * math.log(max(n, 1)) / math.log(2**32 - 1)))):
        key, subkey = split(key)
        (words,) = _SORTABLE.draw((n,), *words_of("permutation", subkey))
        xp = namespace(words)
        moves = xp.argsort(words, stable=True)
        order = astype(moves, "int32") if order is None else xp.take(order, moves, axis=0)
    return order
