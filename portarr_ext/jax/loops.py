"""Loops that stop early, with the gradients that JAX's own `while_loop` lacks."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
from jax import lax

from portarr.plugin import PRIMITIVES, Array, Arrays, Primitive, Program, Scan, Site, While
from portarr_ext.jax.callbacks import raising_as_itself


def with_differentiable_loops(program: Program) -> Program:
    """The program, in which JAX differentiates each bounded loop as a scan of all its steps."""
    nodes = []
    for node in (node.with_bodies(with_differentiable_loops) for node in program.nodes):
        loop: Any = node.primitive
        if isinstance(loop, While) and loop.bound is not None:
            node = node._replace(primitive=_in_two_ways(loop, loop.compute, _every_step))
        elif isinstance(loop, Scan) and loop.counted and loop.length:
            counted = functools.partial(_counted, loop)
            node = node._replace(primitive=_in_two_ways(loop, counted, _every_row))
        nodes.append(node)
    return dataclasses.replace(program, nodes=nodes)


def _in_two_ways(loop: Any, early: Callable[..., Any], whole: Callable[..., Any]) -> Primitive:
    """The loop as `early(site, *arrays)`, with the derivative of `whole(loop, site, *arrays)`."""

    def run(xp: Any, site: Site, *arrays: Array) -> Arrays:
        ruled = jax.custom_jvp(lambda *given: early(site, *given))
        ruled.defjvp(functools.partial(jax.jvp, functools.partial(whole, loop, site)))
        return ruled(*arrays)

    return Primitive(loop.name, run=run)


def _needs_branch(body: Program) -> bool:
    """Other steps are selected: under `jax.vmap`, a `lax.cond` could no longer be transposed."""
    return any(node.programs or node.primitive.name == "callback" for node in body.nodes)


def _counted(scan: Scan, site: Site, *arrays: Array) -> tuple[Array, ...]:
    (first, xs, closed), n = scan.parted(arrays), scan.carried

    def step(state: Arrays) -> Arrays:
        done, carry, ys = state[0], state[1 : n + 1], state[n + 1 :]
        row = carry[0] - 1 - done if scan.reverse else done
        sliced = (lax.dynamic_index_in_dim(x, row, keepdims=False) for x in xs)
        results = scan.bodies[0](*carry, *sliced, *closed)
        pairs = zip(ys, results[n:], strict=True)
        ys = [lax.dynamic_update_index_in_dim(y, new, row, 0) for y, new in pairs]
        return [done + 1, *results[:n], *ys]

    blanks = (PRIMITIVES["full"].compute(site, made, 0) for made in scan.made[n:])
    start = [lax.full_like(first[0], 0), *first, *blanks]
    return tuple(raising_as_itself(lambda: lax.while_loop(lambda s: s[0] < s[1], step, start))[1:])


def _every_row(scan: Any, site: Site, *arrays: Array) -> tuple[Array, ...]:
    return scan.every_step(scan.bodies[0], _needs_branch(scan.bodies[0]), site, *arrays)


def _every_step(loop: While, site: Site, *arrays: Array) -> tuple[Array, ...]:
    (first, in_test, in_body), (test, body) = loop.parted(arrays), loop.bodies

    def step(carry: Arrays, _: None) -> tuple[Arrays, None]:
        if not _needs_branch(body):
            return loop.step_or_stay(carry, in_test, in_body), None
        goes_on = test(*carry, *in_test)[0]
        return lax.cond(goes_on, lambda: body(*carry, *in_body), lambda: carry), None

    return tuple(lax.scan(step, [*first], None, loop.bound)[0])
