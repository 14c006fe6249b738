"""A draw as one node: the generator and a formula of its words, which make one kernel."""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from portarr.compiler.formula import BodyCapture
from portarr.dispatch.arrays import astype, dtype_of, namespace
from portarr.dispatch.backend import Array
from portarr.dispatch.dtypes import FLOATING, working_dtype
from portarr.dispatch.interpreter import Site, Type, current, opens_interpreter, site_of, type_of
from portarr.dispatch.primitive import bind
from portarr.dispatch.registry import backend_of
from portarr.flow.rows import Rows
from portarr.primitives import shapes
from portarr.random.threefry import threefry
from portarr.standard.rule_namespace import RuleNamespace


class Recipe(NamedTuple):
    """All that a draw's kernel depends on, but for the types of its arrays."""

    name: str
    formula: Callable[..., Any]
    """`formula(xp, words, *parameters, *options)` gives an array, or a tuple of them."""
    dtype: str
    """The dtype of the results. Floating ones are computed in float32 unless it is float64."""
    options: tuple[Hashable, ...] = ()
    counted: bool = False
    """Whether the last array holds the counters, which are otherwise the elements' positions."""
    blocks: int = 1
    """How many pairs of words each element gets."""

    @property
    def wide(self) -> str:
        return working_dtype(self.dtype)

    def draw(self, shape: tuple[int, ...], *arrays: Array) -> tuple[Array, ...]:
        """The results, for a key's two words and parameters that all broadcast to `shape`."""
        backend = backend_of(arrays[0])
        if backend.follows_python():
            xp, device = namespace(*arrays), backend.device_argument(arrays[0])
            positions = xp.arange(math.prod(shape), dtype=xp.int32, device=device)
            return self._results(arrays, xp.reshape(positions, shape))
        sites = [*map(site_of, arrays)]
        site = next((site for site in sites if site.place is None), sites[0])
        return bind(_node(self, shape, site, *map(type_of, arrays)), [site, *arrays])

    def _results(self, arrays: Sequence[Array], positions: Array) -> tuple[Array, ...]:
        wide = [astype(x, self.wide) if dtype_of(x) in FLOATING else x for x in arrays]
        counter = wide.pop() if self.counted else positions
        pairs = [threefry((wide[0], wide[1]), counter, block) for block in range(self.blocks)]
        words = tuple([word for pair in pairs for word in pair])
        made = self.formula(RuleNamespace(counter, self.wide), words, *wide[2:], *self.options)
        return tuple(astype(y, self.dtype) for y in (made if isinstance(made, tuple) else (made,)))


@functools.lru_cache(512)
@opens_interpreter
def _node(recipe: Recipe, shape: tuple[int, ...], site: Site, *types: Type) -> Rows:
    current.set(None)
    with BodyCapture(site, recipe.wide) as capture:
        positions = shapes.reshape(shapes.arange(site, math.prod(shape), "int32"), shape)
        body = capture.program(recipe._results([*map(capture.input, types)], positions))
    return Rows(recipe.name, body, [shape])
