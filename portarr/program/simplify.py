"""Passes over a program that every backend needs, and what they know of its memory."""

import dataclasses
from collections.abc import Iterable

from portarr.dispatch.interpreter import Slot, Type
from portarr.dispatch.lines import user_line
from portarr.dispatch.op import Op
from portarr.primitives import elementwise, shapes
from portarr.program.program import Nested, Node, Program, Value


def pruned(program: Program) -> Program:
    """The program without the nodes and constants that no output needs. Checks and effects stay."""
    needed, nodes = set(program.outputs), []
    for node in reversed(program.nodes):
        if not needed.isdisjoint(node.results) or has_effect(node):
            if isinstance(node.primitive, Nested):
                node = node.primitive.trimmed(node, needed)
            needed.update(node.operands)
            nodes.append(node)
    constants = {x: array for x, array in program.constants.items() if x in needed}
    return dataclasses.replace(program, nodes=nodes[::-1], constants=constants)


def has_effect(node: Node) -> bool:
    inside = (inner for body in node.programs for inner in body.nodes)
    return node.primitive.effect or any(map(has_effect, inside))


def may_alias(node: Node) -> bool:
    """Whether a result might be any of the arguments, or a view of one."""
    primitive = node.primitive
    if isinstance(primitive, Op):
        return not primitive.ours
    return isinstance(primitive, Nested) and not primitive.gives_new_arrays


def owners(nodes: Iterable[Node]) -> dict[Value, Value]:
    """For each value in memory that the nodes made and may write, the value it is a view of."""
    found: dict[Value, Value] = {}
    for node in nodes:
        if not node.is_view:
            for y in () if may_alias(node) else node.results:
                found[y] = y
        elif node.args[0] in found and node.primitive is not shapes.broadcast_to:
            found[node.results[0]] = found[node.args[0]]
    return found


def _behind_outputs(program: Program) -> list[Node]:
    """The nodes that make the outputs, and what those are views of."""
    wanted, nodes = set(program.outputs), []
    for node in reversed(program.nodes):
        if not wanted.isdisjoint(node.results):
            nodes.append(node)
            wanted.update(node.args[:1] if node.is_view else ())
    return nodes[::-1]


def with_new_outputs(program: Program) -> Program:
    """The program with a copy of each output that would share its memory with anything else."""
    owner, taken, outputs = owners(_behind_outputs(program)), set(), []
    copies: dict[Value, list[Node]] = {}
    for y in program.outputs:
        if y not in taken and (y.donated or (y in owner and owner[y] not in taken)):
            taken.add(owner.get(y, y))
            outputs.append(y)
        else:
            outputs.append(Value(y.type))
            node = Node(elementwise.astype, (y, y.type.dtype), (outputs[-1],), Slot, user_line())
            copies.setdefault(y, []).append(node)
    if not copies:
        return program
    # Each is made at once, so that what it shares memory with is free to be overwritten.
    nodes = [node for x in (*program.inputs, *program.constants) for node in copies.get(x, ())]
    for node in program.nodes:
        nodes += [node, *(copy for y in node.results for copy in copies.get(y, ()))]
    return dataclasses.replace(program, nodes=nodes, outputs=outputs)


def with_numbers_packed(program: Program, count: int) -> tuple[Program, list[list[int]]]:
    """The program that takes its last `count` inputs, which are 0-d, as a vector for each dtype.

    With it come, for each vector, the positions of its elements among those `count` inputs.
    """
    kept = len(program.inputs) - count
    read = program.read
    positions: dict[str, list[int]] = {}
    for n, x in enumerate(program.inputs[kept:]):
        if x in read:
            positions.setdefault(x.type.dtype, []).append(n)
    inputs, nodes, line = program.inputs[:kept], [], user_line()
    for dtype, listed in positions.items():
        inputs.append(vector := Value(Type((len(listed),), dtype)))
        for i, n in enumerate(listed):
            piece, number = Value(Type((1,), dtype)), program.inputs[kept + n]
            nodes.append(Node(shapes.part, (vector, (range(i, i + 1),)), (piece,), Slot, line))
            nodes.append(Node(shapes.reshape, (piece, ()), (number,), Slot, line))
    packed = dataclasses.replace(program, inputs=inputs, nodes=[*nodes, *program.nodes])
    return packed, [*positions.values()]


def silenced(program: Program) -> Program:
    """The program that no longer `acts`, for a gradient that computes its values again."""
    nodes = program.with_bodies(silenced).nodes
    kept = [node for node in nodes if node.results or not node.primitive.effect]
    return dataclasses.replace(program, nodes=kept)
