"""The source of a matrix product's innermost step: one tile of sums, held in registers."""

from typing import Any

import numpy as np

from portarr_ext.host import jit

# A tile of 6 rows keeps three quarters of the registers accumulating: it is one cache line wide
# with AVX2 or NEON, and up to four with AVX-512.
ROWS = 6


def _each_row(line: str, indent: int) -> str:
    return ("\n" + " " * indent).join(line.replace("#", str(row)) for row in range(ROWS))


_SOURCE = f"""
@helper
def adjacent(lanes):
    dense = True
    for lane in range(LANES):
        dense &= lanes[lane] == lanes[0] + lane
    return dense


@helper
def move(tile, array, lines, lanes, count, inward):
    # Between tile[n, lane] and array[lines[n] + lanes[lane]].
    n, dense = 0, adjacent(lanes)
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
def multiply(a, rows, ahead, depths, depth, panel, c, c_rows, bias, first):
    # One tile: c[c_rows[r] + lane] gains its products, or starts from them and the bias.
    {_each_row("a#, c#, s# = at(a, rows[#]), at(c, c_rows[#]), splat(T(0), LANES)", 4)}
    for lane in range(0, LANES if PREFETCH else 0, LINE):
        {_each_row("prefetch(at(c#, lane))", 8)}
    for k in range(depth):
        b, offset = load(at(panel, k * LANES), LANES), depths[k]
        if PREFETCH:
            prefetch(at(ahead, offset))
        STEPS
    {_each_row("s# = add(s#, load(bias if first else c#, LANES))", 4)}
    {_each_row("store(c#, s#)", 4)}
"""


def lanes_of(dtype: np.dtype[Any]) -> int:
    """The elements in a cache line."""
    return 8 if dtype.itemsize == 8 else 16


def width(dtype: np.dtype[Any], columns: int) -> int:
    """The widest tile that the registers hold and that `columns` fill, to within a quarter."""
    line = lanes_of(dtype)
    wider = (4 * line, 2 * line) if jit.has_avx512() else ()
    return next((lanes for lanes in wider if 4 * (-columns % lanes) <= columns), line)


def source(dtype: np.dtype[Any], lanewise: bool = False, prefetch: bool = False) -> str:
    """The helpers `move` and `multiply`. With `lanewise`, each lane reads its own part of `a`."""
    read = "load(at(a#, offset), LANES)" if lanewise else "splat(a#[offset], LANES)"
    steps = _each_row(f"s# = multiply_add({read}, b, s#)", 8)
    head = f"ROWS, LINE, PREFETCH = {ROWS, lanes_of(dtype), prefetch}\n"
    return head + _SOURCE.replace("STEPS", steps)
