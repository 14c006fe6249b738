"""Dropout."""

from typing import Any

from portarr.dispatch.arrays import as_array, astype, common_backend
from portarr.dispatch.backend import A, Array
from portarr.dispatch.dtypes import FLOATING
from portarr.dispatch.interpreter import staging
from portarr.dispatch.registry import backend_of
from portarr.dispatch.routes import explainable
from portarr.ops.operands import checked_dtype
from portarr.primitives.elementwise import stop_gradient
from portarr.random.arguments import checked_shape, words_of
from portarr.random.discrete import chosen, probability
from portarr.random.draw import Recipe
from portarr.random.threefry import Words
from portarr.standard.elementwise import where
from portarr.standard.operands import filled
from portarr.standard.rule_namespace import RuleNamespace


def _dropped(xp: RuleNamespace, words: Words, keep: Array, scale: Array, x: Array) -> Array:
    return xp.where(chosen(xp, words, keep), x * scale, 0.0)


def _kept(xp: RuleNamespace, words: Words, keep: Array, x: Array) -> Array:
    """The mask of the elements that stay. It takes `x` so as to be chunked or sharded alike."""
    return chosen(xp, words, keep)


@explainable
def dropout(x: A, rate: float, key: Any) -> A:
    """`x` with each element made 0 with probability `rate`, and the others divided by `1 - rate`.

    Those that stay are where `random.bernoulli(key, x.shape, p=1 - rate)` is true.

    >>> import numpy as np, portarr as pa
    >>> dropout(np.ones(4), 0.5, pa.random.key(0))
    array([0., 0., 2., 2.])
    """
    dtype, words = checked_dtype("dropout", "x", x, FLOATING), words_of("dropout", key)
    array: Any = as_array(x)
    common_backend("dropout", [array, key])
    shape = checked_shape("dropout", tuple(array.shape))
    keep = 1 - probability("dropout", "rate", rate)
    recipe = Recipe("dropout", _dropped, dtype)
    scale = filled(words[0], (), recipe.wide, 1 / keep if keep > 0 else 0.0)
    chance = filled(words[0], (), "float32", keep)
    backend = backend_of(array)
    if not (backend.follows_python() or backend.may_have_gradient(array) or staging()):
        # On the tape, the gradient is the same draw on `dy`, so no mask is stored.
        return recipe.draw(shape, *words, chance, scale, array)[0]
    # A library's own autodiff must see the work on x, but not that on the mask.
    mask = recipe._replace(formula=_kept, dtype="bool")
    (kept,) = mask.draw(shape, *words, chance, stop_gradient(array))
    y = astype(as_array(astype(array, recipe.wide) * scale), dtype)
    return where(kept, y, 0.0)
