"""Running an elementwise graph on broadcast or sliced arrays where they are.

The trailing axes along which every array is contiguous or constant make one row of a table.
"""

import functools
import math
from collections.abc import Sequence

import numpy as np

from portarr.fusion import Graph, Input, Launch, Node, Output
from portarr.fusion.graph import indexed
from portarr.fusion.table import Table, TableCompiler, stages
from portarr.plugin import backend_of, host_dtype

_SHORTEST = 32  # with shorter rows than this, a copy costs less than their addresses


def _run(shape: Sequence[int], strides: Sequence[int], itemsize: int) -> str | None:
    """Whether these axes are "contiguous" or "constant", if either."""
    moving = [(math.prod(shape[i + 1 :]), step) for i, step in enumerate(strides) if shape[i] > 1]
    if all(step == after * itemsize for after, step in moving):
        return "contiguous"
    return None if any(step for _, step in moving) else "constant"


@functools.cache
def _with_uniform(graph: Graph, uniform: tuple[bool, ...]) -> Graph:
    """The graph in which these inputs have one value for each row."""
    nodes: list[Node] = []
    for node in graph.nodes:
        one = node.function != "broadcast" and all(nodes[i].uniform for i in node.operands)
        one = uniform[node.args[0]] if node.function == "input" else one
        nodes.append(node._replace(uniform=one))
    outputs = []
    for node_index, dtype in graph.outputs:
        op = "int_" * nodes[node_index].integer + "broadcast"
        nodes.append(Node(op, (node_index,), nodes[node_index].boolean, False))
        outputs.append(Output(len(nodes) - 1, dtype))
    inputs = tuple(
        Input(given.dtype, one) for given, one in zip(graph.inputs, uniform, strict=True)
    )
    return Graph(graph.dtype, inputs, tuple(nodes), tuple(outputs))


def table_of(compiler: TableCompiler, launch: Launch) -> Table | None:
    """The launch's one row as many, with new outputs; None if that would not spare a copy."""
    graph, (shape, *others) = launch.graph, launch.shapes
    if others or len(shape) < 2 or math.prod(shape) < 1 << 14 or len(stages(graph)) > 1:
        return None
    if indexed(graph) or any(
        launch.into[i] is not None or graph.nodes[o.node].uniform
        for i, o in enumerate(graph.outputs)
    ):
        return None
    arrays = [column[0] for column in launch.columns]
    memory = [backend_of(x).memory(x) for x in arrays]
    strides = [own[1] or (0,) * len(shape) for own in memory if own is not None]
    if len(strides) < len(arrays):
        return None
    for outer in range(len(shape)):
        runs = [
            _run(shape[outer:], steps[outer:], x.dtype.itemsize)
            for x, steps in zip(arrays, strides, strict=True)
        ]
        if all(runs):
            break
    size = math.prod(shape[outer:])
    if not outer or not all(runs) or size < _SHORTEST:
        return None
    # The compiler gives no address for an element that cannot be read as it lies.
    starts = [compiler.addresses([x[(0,) * x.ndim + (...,)]], False) for x in arrays]
    if not all(starts):
        return None

    index = np.indices(shape[:outer]).reshape(outer, -1)
    addresses = [
        at + np.array(steps[:outer]) @ index for at, steps in zip(starts, strides, strict=True)
    ]
    made = [compiler.empty(arrays[:1], [shape], dtype) for _, dtype in graph.outputs]
    for column, (_, dtype) in zip(made, graph.outputs, strict=True):
        offsets = np.arange(index.shape[1]) * (size * host_dtype(dtype).itemsize)
        addresses.append(compiler.addresses(column, True) + offsets)
    return Table(
        _with_uniform(graph, tuple(run == "constant" for run in runs)),
        np.array(addresses),
        tuple(range(len(arrays), len(addresses))),
        np.full(index.shape[1], size),
        launch.scalars,
        [*launch.columns, *made],
    )
