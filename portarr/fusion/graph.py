"""The expression graph that every compiler takes.

A graph describes the work on one *row*: some arrays of one shape, and perhaps some 0-d ones. It
holds no shape and no scalar's value, so it is the key under which its kernel is cached.
"""

import functools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from portarr.dispatch.backend import Array, Backend

# Operations have the array API's names and meanings, for NaN too: `maximum`, `minimum`, `sign`,
# `max` and `min` propagate it, and `round` takes halves to the even side.
UNARY = frozenset(
    {"abs", "negative", "sign", "sqrt", "floor", "ceil", "trunc", "round"}
    | {"exp", "expm1", "log", "log1p", "log2", "log10", "sin", "cos", "tan", "asin", "acos", "atan"}
    | {"sinh", "cosh", "tanh", "asinh", "acosh", "atanh"}
)
BINARY = frozenset(
    {"add", "subtract", "multiply", "divide", "pow", "maximum", "minimum"}
    | {"atan2", "hypot", "copysign", "remainder"}
)
COMPARISONS = frozenset({"equal", "not_equal", "less", "less_equal", "greater", "greater_equal"})
LOGICAL = frozenset({"logical_and", "logical_or", "logical_xor", "logical_not"})
REDUCTIONS = frozenset({"sum", "max", "min"})
ELEMENTWISE = UNARY | BINARY | COMPARISONS | LOGICAL | {"where"}
OPERATIONS = ELEMENTWISE | REDUCTIONS | {"input", "scalar", "broadcast"}


class Node(NamedTuple):
    """One value. `args` are the positions of earlier nodes, except for the first two of:

    - `input`: the array `inputs[args[0]]`, converted to the graph's dtype unless it is boolean;
    - `scalar`: the launch's `scalars[args[0]]`, in the graph's dtype;
    - `where`: of a condition and two numbers;
    - `broadcast`: a uniform value, repeated for each element;
    - the names in `UNARY` and `BINARY` (of numbers), `COMPARISONS` (of numbers, boolean), `LOGICAL`
      (of booleans) and `REDUCTIONS` (of numbers, over the whole of one array).
    """

    op: str
    args: tuple[int, ...]
    boolean: bool
    """Whether it is true or false. Any other node is a number of the graph's dtype."""
    uniform: bool
    """Whether it has one value for the whole row, and not one for each element."""

    @property
    def operands(self) -> tuple[int, ...]:
        """The nodes that this one reads."""
        return () if self.op in ("input", "scalar") else self.args


class Input(NamedTuple):
    """An array that is read: bool, float16, bfloat16, float32 or float64; 0-d if `uniform`."""

    dtype: str
    uniform: bool = False


class Output(NamedTuple):
    """A node that is rounded to `dtype` and stored; in a 0-d array if the node is uniform."""

    node: int
    dtype: str


class Graph(NamedTuple):
    """Nodes in an order in which they can be computed. Some may lead to no output."""

    dtype: str
    """What all arithmetic is done in: float32 or float64."""
    inputs: tuple[Input, ...]
    """At least one is not uniform."""
    nodes: tuple[Node, ...]
    outputs: tuple[Output, ...]
    total: bool = False
    """Whether the one output, which is uniform, is added up over the rows of a launch."""

    @property
    def lead(self) -> int:
        """The first input that has the row's shape."""
        return next(i for i, given in enumerate(self.inputs) if not given.uniform)


def needed(graph: Graph, roots: Iterable[int], known: Iterable[int] = ()) -> tuple[int, ...]:
    """`roots` and the nodes that they depend on, in order, without looking behind `known`."""
    found, stops = set(roots), set(known)
    for i in reversed(range(len(graph.nodes))):
        if i in found and i not in stops:
            found.update(graph.nodes[i].operands)
    return tuple(sorted(found))


@functools.cache
def live(graph: Graph) -> tuple[int, ...]:
    """The nodes that the outputs depend on."""
    return needed(graph, (output.node for output in graph.outputs))


def evaluate(
    graph: Graph, backend: Backend, row: Sequence[Array], scalars: Sequence[Array]
) -> list[Array]:
    """The outputs for one row, by the backend's own functions: what a tracing compiler is given.

    `scalars` are 0-d arrays of the graph's dtype.
    """
    xp = backend.xp

    def cast(x: Array, dtype: str) -> Array:
        return x if backend.dtype_name(x) == dtype else xp.astype(x, backend.dtype(dtype))

    values: dict[int, Any] = {}
    for i in live(graph):
        op, args, boolean, _ = graph.nodes[i]
        if op == "input":
            values[i] = row[args[0]] if boolean else cast(row[args[0]], graph.dtype)
        elif op == "scalar":
            values[i] = scalars[args[0]]
        elif op == "broadcast":
            shape = np.broadcast_shapes(*(x.shape for x in row))
            values[i] = xp.broadcast_to(values[args[0]], shape)
        else:
            values[i] = getattr(xp, op)(*(values[arg] for arg in args))
    return [cast(values[node], dtype) for node, dtype in graph.outputs]
