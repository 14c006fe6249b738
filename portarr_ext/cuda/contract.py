"""A sum of products of two views: as a region if it has few rows or columns, and else by tiles."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from portarr.plugin import FLOATING
from portarr_ext.cuda.functions import held
from portarr_ext.cuda.terms import Kernel, defined, index_types, stored
from portarr_ext.lowering import axes
from portarr_ext.lowering.axes import Axis, Misfit, cuts, finest, merged, reach
from portarr_ext.lowering.lower import Lowering
from portarr_ext.lowering.steps import Nest, Step, copying
from portarr_ext.lowering.terms import Store
from portarr_ext.lowering.views import Buffer, View

_PROCESSORS = 128
"""The processors of a large GPU. The real number would make a sum's order depend on the device."""
_TINY = 1 << 17
"""The most products for which a region is as quick as a launch."""


class Tile(NamedTuple):
    """The first of `tile`'s parameters, in kernels/tile.cuh."""

    rows: int
    columns: int
    depth: int
    high: int
    wide: int

    @property
    def threads(self) -> int:
        return self.rows * self.columns // (self.high * self.wide)


TILES = {
    Tile(32, 32, 16, 4, 4): 0.55,
    Tile(64, 64, 16, 4, 4): 0.65,
    Tile(128, 64, 16, 8, 8): 0.95,
    Tile(64, 128, 16, 8, 8): 0.95,
    Tile(128, 128, 16, 8, 8): 1.0,
}
"""Each tile's speed on a full processor. In float64, only the first two fit in shared memory."""


def contract(lowering: Lowering, a: View, b: View) -> View:
    (batch, rows, depth), columns = a.shape, b.shape[2]
    if (
        a.dtype not in FLOATING
        or min(rows, columns) <= 4
        or batch * rows * depth * columns <= _TINY
    ):
        return lowering.dots(a, b)
    # The result's columns are consecutive, so let them be the pixels of channels-first images.
    pixels = len(a.axes[1]) > 1 and abs(a.strides[1]) <= 4
    if pixels or (abs(a.strides[1]) == 1 != abs(b.strides[2])):
        return _by_tiles(lowering, b.mT, a).mT
    return _by_tiles(lowering, a, b.mT)


def _by_tiles(lowering: Lowering, a: View, b: View) -> View:
    """Add a tiled contraction of two factors, each of which is `(batch, lines, depth)`."""
    a, b = (x if _is_near(x) else lowering.tidy(x) for x in _deepest_last(a, b))
    (batch, rows, depth), columns = a.shape, b.shape[1]
    tile, parts = chosen(batch, rows, columns, depth, a.dtype)
    c = View.new(a.dtype, (parts, batch, rows, columns))
    flat = c.reshaped([c.size])
    as_it_is = copying(flat, flat)
    lowering.add(Contraction([a, b], [c], tile, c, as_it_is))
    return lowering.reduce("sum", c, [0])


def _deepest_last(a: View, b: View) -> Sequence[View]:
    """Reorder both depths to follow the memory of the operand that has more lines."""
    try:
        sizes = finest(cuts(a.axes[2]) | cuts(b.axes[2]))
    except Misfit:
        return a, b
    steps = [axes.strides(x.axes[2], sizes) for x in (a, b)]
    lead = steps[b.shape[1] > a.shape[1]]
    order = sorted(range(len(sizes)), key=lambda i: -abs(lead[i]))
    depths = (merged((sizes[i], strides[i]) for i in order) for strides in steps)
    return [x._replace(axes=(*x.axes[:2], depth)) for x, depth in zip((a, b), depths, strict=True)]


def _is_near(x: View) -> bool:
    """Whether neighbouring threads can read near each other, or else a copy would be too large."""
    repeats = reach(axes.flat(x.axes)) < x.size or x.size > max(x.source.count, 1 << 24)
    return repeats or min(map(abs, x.strides[1:])) <= 4


def chosen(batch: int, rows: int, columns: int, depth: int, dtype: str) -> tuple[Tile, int]:
    """The tile, and into how many parts to cut the depth, with which the GPU should end soonest."""

    def cycles(choice: tuple[Tile, int]) -> float:
        tile, parts = choice
        blocks = parts * batch * -(-rows // tile.rows) * -(-columns // tile.columns)
        each = -(-blocks // _PROCESSORS)
        busy = min(1, 0.3 + 0.7 * each * tile.threads / 384)
        work = each * tile.rows * tile.columns * (_share(depth, parts, tile) + 24) / 80
        joining = 3000 + parts * batch * rows * columns / 200
        return work / TILES[tile] / busy + (parts > 1) * joining

    tiles = [*TILES][: 2 if dtype == "float64" else None]
    counts = [
        n for n in (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 128, 256) if n == 1 or 64 * n <= depth
    ]
    tile, parts = min(((tile, parts) for tile in tiles for parts in counts), key=cycles)
    return tile, -(-depth // _share(depth, parts, tile))


def _share(depth: int, parts: int, tile: Tile) -> int:
    return -(-depth // (parts * tile.depth)) * tile.depth


@dataclass(eq=False)
class Contraction(Step):
    """A tiled product of its first two operands. Its epilogue takes each sum from a register."""

    tile: Tile
    sums: View
    """`(parts, batch, rows, columns)`. They reach memory only if it is among `writes`."""
    epilogue: Nest

    takes_epilogue = True

    def followed_by(self, step: Step, later: bool) -> Step | None:
        """This step with `step` as its epilogue; None unless that reads each sum just once."""
        if type(step) is not Nest or any(step.reduced):
            return None
        operand, source = step.sole_load(self.sums.source), self.sums.source
        if operand is None or not step.reads[operand].whole:
            return None
        reads = [x for x in step.reads if x.source is not source]
        if later:
            load = next(i for i, x in enumerate(step.terms) if (x.op, x.leaf) == ("load", operand))
            writes, stores = [*step.writes, step.reads[operand]], (*step.stores, Store(load))
            step = replace(step, writes=writes, stores=stores)
        return _Chained([*self.reads, *reads], step.writes, self.tile, self.sums, step)

    def kernel(self, aligned: Sequence[bool]) -> Kernel:
        """`aligned` says of each factor whether it starts at a multiple of 16 bytes."""
        (a, b), tile, nest = self.reads[:2], self.tile, self.epilogue
        parts, batch, rows, columns = self.sums.shape
        down, along = -(-rows // tile.rows), -(-columns // tile.columns)
        share, first = _share(a.shape[2], parts, tile), len(nest.operands)
        ragged = int(a.shape[2] % tile.depth != 0)
        top, left = (
            f"blockIdx.x / {along} % {down} * {tile.rows}",
            f"blockIdx.x % {along} * {tile.columns}",
        )
        lines = [
            index_types(self.sums.size, [a, b, *nest.operands]),
            f"const unsigned which = blockIdx.x / {down * along};",
            f"const unsigned start = which / {batch} * {share};",
            f"tile<{', '.join(map(str, [held(a.dtype), *tile, ragged]))}>(",
            _lines(a, f"p{first}", aligned[0], top),
            _lines(b, f"p{first + 1}", aligned[1], left),
            f"start, smaller(start + {share}, {a.shape[2]}u),",
            f"[&](U row, U column, {held(a.dtype)} sum) {{",
            f"const U at = (U(which) * {rows} + row) * {columns} + column;",
            *self._finish(),
            "});",
        ]
        return Kernel([*nest.operands, a, b], lines, parts * batch * down * along, tile.threads)

    def _finish(self) -> Iterator[str]:
        nest = self.epilogue
        operand = next(i for i, x in enumerate(nest.reads) if x.source is self.sums.source)
        for i, (size, step) in enumerate(zip(nest.sizes, nest.reads[operand].strides, strict=True)):
            yield f"const I i{i} = at / {step} % {size};"
        for i, term in enumerate(nest.terms):
            yield defined(nest, i, "sum" if (term.op, term.leaf) == ("load", operand) else None)
        yield from (stored(nest, n) for n in range(len(nest.stores)))


class _Chained(Contraction):
    takes_epilogue = False

    def sharing(self) -> Iterator[tuple[Buffer, Buffer]]:
        taken = {x.source for x in (*self.reads[:2], self.sums)}
        return (pair for pair in self.epilogue.sharing() if pair[0] not in taken)


def _lines(x: View, pointer: str, aligned: bool, first: str) -> str:
    """A factor as an argument of `tile`."""
    batch, lines, depth = x.axes
    _, along_lines, along_depth = (abs(step) or math.inf for step in x.strides)
    deep = along_depth <= along_lines
    across, along = (lines, depth) if deep else (depth, lines)
    *others, (size, step) = (*batch, *across, *(along or ((1, 0),)))
    fours = aligned and step == 1 and not size % 4 and not any(stride % 4 for _, stride in others)
    counters = f"which % {x.shape[0]}", "line", "depth"
    offsets = [term for pair in zip(counters, x.axes, strict=True) for term in _offsets(*pair)]
    at = f"[&](unsigned line, unsigned depth) {{ return {' + '.join([pointer, *offsets])}; }}"
    return f"lines<{int(deep)}, {4 if fours else 1}>({at}, {first}, {x.shape[1]}),"


def _offsets(counter: str, axis: Axis) -> Iterator[str]:
    for i, (size, step) in enumerate(axis):
        if step:
            yield f"I({counter} / {axes.length(axis[i + 1 :])}{f' % {size}' * (i > 0)}) * {step}"
