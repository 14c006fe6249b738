"""Fused kernels and optimiser steps through `jax.jit`."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from portarr.dispatch.namespace import amended, namespace_of
from portarr.fusion import Columns, Compiler, Graph, Launch, evaluate, register_compiler
from portarr.fusion.compiler import exclusive
from portarr.fusion.graph import OPERATIONS, indexed
from portarr.plugin import Array, Stepper, register_stepper
from portarr_ext.jax import backend, pytree
from portarr_ext.jax.arrays import standard_promotion
from portarr_ext.jax.exact import MERGED_WITH, with_opaque_result
from portarr_ext.jax.transformation import transformation


def _merged(graph: Graph) -> set[str]:
    """The functions that XLA may merge with the next. A graph's numbers are inputs, which helps."""
    found = {"astype"} if any(node.function == "to_float" for node in graph.nodes) else set()
    for node in graph.nodes:
        if node.function not in ("input", "scalar", "constant", "index"):
            for maker in (graph.nodes[i] for i in node.args):
                plain = maker.function in ("add", "subtract", "multiply") and len({*maker.args}) > 1
                if not plain and node.function in MERGED_WITH.get(maker.function, ()):
                    found.add(maker.function)
    return found


@functools.lru_cache(1024)
def _compiled(graph: Graph, donated: tuple[int, ...]) -> Callable[..., Columns]:
    xp = namespace_of(backend)
    xp = amended(xp, {name: with_opaque_result(getattr(xp, name)) for name in _merged(graph)})

    def kernel(shapes: Any, scalars: Array, *columns: Sequence[Array]) -> Columns:
        values = jnp.unstack(scalars) if scalars.size else ()
        with standard_promotion(scalars):
            rows = [
                evaluate(graph, backend, row, values, shapes and shapes[i], xp)
                for i, row in enumerate(zip(*columns, strict=True))
            ]
        if graph.total:
            return [[jnp.sum(jnp.stack([row[0] for row in rows]))]]
        return [*zip(*rows, strict=True)]

    return jax.jit(kernel, static_argnums=0, donate_argnums=[slot + 2 for slot in donated])


class JaxCompiler(Compiler):
    name = "jax.jit"
    operations = OPERATIONS
    broadcasts = True

    def declines(self, launch: Launch) -> str | None:
        for x in itertools.chain.from_iterable(launch.columns):
            if not isinstance(x, backend.array_types):
                return f"it takes only dense arrays, not a {type(x).__name__}"
        return None

    def run(self, launches: Sequence[Launch]) -> list[Columns]:
        donate = exclusive(launches)
        results = []
        for launch in launches:
            donated = tuple(slot for slot in launch.into if donate and slot is not None)
            with np.errstate(over="ignore"):
                scalars = np.array(launch.scalars, launch.graph.dtype)
            shapes = tuple(launch.shapes) if indexed(launch.graph) else None
            kernel = _compiled(launch.graph, donated)
            results.append(kernel(shapes, scalars, *map(list, launch.columns)))
        return results


class JaxStepper(Stepper):
    def fit_to_replace(self, old: Sequence[Array], new: Sequence[Array]) -> Sequence[Array]:
        return [*map(_sharded_as, old, new)]

    def place_for_counts(self, x: Array) -> Any:
        return pytree.place_for_counts(x)

    def adapt(self, *args: Any) -> Any:
        return transformation(*args)


def _sharded_as(old: Array, new: Array) -> Array:
    """A gradient that is sharded otherwise may draw a result to its own sharding."""
    if isinstance(new, jax.core.Tracer) or isinstance(old, jax.core.Tracer):
        return new
    return new if new.sharding == old.sharding else jax.device_put(new, old.sharding)


register_compiler("jax", JaxCompiler())
register_stepper("jax", JaxStepper())
