"""The kernel of products and convolutions: `c[i, j]` is the sum of `a[i, k] * b[k, j]`.

Tables give the offset of each `i`, `j` and `k`, so an operand may be any view, windows included. A
tile of `c` stays in registers. A task's rows run on through the batch.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias

from portarr_ext.host.kernels import expression
from portarr_ext.host.kernels.pairs import dots_plus, paired
from portarr_ext.host.kernels.panels import turn_in
from portarr_ext.host.llvm.code import Lanes
from portarr_ext.host.llvm.pointers import Pointer
from portarr_ext.host.runtime.frames import Task
from portarr_ext.lowering.expressions import Expression

Packing: TypeAlias = Literal["none", "copy", "turn", "gather"]
"""How an operand gets to a panel: not at all, by runs of lanes, by runs of `k`, or one by one."""

_UNROLLED = 4
_TILES_AT_ONCE = 2
"""How many rows of tiles go to the epilogue together."""


@dataclass(frozen=True)
class Tile:
    rows: int
    vectors: int
    width: int
    a: Packing
    b: Packing
    ragged: bool
    """Whether the last panel of `b` is not full. Rows of `c` have room for whole ones."""
    terms: int = 1
    """How many values of `k` a lane holds: two, if bfloat16 is multiplied in pairs."""

    @property
    def columns(self) -> int:
        return self.vectors * self.width


class Operand(NamedTuple):
    first: Any
    by_batch: Any
    by_lane: Any
    """By `i` or by `j`. It goes on to the end of a tile, with the last offset again."""
    by_depth: Any

    def at(self, batch: Lanes, k: Lanes) -> "Operand":
        """One matrix, from a depth on."""
        return self._replace(first=self.first + self.by_batch[batch], by_depth=self.by_depth + k)


class Frame(NamedTuple):
    tile: Tile
    a: Operand
    b: Operand | Expression
    c: Any
    rows: Any
    columns: Any
    depth: Any
    depth_step: Any
    pitch: Any
    panels_at: Any
    """In scratch memory, after what the epilogue uses."""
    epilogue: Any = None
    """A kernel that is run on each finished part of `c`, while that is in the nearest cache."""


class _Block(NamedTuple):
    """A span of `k` in one matrix of each operand."""

    a: Operand
    b: Operand | Expression
    depth: Lanes
    adds: Lanes
    top: Lanes
    """The first row of the task in that matrix."""


def contraction(task: Task, frame: Frame) -> None:
    code, tile = task.code, frame.tile
    a_panel = (task.scratch + frame.panels_at).of(frame.c.dtype)
    b_panels = a_panel + frame.depth_step * 16
    for batch in code.range(task.top // frame.rows, (task.bottom - 1) // frame.rows + 1):
        origin = batch * frame.rows
        top, bottom = (task.top - origin).at_least(0), (task.bottom - origin).at_most(frame.rows)
        for k in code.range(0, frame.depth, frame.depth_step):
            b = frame.b.at(batch, k) if isinstance(frame.b, Operand) else frame.b
            block = _Block(
                frame.a.at(batch, k), b, (frame.depth - k).at_most(frame.depth_step), k > 0, top
            )
            for j in code.range(task.left, task.right, tile.columns) if tile.b != "none" else ():
                panel = b_panels + (j - task.left) * _steps(block.depth, tile.terms)
                room = block.depth, panel, tile.vectors, tile.width
                if isinstance(b, Expression):
                    expression.pack(b, tile.b == "turn", (batch, k, j), *room)
                else:
                    used = (frame.columns - j).at_most(tile.columns) if tile.ragged else None
                    _pack(tile.b, b, j, used, *room, tile.terms)
            for start in code.range(top, bottom, _TILES_AT_ONCE * tile.rows):
                end = (start + _TILES_AT_ONCE * tile.rows).at_most(bottom)
                for i in code.range(start, end, tile.rows):
                    _row_of_tiles(task, frame, block, i, end, origin, (a_panel, b_panels))
                if frame.epilogue:
                    with code.when(k + block.depth == frame.depth):
                        frame.epilogue(task._replace(top=origin + start, bottom=origin + end))


def _steps(depth: Lanes, terms: int) -> Lanes:
    """How many rows of a panel hold that many values of `k`."""
    return depth if terms == 1 else (depth + 1) >> 1


def _pack(
    how: Packing,
    x: Operand,
    lane: Lanes,
    used: Lanes | None,
    count: Lanes,
    panel: Pointer,
    vectors: int,
    width: int,
    terms: int,
) -> None:
    code, pitch = panel.code, vectors * width

    def at_depth(k: Lanes, origin: Pointer, load: Callable[..., Lanes], *options: Any) -> Lanes:
        first = load(origin + x.by_depth[k], *options)
        if terms == 1:
            return first
        second = load(origin + x.by_depth[(k + 1).at_most(count - 1)], *options)
        return paired(first, (k + 1 < count).select(second, 0))

    if how == "copy":
        first = x.first + x.by_lane[lane]
        for k in code.range(0, count, terms):
            for start in range(0, pitch, width):
                left = None if used is None else used - start
                run = at_depth(k, first + start, Pointer.load, width, left)
                (panel + k * (pitch // terms) + start).store(run)
        return
    for at in code.range(0, pitch, width):
        starts = [x.by_lane[lane + at + i] for i in range(width)]
        squares = count & (-width * terms if how == "turn" else 0)
        for k in code.range(0, squares, width * terms) if how == "turn" else ():
            square = panel + k * (pitch // terms) + at
            turn_in(x.first + x.by_depth[k], starts, square, pitch, in_pairs=terms == 2)
        for k in code.range(squares, count, terms):
            lanes = at_depth(k, x.first, Pointer.gather, starts)
            (panel + k * (pitch // terms) + at).store(lanes)


def _row_of_tiles(
    task: Task,
    frame: Frame,
    block: _Block,
    i: Lanes,
    end: Lanes,
    origin: Lanes,
    panels: tuple[Pointer, Pointer],
) -> None:
    code, tile, (a, b, count, adds, _), (a_panel, b_panels) = task.code, frame.tile, block, panels
    in_place = b if isinstance(b, Operand) and tile.b == "none" else None
    if tile.a == "none":
        rows = [a.first + a.by_lane[i + n] for n in range(tile.rows)]
    else:
        _pack(tile.a, a, i, (end - i).at_most(tile.rows), count, a_panel, 1, 8, tile.terms)
    steps = _steps(count, tile.terms)

    def of_a(k: Lanes) -> Sequence[Pointer]:
        if tile.a != "none":
            return [a_panel + k * 8 + n for n in range(tile.rows)]
        if tile.terms == 2:
            offset = a.by_depth[2 * k]
            return [(row + offset).of("float32") for row in rows]
        offset = a.by_depth[k]
        return [row + offset for row in rows]

    for j in code.range(task.left, task.right, tile.columns):
        first = (
            in_place.first + in_place.by_lane[j] if in_place else b_panels + (j - task.left) * steps
        )

        def of_b(k: Lanes, first: Pointer = first) -> Pointer:
            return first + (in_place.by_depth[k] if in_place else k * tile.columns)

        # Rows past the end go to the last row's place, and that row is stored after them.
        places = [
            frame.c + (origin + (i + n).at_most(end - 1)) * frame.pitch + j + at
            for n in range(tile.rows)
            for at in range(0, tile.columns, tile.width)
        ]
        ahead = _prefetcher(tile, block, (i - block.top) // tile.rows, j)
        totals = _tile(tile, frame.c, steps, of_a, of_b, ahead)
        with code.when(adds):
            for total, place in zip(totals, places, strict=True):
                total.value += place.load(tile.width)
        for total, place in reversed([*zip(totals, places, strict=True)]):
            place.store(total.value)


def _prefetcher(tile: Tile, block: _Block, down: Lanes, j: Lanes) -> Callable[[Lanes], None]:
    """What asks for lines of the next block of `b`, so that its packing does not wait for memory.

    Each tile of a column, by how far `down` it is, asks for eight lanes in the course of its sum.
    """
    if tile.b != "turn" or tile.columns < 8 or not isinstance(b := block.b, Operand):
        return lambda k: None
    lane = j + (8 * down).at_most(tile.columns - 8)
    first = b.first + b.by_depth[0] + block.depth + b.by_lane[lane]
    gap = b.by_lane[lane + 1] - b.by_lane[lane]

    def prefetch(k: Lanes) -> None:
        line = first + (k * tile.terms + (k >> 1 & 6) * gap)
        line.prefetch()
        (line + gap).prefetch()

    return prefetch


def _tile(
    tile: Tile,
    c: Pointer,
    count: Lanes,
    of_a: Callable[[Lanes], Sequence[Pointer]],
    of_b: Callable[[Lanes], Pointer],
    prefetch: Callable[[Lanes], None],
) -> list[Any]:
    """The variables that hold a tile's sums, row by row."""
    code, zeros = c.code, c.code.number(0, c.dtype, tile.width)
    totals = [code.variable(zeros) for _ in range(tile.rows * tile.vectors)]

    add_product = dots_plus if tile.terms == 2 else Lanes.times_plus

    def step(k: Lanes) -> None:
        run, each_total = of_b(k), iter(totals)
        vectors = [(run + at).load(tile.width) for at in range(0, tile.columns, tile.width)]
        for place in of_a(k):
            number = place.load().repeated(tile.width)
            for vector in vectors:
                total = next(each_total)
                total.value = add_product(number, vector, total.value)

    for k in code.range(0, whole := count & -_UNROLLED, _UNROLLED):
        prefetch(k)
        for n in range(_UNROLLED):
            step(k + n)
    for k in code.range(whole, count):
        step(k)
    return totals
