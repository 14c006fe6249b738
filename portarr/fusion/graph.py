"""The expression graph that every compiler takes.

A graph describes the work on one *row*: some arrays of one shape, and perhaps some 0-d ones. It
holds no shape and no scalar's value, so it is the key under which its kernel is cached.
"""

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from portarr.dispatch.arrays import as_array, dtype_of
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

# Arithmetic on int32 wraps. A shift by less than 0 or more than 31 shifts everything out.
ON_INTEGERS = frozenset(
    {"add", "subtract", "multiply", "negative", "abs", "maximum", "minimum", "where"}
    | {f"bitwise_{name}" for name in ("and", "or", "xor", "invert", "left_shift", "right_shift")}
    | COMPARISONS
)
INTEGER_OPERATIONS = frozenset(
    f"int_{name}"
    for name in ON_INTEGERS | {"input", "constant", "index", "broadcast", "to_float", "from_float"}
)
OPERATIONS = ELEMENTWISE | REDUCTIONS | {"input", "scalar", "broadcast"} | INTEGER_OPERATIONS
_LEAVES = frozenset({"input", "scalar", "int_input", "int_constant"})


class Node(NamedTuple):
    """One value. `args` are the positions of earlier nodes, except for `input` and `scalar`.

    - `input`: the array `inputs[args[0]]`, converted to the graph's dtype unless it is boolean;
    - `scalar`: the launch's `scalars[args[0]]`, in the graph's dtype;
    - `where`: of a condition and two numbers;
    - `broadcast`: a uniform value, repeated for each element;
    - the names in `UNARY` and `BINARY` (of numbers), `COMPARISONS` (of numbers, boolean), `LOGICAL`
      (of booleans) and `REDUCTIONS` (of numbers, over the whole of one array).

    The operations on int32 have names of their own, so a compiler gets them only if it lists them:

    - `int_input`, `int_broadcast`, and `int_` before a name in `ON_INTEGERS`: as above;
    - `int_constant`: the number `args[0]`;
    - `int_index`: each element's position in its row, counted in C order;
    - `int_to_float`, and `int_from_float` of a number that fits, which it truncates.
    """

    op: str
    args: tuple[int, ...]
    boolean: bool
    """Whether it is true or false. Any other is of the graph's dtype, unless it is `integer`."""
    uniform: bool
    """Whether it has one value for the whole row, and not one for each element."""

    @property
    def operands(self) -> tuple[int, ...]:
        """The nodes that this one reads."""
        return () if self.op in _LEAVES else self.args

    @property
    def function(self) -> str:
        """Its operation, whether of integers or not."""
        return self.op.removeprefix("int_")

    @property
    def integer(self) -> bool:
        """Whether it is an int32."""
        return self.op in INTEGER_OPERATIONS and not self.boolean and self.op != "int_to_float"


class Input(NamedTuple):
    """An array that is read: bool, int32 or of a real floating dtype; 0-d if `uniform`."""

    dtype: str
    uniform: bool = False


class Output(NamedTuple):
    """A node that is rounded to `dtype` and stored; in a 0-d array if the node is uniform."""

    node: int
    dtype: str


class Graph(NamedTuple):
    """Nodes in an order in which they can be computed. Some may lead to no output."""

    dtype: str
    """What all floating arithmetic is done in: float32 or float64."""
    inputs: tuple[Input, ...]
    """At least one input. All may be uniform only if the graph is `indexed`."""
    nodes: tuple[Node, ...]
    outputs: tuple[Output, ...]
    total: bool = False
    """Whether the one output, which is uniform, is added up over the rows of a launch."""

    @property
    def lead(self) -> int:
        """The first input that has the row's shape, or else the first of all."""
        return next((i for i, given in enumerate(self.inputs) if not given.uniform), 0)


def needed(graph: Graph, roots: Iterable[int], known: Iterable[int] = ()) -> tuple[int, ...]:
    """`roots` and the nodes that they depend on, in order, without looking behind `known`."""
    found, stops = set(roots), set(known)
    for i in reversed(range(len(graph.nodes))):
        if i in found and i not in stops:
            found.update(graph.nodes[i].operands)
    return tuple(sorted(found))


@functools.lru_cache(1024)
def live(graph: Graph) -> tuple[int, ...]:
    """The nodes that the outputs depend on."""
    return needed(graph, (output.node for output in graph.outputs))


@functools.lru_cache(1024)
def indexed(graph: Graph) -> bool:
    """Whether an element's result depends on its position."""
    return any(node.op == "int_index" for node in graph.nodes)


@functools.lru_cache(1024)
def index_as_input(graph: Graph) -> Graph:
    """The graph for a part of a row. It takes the elements' positions as one more input."""
    given = Node("int_input", (len(graph.inputs),), boolean=False, uniform=False)
    nodes = tuple(given if node.op == "int_index" else node for node in graph.nodes)
    return graph._replace(inputs=(*graph.inputs, Input("int32")), nodes=nodes)


@functools.lru_cache(1024)
def _schedule(graph: Graph) -> tuple[tuple[int, tuple[int, ...]], ...]:
    """Each live node, and the nodes that have no use after it."""
    seen, steps = {output.node for output in graph.outputs}, []
    for i in reversed(live(graph)):
        steps.append((i, tuple(set(graph.nodes[i].operands) - seen)))
        seen.update(graph.nodes[i].operands)
    return tuple(steps[::-1])


def evaluate(
    graph: Graph,
    backend: Backend,
    row: Sequence[Array],
    scalars: Sequence[Array],
    shape: tuple[int, ...] | None = None,
    xp: Any = None,
) -> list[Array]:
    """The outputs for one row, by the backend's own functions: what a tracing compiler is given.

    `scalars` are 0-d arrays of the graph's dtype. An `indexed` graph needs the row's `shape`. With
    portarr's namespace as `xp`, the library's own autodiff gets portarr's gradients at kinks.
    """
    xp = xp or backend.xp

    def cast(x: Array, dtype: str) -> Array:
        return x if dtype_of(x) == dtype else xp.astype(x, backend.dtype(dtype))

    def whole() -> tuple[int, ...]:
        return np.broadcast_shapes(*(x.shape for x in row)) if shape is None else shape

    values: dict[int, Any] = {}
    for i, spent in _schedule(graph):
        node = graph.nodes[i]
        function, args = node.function, node.args
        if function == "input":
            as_it_is = node.boolean or node.integer
            values[i] = row[args[0]] if as_it_is else cast(row[args[0]], graph.dtype)
        elif function == "scalar":
            values[i] = scalars[args[0]]
        elif function == "constant":
            values[i] = backend.full(row[0], (), "int32", args[0])
        elif function == "index":
            on = {"dtype": backend.dtype("int32"), "device": backend.device_argument(row[0])}
            values[i] = xp.reshape(xp.arange(math.prod(whole()), **on), whole())
        elif function == "broadcast":
            values[i] = xp.broadcast_to(values[args[0]], whole())
        elif function in ("to_float", "from_float"):
            values[i] = cast(values[args[0]], "int32" if node.integer else graph.dtype)
        else:
            values[i] = as_array(getattr(xp, function)(*(values[arg] for arg in args)))
        for arg in spent:
            del values[arg]
    return [cast(values[node], dtype) for node, dtype in graph.outputs]
