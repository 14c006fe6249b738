"""The kernel of a table, each of whose tasks runs the body's kernel on a piece of one row."""

from typing import Any, NamedTuple

import numpy as np

from portarr_ext.host.kernels import loops
from portarr_ext.host.runtime.frames import Call, Located, Places, Task, linked
from portarr_ext.lowering.steps import Table
from portarr_ext.lowering.views import Buffer

_CYCLES_FOR_A_PIECE = 100
"""Roughly what it takes to find a piece's addresses and start the body's kernel."""


class _Pieces(NamedTuple):
    kernel: Any
    frame: Any
    pieces: Any
    """Four numbers for each: its row, its position in that row, its first element and its end."""
    places: Any
    """By row and then by operand, a slot and the bytes from its address."""
    apart: Any
    """For each operand, the bytes from one piece's result to the next, if each piece has one."""
    width: Any


class _Slots(Places):
    """In the body's kernel, each operand's buffer is at the start of a slot of its own."""

    def __init__(self, table: Table) -> None:
        super().__init__()
        self._slots = {x.source: slot for slot, x in enumerate(table.nest.operands)}

    def of(self, buffer: Buffer) -> tuple[int, int]:
        return self._slots[buffer], 0


def _pieces(task: Task, frame: _Pieces) -> None:
    code, slots = task.code, task.scratch.of("int64")
    for piece in code.range(task.top, task.bottom):
        row, position, left, right = (frame.pieces[4 * piece + i] for i in range(4))
        for i in code.range(0, frame.width):
            place = frame.places + 2 * (row * frame.width + i)
            slots[i] = task.slots[place[0]] + place[1] + position * frame.apart[i]
        part = Task(slots, code.number(0), code.number(1), left, right, task.scratch)
        part.run(frame.kernel, frame.frame)


def call(table: Table) -> Call:
    nest, slots, sizes = table.nest, _Slots(table), np.array(table.sizes)
    counts = -(-sizes // table.piece)
    rows = np.arange(len(sizes)).repeat(counts)
    positions = np.arange(len(rows)) - (counts.cumsum() - counts)[rows]
    starts = positions * table.piece
    pieces = np.stack([rows, positions, starts, np.minimum(starts + table.piece, sizes[rows])], 1)
    body = loops.call(nest)
    places = Located(x for row in zip(*table.columns, strict=True) for x in row)
    apart = [x.source.itemsize * (i in table.by_piece) for i, x in enumerate(nest.operands)]
    frame = _Pieces(
        *linked(body, slots), pieces.astype(np.int64), places, np.array(apart, np.int64), len(apart)
    )
    cycles = body.cycles * sizes.sum() / max(nest.sizes, default=1)
    cycles += _CYCLES_FOR_A_PIECE * len(rows)
    return Call(_pieces, frame, (len(rows), 1), (1, 1), float(cycles), 8 * len(apart), slots)
