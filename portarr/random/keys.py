"""Making keys."""

from typing import Any

import numpy as np

from portarr.dispatch.arrays import astype, from_host, namespace
from portarr.dispatch.backend import A, Array
from portarr.dispatch.device import resolve
from portarr.dispatch.dtypes import INTEGER
from portarr.dispatch.late import Late
from portarr.dispatch.routes import explainable
from portarr.random.arguments import (
    MOST,
    checked_shape,
    is_array,
    parameter,
    whole_number,
    words_of,
)
from portarr.random.draw import Recipe
from portarr.random.threefry import TOP_BIT, Words, as_word
from portarr.standard.operands import filled
from portarr.standard.rule_namespace import RuleNamespace


def key(seed: int, device: Any = "numpy") -> Array:
    """The key for a seed of up to 64 bits: an int32 array of shape `(2,)` on `device`.

    >>> key(42)
    array([ 0, 42], dtype=int32)
    """
    seed = whole_number("key", "seed", seed, range(-(2**63), 2**64))
    upper = 0 if TOP_BIT <= seed < 0 else seed >> 32  # as JAX has it by default
    return from_host(np.array([as_word(upper), as_word(seed)], np.int32), *resolve(device))


def _both(xp: RuleNamespace, words: Words) -> Words:
    return words


_SPLIT = Recipe("split", _both, "int32")
_FOLD_IN = Recipe("fold_in", _both, "int32", counted=True)


def _joined(words: Words) -> Array:
    return namespace(*words).stack(words, axis=-1)


@explainable
def split(key: A, n: int = 2) -> tuple[A, ...]:
    """`n` new keys, independent of one another. Draw from them, and no more from `key`.

    >>> split(key(0))[1]
    array([ 928981903, -841280227], dtype=int32)
    """
    words, n = words_of("split", key), whole_number("split", "n", n, range(MOST + 1))
    keys = _joined(_SPLIT.draw((n,), *words))
    # Copies, so that a write to one key or a donation of it concerns no other.
    xp: Any = namespace(keys)
    return tuple([xp.asarray(keys[i, ...], copy=True) for i in range(n)])


def _counter(i: Any) -> int:
    return as_word(whole_number("fold_in", "i", i, range(TOP_BIT, 2**32)))


@explainable
def fold_in(key: A, i: Any) -> A:
    """The new key for the integer `i`, such as a step. It is `split(key, i + 1)[i]`.

    For an array of integers, whose lowest 32 bits count, the keys have shape `(*i.shape, 2)`.

    >>> fold_in(key(0), 1)
    array([ 928981903, -841280227], dtype=int32)
    """
    words = words_of("fold_in", key)
    if not is_array(i):
        i = filled(words[0], (), "int32", Late.apply(_counter, i))
    shape = checked_shape("fold_in", tuple(i.shape))
    counter = astype(parameter("fold_in", "i", i, INTEGER, words[0], shape), "int32")
    return _joined(_FOLD_IN.draw(shape, *words, counter))
