"""A product of strided tensors, `c[g, i, j] = bias[g, j] + sum(a[g, i, k] * b[g, k, j] for k)`.

Each of `i`, `j` and `k` may run over several axes with any strides, so a convolution and both of
its gradients are such products, read in place with no im2col buffer.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from portarr.plugin import Host
from portarr_ext.host import threads, tile
from portarr_ext.host.simd_source import compiled, read_only, scratch
from portarr_ext.host.tile import ROWS, lanes_of

Loop = tuple[int, int, int]
"""A number of turns, and the step in elements that each takes in two arrays."""

# A packed panel of b stays in the first-level cache while _BLOCK rows pass over it. Wide ones stay
# in the second, up to ROWS side by side, and each fetches one row of the next tile as it works.
_DEPTH, _WIDE_DEPTH, _BLOCK = 256, 384, 768
_GRAIN = 1 << 18  # vector multiplications that are worth waking a thread for


_SOURCE = """
@helper
def offsets(loops, start, count, padded, one, two):
    # The offsets in both arrays of `count` turns of four nested loops; the last is repeated.
    size, step_one, step_two = loops[9], loops[10], loops[11]
    outer, turn = start // size, start % size
    i2, outer = outer % loops[6], outer // loops[6]
    i1, i0 = outer % loops[3], outer // loops[3]
    n = 0
    while n < count:
        u = i0 * loops[1] + i1 * loops[4] + i2 * loops[7] + turn * step_one
        v = i0 * loops[2] + i1 * loops[5] + i2 * loops[8] + turn * step_two
        while turn < size and n < count:
            one[n], two[n] = u, v
            u, v, n, turn = u + step_one, v + step_two, n + 1, turn + 1
        turn, i2 = 0, i2 + 1
        if i2 == loops[6]:
            i2, i1 = 0, i1 + 1
            if i1 == loops[3]:
                i1, i0 = 0, i0 + 1
    for n in range(count, padded):
        one[n], two[n] = one[count - 1], two[count - 1]


@kernel
def run(a, b, bias, c, floats, ints, plan, start, stop):
    g = pointer(plan)
    rows, columns, depth = g[36], g[37], g[38]
    block, blocks, span, spans = g[39], g[40], g[41], g[42]
    a_rows = pointer(ints)
    c_rows, sum_rows = at(a_rows, BLOCK), at(a_rows, 2 * BLOCK)
    a_depths = at(sum_rows, ROWS)
    b_depths, b_lanes = at(a_depths, DEPTH), at(a_depths, 2 * DEPTH)
    c_lanes = at(b_lanes, span)
    first = aligned(pointer(floats))
    panels = at(first, span)
    sums = at(panels, min(depth, DEPTH) * span)
    for r in range(ROWS):
        sum_rows[r] = r * LANES
    known = -1
    for task in range(start, stop):
        group = task // (spans * blocks)
        i, j = task // spans % blocks * block, task % spans * span
        count, width = min(block, rows - i), min(span, columns - j)
        if i != known:
            offsets(g, i, count, block, a_rows, c_rows)
            known = i
        offsets(at(g, 12), j, width, span, b_lanes, c_lanes)
        for lane in range(span):
            first[lane] = bias[group * columns + j + min(lane, width - 1)] if len(bias) else T(0)
        a_start = at(pointer(a), g[43] + group * g[46] + j * LANEWISE)
        b_start = at(pointer(b), g[44] + group * g[47])
        c_start = at(pointer(c), g[45] + group * g[48])
        # Only the last panel may not lie in c as vectors. It is summed apart, and then moved.
        last = (width - 1) // LANES * LANES
        apart = not adjacent(at(c_lanes, last))
        for k in range(0, depth, DEPTH):
            deep = min(DEPTH, depth - k)
            offsets(at(g, 24), k, deep, deep, a_depths, b_depths)
            for n in range(0, width, LANES):
                move(at(panels, n * deep), b_start, b_depths, at(b_lanes, n), deep, np.bool_(True))
            for r in range(0, count, ROWS):
                for n in range(0, width, LANES):
                    to, to_rows = at(c_start, c_lanes[n]), at(c_rows, r)
                    if apart and n == last:
                        to, to_rows = at(sums, r * LANES), sum_rows
                    ahead = at(a_start, a_rows[min(r + ROWS + n // LANES, count - 1)])
                    multiply(
                        a_start, at(a_rows, r), ahead, a_depths, deep, at(panels, n * deep),
                        to, to_rows, at(first, n), k == 0,
                    )
        if apart:
            move(sums, c_start, c_rows, at(c_lanes, last), count, np.bool_(False))
"""


class Product(NamedTuple):
    table: Host
    lanes: int
    lanewise: bool
    floats: int
    ints: int
    tasks: int
    grain: int


def _depth(wide: bool) -> int:
    return _WIDE_DEPTH if wide else _DEPTH


@functools.cache
def _kernel(dtype: np.dtype[Any], lanes: int, lanewise: bool) -> Any:
    wide = lanes > lanes_of(dtype)
    head = f"LANEWISE, DEPTH, BLOCK = {int(lanewise), _depth(wide), _BLOCK}\n"
    return compiled(head + tile.source(dtype, lanewise, wide) + _SOURCE, dtype, lanes).run


def plan(
    dtype: np.dtype[Any],
    rows: Sequence[Loop],
    columns: Loop,
    depth: Sequence[Loop],
    groups: tuple[int, int, int, int],
    starts: tuple[int, int, int] = (0, 0, 0),
    lanewise: bool = False,
) -> Product:
    """A product whose `rows` step through a and c, `columns` b and c, and `depth` a and b.

    Each has at most four loops, outermost first, and none is empty. `groups` is a count with its
    steps in a, b and c. With `lanewise`, column `j` reads `a` a further `j` elements on, and whole
    vectors of it must be readable.
    """
    table, sizes = [], []
    for nest in (rows, [columns], depth):
        loops = [loop for loop in nest if loop[0] != 1]
        table += [1, 0, 0] * (4 - len(loops)) + [n for loop in loops for n in loop]
        sizes.append(math.prod(loop[0] for loop in loops))
    m, n, k = sizes
    line = lanes_of(dtype)
    lanes = line if lanewise else tile.width(dtype, n)
    panels, wide = -(-n // lanes), lanes > line
    spans = -(-panels // ROWS) if wide and columns[2] == 1 else panels
    span = -(-panels // spans) * lanes
    spans = -(-n // span)
    enough = min(-(-2 * threads.count() // (spans * groups[0])), m // 72)
    block = -(-m // (ROWS * max(-(-m // _BLOCK), enough))) * ROWS
    blocks = -(-m // block)
    table += [*sizes, block, blocks, span, spans, *starts, *groups[1:]]
    return Product(
        np.array(table, np.int64),
        lanes,
        lanewise,
        floats=(1 + min(k, _depth(wide))) * span + block * lanes,
        ints=2 * (_BLOCK + _depth(wide) + span) + ROWS,
        tasks=groups[0] * blocks * spans,
        grain=max(1, _GRAIN * line // (span * (block + 8) * (k + 8))),
    )


def contract(product: Product, a: Host, b: Host, c: Host, bias: Host | None = None) -> None:
    """Write the product into `c`. All arrays are packed and have one dtype."""
    run = _kernel(c.dtype, product.lanes, product.lanewise)
    bias = np.empty(0, c.dtype) if bias is None else bias
    arrays = read_only(a), read_only(b), read_only(bias), c.reshape(-1)

    def work(start: int, stop: int) -> None:
        room = scratch(product.floats, c.dtype), np.empty(product.ints, np.int64)
        run(*arrays, *room, product.table, start, stop)

    threads.split(work, product.tasks, product.grain)
