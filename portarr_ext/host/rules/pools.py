"""The pools and `top_k`, which choose among elements."""

import functools
import math
from typing import Any

import numpy as np

from portarr.dispatch.dtypes import working_dtype
from portarr.ops.pool_generic import lowest
from portarr.plugin import FLOATING, Window, host_dtype, wide_dtype
from portarr_ext.host.contract import offsets
from portarr_ext.host.kernels import pool, strips, top_k
from portarr_ext.host.kernels.nest import Loop
from portarr_ext.host.llvm.jit import cpu
from portarr_ext.host.runtime import threads
from portarr_ext.host.runtime.frames import Call, Kernel
from portarr_ext.host.target import HOST
from portarr_ext.lowering.axes import dense, merged
from portarr_ext.lowering.lower import Lowering
from portarr_ext.lowering.views import View

_MOST_TAPS = 27
"""That a kernel writes out."""
_IN_CACHE = 256
_MOST_TURNED = 1 << 22
"""The elements of the planes that a thread turns at a time."""


def _axes(window: Window, padded: bool, dtype: str) -> list[pool.Axis]:
    found, steps = [], dense([axis.length for axis in window.axes], ())
    for axis, step in zip(window.axes, steps, strict=True):
        first, held = (np.asarray(x, np.int64) for x in axis.extents())
        divisors = axis.divisors(padded).astype(dtype)
        found.append(pool.Axis(axis.out, first * step, held, divisors, axis.dilation * step))
    return found


def _bands(window: Window) -> int:
    """Into how many planes of their own a plane can be cut, so that they fit in the first cache."""
    first, pixels = window.axes[0], math.prod(axis.length for axis in window.axes)
    apart = first.span <= first.stride and first.length == first.out * first.stride
    if first.uneven or first.before or not apart:
        return 1
    counts = (n for n in range(1, min(first.out, 4096) + 1) if not first.out % n)
    return min(counts, key=lambda n: abs(math.log(pixels / n / _IN_CACHE)))


def _in_strips(window: Window, channels: int) -> bool:
    """Whether windows cover the input once, and a few side by side fill a vector."""
    once = all(
        x.size == x.stride == x.span and x.length == x.out * x.size and not (x.before or x.uneven)
        for x in window.axes
    )
    small = max(window.size[-1], channels) <= 4 and math.prod(window.size) <= _MOST_TAPS
    return once and small and window.out[-1] * channels >= 8


def _strips(maximum: bool, arrays: Any, window: Window, images: int, channels: int) -> Call:
    (x, y, dx), (*slow, fast) = arrays, window.axes
    lanes = cpu().lanes(wide_dtype(y.dtype))
    form = strips.Form(maximum, fast.size, channels, min(lanes, 1 << fast.out.bit_length() - 1))
    image, *steps, _, _ = dense([images, *(axis.length for axis in window.axes), channels], ())
    factors = [(axis.out, axis.size * step) for axis, step in zip(slow, steps, strict=True)]
    rows = [Loop(size, [step]) for size, step in merged([(images, image), *factors]) or [(1, 0)]]
    lines = offsets(
        tuple([(axis.size, step) for axis, step in zip(slow, steps, strict=True)])
    ).tolist()
    grid = math.prod(row.size for row in rows), -(-fast.out // form.windows)
    cycles = math.prod(grid) * math.prod(window.size) * channels * 4
    parts = 4 * threads.worth(cycles)
    task = -(-grid[0] // parts), -(-grid[1] // -(-parts // grid[0]))
    return Call(
        strips.strips, strips.Frame(form, x, y, dx, rows, lines, fast.out), grid, task, cycles
    )


def _pool(
    maximum: bool, lowering: Lowering, dy: View | None, x: View, window: Window, padded: bool = True
) -> View:
    """A maximum or average pool of `x`, or its gradient if `dy` is given."""
    rank, lead = len(x.axes), x if maximum or dy is None else dy
    batch, channels = x.shape[0], x.shape[window.channel_axis]
    last = channels > 1 and abs(lowering.order(lead)[window.channel_axis]) == 1
    order = list(range(rank))
    order.insert(rank - 1 if last else 1, order.pop(window.channel_axis))
    like = [rank - order.index(i) for i in range(rank)]

    shape, held = x.shape if dy else window.result_shape(x.shape), wide_dtype(x.dtype)
    reads = [lowering.packed(x, like) if maximum or dy is None else None]
    reads += [lowering.packed(lowering.astype(dy, x.dtype), like) if dy else None]
    if x.dtype in FLOATING and _in_strips(window, beside := channels if last else 1):
        made = View.new(x.dtype, shape, like)
        arrays = (reads[0], reads[1], made) if dy else (reads[0], made, None)
        call = _strips(maximum, arrays, window, batch * channels // beside, beside)
        lowering.add(Kernel([view for view in reads if view], [made], call))
        return made
    if not last and (apart := _bands(window)) > 1:
        first = window.axes[0]
        first = first._replace(length=first.length // apart, out=first.out // apart)
        channels, window = channels * apart, window._replace(axes=(first, *window.axes[1:]))
    pixels, windows = math.prod(axis.length for axis in window.axes), math.prod(window.out)
    width = cpu().lanes(held)
    planes = not last and 2 * batch * channels > width and pixels * width <= _MOST_TURNED
    if not last:
        batch, channels = (1, batch * channels) if planes else (batch * channels, 1)
    width = min(width, 1 << (channels - 1).bit_length())
    taps = math.prod(window.size)
    unrolled = window.size if taps <= _MOST_TAPS and not window.uneven else None
    empty, long = lowest(x.dtype) if maximum else 0, window.large and not maximum
    form = pool.Form(maximum, empty, width, channels % width != 0, planes, unrolled, long)

    made = View.new(held if dy and not planes else x.dtype, shape, like)
    cycles = batch * -(-channels // width) * (windows * (taps + 8) + 2 * pixels) * (2 if dy else 1)
    parts = 4 * threads.worth(cycles)
    bands = 1 if dy or planes else min(window.out[0], -(-parts // batch))
    across = -(-parts // (batch * bands))
    task = -(-batch * bands // parts), -(-channels // across // max(width, 16)) * max(width, 16)
    y, dx = (reads[1], made) if dy else (made, None)
    axes = _axes(window, padded, working_dtype(held))
    frame = pool.Frame(form, reads[0], y, dx, axes, channels, pixels, windows, bands)
    scratch = planes * (2 * pixels + windows) * width * host_dtype(held).itemsize
    call = Call(pool.pool, frame, (batch * bands, channels), task, cycles, scratch)
    lowering.add(Kernel([view for view in reads if view], [made], call))
    return lowering.astype(made, x.dtype)


def _forward(
    maximum: bool, lowering: Lowering, x: View, window: Window, padded: bool = True
) -> View:
    return _pool(maximum, lowering, None, x, window, padded)


for _prefix in ("", "adaptive_"):
    for _kind in ("max", "avg"):
        HOST.rules.add(f"{_prefix}{_kind}_pool")(functools.partial(_forward, _kind == "max"))
        HOST.rules.add(f"{_prefix}{_kind}_pool_grad")(functools.partial(_pool, _kind == "max"))


@HOST.rules.add("top_k", lambda x, k: k > 0 and x.dtype in FLOATING)
def _top_k(lowering: Lowering, x: View, k: int) -> View:
    x, y = lowering.packed(x), View.new("int64", (*x.shape[:-1], k))
    rows, length = x.size // x.shape[-1], x.shape[-1]
    cycles = rows * (length / 4 + 30 * k * math.log(length + 1))
    task = -(-rows // (4 * threads.worth(cycles))), 1
    frame = top_k.Frame(x, y, length, k)
    lowering.add(Kernel([x], [y], Call(top_k.top_k, frame, (rows, 1), task, cycles, 8 * k)))
    return y
