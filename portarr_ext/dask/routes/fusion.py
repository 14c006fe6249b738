"""Fused graphs: the host's kernel in each chunk, and one more pass per depth of reductions."""

import functools
import itertools
import operator
from collections.abc import Sequence
from typing import Any

import dask.array as da
import numpy as np

from portarr.fusion import (
    Columns,
    Compiler,
    Graph,
    Input,
    Launch,
    Node,
    Output,
    evaluate,
    register_compiler,
)
from portarr.fusion.compiler import choose
from portarr.fusion.graph import OPERATIONS, index_as_input, indexed
from portarr.fusion.table import stages
from portarr.plugin import Array, Host, backend_of
from portarr_ext.dask.blocks import Ranges, chunk_ranges, from_tasks, key


def _on_chunks(graph: Graph, scalars: Sequence[float], *chunks: Host) -> list[Host]:
    row = [np.asarray(chunk) for chunk in chunks]  # a 0-d chunk may be a scalar
    lead = row[graph.lead]
    host, into = backend_of(lead), (None,) * len(graph.outputs)
    launch = Launch(graph, [[x] for x in row], [lead.shape], scalars, into)
    compiler = choose(host, launch)[0] if lead.size else None
    if compiler is not None:
        return [column[0] for column in compiler.run([launch])[0]]
    with np.errstate(all="ignore"):
        return evaluate(graph, host, row, [np.asarray(s, graph.dtype) for s in scalars])


def _fused(graph: Graph, scalars: Sequence[float], row: Sequence[Array]) -> Array:
    """An array of which each chunk is a list of the outputs' chunks."""
    lead, work = row[graph.lead], functools.partial(_on_chunks, graph, tuple(scalars))
    return from_tasks(
        "fused", lambda at: (work, *(key(x, at) for x in row)), row, lead.chunks, lead.dtype
    )


def _output(fused: Array, i: int, dtype: str, uniform: bool) -> Array:
    def task(at: tuple[int, ...]) -> Any:
        return operator.getitem, key(fused, (0,) * fused.ndim if uniform else at), i

    return from_tasks("output", task, [fused], () if uniform else fused.chunks, dtype)


def _combine(op: str, i: int, parts: list[list[Host]]) -> Host:
    return np.asarray(getattr(np, op)([part[i] for part in parts]))


def _reduced(fused: Array, i: int, op: str, dtype: str) -> Array:
    held = [[n for n, size in enumerate(sizes) if size] for sizes in fused.chunks]
    keys = [key(fused, at) for at in itertools.product(*held)]
    work = functools.partial(_combine, op, i)
    return from_tasks(op, lambda _: (work, keys), [fused], (), dtype)


def _positions(shape: tuple[int, ...], block: Ranges) -> Host:
    index: Host = np.zeros((), np.int32)
    for size, (start, stop) in zip(shape, block, strict=True):
        index = index[..., None] * size + np.arange(start, stop, dtype=np.int32)
    return index


def _index(shape: tuple[int, ...], lead: Array) -> Array:
    """Each element's position in the whole array, chunked as `lead` is if that has the shape."""
    like = lead if lead.shape == shape else da.empty(shape, dtype=np.int32)
    ranges = chunk_ranges(like)

    def task(at: tuple[int, ...]) -> Any:
        return (functools.partial(_positions, shape, [*map(operator.getitem, ranges, at)]),)

    return from_tasks("index", task, [], like.chunks, np.int32)


def _run(
    graph: Graph, scalars: Sequence[float], arrays: Sequence[Array], shape: tuple[int, ...]
) -> list[Array]:
    if indexed(graph):
        graph, arrays = index_as_input(graph), [*arrays, _index(shape, arrays[graph.lead])]
    chunks = arrays[graph.lead].chunks
    row = [x.rechunk(chunks) if x.ndim and x.chunks != chunks else x for x in arrays]
    graph, known = graph._replace(total=False), {}
    for stage in stages(graph)[:-1]:
        # Each chunk reduces its own elements. Later passes get the results as inputs.
        parts = tuple(Output(node, graph.dtype) for node in stage.reductions)
        fused = _fused(graph._replace(outputs=parts), scalars, row)
        nodes = list(graph.nodes)
        for i, part in enumerate(parts):
            known[part] = _reduced(fused, i, nodes[part.node].op, graph.dtype)
            nodes[part.node] = Node("input", (len(row),), boolean=False, uniform=True)
            row = [*row, known[part]]
        inputs = graph.inputs + (Input(graph.dtype, uniform=True),) * len(parts)
        graph = graph._replace(inputs=inputs, nodes=tuple(nodes))
    if known.keys() >= set(graph.outputs):
        return [known[output] for output in graph.outputs]
    fused = _fused(graph, scalars, row)
    return [
        _output(fused, i, dtype, graph.nodes[node].uniform)
        for i, (node, dtype) in enumerate(graph.outputs)
    ]


class InChunks(Compiler):
    name = "the host's fused kernel in each chunk"
    operations = OPERATIONS

    def declines(self, launch: Launch) -> str | None:
        backend = backend_of(launch.columns[0][0])
        specials = (backend.special(x) for column in launch.columns for x in column)
        return next((f"it cannot take {what}" for what in specials if what), None)

    def run(self, launches: Sequence[Launch]) -> list[Columns]:
        results: list[Columns] = []
        for launch in launches:
            rows = zip(zip(*launch.columns, strict=True), launch.shapes, strict=True)
            made = [_run(launch.graph, launch.scalars, *row) for row in rows]
            columns: Columns = list(zip(*made, strict=True))
            results.append([[da.stack(columns[0]).sum()]] if launch.graph.total else columns)
        return results


register_compiler("dask", InChunks())
