"""The source of pooling kernels whose lanes are neighbours in a row, with channels first.

They need no transposition, and one is generated for each shape of window, with its taps unrolled.
"""

import functools
import itertools
import math
from typing import Any

import numpy as np

from portarr.plugin import Axis
from portarr_ext.host.pool.by_channels import AVG, EXTENT, MAX, constants, nested
from portarr_ext.host.simd_source import compiled

LANES = 8

_FRAME = """
@helper
def locate(x, size, row, width, margin, spare):
    # A row is read together with what lies beside it, so one at an end of the array is copied.
    if margin <= row <= size - width - margin:
        return at(x, row)
    i = 0
    while i < width:
        spare[i] = x[row + i]
        i += 1
    return spare


@kernel
def run(x, dy, result, spare, plan, start, stop):
    g = pointer(plan)
    a0 = g[0], g[1], g[2], g[3], g[4], g[5], g[6], g[7]
    a1 = g[8], g[9], g[10], g[11], g[12], g[13], g[14], g[15]
    a2 = g[16], g[17], g[18], g[19], g[20], g[21], g[22], g[23]
    depth, height, width, count, before = a0[0], a1[0], a2[0], a2[1], a2[5]
    count_include_pad, margin = g[24], g[25]
    xs, size, zero = pointer(x), len(x), splat(T(0), LANES)
    room, filler = width + 2 * margin, splat(FILL, LANES)
    divisors = pointer(spare)
    padding = at(divisors, count + margin)
    if not BACKWARD:
        for i in range(width if ROWS > 1 or a0[5] + a0[6] + a1[5] + a1[6] else 0):
            padding[i] = FILL
        for i in range(count if KIND == AVG else 0):
            divisors[i] = extent(a2, i, count_include_pad)[2]
    plane, o0, o1 = start // (a0[1] * a1[1]), start // a1[1] % a0[1], start % a1[1]
    for task in range(start, stop):
        j0, j1 = o0 * a0[3] - a0[5], o1 * a1[3] - a1[5]
{rows}
        done = 0
        while done < count:
            o2 = min(done, count - LANES)  # the last vector overlaps the one before
            first, out = o2 * STRIDE - before, task * count + o2
{body}
            done += LANES
        o1 += 1
        if o1 == a1[1]:
            o1, o0 = 0, o0 + 1
            if o0 == a0[1]:
                o0, plane = 0, plane + 1
"""


def _rows(sizes: tuple[int, ...], kind: int, backward: bool) -> list[str]:
    """Statements that find each row that a window crosses: `x0`, `x1`... or their offsets."""
    lines = []
    for r, (k0, k1) in enumerate(itertools.product(*map(range, sizes))):
        lines += [
            f"i0, i1 = j0 + {k0} * a0[4], j1 + {k1} * a1[4]",
            f"row{r} = ((plane * depth + i0) * height + i1) * width",
        ]
        if not backward:
            found = f"locate(xs, size, row{r}, width, margin, at(padding, {r + 1} * room))"
            lines += [f"x{r} = {found} if (0 <= i0 < depth) & (0 <= i1 < height) else padding"]
    if kind == AVG:
        factors = "extent(a0, o0, count_include_pad)[2] * extent(a1, o1, count_include_pad)[2]"
        lines += [f"divisor = splat(T({factors}), LANES)"]
    return lines


def _fold(kind: int, name: str, values: list[str]) -> list[str]:
    step = f"where(beats(v, {name}), v, {name})" if kind == MAX else f"add({name}, v)"
    return [f"{name} = {values[0]}", *(f"v = {value}; {name} = {step}" for value in values[1:])]


def _forward(kind: int, rows: int, taps: range, vectors: int) -> list[str]:
    """Rows are combined first, as they lie; only their result is taken apart."""
    lines, masks = [], []
    for n in range(vectors):
        reads = [f"load(at(x{r}, first + {n * LANES}), LANES)" for r in range(rows)]
        lines += _fold(kind, f"w{n}", reads)
        inside = f"within(-first - {n * LANES}, width - first - {n * LANES}, LANES)"
        masks += [f"    w{n} = where({inside}, w{n}, filler)"]
    lines += [f"if (first < 0) | (first + (LANES - 1) * STRIDE + {taps[-1]} >= width):", *masks]
    wide = "".join(f"w{n}, " for n in range(vectors))
    lines += _fold(kind, "y", [f"pick(({wide}), {k}, STRIDE)" for k in taps])
    if kind == AVG:
        lines += ["y = divide(y, multiply_add(divisor, load(at(divisors, o2), LANES), zero))"]
    return [*lines, "store(at(pointer(result), out), y)"]


def _backward(kind: int, rows: int, taps: range, vectors: int) -> list[str]:
    """Windows tile the input, so each element is written once and nothing is summed."""
    lines = ["share = load(at(pointer(dy), out), LANES)"]
    if kind == AVG:
        lines += ["share = divide(share, multiply_add(divisor, splat(T(STRIDE), LANES), zero))"]
    else:
        lines += ["best, chosen = filler, splat(np.int32(0), LANES)"]
        for r in range(rows):
            wide = "".join(f"load(at(xs, row{r} + first + {n * LANES}), LANES), " for n in taps)
            lines += [f"wide = {wide}"]
            for k in taps:
                here = f"splat(np.int32({r * len(taps) + k}), LANES)"
                lines += [
                    f"v = pick(wide, {k}, STRIDE); better = beats(v, best)",
                    f"best = where(better, v, best); chosen = where(better, {here}, chosen)",
                ]
    for r in range(rows):
        mine = "where(equal(chosen, splat(np.int32({}), LANES)), share, zero)"
        parts = "".join(
            f"{'share' if kind == AVG else mine.format(r * len(taps) + k)}, " for k in taps
        )
        lines += [f"interleave(at(pointer(result), row{r} + first), ({parts}))"]
    return lines


def _vectors(row: Axis) -> int:
    """How many vectors of a row one vector of windows reads."""
    return -(-((LANES - 1) * row.stride + row.span) // LANES)


def suits(axes: tuple[Axis, ...], planes: int, backward: bool) -> bool:
    *outer, row = axes
    if row.out < (2 if planes > 8 and not backward else 1) * LANES:
        return False
    loads = _vectors(row) * math.prod(axis.size for axis in outer)
    if any(axis.uneven for axis in axes) or _vectors(row) > 5 or loads > 27:
        return False
    tiles = all(a.size == a.stride == a.span and not a.before and a.reach <= 0 for a in axes)
    return tiles or not backward


def margin(row: Axis) -> int:
    """How far outside a row a kernel may read."""
    return row.before + max(row.reach, 0) + LANES


def room(axes: tuple[Axis, ...]) -> int:
    """The scratch that a kernel needs: divisors, a row of padding, and a copy of each row."""
    *outer, row = axes
    return row.out + (row.length + 2 * margin(row)) * (1 + math.prod(a.size for a in outer))


@functools.cache
def _kernel(
    kind: int, backward: bool, dtype: Any, sizes: Any, taps: range, stride: int, vectors: int
) -> Any:
    rows = math.prod(sizes)
    body = (_backward if backward else _forward)(kind, rows, taps, vectors)
    settings = f"KIND, BACKWARD, ROWS, STRIDE = {kind}, {backward}, {rows}, {stride}\n"
    settings += "FILL = LOWEST if KIND == MAX else T(0)\n"
    frame = _FRAME.format(
        rows=nested("\n".join(_rows(sizes, kind, backward)), 2), body=nested("\n".join(body), 3)
    )
    return compiled(constants(dtype) + settings + EXTENT + frame, dtype, LANES).run


def kernel(kind: int, backward: bool, dtype: np.dtype[Any], axes: tuple[Axis, ...]) -> Any:
    *outer, row = axes
    sizes = (1, 1, *(axis.size for axis in outer))[-2:]
    taps = range(0, row.span, row.dilation)
    return _kernel(kind, backward, dtype, sizes, taps, row.stride, _vectors(row))
