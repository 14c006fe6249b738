"""Fused graphs: the host's kernel in each chunk, or Dask's own functions where a graph reduces."""

import functools
import operator
from collections.abc import Sequence
from typing import Literal

import dask.array as da
import numpy as np

from portarr.fusion import (
    Columns,
    Compiler,
    Graph,
    Launch,
    choose,
    evaluate,
    register_compiler,
    stages,
)
from portarr.plugin import Array, Host, backend_of, host_dtype
from portarr_ext.dask.blocks import meta


def _scalars(graph: Graph, scalars: Sequence[float]) -> list[Host]:
    return [np.asarray(scalar, graph.dtype) for scalar in scalars]


def _on_chunks(graph: Graph, scalars: Sequence[float], *chunks: Host) -> list[Host]:
    row = [np.asarray(chunk) for chunk in chunks]  # a 0-d chunk may be a scalar
    lead = row[graph.lead]
    host, into = backend_of(lead), (None,) * len(graph.outputs)
    launch = Launch(graph, [[x] for x in row], [lead.shape], scalars, into)
    compiler = choose(host, launch)[0] if lead.size else None
    if compiler is None:
        return evaluate(graph, host, row, _scalars(graph, scalars))
    return [column[0] for column in compiler.run([launch])[0]]


class Reducing(Compiler):
    name = "Dask's own functions and reductions"
    kind: Literal["native", "kernel"] = "native"

    def run(self, launches: Sequence[Launch]) -> list[Columns]:
        results: list[Columns] = []
        for launch in launches:
            rows = [self.run_row(launch, row) for row in zip(*launch.columns, strict=True)]
            columns: Columns = list(zip(*rows, strict=True))
            results.append([[da.stack(columns[0]).sum()]] if launch.graph.total else columns)
        return results

    def run_row(self, launch: Launch, row: Sequence[Array]) -> list[Array]:
        scalars = [da.from_array(x) for x in _scalars(launch.graph, launch.scalars)]
        return evaluate(launch.graph, backend_of(row[0]), row, scalars)


class InChunks(Reducing):
    name = "the host's fused kernel in each chunk"
    kind = "kernel"

    def declines(self, launch: Launch) -> str | None:
        graph = launch.graph
        if len(stages(graph)) > 1:
            return "the graph reduces over a whole array"
        if any(graph.nodes[output.node].uniform for output in graph.outputs):
            return "the graph has a 0-d result"
        return None

    def run_row(self, launch: Launch, row: Sequence[Array]) -> list[Array]:
        graph, lead = launch.graph, row[launch.graph.lead]
        # Each chunk of `fused` is a list of the outputs' chunks.
        fused = da.map_blocks(
            functools.partial(_on_chunks, graph, tuple(launch.scalars)),
            *(x.rechunk(lead.chunks) if x.ndim else x for x in row),
            token="fused",
            meta=meta(lead.ndim, lead.dtype),
        )
        return [
            fused.map_blocks(operator.getitem, i, meta=meta(lead.ndim, host_dtype(output.dtype)))
            for i, output in enumerate(graph.outputs)
        ]


register_compiler("dask", Reducing())
register_compiler("dask", InChunks())
