"""The fusion compiler for host memory: numba kernels over a table of addresses, on threads."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from portarr.fusion import Columns, Graph, Launch
from portarr.fusion.table import Table, TableCompiler, stages
from portarr.plugin import Host
from portarr_ext.host import jit, threads
from portarr_ext.host.fusion import strided

_PIECE = 1 << 16
_GRAIN = 1 << 18  # with fewer elements than this for each, threads cost more than they save
_COMBINE: dict[str, Any] = {"sum": np.add, "max": np.maximum, "min": np.minimum}

_STAGE = """\
from portarr.fusion import Graph, Input, Node, Output
from portarr.fusion.table import Stage
from portarr_ext.host.fusion.llvm import loops

body = loops.stage({graph!r}, {passes!r}, {number})

def run(table, pieces, scalars, reduced, parts, counter, start, stop):
    body((table, pieces, scalars, reduced, parts, counter))

run = kernel(run, **LEAN)
"""


@functools.cache
def _kernels(graph: Graph) -> Sequence[Callable[..., None]]:
    passes = stages(graph)
    sources = (_STAGE.format(graph=graph, passes=passes, number=n) for n in range(len(passes)))
    return [jit.load(source).run for source in sources]


@functools.lru_cache(32)
def _pieces(packed_sizes: bytes) -> tuple[Host, Host, int]:
    """The (row, first, end) of each piece, each row's first piece, and the number of elements.

    They do not depend on the number of threads, so neither does the rounding of a sum.
    """
    sizes = np.frombuffer(packed_sizes, np.int64)
    counts = (sizes + (_PIECE - 1)) // _PIECE
    starts = counts.cumsum() - counts
    rows = np.arange(len(sizes)).repeat(counts)
    pieces = np.empty((len(rows), 3), np.int64)
    pieces[:, 0] = rows
    pieces[:, 1] = first = (np.arange(len(rows)) - starts[rows]) * _PIECE
    pieces[:, 2] = np.minimum(first + _PIECE, sizes[rows])
    return pieces, starts, int(sizes.sum())


class HostCompiler(TableCompiler):
    """A backend adds how to find its arrays' addresses, and how to copy one."""

    name = "a numba kernel"
    repays = 1 << 17

    def declines(self, launch: Launch) -> str | None:
        return jit.declines(map(math.prod, launch.shapes))

    def run(self, launches: Sequence[Launch]) -> list[Columns]:
        if len(launches) > 1 or (table := strided.table_of(self, launches[0])) is None:
            return super().run(launches)
        self.execute(table)
        return [[table.arrays[slot] for slot in table.targets]]

    def execute(self, table: Table) -> None:
        graph, rows = table.graph, len(table.sizes)
        passes, (pieces, starts, size) = stages(graph), _pieces(table.sizes.tobytes())
        # Each output gets a slot of its own, so that one kernel serves in place and not.
        slots = table.addresses.take([*range(len(graph.inputs)), *table.targets], axis=0)
        scalars = np.array(table.scalars, np.float64)
        reduced, column = np.empty((rows, sum(len(stage.reductions) for stage in passes))), 0
        for stage, kernel in zip(passes, _kernels(graph), strict=True):
            parts = np.empty((len(pieces), len(stage.reductions)))
            counter = np.zeros(1, np.int64)
            # Each call goes on until no piece is left, whatever range it is given.
            work = functools.partial(kernel, slots, pieces, scalars, reduced, parts, counter)
            threads.split(work, size, _GRAIN)
            for node, values in zip(stage.reductions, parts.T, strict=True):
                with np.errstate(all="ignore"):
                    reduced[:, column] = _COMBINE[graph.nodes[node].op].reduceat(values, starts)
                column += 1
