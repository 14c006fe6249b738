"""The source of the pooling kernels.

A vector's lanes are channels, so one set of loops serves every window, rank and padding. With
channels first, a band of `LANES` planes is transposed into a tile that stays in cache, and back.
"""

import functools
import textwrap
from typing import Any

import numpy as np

from portarr.ops.pool_generic import lowest
from portarr_ext.host.simd_source import compiled

_FRAME = """
@kernel
def extent(axis, o, count_include_pad):
    # Axis.extents and Axis.divisors for one window; their tables would outweigh a long signal.
    length, out, size, stride, dilation, before, after, uneven = axis
    if uneven:
        first, stop = o * length // out, ((o + 1) * length + out - 1) // out
        return first, stop, stop - first
    first = o * stride - before
    stop = first + (size - 1) * dilation + 1
    if first >= 0 and stop <= length:
        return first, stop, size
    inside = first if first >= 0 else first % dilation if dilation > 1 else 0
    end = min(stop, length)
    counted = min(stop, length + after) - first if count_include_pad else end - inside
    return inside, end, max(1, (counted + dilation - 1) // dilation if dilation > 1 else counted)


@kernel
def transpose(tile, planes, offsets, low, high, inward):
    if high - low < 4:
        for p in range(low, high):
            for lane in range(LANES):
                if inward:
                    tile[p * LANES + lane] = planes[offsets[lane] + p]
                else:
                    planes[offsets[lane] + p] = tile[p * LANES + lane]
        return
    for p in range(low, high, 4):
        q = min(p, high - 4)
        if inward:
            gather4(at(tile, q * LANES), at(planes, q), offsets, LANES)
        else:
            scatter4(at(tile, q * LANES), at(planes, q), offsets, LANES)


@kernel
def run(x, y, dx, tiles, lanes, plan, start, stop):
    g = pointer(plan)
    a0 = g[0], g[1], g[2], g[3], g[4], g[5], g[6], g[7]
    a1 = g[8], g[9], g[10], g[11], g[12], g[13], g[14], g[15]
    a2 = g[16], g[17], g[18], g[19], g[20], g[21], g[22], g[23]
    last, channels, count_include_pad, bands, room = g[24], g[25], g[26], g[27], g[28]
    height, width, d0, d1, d2 = g[8], g[16], g[4], g[12], g[20]
    inputs, outputs = g[0] * height * width, g[1] * g[9] * g[17]
    step = channels if last else LANES
    in_offsets, out_offsets = pointer(lanes), at(pointer(lanes), LANES)
    zero = splat(T(0), LANES)
    for task in range(start, stop):
        unit, b = task // bands, at(g, 29 + 12 * (task % bands))
        own_low, own_high = b[10], b[11]
        if last:
            xs = at(pointer(x), unit * inputs * step)
            ys = at(pointer(y), unit * outputs * step)
            dxs = at(pointer(dx), unit * inputs * step)
        else:
            for lane in range(LANES):
                plane = min(unit * LANES + lane, channels - 1)  # spare lanes repeat the last
                in_offsets[lane], out_offsets[lane] = plane * inputs, plane * outputs
            tile = aligned(pointer(tiles))
            xs = at(tile, -b[6] * LANES)
            ys = at(tile, (room - b[8]) * LANES)
            dxs = at(tile, (room + b[9] - b[8] - own_low) * LANES)
            if {reads_x}:
                transpose(xs, pointer(x), in_offsets, b[6], b[7], True)
            if {backward}:
                transpose(ys, pointer(y), out_offsets, b[8], b[9], True)
        if {backward}:
            zeros = at(dxs, own_low * step)
            for i in range((own_high - own_low) * step):
                zeros[i] = T(0)
        for o0 in range(b[0], b[1]):
            f0, e0, n0 = extent(a0, o0, count_include_pad)
            for o1 in range(b[2], b[3]):
                f1, e1, n1 = extent(a1, o1, count_include_pad)
                row_out = (o0 * a1[1] + o1) * a2[1]
                for o2 in range(b[4], b[5]):
                    f2, e2, n2 = extent(a2, o2, count_include_pad)
                    done = 0
                    while done < step:
                        c = min(done, step - LANES)  # the last vector overlaps the one before
                        out = at(ys, (row_out + o2) * step + c)
{body}
                        done += LANES
        if not last:
            if {backward}:
                transpose(dxs, pointer(dx), in_offsets, own_low, own_high, False)
            else:
                transpose(ys, pointer(y), out_offsets, b[8], b[9], False)
"""

# `while` rather than `range`, which would divide to count its turns.
_TAPS = """\
i0 = f0
while i0 < e0:
    i1 = f1
    while i1 < e1:
        row = (i0 * height + i1) * width
        p, end = row + f2, row + e2
        {row_begins}
        while p < end:
            {tap}
            p += d2
        {row_ends}
        i1 += d1
    i0 += d0
"""


def _taps(tap: str, row_begins: str = "", row_ends: str = "") -> str:
    tap = textwrap.indent(tap, " " * 12).lstrip()
    return _TAPS.format(tap=tap, row_begins=row_begins, row_ends=row_ends)


def _sending(share: str) -> str:
    # Windows at a band's edge are visited by both bands; each writes only the elements it owns.
    return _taps(
        "if own_low <= p < own_high:\n"
        "    target = at(dxs, p * step + c)\n"
        f"    store(target, add(load(target, LANES), {share}))"
    )


_READ = "v = load(at(xs, p * step + c), LANES)\n"
_BEST = "best = splat(LOWEST, LANES)\n"
_DY = "dy = load(out, LANES)\nif c < done:\n    dy = clear(dy, done - c)\n"
_DIVISOR = "splat(T(n0 * n1 * n2), LANES)"
_HERE = "splat(np.int32(p), LANES)"

_BODIES = {
    "max": _BEST + _taps(_READ + "best = where(beats(v, best), v, best)") + "store(out, best)",
    # Summed row by row, so that a large window keeps its precision.
    "avg": "total = zero\n"
    + _taps(_READ + "part = add(part, v)", "part = zero", "total = add(total, part)")
    + f"store(out, divide(total, {_DIVISOR}))",
    "max_grad": _BEST
    + "chosen = splat(np.int32((f0 * height + f1) * width + f2), LANES)\n"
    + _taps(
        _READ + "better = beats(v, best)\n"
        f"best, chosen = where(better, v, best), where(better, {_HERE}, chosen)"
    )
    + _DY
    + _sending(f"where(equal(chosen, {_HERE}), dy, zero)"),
    "avg_grad": _DY + f"dy = divide(dy, {_DIVISOR})\n" + _sending("dy"),
}


@functools.cache
def kernel(kind: str, dtype: np.dtype[Any], lanes: int) -> Any:
    """`run(x, y, dx, tiles, lanes, plan, start, stop)`; a gradient reads `dy` from `y`."""
    source = _FRAME.format(
        body=textwrap.indent(_BODIES[kind], " " * 24),
        reads_x=kind != "avg_grad",
        backward=kind.endswith("grad"),
    )
    least = "-np.inf" if dtype.kind == "f" else lowest(dtype.name)
    return compiled(f"LOWEST = T({least})\n{source}", dtype, lanes)
