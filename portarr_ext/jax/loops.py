"""A gradient for each `while_loop` that has `max_steps`, which JAX's own loop lacks."""

import dataclasses
import functools
from typing import Any

import jax
from jax import lax

from portarr.plugin import Array, Arrays, Primitive, Program, Site, While


def with_differentiable_loops(program: Program) -> Program:
    """The program, in which JAX differentiates each bounded loop as a scan of all its steps."""
    nodes = []
    for node in (node.with_bodies(with_differentiable_loops) for node in program.nodes):
        if isinstance(loop := node.primitive, While) and loop.bound is not None:
            node = node._replace(primitive=Primitive(loop.name, run=functools.partial(_run, loop)))
        nodes.append(node)
    return dataclasses.replace(program, nodes=nodes)


def _run(loop: While, xp: Any, site: Site, *arrays: Array) -> tuple[Array, ...]:
    run = jax.custom_jvp(lambda *given: loop.compute(site, *given))
    run.defjvp(functools.partial(jax.jvp, functools.partial(_every_step, loop)))
    return run(*arrays)


def _every_step(loop: While, *arrays: Array) -> tuple[Array, ...]:
    (first, in_test, in_body), (test, body) = loop.parted(arrays), loop.bodies

    def step(carry: Arrays, _: None) -> tuple[Arrays, None]:
        if not any(node.programs or node.primitive.name == "callback" for node in body.nodes):
            # Under `jax.vmap`, the derivative of a `lax.cond` could no longer be transposed.
            return loop.step_or_stay(carry, in_test, in_body), None
        goes_on = test(*carry, *in_test)[0]
        return lax.cond(goes_on, lambda: body(*carry, *in_body), lambda: carry), None

    return tuple(lax.scan(step, [*first], None, loop.bound)[0])
