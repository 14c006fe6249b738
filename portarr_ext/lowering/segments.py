"""Cutting a program into the longest runs of nodes that a target takes."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from portarr.dispatch import routes
from portarr.dispatch.interpreter import Slot
from portarr.dispatch.lines import blaming
from portarr.dispatch.op import Op
from portarr.dispatch.primitive import Primitive
from portarr.optim.staged import Stepping
from portarr.plugin import Array, host_dtype
from portarr.program.program import Node, Program, Value
from portarr.program.simplify import pruned
from portarr.program.stepper import stepper_of
from portarr.tree.flat import pick, replaced_at
from portarr_ext.lowering.lower import Target
from portarr_ext.lowering.routine import Memory, Routine

_FREE = {"full", "arange", "literal", "reshape", "permute_dims", "broadcast_to", "flip", "part"}
"""What a kernel needs no memory for, and so repeats for itself."""


class Segment(Primitive):
    """A program that is one call of a target's kernels. Its `Scalars` are its last inputs."""

    def __init__(
        self, target: Target, memory: Memory, inside: Program, over: Mapping[int, int]
    ) -> None:
        super().__init__(target.name.replace(" ", "_"), run=self._run)
        self.inside, self.raises, self._memory = inside, inside.raises, memory
        types = [x.type for x in inside.inputs]
        self._routine = Routine(
            target, memory, lambda own, *xs: own.program(inside, xs), types, over
        )
        self._scalars = [host_dtype(x.type.dtype) for x in inside.inputs if x.on_host]
        self._stepped = _origins(inside, lambda own: own.replaces if type(own) is Stepping else ())

    def _run(self, xp: Any, *args: Any) -> Sequence[Array]:
        count = len(args) - len(self._scalars)
        pairs = zip(args[count:], self._scalars, strict=True)
        numbers = [self._memory.numbers(args[0], np.array(own, dtype)) for own, dtype in pairs]
        results = self._routine(*args[:count], *numbers)
        new = [i for i, at in self._stepped.items() if results[i] is not args[at]]
        if not new:
            return results
        old, stepper = [args[self._stepped[i]] for i in new], stepper_of(self.inside.site.backend)
        return replaced_at(results, new, stepper.fit_to_replace(old, pick(results, new)))


def _origins(program: Program, replaces: Callable[[Any], Sequence[int | None]]) -> dict[int, int]:
    """For each output that is a new version of an input, the position of that input.

    `replaces` gives, for each result of a primitive, the position of the argument it replaces.
    """
    first = {x: i for i, x in enumerate(program.inputs)}
    for node in program.nodes:
        for y, at in zip(node.results, replaces(node.primitive), strict=False):
            if at is not None and node.args[at] in first:
                first[y] = first[node.args[at]]
    return {i: first[y] for i, y in enumerate(program.outputs) if y in first}


def _is_free(node: Node) -> bool:
    return type(node.primitive) is Primitive and node.primitive.name in _FREE


def _runs(program: Program, target: Target) -> Iterator[Node | list[Node]]:
    """A node that the target does not take goes before the open run, unless it needs that."""
    run: list[Node] = []
    pending: set[Value] = set()
    views: list[Node] = []
    for node in program.nodes:
        depends, taken = (
            not pending.isdisjoint(node.operands),
            target.takes(node, program.site.backend),
        )
        if taken and _is_free(node):
            if depends:
                views.append(node)
                pending.update(node.results)
            else:
                yield node
        elif taken:
            run.append(node)
            pending.update(node.results)
        else:
            if run and (depends or node.primitive.overwriting):
                yield run
                yield from views
                run, pending, views = [], set(), []
            yield node
    if run:
        yield run
        yield from views


def _announced(node: Node, target: Target, backend: str) -> Node:
    primitive: Any = node.primitive
    if hasattr(primitive, "bodies"):
        bodies = [
            dataclasses.replace(own, nodes=[_announced(x, target, backend) for x in own.nodes])
            for own in primitive.bodies
        ]
        node = node._replace(primitive=primitive.with_bodies(bodies))
    if not isinstance(primitive, Op):
        return node
    return _routed(node, backend, f"among the program's {target.name}")


def _routed(node: Node, backend: str, reason: str) -> Node:
    with blaming(node.line), routes.withheld() as taken:
        routes.announce(node.primitive.name, backend, "kernel", reason)
    routes.tell(taken)
    return node._replace(route=taken[0])


def segmented(program: Program, target: Target, memory: Memory) -> Program:
    """The program with one node for each run."""
    items = [*_runs(program, target)]
    order = {node.results[0]: i for i, node in enumerate(program.nodes) if node.results}
    free = {
        x.results[0]: x
        for x in program.nodes
        if _is_free(x) and target.takes(x, program.site.backend)
    }

    def with_views(run: list[Node]) -> list[Node]:
        found, waiting = {}, [x for node in run for x in node.operands]
        while waiting:
            if (x := waiting.pop()) in free and x not in found:
                found[x] = free[x]
                waiting += free[x].operands
        return sorted([*run, *found.values()], key=lambda node: order[node.results[0]])

    # Backwards, so that a run's results are only those that something later reads.
    needed, nodes = set(program.outputs), []
    for item in reversed(items):
        if isinstance(item, Node):
            own = [] if _is_free(item) and item.results[0] not in needed else [item]
        else:
            made = [y for node in item for y in node.results if y in needed]
            own = _segment(program, with_views(item), made, target, memory) or [*item]
            if not isinstance(own[0].primitive, Segment):
                own = with_views(item)
        needed.update(x for node in own for x in node.operands)
        nodes += reversed(own)
    return pruned(dataclasses.replace(program, nodes=nodes[::-1]))


def _segment(
    program: Program, nodes: list[Node], outputs: list[Value], target: Target, memory: Memory
) -> list[Node]:
    made = {y for node in nodes for y in node.results}
    read = dict.fromkeys(x for node in nodes for x in node.operands if x not in made)
    small = (x for x in read if math.prod(x.type.shape) <= target.largest_constant)
    constants = {x: program.constants[x] for x in small if x in program.constants}
    arrays = [x for x in read if not x.on_host]
    inputs = [x for x in arrays if x not in constants] or arrays[:1]
    if not inputs:
        return []
    constants.pop(inputs[0], None)
    inputs += [x for x in read if x.on_host]
    nodes = [_announced(node, target, program.site.backend.name) for node in nodes]
    inside = Program(program.site, inputs, nodes, outputs, constants)
    segment = Segment(target, memory, inside, {})
    origins = _origins(inside, lambda own: own.overwriting[1] if own.overwriting else ())
    last = {at: i for i, at in origins.items() if inputs[at].donated}
    if over := {i: at for at, i in last.items() if outputs[i].type == inputs[at].type}:
        segment.overwriting = (
            Segment(target, memory, inside, over),
            [*map(over.get, range(len(outputs)))],
        )
    node = Node(segment, tuple(inputs), tuple(outputs), (Slot,) * len(outputs), nodes[-1].line)
    return [_routed(node, program.site.backend.name, f"a run of {target.name}")]
