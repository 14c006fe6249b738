"""Fusion graphs as `torch._foreach_*` calls: for CUDA tensors when there is no CUDA compiler."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from portarr.fusion import Columns, Compiler, Launch
from portarr.fusion.compiler import NOT_MINE, exclusive
from portarr.fusion.graph import INTEGER_OPERATIONS, OPERATIONS
from portarr.plugin import Array
from portarr_ext.torch import backend, private
from portarr_ext.torch.opaque import opaque

# Not `sign`: torch's gives 0 for NaN.
_UNARY = {"negative": "neg"} | {
    name: name for name in ("abs", "sqrt", "exp", "expm1", "log", "log1p", "tanh")
}
_COMMUTING = {"add": "add", "multiply": "mul", "maximum": "maximum", "minimum": "minimum"}
_BINARY = _COMMUTING | {"subtract": "sub", "divide": "div", "pow": "pow"}


def elsewhere(launch: Launch, device_type: str) -> str | None:
    """A reason to decline, if the launch is not on that type of device."""
    return None if launch.columns[0][0].device.type == device_type else NOT_MINE


class ForeachCompiler(Compiler):
    name = "torch._foreach calls"
    kind = "native"
    operations = OPERATIONS - INTEGER_OPERATIONS

    def __init__(self, device_type: str) -> None:
        self.device_type = device_type

    def declines(self, launch: Launch) -> str | None:
        tensors = (x for column in launch.columns for x in column)
        return elsewhere(launch, self.device_type) or opaque(*tensors)

    def run(self, launches: Sequence[Launch]) -> list[Columns]:
        results = [_outputs(launch) for launch in launches]
        if not ((copy := private.foreach("copy_")) and exclusive(launches)):
            return results
        for launch, columns in zip(launches, results, strict=True):
            for i, slot in enumerate(launch.into):
                if slot is not None and all(x.is_contiguous() for x in launch.columns[slot]):
                    copy(list(launch.columns[slot]), list(columns[i]))
                    columns[i] = launch.columns[slot]
        return results


def _outputs(launch: Launch) -> Columns:
    graph, lead = launch.graph, launch.columns[launch.graph.lead]
    with np.errstate(over="ignore"):
        scalars = np.array(launch.scalars, graph.dtype).tolist()
    dtype = backend.dtype(graph.dtype)

    def each(value: Any) -> Sequence[Array]:
        if isinstance(value, float):
            return [lead[0].new_full((), value, dtype=dtype)] * len(lead)
        return value

    # A value is dropped after its last use, as each is the size of the whole model.
    last = {arg: i for i, node in enumerate(graph.nodes) for arg in node.operands}
    last |= {node: len(graph.nodes) for node, _ in graph.outputs}
    values: dict[int, Any] = {}
    for i, (op, args, boolean, _) in enumerate(graph.nodes):
        if i not in last:
            continue
        operands = [values[arg] for arg in graph.nodes[i].operands]
        if op == "input":
            column = launch.columns[args[0]]
            values[i] = list(column) if boolean else [x.to(dtype) for x in column]
        elif op == "scalar":
            values[i] = scalars[args[0]]
        elif op == "broadcast":
            values[i] = list(map(torch.Tensor.expand, each(operands[0]), launch.shapes))
        else:
            values[i] = _foreach(op, operands) or [
                *map(getattr(backend.xp, op), *map(each, operands))
            ]
        for arg in {arg for arg in graph.nodes[i].operands if last[arg] == i}:
            del values[arg]

    results: Columns = []
    for position, (node, name) in enumerate(graph.outputs):
        shared = graph.nodes[node].op in ("input", "scalar", "broadcast")
        shared = shared or any(node == earlier for earlier, _ in graph.outputs[:position])
        results.append([x.to(backend.dtype(name), copy=shared) for x in each(values[node])])
    return [[torch.stack(list(results[0])).sum()]] if graph.total else results


def _foreach(op: str, operands: list[Any]) -> Sequence[Array] | None:
    """The operation over whole lists, if torch has it for these operands."""
    if op in _COMMUTING and isinstance(operands[0], float):
        operands = operands[::-1]
    name = _UNARY.get(op) or _BINARY.get(op)
    function = private.foreach(name) if name and not isinstance(operands[0], float) else None
    return function(*operands) if function else None
