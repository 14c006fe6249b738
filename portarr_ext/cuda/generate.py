"""CUDA source for a fusion graph: a kernel for each stage, and one to finish its reductions."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

from portarr.fusion import Graph
from portarr.fusion.table import Stage, stages
from portarr_ext.cuda.functions import spelt
from portarr_ext.cuda.source import C_TYPES, assemble

LANES = 4
"""Elements in one vector load."""
CHUNK = 4096
"""Elements for one block."""
PARAMETER_BYTES = 4096
"""The most that every CUDA version lets a kernel take by value."""

_FORMS = {"broadcast": "{0}", "index": "int(i + j)", "to_float": "F({0})", "from_float": "int({0})"}
_REDUCTIONS = {"sum": ("F(0)", "Sum()"), "max": ("F(-INF)", "Max()"), "min": ("F(INF)", "Min()")}


class Program(NamedTuple):
    """A graph's source, and what is needed to fill in its `Table` (see kernels/table.cuh)."""

    source: str
    kernels: tuple[tuple[str, bool], ...]
    """Each kernel in order, and whether it takes a block for each row and not for each chunk."""
    rows: int
    """How many rows one launch can take."""
    scalars: int
    reductions: int
    slots: tuple[tuple[str, bool], ...]
    """The dtype of each slot, and whether it is uniform."""


def _scalars(graph: Graph) -> int:
    """Room for the scalars: never none, and an even number, which needs no padding after it."""
    return (
        max((node.args[0] for node in graph.nodes if node.op == "scalar"), default=0) // 2 * 2 + 2
    )


def capacity(graph: Graph, slots: int) -> int:
    """How many rows fit in a kernel's parameters."""
    return (PARAMETER_BYTES - 8 * (3 + _scalars(graph))) // (8 * (3 + slots))


@functools.lru_cache(1024)
def program(graph: Graph, targets: tuple[int, ...]) -> Program:
    """The kernels that run `graph` and store each output in the slot that `targets` gives it."""
    slots = dict(enumerate(map(tuple, graph.inputs)))
    for (node, dtype), slot in zip(graph.outputs, targets, strict=True):
        slots[slot] = (dtype, graph.nodes[node].uniform)
    layout = tuple((str(dtype), bool(one)) for _, (dtype, one) in sorted(slots.items()))
    rows, scalars = capacity(graph, len(slots)), _scalars(graph)
    defines = {"F": graph.dtype, "ROWS": rows, "SLOTS": len(slots), "SCALARS": scalars}
    lines = [assemble(dict(layout), {**defines, "LANES": LANES, "CHUNK": CHUNK}, "table")]
    known = [i for stage in stages(graph) for i in stage.reductions]
    kernels = []
    for number, stage in enumerate(stages(graph)):
        kernels.append((f"stage{number}", False))
        lines += _kernel(kernels[-1][0], _stage(graph, stage, targets, known))
        if stage.reductions:
            kernels.append((f"join{number}", True))
            lines += _kernel(kernels[-1][0], _join(graph, stage, known))
    return Program("\n".join(lines), tuple(kernels), rows, scalars, len(known), layout)


def _kernel(name: str, body: Iterator[str]) -> list[str]:
    head = f'extern "C" __global__ void {name}(const __grid_constant__ Table table) {{'
    return [head, *(f"  {line}" for line in body), "}", ""]


def _define(graph: Graph, i: int, known: list[int]) -> str:
    _, args, boolean, uniform = node = graph.nodes[i]
    op = node.function
    operands = [f"v{arg}" for arg in args]
    if op == "input" and uniform:
        value = f"widen(*({C_TYPES[graph.inputs[args[0]].dtype]}*)table.address[{args[0]}][row])"
    elif op == "input":
        value = f"widen(in{args[0]}.lane[j])"
    elif op == "scalar":
        value = f"table.scalars[{args[0]}]"
    elif op == "constant":
        value = f"{args[0] % 2**32}u"
    elif op in _REDUCTIONS:
        value = f"table.known[row * {len(known)} + {known.index(i)}]"
    elif op in _FORMS:
        value = _FORMS[op].format(*operands)
    else:
        last = graph.nodes[args[-1]]
        value = spelt(
            op, "bool" if last.boolean else "int32" if last.integer else graph.dtype, operands
        )
    return f"const {'bool' if boolean else 'int' if node.integer else 'F'} v{i} = {value};"


def _stored(node: int, kind: str) -> str:
    return f"v{node}" if kind == "int" else f"({kind})F(v{node})"


def _stage(graph: Graph, stage: Stage, targets: tuple[int, ...], known: list[int]) -> Iterator[str]:
    nodes = graph.nodes
    outputs = () if stage.reductions else zip(graph.outputs, targets, strict=True)
    stores = [(node, C_TYPES[dtype], slot) for (node, dtype), slot in outputs]
    varying = [i for i in stage.nodes if not nodes[i].uniform]
    reductions = [(i, *_REDUCTIONS[nodes[i].op]) for i in stage.reductions]

    yield "const int row = row_of_block(table);"
    yield from (_define(graph, i, known) for i in stage.nodes if nodes[i].uniform)
    for node, kind, slot in stores:
        if nodes[node].uniform:
            yield "if (blockIdx.x == table.first[row] && threadIdx.x == 0)"
            yield f"  *({kind}*)table.address[{slot}][row] = {_stored(node, kind)};"
    stores = [store for store in stores if not nodes[store[0]].uniform]
    yield from (f"F r{i} = {start};" for i, start, _ in reductions)
    yield "each_pack(table, row, [&](auto width, i64 i) {"
    yield "  constexpr int N = decltype(width)::value;"
    # Every load comes before any store, since an output may be one of the inputs.
    for slot in sorted({nodes[i].args[0] for i in varying if nodes[i].function == "input"}):
        kind = C_TYPES[graph.inputs[slot].dtype]
        yield f"  const auto in{slot} = pack_in<{kind}, N>(table.address[{slot}][row], i);"
    yield from (f"  Pack<{kind}, N> out{slot};" for _, kind, slot in stores)
    yield "  each_turn<N>([&](int j) {"
    yield from (f"    {_define(graph, i, known)}" for i in varying)
    yield from (f"    r{i} = {op}(r{i}, F(v{nodes[i].args[0]}));" for i, _, op in reductions)
    yield from (f"    out{slot}.lane[j] = {_stored(node, kind)};" for node, kind, slot in stores)
    yield "  });"
    for _, kind, slot in stores:
        yield f"  pack_in<{kind}, N>(table.address[{slot}][row], i) = out{slot};"
    yield "});"
    for i, _, op in reductions:
        yield f"leave_partial(table, {known.index(i)}, {len(known)}, r{i}, {op});"


def _join(graph: Graph, stage: Stage, known: list[int]) -> Iterator[str]:
    for i in stage.reductions:
        start, op = _REDUCTIONS[graph.nodes[i].op]
        yield f"join_partials(table, {known.index(i)}, {len(known)}, {start}, {op});"
