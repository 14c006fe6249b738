"""What is common to compilers whose kernels reach many arrays through a table of addresses."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from portarr.dispatch.arrays import scope_of
from portarr.dispatch.backend import Array, Backend
from portarr.dispatch.dtypes import host_dtype
from portarr.dispatch.registry import backend_of
from portarr.fusion.compiler import Columns, Compiler, Launch, compilers
from portarr.fusion.graph import OPERATIONS, REDUCTIONS, Graph, Input, indexed, live, needed

Integers: TypeAlias = np.ndarray[Any, np.dtype[np.int64]]


class Stage(NamedTuple):
    """One pass over the elements. It recomputes what it needs, so there are no temporaries."""

    nodes: tuple[int, ...]
    """What to compute, in order. A reduction among them is an earlier stage's result."""
    reductions: tuple[int, ...]
    """The reductions whose operands it accumulates. The last stage has none, and alone stores."""


@functools.lru_cache(1024)
def stages(graph: Graph) -> tuple[Stage, ...]:
    """The passes that a graph needs: one, and one more for each depth of reductions."""
    depth: dict[int, int] = {}
    levels: dict[int, list[int]] = {}
    for i in live(graph):
        node = graph.nodes[i]
        depth[i] = max((depth[arg] for arg in node.operands), default=0) + (node.op in REDUCTIONS)
        if node.op in REDUCTIONS:
            levels.setdefault(depth[i], []).append(i)
    known = [i for level in levels.values() for i in level]
    passes = [
        Stage(needed(graph, (graph.nodes[i].args[0] for i in level), known), tuple(level))
        for _, level in sorted(levels.items())
    ]
    return (*passes, Stage(needed(graph, (node for node, _ in graph.outputs), known), ()))


@dataclass(slots=True)
class Table:
    """A launch as raw memory: contiguous arrays, aligned to their item size.

    Nothing that is written overlaps anything else, except that an output may have an input's slot;
    so a kernel loads all of an element before it stores any of it. A uniform input or output is
    one value at its address, and such an output never has an input's slot.
    """

    graph: Graph
    addresses: Integers
    """By slot and row. The inputs have the first slots, in order."""
    targets: tuple[int, ...]
    """The slot of each output. With the graph, it is the key of a kernel."""
    sizes: Integers
    """The number of elements in each row."""
    scalars: Sequence[float]
    arrays: Columns
    """By slot, what owns the memory."""


class TableCompiler(Compiler):
    """Copies untidy arrays, makes outputs and rules out aliasing. A subclass runs the tables."""

    operations = OPERATIONS

    def addresses(self, arrays: Sequence[Array], written: bool) -> Integers:
        """The address of each array; 0 where it is not contiguous, or not writable if `written`."""
        raise NotImplementedError

    def pointers(self, arrays: Sequence[Array]) -> Integers:
        """`addresses`, of arrays whose layout is known to be fit."""
        return self.addresses(arrays, False)

    def writable(self, arrays: Sequence[Array]) -> bool:
        """Whether all of these, which are contiguous, may be written."""
        return True

    def tidy(self, x: Array) -> Array:
        """A contiguous and writable copy of `x`."""
        raise NotImplementedError

    def execute(self, table: Table) -> None:
        """Run each of `stages(table.graph)` over all rows."""
        raise NotImplementedError

    def serves(self, place: str | None) -> bool:
        """Whether `segmented` and `lowers` may be asked of a program at that place."""
        return True

    def segmented(self, whole: Any) -> Any:
        """A `Program` with runs of its own kernels in it, if it makes them."""
        return None

    def lowers(self, op: Any, args: Sequence[Any]) -> bool:
        """Whether such a run can hold one of portarr's operations, given `Type`s for its arrays."""
        return False

    def wrote(self, arrays: Sequence[Array]) -> None:
        """Tell the array library that these inputs were overwritten."""

    def empty(self, like: Sequence[Array], shapes: Sequence[Any], dtype: str) -> list[Array]:
        """New contiguous arrays of these shapes, each beside its `like`."""
        full = backend_of(like[0]).full
        return [full(x, shape, dtype, None) for x, shape in zip(like, shapes, strict=True)]

    def run(self, launches: Sequence[Launch]) -> list[Columns]:
        tables = [self._table(launch) for launch in launches]
        if _aliased(tables):
            tables = [self._table(launch, copy=True) for launch in launches]
        for table in tables:
            self.execute(table)
            for slot in _overwritten(table):
                self.wrote(table.arrays[slot])
        return [_results(table) for table in tables]

    def _table(self, launch: Launch, copy: bool = False) -> Table:
        graph, shapes = launch.graph, launch.shapes
        arrays, addresses = list(launch.columns), []
        uniform = [graph.nodes[node].uniform for node, _ in graph.outputs]
        into = [None if one else slot for one, slot in zip(uniform, launch.into, strict=True)]
        known, untidy = launch.findings, []
        for slot, column in enumerate(launch.columns):
            key = slot, slot in into
            found = self.pointers(column) if key in known.packed else self.addresses(column, key[1])
            addresses.append(found)
            if np.count_nonzero(found) == len(column):
                known.packed.add(key)
            else:
                untidy.append(slot)
        if untidy and all(one or slot is not None for one, slot in zip(uniform, into, strict=True)):
            self._permute(launch, addresses)
        for slot in range(len(arrays)) if copy else untidy:
            found = addresses[slot] * (not (copy and slot in into))
            pairs = zip(arrays[slot], found, strict=True)
            arrays[slot] = [x if at else self.tidy(x) for x, at in pairs]
            addresses[slot] = np.where(found, found, self.addresses(arrays[slot], slot in into))
        targets, lead = [], arrays[graph.lead]
        for (_, dtype), one, target in zip(graph.outputs, uniform, into, strict=True):
            targets.append(len(arrays) if target is None else target)
            if one:
                arrays.append(self.empty(lead[:1], [(len(shapes),)], dtype))
                offsets = np.arange(len(shapes)) * host_dtype(dtype).itemsize
                addresses.append(self.addresses(arrays[-1], True) + offsets)
            elif target is None:
                arrays.append(self.empty(lead, shapes, dtype))
                addresses.append(self.addresses(arrays[-1], True))
        if (sizes := known.sizes) is None:
            sizes = known.sizes = np.fromiter(map(math.prod, shapes), np.int64)
        return Table(graph, np.array(addresses), tuple(targets), sizes, launch.scalars, arrays)

    def _permute(self, launch: Launch, addresses: list[Integers]) -> None:
        """Add the addresses of rows whose arrays are all transposed alike, as for channels-last."""
        if indexed(launch.graph):
            return
        slots = [slot for slot, given in enumerate(launch.graph.inputs) if not given.uniform]
        for row in np.flatnonzero(addresses[slots[0]] == 0).tolist():
            arrays = [launch.columns[slot][row] for slot in slots]
            backend = backend_of(arrays[0])
            if (memory := backend.memory(arrays[0])) is not None and memory[1]:
                order = tuple(np.argsort(memory[1])[::-1].tolist())
                found = [
                    self.addresses([backend.xp.permute_dims(x, order)], slot in launch.into)[0]
                    for x, slot in zip(arrays, slots, strict=True)
                ]
                for slot, address in zip(slots, found, strict=True) if all(found) else ():
                    addresses[slot][row] = address


def program_compilers(backend: Backend, place: str | None) -> list[TableCompiler]:
    """The compilers that may make kernels of whole programs at that place."""
    own = compilers.get(backend.name, ())
    return [one for one in own if isinstance(one, TableCompiler) and one.serves(place)]


def _overwritten(table: Table) -> list[int]:
    return [slot for slot in table.targets if slot < len(table.graph.inputs)]


def _aliased(tables: Sequence[Table]) -> bool:
    """Whether an input that will be overwritten shares memory with any other."""
    return any(map(_overwritten, tables)) and _overlap(
        *[(t.graph.inputs, t.targets, t.addresses.tobytes(), t.sizes.tobytes()) for t in tables]
    )


@functools.lru_cache(8)  # a training loop comes back to the same few addresses
def _overlap(*tables: tuple[tuple[Input, ...], tuple[int, ...], bytes, bytes]) -> bool:
    spans = []
    for inputs, targets, addresses, packed_sizes in tables:
        sizes = np.frombuffer(packed_sizes, np.int64)
        span = np.empty((3, len(inputs), len(sizes)), np.int64)
        span[0] = np.frombuffer(addresses, np.int64).reshape(-1, len(sizes))[: len(inputs)]
        for slot, (dtype, uniform) in enumerate(inputs):
            span[1, slot] = (1 if uniform else sizes) * host_dtype(dtype).itemsize
            span[2, slot] = slot in targets
        spans.append(span.reshape(3, -1))
    return collide(*np.concatenate(spans, axis=1))


def collide(start: Integers, length: Integers, writes: Any) -> bool:
    """Whether a span of memory that is written overlaps any other of these."""
    order = start.argsort()
    start, end, writes = start[order], (start + length)[order], writes[order]
    if not np.count_nonzero(start[1:] < end[:-1]):
        return False
    reach, written_reach = np.maximum.accumulate(end), np.maximum.accumulate(end * writes)
    return bool((start[1:] < np.where(writes[1:], reach[:-1], written_reach[:-1])).any())


def _results(table: Table) -> Columns:
    results: Columns = []
    for (node, _), slot in zip(table.graph.outputs, table.targets, strict=True):
        column = table.arrays[slot]
        if table.graph.total:
            with scope_of(column[0]):
                column = [backend_of(column[0]).xp.sum(column[0], keepdims=True)[0, ...]]
        elif table.graph.nodes[node].uniform:
            column = [column[0][row, ...] for row in range(len(table.sizes))]
        results.append(column)
    return results
