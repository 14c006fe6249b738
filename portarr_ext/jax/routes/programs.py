"""Programs on JAX, each as one `jax.jit`, and optimiser steps."""

import functools
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

import jax
from jax import lax

from portarr.plugin import (
    Array,
    Arrays,
    Callback,
    Executable,
    Host,
    Program,
    Runner,
    Site,
    Stepper,
    register_runner,
    register_stepper,
)
from portarr_ext.jax import pytree
from portarr_ext.jax.callbacks import called_back, raising_as_itself
from portarr_ext.jax.exact import with_pairs_hidden, with_vectors_materialised
from portarr_ext.jax.loops import with_differentiable_loops
from portarr_ext.jax.meshes import OnAnyMesh, mesh_of
from portarr_ext.jax.transformation import transformation

_TRAITS = attrgetter("__class__", "aval", "sharding")


class JaxRunner(Runner):
    jit = "jax.jit"

    def prepare(self, program: Program, inputs: Arrays) -> Executable:
        # The jit puts each new array with the inputs, or shards it as its uses suggest.
        program = program.placed(Site(program.site.backend, None))
        exact = with_differentiable_loops(with_vectors_materialised(with_pairs_hidden(program)))
        # The constants are arguments, or XLA would keep a copy of each and try to fold it.
        whole = Program(
            program.site, [*program.constants, *program.inputs], exact.nodes, program.outputs
        )
        constants = [*program.constants.values()]

        def run(*arrays: Array) -> Arrays:
            return whole(*arrays)

        spent = [i for i, x in enumerate(whole.inputs) if x.donated]
        jitted = jax.jit(run, donate_argnums=spent, keep_unused=True)

        def traced(*arrays: Array) -> Arrays:
            jitted.trace(*arrays)  # which announces the routes, and is kept
            return []

        (on_any_mesh := OnAnyMesh())(traced, *constants, *inputs)
        bound = functools.partial(jitted, *constants) if constants else jitted
        if any(mesh_of(x) is not None for x in (*constants, *inputs)):
            bound = functools.partial(on_any_mesh, jitted, *constants)
        if any(isinstance(node.primitive, Callback) for node in program.everywhere()):
            bound = functools.partial(raising_as_itself, bound)
        return Executable(program, bound, "jax.jit", "kernel")

    def guard(self, program: Program, arrays: Arrays) -> Callable[[list[Array]], bool]:
        in_full, known = super().guard(program, arrays), [*map(_TRAITS, arrays)]

        def accepts(others: list[Array]) -> bool:
            nonlocal known
            traits = [*map(_TRAITS, others)]
            if traits != known and not in_full(others):
                return False
            known = traits  # shardings are slow to compare, unless they are the same objects
            return True

        return accepts

    def numbers(self, values: Host, like: Array) -> Array:
        return values

    def callback(self, callback: Callback, site: Site, arrays: Arrays) -> Arrays:
        return called_back(callback, site, arrays)

    def remat(self, body: Callable[..., Arrays], arrays: Arrays, again: bool) -> Arrays:
        arrays = lax.optimization_barrier(arrays) if again else arrays
        return raising_as_itself(jax.checkpoint(lambda *given: body(*given)), *arrays)

    def scan(
        self,
        site: Site,
        body: Callable[[Arrays, Arrays], tuple[Arrays, Arrays]],
        carry: Arrays,
        xs: Arrays,
        length: int,
        reverse: bool,
    ) -> tuple[Arrays, Arrays]:
        loop: Any = functools.partial(lax.scan, body, list(carry), list(xs), length, reverse)
        carry, ys = raising_as_itself(loop)
        return carry, ys

    def while_loop(
        self, test: Callable[[Arrays], Array], body: Callable[[Arrays], Arrays], carry: Arrays
    ) -> Arrays:
        return raising_as_itself(lambda: lax.while_loop(test, body, list(carry)))

    def cond(
        self, chosen: Array, if_true: Callable[[], Arrays], if_false: Callable[[], Arrays]
    ) -> Arrays:
        return raising_as_itself(lambda: lax.cond(chosen, if_true, if_false))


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


register_runner("jax", JaxRunner())
register_stepper("jax", JaxStepper())
