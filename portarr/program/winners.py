"""Keeping a value equal to itself, as `x == max(x)` and the gradient of a maximum need.

A compiler may compute a value again for each use, and round it differently each time: by fusing a
product into a sum, or by adding in another order. So a value that is compared with copies of its
own elements is materialised first.
"""

import dataclasses

from portarr.dispatch.dtypes import FLOATING
from portarr.dispatch.interpreter import Slot
from portarr.primitives.elementwise import materialise
from portarr.program.program import Node, Program, Value

_COMPARISONS = {"equal", "not_equal", "less", "less_equal", "greater", "greater_equal"}
_SELECTIONS = {
    *("max", "min", "maximum", "minimum", "where", "astype", "abs", "negative", "relu"),
    *("take", "embedding", "scatter", "replace", "concat", "pad", "max_pool", "adaptive_max_pool"),
    *("cumulative_max", "cumulative_min"),
}


def selects(node: Node) -> bool:
    """Whether its results' elements may be its operands' own, with no arithmetic done on them."""
    return node.is_view or node.primitive.name in _SELECTIONS


def _compared_with_themselves(program: Program) -> set[Value]:
    origins: dict[Value, set[Value]] = {}  # the computed values that each may have elements of
    found: set[Value] = set()
    tests = (node for node in program.nodes if node.primitive.name in _COMPARISONS)
    if not any(sum(x.type.dtype in FLOATING for x in node.operands) == 2 for node in tests):
        return found
    for node in program.nodes:
        given = [origins[x] for x in dict.fromkeys(node.operands) if x in origins]
        if node.primitive.name in _COMPARISONS and len(given) == 2:
            found |= given[0] & given[1]
        for y in (y for y in node.results if y.type.dtype in FLOATING):
            passed = given if selects(node) or node.programs else []
            origins[y] = (set() if selects(node) else {y}).union(*passed)
    return found


def with_compared_values_materialised(program: Program) -> Program:
    """The program in which no comparison can see two roundings of one value."""
    compared, nodes = _compared_with_themselves(program), []
    program = program.with_bodies(with_compared_values_materialised)
    if not compared:
        return program
    for node in program.nodes:
        if compared.isdisjoint(node.results):
            nodes.append(node)
            continue
        computed = {y: Value(y.type) for y in node.results if y in compared}
        nodes.append(node._replace(results=tuple([computed.get(y, y) for y in node.results])))
        nodes += [Node(materialise, (x,), (y,), Slot, node.line) for y, x in computed.items()]
    return dataclasses.replace(program, nodes=nodes)
