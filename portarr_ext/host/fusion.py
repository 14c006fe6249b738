"""The fusion compiler for host memory: numba kernels over a table of addresses, on threads."""

import functools
import hashlib
from collections.abc import Callable, Sequence
from importlib import resources
from typing import Any

import numpy as np

from portarr.fusion import Graph, Table, TableCompiler, stages
from portarr.plugin import Host
from portarr_ext.host import jit, threads
from portarr_ext.host.fusion_source import reductions, source

_PIECE = 1 << 16
_GRAIN = 1 << 18  # with fewer elements than this for each, threads cost more than they save
_COMBINE: dict[str, Any] = {"sum": np.add, "max": np.maximum, "min": np.minimum}


def load(text: str) -> Any:
    """`jit.load` for source that uses the intrinsics, whose changes numba's cache cannot see."""
    return jit.load(f"# intrinsics {_intrinsics_digest()}\n{text}")


@functools.cache
def _intrinsics_digest() -> str:
    return hashlib.sha256((resources.files(__package__) / "intrinsics.py").read_bytes()).hexdigest()


@functools.cache
def _kernels(graph: Graph, targets: tuple[int, ...]) -> Sequence[Callable[..., None]]:
    return load(source(graph, targets)).stages


def _pieces(sizes: Host) -> tuple[Host, Host]:
    """The (row, first, end) of each piece, and each row's first piece.

    They do not depend on the number of threads, so neither does the rounding of a sum.
    """
    counts = (sizes + (_PIECE - 1)) // _PIECE
    starts = counts.cumsum() - counts
    rows = np.arange(len(sizes)).repeat(counts)
    pieces = np.empty((len(rows), 3), np.int64)
    pieces[:, 0] = rows
    pieces[:, 1] = first = (np.arange(len(rows)) - starts[rows]) * _PIECE
    pieces[:, 2] = np.minimum(first + _PIECE, sizes[rows])
    return pieces, starts


class HostCompiler(TableCompiler):
    """A backend adds how to find its arrays' addresses, and how to copy one."""

    name = "a numba kernel"

    def execute(self, table: Table) -> None:
        graph, rows = table.graph, len(table.sizes)
        pieces, starts = _pieces(table.sizes)
        grain = max(1, _GRAIN * len(pieces) // int(table.sizes.sum()))
        scalars = np.array(table.scalars, np.float64)
        reduced, column = np.empty((rows, len(reductions(graph)))), 0
        for stage, kernel in zip(stages(graph), _kernels(graph, table.targets), strict=True):
            parts = np.empty((len(pieces), len(stage.reductions)))
            addresses = [a.ctypes.data for a in (table.addresses, pieces, scalars, reduced, parts)]
            work = functools.partial(kernel, addresses[0], rows, *addresses[1:])
            threads.split(work, len(pieces), grain)
            for node, values in zip(stage.reductions, parts.T, strict=True):
                with np.errstate(all="ignore"):
                    reduced[:, column] = _COMBINE[graph.nodes[node].op].reduceat(values, starts)
                column += 1
