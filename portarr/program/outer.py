"""Outer arrays, which are made of far smaller ones, as the distances between all points are.

To compute one again takes about as long as to read it, and no memory. So none is kept for a
gradient, folded into a constant, or stored between kernels that only reduce it.
"""

import math

from portarr.program.program import Program, Value

SMALLEST = 1 << 14
"""The fewest elements of an outer array."""
GROWTH = 32
"""How many times as large it is as any array that it is made of."""
_CHEAP = frozenset({"full", "sum", "concat", "replace", "softmax", "log_softmax"})


def outer_values(program: Program) -> set[Value]:
    """Find the outer arrays that cheap steps make. One that must keep its bits is not listed."""
    origins: dict[Value, int] = {}  # the size of the largest array that each is made of
    for node in program.nodes:
        primitive = node.primitive
        cheap = primitive.elementwise or primitive.view or primitive.name in _CHEAP
        if cheap and primitive.name != "materialise" and not (primitive.effect or node.programs):
            sizes = (origins.get(x) or math.prod(x.type.shape) for x in node.operands)
            origin = max(sizes, default=1)
            for y in node.results:
                if math.prod(y.type.shape) >= max(SMALLEST, GROWTH * origin):
                    origins[y] = origin
    return {*origins}
