"""Picking indices, evenly or by weight, with or without replacement."""

import math
from typing import Any

from portarr.dispatch.arrays import astype, common_backend, dtype_of, namespace
from portarr.dispatch.backend import A, Array
from portarr.dispatch.dtypes import working_dtype
from portarr.dispatch.routes import explainable
from portarr.errors import ArgumentError
from portarr.ops.operands import REAL, checked_dtype, flag, reshaped
from portarr.ops.top_k import top_k
from portarr.primitives.elementwise import stop_gradient
from portarr.random.arguments import MOST, checked_shape, require, whole_number, words_of
from portarr.random.discrete import permutation, randint
from portarr.random.draw import Recipe
from portarr.random.threefry import Words, open_unit
from portarr.standard.elementwise import where
from portarr.standard.operands import copy, filled
from portarr.standard.rule_namespace import RuleNamespace

_LEVELS = 8
"""How many levels of the tree one random number serves. Each uses up some of its digits."""


def _shares(xp: RuleNamespace, words: Words) -> tuple[Array, ...]:
    return tuple([open_unit(xp, (word,)) for word in words])


def _with_replacement(words: Words, weights: Array, count: int) -> Array:
    """Go down a tree of sums. A running total would drift, and differently on each backend."""
    xp, depth = namespace(weights), max(weights.shape[0] - 1, 1).bit_length()
    padding = filled(weights, (2**depth - weights.shape[0],), dtype_of(weights), 0.0)
    totals, levels = xp.concat([weights, padding]), []
    for _ in range(depth):
        left, right = totals[::2], totals[1::2]
        totals = left + right
        # No rounding can lead into a side that has no weight.
        levels.append((totals, where(right > 0, left, math.inf)))
    recipe = Recipe("choice", _shares, "float32", blocks=math.ceil(depth / _LEVELS / 2))
    shares, index = recipe.draw((count,), *words), filled(weights, (count,), "int32", 0)
    for level, (totals, borders) in enumerate(reversed(levels)):
        if level % _LEVELS == 0:
            point = astype(shares[level // _LEVELS], dtype_of(totals)) * xp.take(totals, index)
        border = xp.take(borders, index)
        beyond = point >= border
        point, index = where(beyond, point - border, point), 2 * index + astype(beyond, "int32")
    return index


def _lead(xp: RuleNamespace, words: Words, weights: Array) -> Array:
    """The order of exponential waits with these rates is that of picks without replacement."""
    wait = -xp.log1p(-open_unit(xp, words[:1]))
    lead = xp.log(xp.where(weights > 0, weights, 1.0)) - xp.log(xp.astype(wait, weights.dtype))
    return xp.where(weights > 0, lead, -math.inf)


def _by_weight(words: Words, p: Array, count: int, replace: bool) -> Array:
    weights = astype(stop_gradient(p), working_dtype(dtype_of(p)))
    xp, needed = namespace(weights), 1 if replace else max(count, 1)
    usable = (weights >= 0) & (weights < math.inf)
    require(usable, "choice: p must be finite and at least 0")
    weights = where(usable, weights, 0.0)
    enough = xp.sum(astype(weights > 0, "int32")) >= needed
    require(enough, f"choice: p must have at least {needed} of its weights above 0")
    if replace:
        scaled = weights / where(enough, xp.max(weights), 1.0)  # so that no sum overflows
        picked = _with_replacement(words, scaled, count)
    else:
        (leads,) = Recipe("choice", _lead, dtype_of(weights)).draw(tuple(p.shape), *words, weights)
        picked = astype(top_k(leads, count)[1], "int32")
    return where(xp.all(usable) & enough, picked, p.shape[0])


@explainable
def choice(key: A, n: int, shape: Any, *, p: Any = None, replace: bool = True) -> A:
    """Integers from 0 to `n - 1`, all as likely, or in proportion to the `n` weights `p`.

    With `replace=False` none is picked twice. Weights that are negative or not finite, or of which
    too few are above 0, raise where values can be read; elsewhere every pick is `n`.

    >>> import numpy as np, portarr as pa
    >>> choice(pa.random.key(0), 3, 6, p=np.array([0.25, 0, 0.75]))
    array([2, 0, 2, 2, 2, 2], dtype=int32)
    """
    words, shape = words_of("choice", key), checked_shape("choice", shape)
    count, replace = math.prod(shape), flag("choice", "replace", replace)
    n = whole_number("choice", "n", n, range(1, MOST + 1))
    if not replace and count > n:
        raise ArgumentError(
            f"choice: shape {shape} needs {count} picks, and n is only {n}; pass replace=True"
        )
    if p is None and replace:
        return randint(key, shape, high=n)
    if p is None:
        order: Array = permutation(key, n)
        return reshaped(copy(order[:count]), shape)
    checked_dtype("choice", "p", p, REAL)
    common_backend("choice", [key, p])
    if tuple(p.shape) != (n,):
        raise ArgumentError(
            f"choice: p must have shape ({n},), not {tuple(p.shape)}; for many rows of weights, "
            "use categorical or portarr.vmap"
        )
    return reshaped(_by_weight(words, p, count, replace), shape)
