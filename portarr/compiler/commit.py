"""Ordering a program so that the caller's arrays hold all of a step in place, or none of it."""

import dataclasses

from portarr.dispatch.op import Op
from portarr.flow.nodes import While
from portarr.program.program import Node, Program, Value


def _may_raise(node: Node) -> bool:
    primitive = node.primitive
    users_route = isinstance(primitive, Op) and any(
        not (primitive.ours and route.own)
        for routes in primitive.candidates.values()
        for route in routes
    )
    inside = any(_may_raise(inner) for body in node.programs for inner in body.nodes)
    return node.raises or users_route or inside


def _overwrites_an_input(node: Node) -> bool:
    if not node.primitive.overwriting:
        return False
    return any(at is not None and node.args[at].donated for at in node.primitive.overwriting[1])


def _checks_first(nodes: list[Node]) -> list[Node] | None:
    """Put each node that may raise ahead of the first write. Return None if one needs a write."""
    first = next((i for i, node in enumerate(nodes) if _overwrites_an_input(node)), len(nodes))
    needed: set[Value] = set()
    for node in reversed(nodes[first:]):
        if _may_raise(node) or not needed.isdisjoint(node.results):
            if _overwrites_an_input(node):
                return None
            needed.update(node.operands, node.results)
    return [*nodes[:first], *sorted(nodes[first:], key=lambda x: needed.isdisjoint(x.results))]


def committing_last(program: Program) -> Program:
    """The program, in which nothing can fail or run for ever once an input has been overwritten.

    Where no order gives that, its inputs are no longer donated, and it overwrites none.
    """
    if not any(x.donated for x in program.inputs):
        return program
    # Ctrl-C waits while a program writes, and so would never end a loop that has no end.
    endless = any(type(x) is While and x.bound is None for x in program.primitives())
    if not endless and (nodes := _checks_first(program.nodes)) is not None:
        return dataclasses.replace(program, nodes=nodes)
    for x in program.inputs:
        x.donated = False
    return program
