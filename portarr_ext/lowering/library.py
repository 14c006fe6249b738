"""Keeping a loop or a branch among the kernels, though some of its nodes have none."""

import dataclasses
import math
from collections.abc import Callable

from portarr.dispatch.op import Op
from portarr.plugin import Node, Program, Slot, Value
from portarr.program.library_call import LibraryCall
from portarr.program.plan import Plan
from portarr_ext.lowering.lower import Target, fits

_STEERING = frozenset({"scan", "while_loop", "cond"})
_MOST_COPIED = 1 << 16
"""The most elements that are copied for an operation's route. More cost more than a Python loop."""


def can_call_library(node: Node, target: Target) -> bool:
    """Whether the node is a loop or a branch that the target takes with library calls in it."""
    if "library_call" not in target.rules.lowers or isinstance(node.primitive, Op):
        return False
    args = [x.type if type(x) is Value else x for x in node.args]
    if node.primitive.name not in _STEERING or not target.lowers(node.primitive, args):
        return False
    return all(_can_be_held(body, target) for body in node.programs)


def _can_be_held(body: Program, target: Target) -> bool:
    values = [*body.inputs, *body.constants, *(y for node in body.nodes for y in node.results)]
    return all(fits(x.type) for x in values) and all(
        not _may_keep_operands(node)
        or sum(math.prod(x.type.shape) for x in node.operands) <= _MOST_COPIED
        or target.takes(node, body.site.backend)
        or can_call_library(node, target)
        for node in body.nodes
    )


def _may_keep_operands(node: Node) -> bool:
    """Whether it may run a user's route, which could keep an array beyond its call."""
    inside = (inner for body in node.programs for inner in body.everywhere())
    return any(isinstance(x.primitive, Op) for x in (node, *inside))


def with_library_calls(
    node: Node, target: Target, with_kernels: Callable[[Program], Program]
) -> Node:
    """A node that `can_call_library`, with a `LibraryCall` for each inner one with no kernel."""

    def held(inner: Node, body: Program) -> Node:
        if target.takes(inner, body.site.backend):
            return inner
        if can_call_library(inner, target):
            return with_library_calls(inner, target, with_kernels)
        operands, results = [*dict.fromkeys(inner.operands)], inner.results
        plan = Plan(Program(body.site, operands, [inner], [*results]), with_kernels, whole=False)
        call = LibraryCall(plan.program, plan.run, _may_keep_operands(inner))
        return Node(call, tuple(operands), results, (Slot,) * len(results), inner.line)

    return node.with_bodies(
        lambda body: dataclasses.replace(body, nodes=[held(inner, body) for inner in body.nodes])
    )
