"""Keeping XLA from changing more than a result's last bits.

It takes floats for real numbers, and so makes `(x + c) - c` just `x`, `log(exp(x))` never infinite,
and `inf * (x > 0)` 0 in place of NaN. It also drops a cast to half precision and back. No option
stops that inside the caller's own `jit` or `grad`, so such pairs are hidden from it.
"""

import dataclasses

import jax.numpy as jnp
from jax import lax

from portarr.plugin import (
    FLOATING,
    PRIMITIVES,
    Array,
    Node,
    Primitive,
    Program,
    Slot,
    Value,
    type_of,
)
from portarr_ext.jax.namespace import materialise

_ADDING = ("add", "subtract")
_MERGED_WITH = {
    **dict.fromkeys(_ADDING, _ADDING),
    "multiply": ("multiply", "sqrt"),
    "square": ("sqrt",),
    "divide": ("divide",),
    "exp": ("multiply", "log", "pow"),
    "pow": ("multiply", "log", "pow", "sqrt"),
    "astype": ("multiply", "astype"),
}
"""For each function, the readers of its result that XLA may merge with it."""


def opaque(x: Array) -> Array:
    """`x`, rounded to the precision that it has. XLA fuses that, but does not see through it."""
    if not jnp.issubdtype(x.dtype, jnp.floating):
        return x
    return lax.reduce_precision(x, jnp.finfo(x.dtype).nexp, jnp.finfo(x.dtype).nmant)


_opaque = Primitive("opaque", infer=type_of, run=lambda xp, x: opaque(x))


def _may_merge(node: Node) -> bool:
    """Whether XLA may merge the node with a reader. It leaves sums and products of two arrays."""
    if node.primitive.name in (*_ADDING, "multiply") and len(set(node.operands)) == 2:
        return False
    return node.primitive.name in _MERGED_WITH and node.results[0].type.dtype in FLOATING


def with_pairs_hidden(program: Program) -> Program:
    """The program in which XLA merges no two functions."""
    makers: dict[Value, Node] = {}
    hidden: set[Value] = set()
    for node in program.nodes:
        for maker in (makers[x] for x in node.operands if x in makers):
            if node.is_view:
                makers |= dict.fromkeys(node.results, maker)
            elif node.primitive.name in _MERGED_WITH[maker.primitive.name]:
                hidden.add(maker.results[0])
        if _may_merge(node):
            makers[node.results[0]] = node
    nodes = []
    for node in program.nodes:
        if node.results and (y := node.results[0]) in hidden:
            plain = Value(y.type)
            nodes += [
                node._replace(results=(plain,)),
                Node(_opaque, (plain,), (y,), Slot, node.line),
            ]
        else:
            nodes.append(node.with_bodies(with_pairs_hidden))
    return dataclasses.replace(program, nodes=nodes)


_PRODUCTS = ("matmul", "batched_matmul", "linear")


def with_vectors_materialised(program: Program) -> Program:
    """The program in which no product by a vector has both operands fused from one array.

    On a CPU, JAX 0.10 gets the first element of `(3 * v) @ broadcast_to(v, (2, 65)).T` wrong.
    """
    makers: dict[Value, Node] = {}

    def sources(x: Value) -> set[Value]:
        found, waiting = set(), [x]
        while waiting:
            if (x := waiting.pop()) not in found:
                found.add(x)
                waiting += makers[x].operands if x in makers else ()
        return found

    nodes = []
    for node in program.nodes:
        if node.primitive.name not in _PRODUCTS:
            makers |= dict.fromkeys(node.results, node)
        elif sum(size > 1 for size in node.results[0].type.shape) == 1:
            pair = node.args[:2]
            if not sources(pair[0]).isdisjoint(sources(pair[1])):
                stored = [Value(x.type) for x in pair]
                for x, y in zip(pair, stored, strict=True):
                    nodes.append(Node(PRIMITIVES["materialise"], (x,), (y,), Slot, node.line))
                node = node._replace(args=(*stored, *node.args[2:]))
        nodes.append(node.with_bodies(with_vectors_materialised))
    return dataclasses.replace(program, nodes=nodes)


PRIMITIVES["materialise"].spelt("jax")(materialise)
