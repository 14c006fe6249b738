"""A draw as one primitive: the generator and a formula of its words, traced once as one kernel."""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from portarr.dispatch.arrays import astype, namespace
from portarr.dispatch.backend import Array
from portarr.dispatch.batches import with_rank
from portarr.dispatch.dtypes import FLOATING, working_dtype
from portarr.dispatch.interpreter import Type, opens_interpreter, site_of, type_of
from portarr.dispatch.primitive import Pull, bind
from portarr.dispatch.registry import backend_of
from portarr.fusion.fuse import fused_call
from portarr.fusion.graph import Graph, Input
from portarr.fusion.launched import Launched
from portarr.fusion.namespace import RuleNamespace
from portarr.fusion.trace import Tracer
from portarr.primitives import shapes
from portarr.random.threefry import threefry
from portarr.standard.standin import UNKNOWN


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

    @property
    def wide(self) -> str:
        return working_dtype(self.dtype)

    def results(self, arrays: Sequence[Array], counter: Array) -> tuple[Array, ...]:
        """The formula's results for the key's two words and the parameters."""
        words = threefry((arrays[0], arrays[1]), counter)
        made = self.formula(RuleNamespace(counter, self.wide), words, *arrays[2:], *self.options)
        return made if isinstance(made, tuple) else (made,)


@functools.cache
@opens_interpreter
def _traced(recipe: Recipe, inputs: tuple[Input, ...]) -> tuple[Graph, list[float]]:
    with Tracer(*site_of(np.empty(0)), recipe.wide, integers="constants") as tracer:
        arrays = [tracer.input(dtype, () if uniform else UNKNOWN) for dtype, uniform in inputs]
        counter = arrays.pop() if recipe.counted else tracer.index()
        outputs = [tracer.output(y, UNKNOWN) for y in recipe.results(arrays, counter)]
    return tracer.graph([(node, recipe.dtype) for node in outputs]), tracer.scalars


def _positions(like: Array, shape: tuple[int, ...]) -> Array:
    return shapes.reshape(shapes.arange(site_of(like), math.prod(shape), "int32"), shape)


class Draw(Launched):
    """A function of a key's two words and of parameters, which all broadcast to `shape`.

    Its results have no gradient.
    """

    def __init__(self, recipe: Recipe, shape: tuple[int, ...], arrays: Sequence[Array]) -> None:
        inputs = [Input(dtype, not own) for own, dtype in map(type_of, arrays)]
        if recipe.counted:
            inputs[-1] = Input("int32")
        graph, scalars = _traced(recipe, tuple(inputs))
        super().__init__(recipe.name, graph, scalars, shape, fused_call)
        self.recipe, self.batch = recipe, self._batch
        self.infer = lambda *arrays: (Type(shape, recipe.dtype),) * len(graph.outputs)

    @classmethod
    def of(cls, recipe: Recipe, shape: tuple[int, ...], *arrays: Array) -> Any:
        """The results of a draw by this recipe, as a tuple."""
        if backend_of(arrays[0]).follows_python():
            return _plainly(recipe, shape, arrays)
        return cls(recipe, shape, arrays)(*arrays)

    def linearise(self, args: Sequence[Any], wanted: Sequence[int]) -> tuple[Any, Pull | None]:
        return bind(self, args), None

    def _batch(self, size: int, mapped: Sequence[bool], *arrays: Array) -> tuple[Array, ...]:
        pairs, recipe = zip(mapped, arrays, strict=True), self.recipe
        whole = [with_rank(x, len(self.shape)) if own else x for own, x in pairs]
        if not recipe.counted:  # each example counts its own elements
            whole.append(_positions(arrays[0], self.shape))
        return self.of(recipe._replace(counted=True), (size, *self.shape), *whole)


def _plainly(recipe: Recipe, shape: tuple[int, ...], arrays: Sequence[Array]) -> tuple[Array, ...]:
    """The results by array code, for a library's compiler to follow."""
    backend = backend_of(arrays[0])
    wide = [astype(x, recipe.wide) if backend.dtype_name(x) in FLOATING else x for x in arrays]
    if recipe.counted:
        counter = wide.pop()
    else:
        xp, device = namespace(*arrays), backend.device_argument(arrays[0])
        counter = xp.reshape(xp.arange(math.prod(shape), dtype=xp.int32, device=device), shape)
    return tuple(astype(y, recipe.dtype) for y in recipe.results(wide, counter))
