"""The loops of one stage of a graph.

A stage runs over *pieces*; a piece is a row of the table, a first element and an end.
The table has the addresses of the inputs and then those of the outputs.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from portarr.fusion import Graph
from portarr.fusion.table import Stage
from portarr_ext.host.fusion.llvm import lanes
from portarr_ext.host.fusion.llvm.functions import compute, maximum, minimum
from portarr_ext.host.fusion.llvm.lanes import F64, I64, STORED, Lanes

_WIDTH = 16
_REDUCERS: dict[str, tuple[float, Callable[..., Lanes]]] = {
    "sum": (0.0, operator.add),
    "max": (-math.inf, maximum),
    "min": (math.inf, minimum),
}


def stage(graph: Graph, passes: Sequence[Stage], number: int) -> Any:
    """A numba intrinsic of a tuple of arrays: table, pieces, scalars, reduced, parts and counter.

    It takes pieces, by counting up, until none is left; so any number of threads may share them.
    """

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        values = zip(signature.args[0], cgutils.unpack_tuple(builder, args[0]), strict=True)
        *arrays, counter = (context.make_array(kind)(context, builder, x) for kind, x in values)
        table, *rest = (builder.ptrtoint(array.data, I64) for array in arrays)
        rows = builder.extract_value(arrays[0].shape, 1)
        count = builder.extract_value(arrays[1].shape, 0)
        take = builder.append_basic_block()
        builder.branch(take)
        builder.position_at_end(take)
        piece = builder.atomic_rmw("add", counter.data, I64(1), "monotonic")
        with builder.if_then(builder.icmp_signed("<", piece, count)):
            _Piece(builder, graph, passes, number).emit(piece, table, rows, *rest)
            builder.branch(take)
        return context.get_dummy_value()

    return intrinsic(lambda typing, arrays: (types.void(arrays), emit))


class _Piece:
    def __init__(self, builder: Any, graph: Graph, passes: Sequence[Stage], number: int) -> None:
        self.builder, self.graph, self.stage = builder, graph, passes[number]
        self.known = [node for earlier in passes for node in earlier.reductions]
        self.real = STORED[graph.dtype]
        self.stores = (
            [] if self.stage.reductions else [*enumerate(graph.outputs, len(graph.inputs))]
        )
        self.addresses: dict[int, Any] = {}
        self.uniform: dict[int, Lanes] = {}

    def _at(self, row: Any, length: int, column: int) -> Any:
        return self.builder.add(self.builder.mul(row, I64(length)), I64(column))

    def _integer(self, address: Any, i: Any) -> Any:
        return self.builder.load(lanes.pointer(self.builder, address, I64, i))

    def _load(self, address: Any, i: Any, dtype: str, width: int = 1) -> Lanes:
        x = lanes.load(self.builder, address, i, dtype, width)
        return x.real(self.real) if x.floating else x

    def emit(
        self, piece: Any, table: Any, rows: Any, pieces: Any, scalars: Any, reduced: Any, parts: Any
    ) -> None:
        builder, graph, uniform = self.builder, self.graph, self.uniform
        row, first, end = (self._integer(pieces, self._at(piece, 3, n)) for n in range(3))
        for slot in range(len(graph.inputs) + len(self.stores)):
            self.addresses[slot] = self._integer(table, builder.add(self._at(rows, slot, 0), row))
        for i in self.stage.nodes:
            op, args, _, is_uniform = graph.nodes[i]
            if op == "scalar":
                uniform[i] = self._load(scalars, I64(args[0]), "float64")
            elif op in _REDUCERS:
                at = self._at(row, len(self.known), self.known.index(i))
                uniform[i] = self._load(reduced, at, "float64")
            elif is_uniform:
                uniform[i] = self._value(i, uniform, I64(0), 1)

        whole = builder.add(first, builder.and_(builder.sub(end, first), I64(-_WIDTH)))
        body, tail = self._loop(first, whole, _WIDTH), self._loop(whole, end, 1)
        for column, i in enumerate(self.stage.reductions):
            each = map(body[i].lane, range(_WIDTH))
            total = functools.reduce(_REDUCERS[graph.nodes[i].op][1], each, tail[i])
            lanes.store(total, parts, self._at(piece, len(body), column), "float64")
        with builder.if_then(builder.icmp_signed("==", first, I64(0))):
            for slot, (node, dtype) in self.stores:
                if node in uniform:
                    lanes.store(uniform[node], self.addresses[slot], I64(0), dtype)

    def _value(self, i: int, values: dict[int, Lanes], at: Any, width: int) -> Lanes:
        op, args = self.graph.nodes[i].function, self.graph.nodes[i].args
        if op == "constant":
            return lanes.integers(self.builder, args * width)
        if op == "index":
            return lanes.counting(self.builder, at, width)
        if op == "to_float":
            return values[args[0]].cast("sitofp", self.real)
        if op != "input":
            return compute(op, *(values[arg] for arg in args))
        address, dtype = self.addresses[args[0]], self.graph.inputs[args[0]].dtype
        return self._load(address, at, dtype, width)

    def _loop(self, first: Any, end: Any, width: int) -> dict[int, Lanes]:
        """Emit the loop over these elements, and return each lane's part of each reduction."""
        builder, nodes = self.builder, self.graph.nodes
        values = {i: value.repeated(width) for i, value in self.uniform.items()}
        totals = {}
        for i in self.stage.reductions:
            start = ir.VectorType(F64, width)([_REDUCERS[nodes[i].op][0]] * width)
            totals[i] = cgutils.alloca_once_value(builder, start)
        with cgutils.for_range_slice(builder, first, end, I64(width), intp=I64) as (at, _):
            for i in self.stage.nodes:
                if i not in values:
                    values[i] = self._value(i, values, at, width)
            for i, total in totals.items():
                so_far, term = Lanes(builder, builder.load(total)), values[nodes[i].args[0]]
                builder.store(_REDUCERS[nodes[i].op][1](so_far, term.real(F64)).value, total)
            # Only after every load, so an output may have an input's address.
            for slot, (node, dtype) in self.stores:
                if node not in self.uniform:
                    lanes.store(values[node], self.addresses[slot], at, dtype)
        return {i: Lanes(builder, builder.load(total)) for i, total in totals.items()}
