"""Dropout."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from portarr.dispatch.arrays import as_array, astype, common_backend, namespace
from portarr.dispatch.backend import Array, Backend
from portarr.dispatch.dtypes import FLOATING
from portarr.dispatch.primitive import Pull, bind
from portarr.dispatch.routes import explainable
from portarr.fusion.compiler import choose
from portarr.ops.operands import checked_dtype
from portarr.random.arguments import checked_shape, words_of
from portarr.random.discrete import chosen, probability
from portarr.random.draw import Draw, Recipe
from portarr.random.threefry import Words
from portarr.standard.operands import filled

A = TypeVar("A")


def _dropped(xp: Any, words: Words, keep: Array, scale: Array, x: Array) -> Array:
    return xp.where(chosen(xp, words, keep), x * scale, 0.0)


class _Dropout(Draw):
    """Dropout as a draw. Its gradient is the same draw on `dy`, so no mask is ever stored."""

    def linearise(self, args: Sequence[Any], wanted: Sequence[int]) -> tuple[Any, Pull | None]:
        before, after = args[:4], args[5:]
        return bind(self, args), lambda dys: self.of(self.recipe, self.shape, *before, *dys, *after)

    def choose(self, backend: Backend, args: Any, kwargs: Any) -> Callable[..., Any]:
        if choose(backend, self.launch(args))[0]:
            return super().choose(backend, args, kwargs)
        # A library's own autodiff must see the work on x, but not that on the mask.
        recipe = self.recipe._replace(formula=chosen, dtype="bool")
        others = [*args[:3], *args[5:]]
        mask = Draw(recipe, self.shape, others).choose(backend, others, {})

        def masked(first: Any, second: Any, keep: Any, scale: Any, x: Any, *counter: Any) -> Any:
            (kept,), xp = mask(first, second, keep, *counter), namespace(x)
            y = astype(as_array(astype(x, self.recipe.wide) * scale), self.recipe.dtype)
            return (xp.where(kept, y, filled(y, (), self.recipe.dtype, 0)),)

        return masked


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
    return _Dropout.of(recipe, shape, *words, chance, scale, array)[0]
