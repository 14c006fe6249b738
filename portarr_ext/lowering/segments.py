"""Cutting a program into the longest runs of nodes that a target takes."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any

from portarr.dispatch import routes
from portarr.dispatch.interpreter import Slot
from portarr.dispatch.lines import blaming
from portarr.dispatch.op import Op
from portarr.dispatch.primitive import Primitive
from portarr.program.program import Node, Program, Value
from portarr.program.simplify import pruned
from portarr_ext.lowering.lower import Target
from portarr_ext.lowering.routine import Memory, Routine

_FREE = {"full", "arange", "literal", "reshape", "permute_dims", "broadcast_to", "flip", "part"}
"""What a kernel needs no memory for, and so repeats for itself."""


class Segment(Primitive):
    """A program that is one call of a target's kernels."""

    def __init__(
        self, target: Target, memory: Memory, inside: Program, spare: Sequence[int]
    ) -> None:
        types = [x.type for x in inside.inputs]
        routine = Routine(target, memory, lambda own, *xs: own.program(inside, xs), types, spare)
        super().__init__(target.name.replace(" ", "_"), run=lambda xp, *arrays: routine(*arrays))
        self.inside, self.raises = inside, inside.raises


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
    inputs = [x for x in read if x not in constants] or [*read][:1]
    if not inputs:
        return []
    constants.pop(inputs[0], None)
    nodes = [_announced(node, target, program.site.backend.name) for node in nodes]
    inside = Program(program.site, inputs, nodes, outputs, constants)
    segment = Segment(target, memory, inside, ())
    scattered = {node.args[0] for node in nodes if node.primitive.overwriting}
    if spare := [i for i, x in enumerate(inputs) if x.donated and x in scattered]:
        segment.overwriting = Segment(target, memory, inside, spare), spare
    node = Node(segment, tuple(inputs), tuple(outputs), (Slot,) * len(outputs), nodes[-1].line)
    return [_routed(node, program.site.backend.name, f"a run of {target.name}")]
