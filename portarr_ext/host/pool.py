"""Pools and their gradients on NumPy views of host memory."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

import portarr as pa
from portarr.ops.pool_generic import power_pool, power_pool_grad
from portarr.plugin import HALF, Axis, Host, Window
from portarr_ext.host import threads
from portarr_ext.host.pool_source import kernel
from portarr_ext.host.simd_source import batches, read_only, scratch
from portarr_ext.host.views import Views, packed

_BAND = 1 << 15  # elements of x in a band, unless its windows need more
_GRAIN = 1 << 17  # reads that are worth waking a thread for


class _Plan(NamedTuple):
    table: Host
    lanes: int
    tile: int
    tasks: int
    grain: int


def _bands(axis: Axis, count: int, backward: bool) -> tuple[Host, ...]:
    """For each band along an axis: its windows, the elements they read, and those it owns."""
    edges = np.arange(count + 1) * axis.out // count
    own = edges * axis.length // axis.out
    low, high = edges[:-1], edges[1:]
    if axis.uneven:
        if backward:
            low, high = own[:-1] * axis.out // axis.length, -(-own[1:] * axis.out // axis.length)
        read = low * axis.length // axis.out, -(-high * axis.length // axis.out)
    else:
        if backward:
            low = ((own[:-1] + axis.before - axis.span) // axis.stride + 1).clip(0, axis.out)
            high = ((own[1:] - 1 + axis.before) // axis.stride + 1).clip(low, axis.out)
        read = low * axis.stride - axis.before, (high - 1) * axis.stride - axis.before + axis.span
    first = read[0].clip(0, axis.length)
    return low, high, first, read[1].clip(first, axis.length), own[:-1], own[1:]


@functools.lru_cache(256)
def _plan(
    axes: tuple[Axis, ...], last: bool, batch: int, channels: int, backward: bool, padded: bool
) -> _Plan:
    """The kernel's table: three axes, five numbers, then twelve for each band of the first axis."""
    if not last:
        channels *= batch
    lanes = 16 if channels >= (16 if last else 9) else 4
    units, step = (batch, channels) if last else (-(-channels // lanes), lanes)
    lead, *inner = axes
    ins, outs = math.prod(a.length for a in inner), math.prod(a.out for a in inner)
    overlap = max(lead.span - lead.stride, lead.before, 0)
    wanted = max(_BAND // (ins * step), 4 * overlap, 1)
    count = max(1, min(lead.out, lead.length // wanted))
    low, high, first, stop, own_low, own_high = _bands(lead, count, backward)
    units_before = [0, 1] * (3 - len(axes))
    box = [*units_before, low, high, *[bound for a in inner for bound in (0, a.out)]]
    ranges = [first * ins, stop * ins, low * outs, high * outs, own_low * ins, own_high * ins]
    room = int((stop - first).max()) * ins
    tile = room + int((high - low).max()) * outs + backward * int((own_high - own_low).max()) * ins
    head = [*Axis(1, 1, 1) * (3 - len(axes)), *(n for a in axes for n in a)]
    head += [last, channels, padded, count, room]
    table = np.concatenate([head, np.stack(np.broadcast_arrays(*box, *ranges), 1).ravel()])
    reads = step * max(lead.length * ins, math.prod(a.out * a.size for a in axes)) // count
    grain = max(1, _GRAIN // reads)
    return _Plan(table.astype(np.int64), lanes, 0 if last else tile * lanes, units * count, grain)


def _launch(
    kind: str, x: Host, y: Host, result: Host, axes: tuple[Axis, ...], last: bool, padded: bool
) -> None:
    backward = y is not result
    plan = _plan(axes, last, len(x), x.shape[-1 if last else 1], backward, padded)
    run = kernel(kind, x.dtype, plan.lanes)
    flat = result.reshape(-1)
    arrays = read_only(x), read_only(y) if backward else flat, flat

    def work(start: int, stop: int) -> None:
        offsets = np.empty(2 * plan.lanes, np.int64)
        run(*arrays, scratch(plan.tile, x.dtype), offsets, plan.table, start, stop)

    threads.split(work, plan.tasks, plan.grain)


def _pool(kind: str, dy: Host | None, x: Host, window: Window, padded: bool = True) -> Host:
    native = x.dtype.newbyteorder("=")
    result_shape = window.result_shape(x.shape) if dy is None else x.shape
    if not x.size:
        return np.empty(result_shape, native)
    if x.dtype.kind == "b":
        return _pool(kind, dy, x.view(np.uint8), window).view(np.bool_)
    last = window.channels_last
    other = (0, x.ndim - 1, *range(1, x.ndim - 1)) if last else (0, *range(2, x.ndim), 1)
    narrow = x.shape[window.channel_axis] < 4  # too few channels to fill a vector
    stored_otherwise = not x.flags.c_contiguous and x.transpose(other).flags.c_contiguous
    if (last and narrow) or (stored_otherwise and not narrow):
        moved = None if dy is None else dy.transpose(other)
        result = _pool(kind, moved, x.transpose(other), Window(window.axes, not last), padded)
        result = result.transpose(np.argsort(other))
        return packed(result) if narrow else result
    result = np.empty(result_shape, native)
    dtype = np.dtype(np.float32) if native.itemsize == 2 and native.name in HALF else native
    given = (x,) if dy is None else (dy,) if kind == "avg_grad" else (x, dy)
    tidy = dtype == native and all(a.dtype == dtype and a.flags.c_contiguous for a in given)
    for part in [slice(None)] if tidy else batches(x, result):
        out = result[part] if dtype == native else np.empty(result[part].shape, dtype)
        xs = out if kind == "avg_grad" else packed(x[part], dtype)
        ys = out if dy is None else packed(dy[part], dtype)
        _launch(kind, xs, ys, out, window.axes, last, padded)
        if dtype != native:
            result[part] = out
    return result


def max_pool(x: Host, window: Window) -> Host:
    return _pool("max", None, x, window)


def max_pool_grad(dy: Host, x: Host, window: Window) -> Host:
    return _pool("max_grad", dy, x, window)


def avg_pool(x: Host, window: Window, count_include_pad: bool = True) -> Host:
    return _pool("avg", None, x, window, count_include_pad)


def avg_pool_grad(dy: Host, x: Host, window: Window, count_include_pad: bool = True) -> Host:
    return _pool("avg_grad", dy, x, window, count_include_pad)


def lp_pool(x: Host, window: Window, p: float) -> Host:
    return power_pool(avg_pool, max_pool, x, window, p)


def lp_pool_grad(dy: Host, x: Host, window: Window, p: float) -> Host:
    return power_pool_grad(avg_pool, avg_pool_grad, max_pool_grad, dy, x, window, p)


def _too_long(dy: Any, x: Any, window: Window, *_: Any) -> str | None:
    if math.prod(axis.length for axis in window.axes) >= 1 << 31:
        return "the kernel numbers a channel's elements in 32 bits"
    return None


def register(views: Views) -> None:
    """Make these kernels routes of the backend that `views` reads."""
    views.route(pa.max_pool, max_pool)
    views.route(pa.avg_pool, avg_pool)
    views.route(pa.lp_pool, lp_pool)
    views.route(pa.adaptive_max_pool, max_pool)
    views.route(pa.adaptive_avg_pool, avg_pool)
    views.route(pa.max_pool_grad, max_pool_grad, _too_long)
    views.route(pa.avg_pool_grad, avg_pool_grad)
    views.route(pa.lp_pool_grad, lp_pool_grad, _too_long)
    views.route(pa.adaptive_max_pool_grad, max_pool_grad, _too_long)
    views.route(pa.adaptive_avg_pool_grad, avg_pool_grad)
