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
from portarr_ext.host import threads
from portarr_ext.host.simd_source import compiled, read_only, scratch

Loop = tuple[int, int, int]
"""A number of turns, and the step in elements that each takes in two arrays."""

# A tile of 6 rows by one cache line keeps 12 of AVX2's 16 registers accumulating. The packed
# panel of b, _DEPTH lines, stays in the first-level cache while _BLOCK rows pass over it.
_ROWS, _DEPTH, _BLOCK = 6, 256, 768
_GRAIN = 1 << 18  # vector multiplications that are worth waking a thread for


def _each_row(line: str, indent: int) -> str:
    return ("\n" + " " * indent).join(line.replace("#", str(row)) for row in range(_ROWS))


_SOURCE = f"""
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


@helper
def move(tile, array, lines, lanes, count, inward):
    # Between tile[n, lane] and array[lines[n] + lanes[lane]].
    dense = True
    for lane in range(LANES):
        dense &= lanes[lane] == lanes[0] + lane
    n = 0
    while n < count:
        line, there = at(tile, n * LANES), at(array, lines[n])
        if dense:
            if inward:
                store(line, load(at(there, lanes[0]), LANES))
            else:
                store(at(there, lanes[0]), load(line, LANES))
        elif n + 3 < count and (
            lines[n] + 3 == lines[n + 1] + 2 == lines[n + 2] + 1 == lines[n + 3]
        ):
            if inward:
                gather4(line, there, lanes, LANES)
            else:
                scatter4(line, there, lanes, LANES)
            n += 3
        elif inward:
            gather(line, there, lanes, LANES)
        else:
            scatter(line, there, lanes, LANES)
        n += 1


@helper
def multiply(a, rows, count, depths, depth, panel, sums, bias, first):
    for i in range(0, count, {_ROWS}):
        {_each_row("a#, s# = at(a, rows[i + #]), splat(T(0), LANES)", 8)}
        for k in range(depth):
            b, offset = load(at(panel, k * LANES), LANES), depths[k]
            STEPS
        tile = at(sums, i * LANES)
        old, step = (bias, 0) if first else (tile, LANES)
        {_each_row("store(at(tile, # * LANES), add(s#, load(at(old, # * step), LANES)))", 8)}


@kernel
def run(a, b, bias, c, floats, ints, plan, start, stop):
    g = pointer(plan)
    rows, columns, depth, block, blocks, panels = g[36], g[37], g[38], g[39], g[40], g[41]
    a_rows = pointer(ints)
    c_rows = at(a_rows, {_BLOCK})
    a_depths = at(c_rows, {_BLOCK})
    b_depths = at(a_depths, {_DEPTH})
    b_lanes = at(b_depths, {_DEPTH})
    c_lanes = at(b_lanes, LANES)
    first = aligned(pointer(floats))
    panel = at(first, LANES)
    sums = at(panel, {_DEPTH} * LANES)
    known = -1
    for task in range(start, stop):
        group = task // (panels * blocks)
        i, j = task // panels % blocks * block, task % panels * LANES
        count, width = min(block, rows - i), min(LANES, columns - j)
        if i != known:
            offsets(g, i, count, block, a_rows, c_rows)
            known = i
        offsets(at(g, 12), j, width, np.intp(LANES), b_lanes, c_lanes)
        for lane in range(LANES):
            first[lane] = bias[group * columns + j + min(lane, width - 1)] if len(bias) else T(0)
        a_start = at(pointer(a), g[42] + group * g[45] + j * LANEWISE)
        b_start = at(pointer(b), g[43] + group * g[46])
        for k in range(0, depth, {_DEPTH}):
            deep = min({_DEPTH}, depth - k)
            offsets(at(g, 24), k, deep, deep, a_depths, b_depths)
            move(panel, b_start, b_depths, b_lanes, deep, np.bool_(True))
            multiply(a_start, a_rows, count, a_depths, deep, panel, sums, first, k == 0)
        move(sums, at(pointer(c), g[44] + group * g[47]), c_rows, c_lanes, count, np.bool_(False))
"""


class Product(NamedTuple):
    table: Host
    lanewise: bool
    tasks: int
    grain: int


def lanes_of(dtype: np.dtype[Any]) -> int:
    return 8 if dtype.itemsize == 8 else 16


@functools.cache
def _kernel(dtype: np.dtype[Any], lanewise: bool) -> Any:
    read = "load(at(a#, offset), LANES)" if lanewise else "splat(a#[offset], LANES)"
    steps = _each_row(f"s# = multiply_add({read}, b, s#)", 12)
    source = f"LANEWISE = {int(lanewise)}\n" + _SOURCE.replace("STEPS", steps)
    return compiled(source, dtype, lanes_of(dtype)).run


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
    panels = -(-n // lanes_of(dtype))
    enough = min(-(-2 * threads.count() // (panels * groups[0])), m // 72)
    block = -(-m // (_ROWS * max(-(-m // _BLOCK), enough))) * _ROWS
    blocks = -(-m // block)
    table += [*sizes, block, blocks, panels, *starts, *groups[1:]]
    grain = max(1, _GRAIN // ((block + 8) * (k + 8)))
    return Product(np.array(table, np.int64), lanewise, groups[0] * blocks * panels, grain)


def contract(product: Product, a: Host, b: Host, c: Host, bias: Host | None = None) -> None:
    """Write the product into `c`. All arrays are packed and have one dtype."""
    dtype, lanes = c.dtype, lanes_of(c.dtype)
    run = _kernel(dtype, product.lanewise)
    bias = np.empty(0, dtype) if bias is None else bias
    arrays = read_only(a), read_only(b), read_only(bias), c.reshape(-1)

    def work(start: int, stop: int) -> None:
        floats = scratch((1 + _DEPTH + _BLOCK) * lanes, dtype)
        ints = np.empty(2 * (_BLOCK + _DEPTH + lanes), np.int64)
        run(*arrays, floats, ints, product.table, start, stop)

    threads.split(work, product.tasks, product.grain)
