"""Passes over a program that every backend needs, and what they know of its memory."""

import dataclasses
from collections.abc import Callable

from portarr.dispatch.interpreter import Site, Slot
from portarr.dispatch.lines import user_line
from portarr.dispatch.op import Op
from portarr.ops.lookup import in_range
from portarr.primitives import elementwise, shapes
from portarr.program.program import Node, Program, Value

_PASSING = {
    in_range,
    *(elementwise.stop_gradient, elementwise.materialise, elementwise.real, elementwise.imag),
}
"""What may give a view of its first argument, though the standard does not say so."""


def pruned(program: Program) -> Program:
    """The program without the nodes and constants that no output needs. Checks of indices stay."""
    needed, nodes = set(program.outputs), []
    for node in reversed(program.nodes):
        if _checks(node) or not needed.isdisjoint(node.results):
            if hasattr(node.primitive, "trimmed"):
                node = node.primitive.trimmed(node, needed)
            needed.update(node.operands)
            nodes.append(node)
    constants = {x: array for x, array in program.constants.items() if x in needed}
    return dataclasses.replace(program, nodes=nodes[::-1], constants=constants)


def _checks(node: Node) -> bool:
    return node.primitive is in_range or any(any(map(_checks, x.nodes)) for x in node.programs)


def is_view(node: Node) -> bool:
    return node.primitive.view or node.primitive in _PASSING


def may_alias(node: Node) -> bool:
    """Whether a result might be any of the arguments, or a view of one."""
    primitive = node.primitive
    return hasattr(primitive, "bodies") or (isinstance(primitive, Op) and not primitive.ours)


def owners(program: Program) -> dict[Value, Value]:
    """For each value in memory that the program made and may write, the value it is a view of."""
    found: dict[Value, Value] = {}
    for node in program.nodes:
        if not is_view(node):
            found.update(() if may_alias(node) else zip(node.results, node.results, strict=True))
        elif node.args[0] in found and node.primitive is not shapes.broadcast_to:
            found[node.results[0]] = found[node.args[0]]
    return found


def with_new_outputs(program: Program) -> Program:
    """The program with a copy of each output that would share its memory with anything else."""
    owner, taken, outputs = owners(program), set(), []
    copies: dict[Value, list[Node]] = {}
    for y in program.outputs:
        if y not in taken and (y.donated or (y in owner and owner[y] not in taken)):
            taken.add(owner.get(y, y))
            outputs.append(y)
        else:
            outputs.append(Value(y.type))
            node = Node(elementwise.astype, (y, y.type.dtype), (outputs[-1],), Slot, user_line())
            copies.setdefault(y, []).append(node)
    # Each is made at once, so that what it shares memory with is free to be overwritten.
    nodes = [node for x in (*program.inputs, *program.constants) for node in copies.get(x, ())]
    for node in program.nodes:
        nodes += [node, *(own for y in node.results for own in copies.get(y, ()))]
    return dataclasses.replace(program, nodes=nodes, outputs=outputs)


def with_bodies(node: Node, change: Callable[[Program], Program]) -> Node:
    """The node, with each program inside it changed."""
    if not hasattr(node.primitive, "with_bodies"):
        return node
    bodies = [*map(change, getattr(node.primitive, "bodies", ()))]
    return node._replace(primitive=node.primitive.with_bodies(bodies))


def placed(program: Program, site: Site) -> Program:
    """The program with all of its new arrays made there."""
    nodes = [
        with_bodies(node, lambda body: placed(body, site))._replace(
            args=tuple([site if type(x) is Site else x for x in node.args])
        )
        for node in program.nodes
    ]
    return dataclasses.replace(program, site=site, nodes=nodes)
