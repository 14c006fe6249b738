"""The fusion compiler for host memory: a region's kernel, run on pieces of a table's rows."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from portarr.dispatch.cache import Plans
from portarr.dispatch.interpreter import Type
from portarr.fusion import Graph, Launch, evaluate
from portarr.fusion.compiler import Columns
from portarr.fusion.graph import REDUCTIONS, indexed
from portarr.fusion.table import Table, TableCompiler, stages
from portarr.plugin import Array, Host, backend_of, constant, host_dtype
from portarr_ext.host.kernels import control, loops
from portarr_ext.host.llvm import jit
from portarr_ext.host.rules import HOST
from portarr_ext.host.runtime import driver, script, threads
from portarr_ext.host.runtime.frames import Call, Places, linked
from portarr_ext.lowering.routine import Memory, Routine
from portarr_ext.lowering.segments import segmented
from portarr_ext.lowering.steps import Nest
from portarr_ext.lowering.terms import Extent, Store, Term
from portarr_ext.lowering.views import Buffer, Counting, View

_PIECE = 1 << 16
"""The most elements of a task. Sums are added up by pieces, whatever the number of threads."""
_IN_PLACE = 1 << 14
"""The size from which an untidy array is worth a plan for its strides, and not a copy."""
_COMBINE: dict[str, Any] = {"sum": np.add, "max": np.maximum, "min": np.minimum}


class _Stage(Places):
    """The kernel of one pass. Its slots are the inputs, scalars, reductions and results."""

    def __init__(self, graph: Graph, number: int) -> None:
        super().__init__()
        self._graph, self._terms, self._reads = graph, list[Term](), list[View]()
        self._slots: dict[Buffer, int] = {}
        known = [node for stage in stages(graph) for node in stage.reductions]
        stage, count = stages(graph)[number], len(graph.inputs)
        values: dict[int, int] = {}
        for i in stage.nodes:
            node = graph.nodes[i]
            if node.op == "scalar" or node.op in REDUCTIONS:
                slot, at = (
                    (count, node.args[0]) if node.op == "scalar" else (count + 1, known.index(i))
                )
                values[i] = self._loaded(self._view(slot, "float64", True, at), graph.dtype)
            else:
                values[i] = self._term(node, [values[arg] for arg in node.operands])
        stores, writes = [], []
        for at, i in enumerate(stage.reductions):
            op, (arg,) = graph.nodes[i][:2]
            stores.append(self._add(op, graph.dtype, values[arg]))
            writes.append(self._view(count + 2, "float64", True, at))
        for slot, (i, dtype) in enumerate(() if stores else graph.outputs, count + 2):
            stores.append(self._add("astype", dtype, values[i]))
            writes.append(self._view(slot, dtype, graph.nodes[i].uniform))
        # A length that is long and odd gets the kernel that serves any.
        loop = Extent(_PIECE + 1, "reduced" if stage.reductions else "free")
        nest = Nest(self._reads, writes, [loop], (*self._terms,), [], (*map(Store, stores),))
        call = loops.call(nest)
        self.cycles = call.cycles / _PIECE
        self.linked = linked(Call(control.pieces, control.Pieces(call)), self)

    def of(self, buffer: Buffer) -> tuple[int, int]:
        return self._slots[buffer], 0

    def _view(self, slot: int, dtype: str, uniform: bool, offset: int = 0) -> View:
        self._slots[source := Buffer(dtype, 0)] = slot
        return View(source, dtype, (((_PIECE + 1, int(not uniform)),),), offset)

    def _add(self, op: str, dtype: str, *args: int, leaf: Any = None) -> int:
        self._terms.append(Term(op, dtype, args, leaf))
        return len(self._terms) - 1

    def _loaded(self, x: View, dtype: str, op: str = "load") -> int:
        self._reads.append(x)
        term = self._add(op, x.dtype, leaf=len(self._reads) - 1)
        return term if x.dtype == dtype else self._add("astype", dtype, term)

    def _term(self, node: Any, args: Sequence[int]) -> int:
        function = node.function
        dtype = "bool" if node.boolean else "int32" if node.integer else self._graph.dtype
        if function == "input":
            return self._loaded(self._view(node.args[0], *self._graph.inputs[node.args[0]]), dtype)
        if function == "index":
            return self._loaded(View.of(Counting, dtype, [_PIECE + 1]), dtype, "position")
        if function == "constant":
            return self._add("integer", dtype, leaf=node.args[0])
        if function == "broadcast":
            return args[0]
        return self._add("astype" if function.endswith("_float") else function, dtype, *args)


@functools.lru_cache(1024)
def _kernels(graph: Graph) -> Sequence[_Stage]:
    return [_Stage(graph, number) for number in range(len(stages(graph)))]


class _Pieces(NamedTuple):
    rows: Host
    spans: Host
    starts: Host
    """The first piece of each row."""
    size: int


@functools.lru_cache(32)
def _pieces(packed_sizes: bytes) -> _Pieces:
    sizes = np.frombuffer(packed_sizes, np.int64)
    counts = (sizes + (_PIECE - 1)) // _PIECE
    starts, rows = counts.cumsum() - counts, np.arange(len(sizes)).repeat(counts)
    first = (np.arange(len(rows)) - starts[rows]) * _PIECE
    spans = np.stack([first, np.minimum(first + _PIECE, sizes[rows])], axis=1)
    return _Pieces(rows, spans, starts, int(sizes.sum()))


def _evaluated(graph: Graph, shape: tuple[int, ...], *arrays: Array) -> list[Array]:
    row, scalars, backend = arrays[: len(graph.inputs)], arrays[-1], backend_of(arrays[0])
    each = [scalars[i] for i in range(scalars.shape[0])]
    made = evaluate(graph, backend, row, each, shape)
    uniform = (graph.nodes[output.node].uniform for output in graph.outputs)
    return [
        y if one else backend.xp.broadcast_to(y, shape)
        for y, one in zip(made, uniform, strict=True)
    ]


class HostCompiler(TableCompiler):
    """A backend adds how to find its arrays' addresses, and how to copy one."""

    name = "a host kernel"

    def __init__(self) -> None:
        self.memory = Memory(self)
        self._routines = Plans[Callable[..., Any]]()

    def declines(self, launch: Launch) -> str | None:
        return jit.declines(map(math.prod, launch.shapes))

    def segmented(self, whole: Any) -> Any:
        sizes = (math.prod(x.type.shape) for x in whole.inputs)
        return None if jit.declines(sizes) else segmented(whole, HOST, self.memory)

    def lowers(self, op: Any, args: Sequence[Any]) -> bool:
        return not jit.missing() and HOST.lowers(op, args)

    def run(self, launches: Sequence[Launch]) -> list[Columns]:
        """One large row of sliced or broadcast arrays is read where it lies."""
        (launch, *others), (shape, *more) = launches, launches[0].shapes
        if others or more or math.prod(shape) < _IN_PLACE or {*launch.into} != {None}:
            return super().run(launches)
        graph, arrays = launch.graph, [column[0] for column in launch.columns]
        if graph.total or indexed(graph) or self.addresses(arrays, False).all():
            return super().run(launches)
        with np.errstate(over="ignore"):
            numbers = np.array([*launch.scalars, 0], host_dtype(graph.dtype))
        arrays.append(constant(numbers, arrays[0], graph.dtype))
        return [[[y] for y in self._routine(graph, shape, len(numbers))(*arrays)]]

    def _routine(self, graph: Graph, shape: tuple[int, ...], scalars: int) -> Callable[..., Any]:
        if found := self._routines.get(key := (graph, shape, scalars)):
            return found[0]
        types = [Type(() if uniform else shape, dtype) for dtype, uniform in graph.inputs]
        types.append(Type((scalars,), graph.dtype))

        def lower(lowering: Any, *views: View) -> Any:
            return lowering.traced(_evaluated, graph, shape, *views, loose=False)

        return self._routines.add(key, Routine(HOST, self.memory, lower, types, eager=True))

    def execute(self, table: Table) -> None:
        graph, inputs = table.graph, len(table.graph.inputs)
        passes, (rows, spans, starts, size) = stages(graph), _pieces(table.sizes.tobytes())
        scalars, count = np.array(table.scalars, np.float64), len(rows)
        slots = np.empty((count, inputs + 2 + len(table.targets) + 2), np.int64)
        slots[:, :inputs], slots[:, inputs] = table.addresses[:inputs].T[rows], scalars.ctypes.data
        slots[:, -2:], column = spans, 0
        if passes[1:]:
            reduced = np.empty((len(starts), sum(len(stage.reductions) for stage in passes)))
            slots[:, inputs + 1] = reduced.ctypes.data + rows * reduced.strides[0]
        for stage, kernel in zip(passes, _kernels(graph), strict=True):
            parts = np.empty((count, len(stage.reductions)))
            if stage.reductions:
                slots[:, inputs + 2] = parts.ctypes.data + np.arange(count) * parts.strides[0]
            else:
                slots[:, inputs + 2 : -2] = table.addresses.take(table.targets, axis=0).T[rows]
            sharing = min(count, threads.worth(size * kernel.cycles))
            entry = np.array(driver.Entry(*kernel.linked, count, 1, 1, 1, 1, count, sharing, 0))
            where = np.array([*[0] * control.FIRST, slots.ctypes.data, slots.shape[1]])
            script.run(entry.ctypes.data, 1, where, 0, 0, sharing)
            for node, values in zip(stage.reductions, parts.T, strict=True):
                with np.errstate(all="ignore"):
                    reduced[:, column] = _COMBINE[graph.nodes[node].op].reduceat(values, starts)
                column += 1
