"""Choosing how a region's loops run: which is in a vector's lanes, and what a task covers."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from portarr_ext.host.kernels.nest import MOST_SAVED, NEAR, Form, Frame, Loop, Moves, nest
from portarr_ext.host.llvm.jit import cpu
from portarr_ext.host.runtime import threads
from portarr_ext.host.runtime.frames import Call, Scalar
from portarr_ext.lowering.axes import reach_of_all
from portarr_ext.lowering.steps import Nest
from portarr_ext.lowering.terms import REDUCTIONS, depths
from portarr_ext.lowering.views import Counting, View

_SAVED_ROW = 1 << 15
"""The most elements of a row whose terms are kept between passes."""
_SHORT_SUM = 256
"""The most terms that a lane adds up in float32."""
_MOST_UNROLLED = 200
"""Inner loops are written out if that makes no more terms than this."""
_STREAMED = 1 << 15
"""The elements from which an operand of a reduction is asked for ahead of its use."""
_GATHERED = 128
"""The columns of a task that reads them far apart, so that their lines stay in cache."""


class Loops(NamedTuple):
    outer: Sequence[Loop]
    inner: Sequence[Loop]
    vector: Loop
    across: bool


def loops_of(region: Nest) -> list[Loop]:
    operands = region.operands
    return [Loop(size, [x.axes[i][0][1] for x in operands]) for i, size in enumerate(region.sizes)]


def call(region: Nest) -> Call:
    """Choose the loop to vectorise, by estimated cycles, and return the kernel's call."""
    loops, once = loops_of(region), Loop(1, [0] * len(region.operands))
    roles = [loop.role for loop in region.loops]
    inside = [role != "free" for role in roles]

    def around(chosen: int) -> Loops:
        others = [i for i in range(len(loops)) if i != chosen]
        outer, inner = ([loops[i] for i in others if inside[i] == side] for side in (False, True))
        if chosen < 0:
            return Loops(outer or [once], inner, once, False)
        # What the lanes gather, the next row should find on the same lines.
        apart = [i for i, stride in enumerate(loops[chosen].strides) if abs(stride) >= 16]
        outer.sort(key=lambda loop: any(abs(loop.strides[i]) == 1 for i in apart))
        return Loops(outer or [once], inner, loops[chosen], inside[chosen])

    choices = [around(i) for i in reversed(range(len(loops))) if roles[i] != "ordered"]
    choices = choices or [around(-1)]
    best = min(choices, key=lambda own: _cycles(region, own)) if choices[1:] else choices[0]
    return arranged(region, best)


def _woven(region: Nest, strides: Sequence[int]) -> tuple[int, ...]:
    """The results that fill every other element, and leave the rest to the next result."""
    if any(store.at is not None for store in region.stores):
        return ()
    found: list[int] = []
    for i, (x, y) in enumerate(itertools.pairwise(region.writes), len(region.reads)):
        if strides[i] == 2 and y == x._replace(offset=x.offset + 1):
            found.append(i)
    return tuple(found)


def _is_streamed(x: View, operand: int, loops: Loops) -> bool:
    """Integers take so long to unpack that a CPU has few of their lines on the way by itself."""
    in_order = loops.across and loops.vector.strides[operand] == 1
    return in_order and "int" in x.dtype and reach_of_all(x.axes) >= _STREAMED


def _native(region: Nest) -> int:
    wide = any(term.dtype == "float64" for term in region.terms)
    return cpu().lanes("float64" if wide else "float32")


def _once_a_row(loops: Loops) -> list[bool]:
    """Whether each operand is read before the inner loops, or written after them."""
    columns = zip(loops.vector.strides, *(loop.strides for loop in loops.inner), strict=True)
    return [bool(inner) and not (loops.across or any(inner)) for _, *inner in columns]


def _width(region: Nest, loops: Loops) -> int:
    """Several registers, whose chains of instructions overlap, if they waste few lanes."""
    size, native = loops.vector.size, _native(region)
    apart = zip(loops.vector.strides, _once_a_row(loops), strict=True)
    turns = math.prod(loop.size for loop in loops.inner)
    if size <= native or any(abs(x) > 1 and not (once and turns > native) for x, once in apart):
        return min(native, 1 << (size - 1).bit_length())
    sums = sum(term.op in REDUCTIONS for term in region.terms)
    light = sum(term.cost for term in region.terms) <= 8
    roomy = cpu().registers == 32 and len(region.terms) <= 200
    most = 4 if roomy or (sums and light and (size >= 16 * native or not loops.across)) else 2
    widths = [native * n for n in (4, 2, 1) if n <= most]
    return next((w for w in widths if not size % w or size >= 8 * w), native)


def _cycles(region: Nest, loops: Loops) -> float:
    native, width = _native(region), _width(region, loops)
    registers, (size, strides) = max(1, width // native), loops.vector
    each = sum(term.cost for term in region.terms) * registers / 2
    woven, before = _woven(region, strides), 0.0
    for i, (stride, once) in enumerate(zip(strides, _once_a_row(loops), strict=True)):
        written = i >= len(region.reads)
        whole = stride == 1 or i in woven or i - 1 in woven if written else stride in NEAR
        moves = abs(stride) * registers if whole else width * (1 + (abs(stride) >= 16))
        moves *= 1 + written if stride else 0
        before, each = (before + moves, each) if once else (before, each + moves)
    vectors = -(-size // width)
    inner = math.prod(loop.size for loop in loops.inner)
    row = (vectors * each + 8 * bool(size % width) + 2 * loops.across) * inner + vectors * before
    folds = 16 * sum(term.op in REDUCTIONS for term in region.terms) * loops.across
    return math.prod(loop.size for loop in loops.outer) * (row + folds + len(strides))


def arranged(region: Nest, loops: Loops, any_columns: bool = False) -> Call:
    """The region's call, with these loops. With `any_columns`, a task may end inside a vector."""
    outer, inner, vector, across = loops
    width, cycles = _width(region, loops), _cycles(region, loops)
    rows, turns = (math.prod(loop.size for loop in own) for own in (outer, inner))
    visits = turns * (-(-vector.size // width) if across else 1)
    moves = tuple(
        Moves(
            any(loop.strides[i] for loop in (*outer, *inner, vector)),
            any(loop.strides[i] for loop in inner) or (across and stride != 0),
            stride != 0,
        )
        for i, stride in enumerate(vector.strides)
    )
    unrolls = turns * len(region.terms) <= _MOST_UNROLLED and not across
    passes = max(depths(region.terms))
    saves = passes > 0 and visits * width <= _SAVED_ROW
    form = Form(
        region.terms,
        region.stores,
        moves,
        tuple([stride if stride in NEAR else None for stride in vector.strides]),
        width,
        whole=vector.size >= width,
        ragged=any_columns or vector.size % width != 0,
        across=across,
        unrolled=tuple([loop.size if unrolls and loop.size <= 7 else None for loop in inner]),
        long=passes > 0 and visits > _SHORT_SUM,
        saves=saves,
        far=not across and turns > 64 and max(map(abs, inner[-1].strides)) >= 128,
        woven=_woven(region, vector.strides) if width > 1 else (),
        single=across and bool(inner) and vector.size == width,
        streamed=tuple([i for i, x in enumerate(region.reads) if _is_streamed(x, i, loops)]),
    )
    kinds = {term.leaf: term.dtype for term in region.terms if term.op == "number"}
    frame = Frame(
        form,
        [x.offset if x.source is Counting else x for x in region.operands],
        [Scalar(raw, kinds[i]) for i, raw in enumerate(region.numbers)],
        outer,
        inner,
        vector.strides,
    )
    scratch = visits * width * 8 * MOST_SAVED * saves
    return Call(
        nest, frame, (rows, vector.size), _task(loops, rows, width, cycles), cycles, scratch
    )


def _task(loops: Loops, rows: int, width: int, cycles: float) -> tuple[int, int]:
    sharing, columns = threads.worth(cycles), loops.vector.size
    parts = 1 if sharing == 1 else sharing * max(1, min(8, int(cycles / sharing // 20_000)))
    if not loops.across:
        line = max(width, 16)
        wanted = -(-columns // -(-parts // rows))
        if rows > 1 and any(abs(stride) > 2 for stride in loops.vector.strides):
            wanted = min(wanted, _GATHERED)
        columns = min(columns, -(-wanted // line) * line)
    down = -(-parts // -(-loops.vector.size // columns))
    if columns < loops.vector.size and rows > 1:
        return min(-(-rows // down), max(64, 16384 // columns)), columns
    return -(-rows // down), columns
