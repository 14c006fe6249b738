"""The source of the pooling kernel whose lanes are channels. It serves every geometry.

With channels first, a band of `LANES` planes is transposed into a tile that stays in cache.
"""

import functools
import textwrap
from typing import Any

import numpy as np

from portarr.ops.pool_generic import lowest
from portarr_ext.host.simd_source import compiled

MAX, AVG = 0, 1

EXTENT = """
@helper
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
"""

_TRANSPOSE = """
@helper
def transpose(tile, planes, offsets, low, high, inward):
    p = low
    while p < high:
        if high - low >= 4:
            p = min(p, high - 4)
            if inward:
                gather4(at(tile, p * LANES), at(planes, p), offsets, LANES)
            else:
                scatter4(at(tile, p * LANES), at(planes, p), offsets, LANES)
            p += 4
        else:
            if inward:
                gather(at(tile, p * LANES), at(planes, p), offsets, LANES)
            else:
                scatter(at(tile, p * LANES), at(planes, p), offsets, LANES)
            p += 1
"""

# Vectors of two or three lanes are used only with channels last.
_NO_TRANSPOSE = """
@helper
def transpose(tile, planes, offsets, low, high, inward):
    pass
"""

_RUN = """
@kernel
def {name}(x, dy, result, tiles, lanes, plan, start, stop):
    g = pointer(plan)
    a0 = g[0], g[1], g[2], g[3], g[4], g[5], g[6], g[7]
    a1 = g[8], g[9], g[10], g[11], g[12], g[13], g[14], g[15]
    a2 = g[16], g[17], g[18], g[19], g[20], g[21], g[22], g[23]
    count_include_pad, last, channels, bands, room = g[24], g[25], g[26], g[27], g[28]
    height, width, d0, d1, d2 = g[8], g[16], g[4], g[12], g[20]
    inputs, outputs = g[0] * height * width, g[1] * g[9] * g[17]
    step, zero = channels if last else LANES, splat(T(0), LANES)
    in_offsets, out_offsets = pointer(lanes), at(pointer(lanes), LANES)
    for task in range(start, stop):
        unit, b = task // bands, at(g, 29 + 12 * (task % bands))
        own_low, own_high = b[10], b[11]
        if last:
            xs, ys = at(pointer(x), unit * inputs * step), at(pointer({y}), unit * outputs * step)
            dxs = at(pointer(result), unit * inputs * step)
        else:
            for lane in range(LANES):
                plane = min(unit * LANES + lane, channels - 1)  # spare lanes repeat the last
                in_offsets[lane], out_offsets[lane] = plane * inputs, plane * outputs
            tile = aligned(pointer(tiles))
            xs, ys = at(tile, -b[6] * LANES), at(tile, (room - b[8]) * LANES)
            dxs = at(tile, (room + b[9] - b[8] - own_low) * LANES)
{enter}
        o0 = b[0]
        while o0 < b[1]:
            f0, e0, n0 = extent(a0, o0, count_include_pad)
            o1 = b[2]
            while o1 < b[3]:
                f1, e1, n1 = extent(a1, o1, count_include_pad)
                row_out, o2 = (o0 * a1[1] + o1) * a2[1], b[4]
                while o2 < b[5]:
                    f2, e2, n2 = extent(a2, o2, count_include_pad)
                    done = 0
                    while done < step:
                        c = min(done, step - LANES)  # the last vector overlaps the one before
                        out = at(ys, (row_out + o2) * step + c)
{body}
                        done += LANES
                    o2 += 1
                o1 += 1
            o0 += 1
        if not last:
            {leave}
"""
_X_IN = "    transpose(xs, pointer(x), in_offsets, b[6], b[7], np.bool_(True))\n"
_DY_IN = """\
    transpose(ys, pointer(dy), out_offsets, b[8], b[9], np.bool_(True))
for i in range(own_low * step, own_high * step):
    at(dxs, i)[0] = T(0)
"""
_Y_OUT = "transpose(ys, pointer(result), out_offsets, b[8], b[9], np.bool_(False))"
_DX_OUT = "transpose(dxs, pointer(result), in_offsets, own_low, own_high, np.bool_(False))"

# `while` rather than `range`, which would divide to count its turns.
_ROWS = """\
i0 = f0
while i0 < e0:
    i1 = f1
    while i1 < e1:
        row = (i0 * height + i1) * width
{body}
        i1 += d1
    i0 += d0
"""


def nested(source: str, depth: int) -> str:
    return textwrap.indent(source.rstrip(), "    " * depth)


def _taps(tap: str, before: str = "", after: str = "") -> str:
    loop = f"p, end = row + f2, row + e2\nwhile p < end:\n{nested(tap, 1)}\n    p += d2"
    return _ROWS.format(body=nested(f"{before}\n{loop}\n{after}", 2))


def _sending(share: str) -> str:
    # Windows at a band's edge are visited by both bands; each writes only the elements it owns.
    return _taps(
        "if own_low <= p < own_high:\n"
        "    target = at(dxs, p * step + c)\n"
        f"    store(target, add(load(target, LANES), {share}))"
    )


_READ = "v = load(at(xs, p * step + c), LANES)\n"
_BEST = "best = splat(LOWEST, LANES)\n"
_DY = "share = load(out, LANES)\nif c < done:\n"
_DY += "    share = where(within(done - c, LANES, LANES), share, zero)\n"
_DIVISOR = "splat(T(n0 * n1 * n2), LANES)"
_HERE = "splat(np.int32(p), LANES)"

_BODIES = {
    (MAX, False): _BEST
    + _taps(_READ + "best = where(beats(v, best), v, best)")
    + "store(out, best)",
    # Summed row by row, so that a large window keeps its precision.
    (AVG, False): "total = zero\n"
    + _taps(_READ + "part = add(part, v)", "part = zero", "total = add(total, part)")
    + f"store(out, divide(total, {_DIVISOR}))",
    (MAX, True): _BEST
    + "chosen = splat(np.int32((f0 * height + f1) * width + f2), LANES)\n"
    + _taps(
        _READ + "better = beats(v, best)\n"
        f"best, chosen = where(better, v, best), where(better, {_HERE}, chosen)"
    )
    + _DY
    + _sending(f"where(equal(chosen, {_HERE}), share, zero)"),
    (AVG, True): _DY + f"share = divide(share, {_DIVISOR})\n" + _sending("share"),
}


def constants(dtype: np.dtype[Any]) -> str:
    least = "-np.inf" if dtype.kind == "f" else lowest(dtype.name)
    return f"MAX, AVG, LOWEST = {MAX}, {AVG}, T({least})\n"


@functools.cache
def kernel(kind: int, backward: bool, dtype: np.dtype[Any], lanes: int) -> Any:
    """One module holds all four, so that they share its helpers; each compiles when called."""
    source = constants(dtype) + EXTENT + (_NO_TRANSPOSE if lanes < 4 else _TRANSPOSE)
    for (pool, gradient), body in _BODIES.items():
        source += _RUN.format(
            name=f"run_{pool}_{gradient}",
            y="dy" if gradient else "result",
            enter=nested(_X_IN * (pool == MAX or not gradient) + _DY_IN * gradient, 2),
            body=nested(body, 6),
            leave=_DX_OUT if gradient else _Y_OUT,
        )
    return getattr(compiled(source, dtype, lanes), f"run_{kind}_{backward}")
