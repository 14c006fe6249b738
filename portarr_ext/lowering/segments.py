"""Cutting a program into the longest runs of nodes that a target takes."""

import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Hashable, Iterator, Mapping, Sequence

from portarr.dispatch import routes
from portarr.dispatch.op import Op
from portarr.plugin import (
    PRIMITIVES,
    Array,
    Arrays,
    Kernels,
    Nested,
    Node,
    Program,
    Rows,
    Slot,
    Stepper,
    Value,
)
from portarr.program.simplify import pruned
from portarr.program.stepper import stepper_of
from portarr.tree.flat import picker, replaced_at
from portarr_ext.lowering.fed import with_fed_products
from portarr_ext.lowering.library import can_call_library, with_library_calls
from portarr_ext.lowering.lower import Lowering, Target
from portarr_ext.lowering.repeats import with_blocks
from portarr_ext.lowering.routine import Memory, Routine
from portarr_ext.lowering.views import View

_FREE = {
    PRIMITIVES[name]
    for name in (
        "full",
        "arange",
        "literal",
        "reshape",
        "permute_dims",
        "broadcast_to",
        "flip",
        "part",
    )
}
"""What a kernel needs no memory for, and so repeats for itself."""


def _kernels(target: Target, memory: Memory, inside: Program, over: Mapping[int, int]) -> Kernels:
    """A program as one call of a target's kernels."""
    work = [node.primitive for node in inside.nodes if node.primitive not in _FREE]
    alone = len(work) == 1 and isinstance(work[0], Rows) and not work[0].is_step
    types, name = [x.type for x in inside.inputs], target.name.replace(" ", "_")

    def lowered(lowering: Lowering, *views: View) -> list[View]:
        fed, has_blocks = with_fed_products(inside), "block" in target.rules.lowers
        return lowering.program(with_blocks(fed) if has_blocks else fed, views)

    routine = Routine(target, memory, lowered, types, over, alone)
    stepped = inside.predecessors(lambda x: x.replaced if isinstance(x, Rows) else ())
    stepper = stepper_of(inside.site.backend)
    if not stepped or type(stepper).fit_to_replace is Stepper.fit_to_replace:
        return Kernels(name, inside, routine.run)
    outputs = [*stepped]
    of_inputs, of_outputs = picker([*stepped.values()]), picker(outputs)

    def run(*arrays: Array) -> Arrays:
        results = routine.run(*arrays)
        old, new = of_inputs(arrays), of_outputs(results)
        if all(map(operator.is_, old, new)):
            return results
        return replaced_at(results, outputs, stepper.fit_to_replace(old, new))

    return Kernels(name, inside, run)


def _taken(program: Program, target: Target) -> Iterator[bool]:
    """Whether the target takes each node. It is asked once for those that are alike."""
    answers: dict[Hashable, bool] = {}
    for node in program.nodes:
        if (answer := answers.get(pattern := node.pattern)) is None:
            allowed = (
                not target.limit or isinstance(node.primitive, Rows) or node.primitive in _FREE
            )
            answer = answers[pattern] = allowed and target.takes(node, program.site.backend)
        yield answer


def _must_follow(node: Node, run: Sequence[Node]) -> bool:
    """Whether a node that needs no result of the run must still come after it."""
    writes = bool(node.primitive.overwriting)
    if writes and not isinstance(node.primitive, Rows):
        return True
    return (writes or node.primitive.raises) and any(x.primitive.raises for x in run)


def _runs(program: Program, taken: Sequence[bool]) -> Iterator[Node | list[Node]]:
    """A node that the target does not take goes before the open run, unless it needs that."""
    run: list[Node] = []
    pending: set[Value] = set()
    views: list[Node] = []
    for node, is_taken in zip(program.nodes, taken, strict=True):
        depends = not pending.isdisjoint(node.operands)
        if is_taken and node.primitive in _FREE:
            if depends:
                views.append(node)
                pending.update(node.results)
            else:
                yield node
        elif is_taken:
            run.append(node)
            pending.update(node.results)
        else:
            if run and (depends or _must_follow(node, run)):
                yield run
                yield from views
                run, pending, views = [], set(), []
            yield node
    if run:
        yield run
        yield from views


def _announced(program: Program, reason: str) -> Program:
    """Tell the watchers of each operation's route, and return the program with those noted."""
    nodes, backend = [*program.nodes], program.site.backend.name
    known: dict[Hashable, routes.Route] = {}
    for i, node in enumerate(program.nodes):
        if isinstance(node.primitive, Nested):
            nodes[i] = node.with_bodies(functools.partial(_announced, reason=reason))
        if isinstance(node.primitive, (Op, Rows)):
            if (route := known.get(key := (node.primitive.label, node.line))) is None:
                route = known[key] = routes.Route(key[0], backend, "kernel", reason, *node.line)
            routes.tell([route])
            nodes[i] = nodes[i].routed(route)
    return dataclasses.replace(program, nodes=nodes)


def segmented(program: Program, target: Target, memory: Memory) -> Program:
    """The program with one node for each run."""
    if program.for_any_shape:
        return program
    taken, planned = [*_taken(program, target)], [*program.nodes]
    with_kernels = functools.partial(segmented, target=target, memory=memory)
    for i, node in enumerate(program.nodes):
        if not taken[i] and node.results and can_call_library(node, target):
            taken[i], planned[i] = True, with_library_calls(node, target, with_kernels)
    program = dataclasses.replace(program, nodes=planned)
    items = [*_runs(program, taken)]
    order = {node.results[0]: i for i, node in enumerate(program.nodes) if node.results}
    free = {
        x.results[0]: x for x in itertools.compress(program.nodes, taken) if x.primitive in _FREE
    }

    def with_views(run: list[Node]) -> list[Node]:
        found, waiting = {}, [x for node in run for x in node.operands]
        while waiting:
            if (x := waiting.pop()) in free and x not in found:
                found[x] = free[x]
                waiting += free[x].operands
        return sorted([*run, *found.values()], key=lambda node: order[node.results[0]])

    # Backwards, so that a run's results are only those that something later reads.
    needed, nodes = set(program.outputs), list[Node]()
    for item in reversed(items):
        if isinstance(item, Node):
            own = [] if item.primitive in _FREE and item.results[0] not in needed else [item]
        else:
            results = dict.fromkeys(y for node in item for y in node.results if y in needed)
            made = [*dict.fromkeys([*filter(results.__contains__, program.outputs), *results])]
            own = _segment(program, with_views(item), made, target, memory) or [*item]
            if not isinstance(own[0].primitive, Kernels):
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
    # In the program's own order, so that a program of one run needs no plan around it.
    ordered = dict.fromkeys([*filter(read.__contains__, program.inputs), *read])
    inputs = [x for x in ordered if x not in constants] or [*read][:1]
    if not inputs:
        return []
    constants.pop(inputs[0], None)
    inside = Program(program.site, inputs, nodes, outputs, constants)
    inside = _announced(inside, f"among the program's {target.name}")
    segment = _kernels(target, memory, inside, {})
    if memory.overwrites and (over := inside.donations()):
        positions = [*map(over.get, range(len(outputs)))]
        segment.overwriting = _kernels(target, memory, inside, over), positions
    backend, line = program.site.backend.name, nodes[-1].line
    route = routes.Route(segment.label, backend, "kernel", f"a run of {target.name}", *line)
    routes.tell([route])
    return [Node(segment, tuple(inputs), tuple(outputs), (Slot,) * len(outputs), line, route)]
