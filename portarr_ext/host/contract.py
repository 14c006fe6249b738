"""A sum of products of two views: as a region if it has few rows or columns, and else by tiles."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from portarr.plugin import FLOATING, HALF
from portarr_ext.host.kernels import loops
from portarr_ext.host.kernels.contraction import Frame, Operand, Packing, Tile, contraction
from portarr_ext.host.kernels.expression import Integer, Leaf
from portarr_ext.host.kernels.nest import Loop
from portarr_ext.host.llvm.jit import cpu
from portarr_ext.host.runtime import threads
from portarr_ext.host.runtime.frames import Call, Kernel, Scalar
from portarr_ext.lowering import expressions
from portarr_ext.lowering.axes import Axis, flat, merged
from portarr_ext.lowering.expressions import Expression, Tree
from portarr_ext.lowering.lower import Lowering
from portarr_ext.lowering.memory import aligned
from portarr_ext.lowering.region import number_bytes
from portarr_ext.lowering.steps import Nest, Step
from portarr_ext.lowering.views import Buffer, Number, View

_DEPTH = 288
"""The most terms that a tile adds up at once, for which its rows of `a` fit in the first cache."""
_PANELS = 200 << 10
"""The bytes of `b` that a task keeps in the second cache."""
_NEAR = 16 << 10
"""The bytes of `b` that are read where they lie, since the first cache holds them."""


def contract(lowering: Lowering, a: View, b: View) -> View:
    (_, rows, depth), columns, width = a.shape, b.shape[2], cpu().lanes(a.dtype)
    if 1 < columns < min(rows, width) and (columns < 4 or rows >= 2 * width):
        return contract(lowering, b.mT, a.mT).mT
    tiny = max(rows, depth, columns) <= 4 or columns == 1 or a.dtype not in FLOATING
    thin = rows <= 2 and not _runs(b.axes[2], 4 * width)
    if tiny or thin or (rows == 1 and depth * columns <= _NEAR):
        return lowering.dots(a, b)
    return by_tiles(lowering, a, b)


def _runs(axis: Axis, size: int) -> bool:
    """Whether its elements are consecutive, in runs of that size or in one run."""
    return bool(axis) and axis[-1][1] == 1 and (len(axis) == 1 or not axis[-1][0] % size)


def _tile(a: View, b: View) -> Tile:
    (_, rows, depth), columns = a.shape, b.shape[2]
    width = min(cpu().lanes(a.dtype), 1 << (columns - 1).bit_length())
    most = 2 if cpu().registers == 16 else 4
    high = min((6, 5, 4), key=lambda n: -(-rows // n) * (n + 1)) if rows > 3 else rows
    counts = range(most * (2 if high <= 2 else 1), 0, -1)
    vectors = min(counts, key=lambda n: -(-columns // (n * width)) * (n + 0.5))
    ragged = columns % (vectors * width) != 0
    if _in_pairs(a, b, width):
        in_place = _runs(a.axes[2], 2) and not depth % 2
        left: Packing = "none" if in_place else _rows_packing(a, 16)
        right = _packing(b.axes[2], b.axes[1], vectors * width, 2 * width)
        return Tile(high, vectors, width, left, right, ragged, terms=2)
    if type(b.source) is Expression:
        weights = expressions.largest([*expressions.leaves(expressions.tree_of(b))])
        of_b: Packing = "copy" if weights.strides[2] == 1 else "turn"
    else:
        of_b = _packing(b.axes[2], b.axes[1], vectors * width, width)
        near = b.source.dtype == b.dtype and depth * abs(b.strides[1]) * b.source.itemsize <= _NEAR
        suits = near or rows <= 2 * high or b.strides[1] == vectors * width
        of_b = "none" if of_b == "copy" and not ragged and suits else of_b
    # Lines that lie a multiple of this apart would push each other out of the cache.
    clashes = depth > 32 and a.strides[2] * a.source.itemsize % 256 == 0 and a.strides[2]
    of_a = _rows_packing(a, 8)
    packs = a.source.dtype in HALF or (clashes and of_a == "copy" and columns > vectors * width)
    return Tile(high, vectors, width, of_a if packs else "none", of_b, ragged)


def _in_pairs(a: View, b: View, width: int) -> bool:
    """Whether two terms are multiplied at once. For few rows, `b` is best read where it lies."""
    stored = all(type(x.source) is Buffer and x.source.dtype == "bfloat16" for x in (a, b))
    suits = width >= 4 and (a.shape[1] > 12 or not _runs(b.axes[2], width))
    return stored and suits and a.dtype == "float32" and cpu().multiplies_pairs


def _rows_packing(a: View, run: int) -> Packing:
    if len(a.axes[1]) == 1 == a.strides[1]:
        return "copy"
    return "turn" if _runs(a.axes[2], run) else "gather"


def _packing(lanes: Axis, depth: Axis, columns: int, width: int) -> Packing:
    return "copy" if _runs(lanes, columns) else "turn" if _runs(depth, width) else "gather"


def offsets(axis: Axis, extra: int = 0) -> Any:
    """Of each element of an axis, and then the last again so many times."""
    if len(axis) != 1 or extra:
        return _table(axis, extra)
    ((size, stride),) = axis  # lengths that are near each other share one
    return _table(((1 << size.bit_length(), stride),), 0)[:size]


@functools.lru_cache(128)
def _table(axis: Axis, extra: int) -> Any:
    table = np.zeros(1, np.int64)
    for size, stride in axis:
        table = (table[:, None] + np.arange(size) * stride).ravel()
    return np.concatenate([table, table[-1:].repeat(extra)])


def _packed_once(b: View, columns: int) -> View:
    """A constant, copied into panels."""
    _, depth, lanes = (offsets(axis) for axis in b.axes)
    where = b.offset + lanes.reshape(-1, 1, columns) + depth[:, None]
    own = b.source.constant.reshape(-1)[where]
    panels = View.of(Buffer(b.source.dtype, own.size, constant=own), b.dtype, own.shape)
    return panels.grouped((), [1], [0, 2]).broadcast(b.shape)


def by_tiles(lowering: Lowering, a: View, b: View) -> View:
    """The source of `b` may be an `Expression`, which is computed as it is packed."""
    (batch, rows, _), columns, tile = a.shape, b.shape[2], _tile(a, b)
    shared = not any(stride for _, stride in b.axes[0])
    constant = type(b.source) is Buffer and b.source.constant is not None
    if constant and shared and tile.b != "none" and not tile.ragged:
        tile = _tile(a, b := _packed_once(b, tile.columns))
    pitch = -(-columns // tile.columns) * tile.columns
    c = View.new(a.dtype, (batch, rows, pitch)).along(2, range(columns))
    reads = [a, *expressions.leaves(b.source if type(b.source) is Expression else b)]
    lowering.add(Contraction(reads, [c], _call(a, b, c, tile), tile, b))
    return c


def _depth_step(a: View, tile: Tile) -> int:
    depth, whole = a.shape[2], 16 * tile.terms
    return -(-depth // -(-depth // (_DEPTH * tile.terms)) // whole) * whole


def _most_columns(a: View, tile: Tile) -> int:
    itemsize = (8 if a.dtype == "float64" else 4) // tile.terms
    size = min(_depth_step(a, tile), a.shape[2]) * tile.columns * itemsize
    return max(1, _PANELS // size) * tile.columns


def _task(a: View, columns: int, tile: Tile, cycles: float, whole_rows: bool) -> tuple[int, int]:
    """The size of task with which threads should end soonest. It has no effect on any sum."""
    (batch, rows, _), sharing = a.shape, threads.worth(cycles)
    panels, tiles = -(-columns // tile.columns), -(-rows // tile.rows)
    fewest = -(-panels * tile.columns // _most_columns(a, tile))
    # What it takes to pack `b`, in rows of the product.
    packing = {"none": 0.5, "copy": 6.0, "turn": 16.0, "gather": 30.0}

    def time(split: tuple[int, int]) -> float:
        high, broad = -(-tiles // split[0]), -(-panels // split[1])
        count = batch * -(-tiles // high) * -(-panels // broad)
        each = high * tile.rows * (broad + packing[tile.a] / 12) + broad * packing[tile.b]
        return each * (-(-count // sharing) + 0.1 * (sharing > 1))

    least = -(-rows // 1024)
    downs = {min(tiles, least + n) for n in (*range(8), *range(0, 8 * sharing, sharing))}
    acrosses = [1] if whole_rows else range(fewest, min(panels, fewest + 2 * sharing) + 1)
    down, across = min(((n, m) for n in sorted(downs) for m in acrosses), key=time)
    if down == 1:
        return rows * max(1, batch // (8 * sharing)), -(-panels // across) * tile.columns
    return -(-tiles // down) * tile.rows, -(-panels // across) * tile.columns


def _right(b: View, padding: int) -> Operand:
    return Operand(b, offsets(b.axes[0]), offsets(b.axes[2], padding), offsets(b.axes[1]))


def _in_frame(tree: Tree, tile: Tile, padding: int) -> Any:
    """An expression as the kernel takes it."""
    if isinstance(tree, Expression):
        return tree._replace(args=tuple([_in_frame(arg, tile, padding) for arg in tree.args]))
    if type(tree.source) is Number:
        if tree.dtype not in FLOATING:
            return Integer(str(int(tree.source.value)), tree.dtype)
        return Scalar(number_bytes(tree.source.value, tree.dtype), tree.dtype)
    axis = tree.axes[1 if tile.b == "turn" else 2]
    size, stride = axis[-1] if axis else (1, 0)
    whole = not size % tile.width or (len(axis) <= 1 and (tile.b == "turn" or not stride))
    if not whole or stride not in (0, 1) or (stride and padding and tile.b != "turn"):
        return Leaf(*_right(tree, padding), "gather")
    return Leaf(*_right(tree, padding), "run" if stride else "same")


def _call(
    a: View, b: View, c: View, tile: Tile, epilogue: Call | None = None, whole_rows: bool = False
) -> Call:
    (batch, rows, depth), columns, step = a.shape, b.shape[2], _depth_step(a, tile)
    pitch = c.source.count // (batch * rows)
    cycles = batch * (rows + 4) * (depth + 4) * pitch / (2 * tile.width * tile.terms)
    cycles += epilogue.cycles if epilogue else 0
    task = _task(a, columns, tile, cycles, whole_rows)
    before = aligned(epilogue.scratch if epilogue else 0)
    left = Operand(
        a,
        offsets(a.axes[0]),
        offsets(a.axes[1], 8 if rows % tile.rows or tile.a in ("turn", "gather") else 0),
        offsets(a.axes[2]),
    )
    if type(b.source) is Expression:
        right = _in_frame(expressions.tree_of(b), tile, pitch - columns)
    else:
        right = _right(b, pitch - columns)
    frame = Frame(tile, left, right, c, rows, columns, depth, step, pitch, before, epilogue)
    panels = 0 if tile.b == "none" else task[1] // tile.terms
    scratch = before + step * (16 + panels) * c.source.itemsize
    return Call(contraction, frame, (batch * rows, columns), task, cycles, scratch)


@dataclass(eq=False)
class Contraction(Kernel):
    tile: Tile
    b: View
    takes_epilogue = True

    def followed_by(self, step: Step, later: bool) -> Step | None:
        """One step for both, if the other can be run on a rectangle of this one's result."""
        a, b, (c,) = self.reads[0], self.b, self.writes
        if type(step) is not Nest or (own := step.sole_load(c.source)) is None:
            return None
        if (order := _in_order(step, own, c)) is None:
            return None
        if order.across and c.shape[2] > _most_columns(a, self.tile):
            return None
        epilogue = loops.arranged(step, order)
        call = _call(a, b, c, self.tile, epilogue, order.across)
        if call.task[1] < c.shape[2] and call.task[1] % epilogue.frame.form.width:
            epilogue = loops.arranged(step, order, any_columns=True)
            call = _call(a, b, c, self.tile, epilogue, order.across)
        reads = [x for x in step.reads if x.source is not c.source]
        factors = [x.source for x in self.reads]
        return _Chained([*self.reads, *reads], [c, *step.writes], call, step, factors)


def _in_order(step: Nest, operand: int, c: View) -> loops.Loops | None:
    """A region's loops as the rows and the columns of `c`, which that operand reads once."""
    pairs = zip(loops.loops_of(step), step.reduced, strict=True)
    ordered = sorted(pairs, key=lambda pair: -pair[0].strides[operand])
    if not ordered or merged((x.size, x.strides[operand]) for x, _ in ordered) != flat(c.axes):
        return None
    slow, (last, across) = ordered[:-1], ordered[-1]
    rest, odd = divmod(last.size, columns := c.shape[2])
    if odd or any(reduced for _, reduced in slow) or (across and rest > 1):
        return None
    outer = [loop for loop, _ in slow]
    if rest > 1 or not outer:
        outer.append(Loop(rest, [stride * columns for stride in last.strides]))
    return loops.Loops(outer, [], Loop(columns, last.strides), across)


@dataclass(eq=False)
class _Chained(Kernel):
    epilogue: Nest
    factors: list[Buffer]

    def sharing(self) -> Iterator[tuple[Buffer, Buffer]]:
        return (pair for pair in self.epilogue.sharing() if pair[0] not in self.factors)
