"""Pools and their gradients on NumPy views of host memory."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from portarr.plugin import HALF, Array, Axis, Host, Window
from portarr_ext import pools
from portarr_ext.host import threads
from portarr_ext.host.pool import by_channels, by_rows
from portarr_ext.host.pool.by_channels import AVG, MAX
from portarr_ext.host.simd_source import batches, read_only, scratch
from portarr_ext.host.views import Views, packed

_BAND = 1 << 15  # elements of x in a band, unless its windows need more
_GRAIN = 1 << 17  # reads that are worth waking a thread for
_SMALL = 1 << 16  # elements below which a kernel that fits better is not worth compiling

Shape = tuple[int, ...]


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


def _three_axes(axes: tuple[Axis, ...]) -> list[int]:
    return [*Axis(1, 1, 1) * (3 - len(axes)), *(n for axis in axes for n in axis)]


@functools.lru_cache(256)
def _plan(window: Window, batch: int, channels: int, padded: bool, backward: bool) -> _Plan:
    """The kernel's table: three axes, five numbers, then twelve for each band of the first axis."""
    axes, last = window
    small = batch * channels * math.prod(axis.length for axis in axes) < _SMALL
    if not last:
        channels *= batch
    lanes = 16 if (channels >= 16 if last else small or channels > 8) else 4
    if last and channels < 4:
        lanes = channels
    elif last and not (small or backward or channels % 32):
        lanes = 32  # half the turns of the loops over taps; a gradient would run out of registers
    units, step = (batch, channels) if last else (-(-channels // lanes), lanes)
    lead, *inner = axes
    ins, outs = math.prod(a.length for a in inner), math.prod(a.out for a in inner)
    overlap = max(lead.span - lead.stride, lead.before, 0)
    wanted = max(_BAND // (ins * step), 4 * overlap, 1)
    count = max(1, min(lead.out, lead.length // wanted))
    low, high, first, stop, own_low, own_high = _bands(lead, count, backward)
    units_before = [0, 1] * (3 - len(axes))
    box: list[Any] = [*units_before, low, high, *[bound for a in inner for bound in (0, a.out)]]
    ranges = [first * ins, stop * ins, low * outs, high * outs, own_low * ins, own_high * ins]
    room = int((stop - first).max()) * ins
    tile = room + int((high - low).max()) * outs + backward * int((own_high - own_low).max()) * ins
    head = [*_three_axes(axes), padded, last, channels, count, room]
    table = np.concatenate([head, np.stack(np.broadcast_arrays(*box, *ranges), 1).ravel()])
    reads = step * max(lead.length * ins, math.prod(a.out * a.size for a in axes)) // count
    grain = max(1, _GRAIN // reads)
    return _Plan(table.astype(np.int64), lanes, 0 if last else tile * lanes, units * count, grain)


def _by_channels(kind: int, arrays: Any, shape: Shape, window: Window, settings: Any) -> None:
    dtype = arrays[0].dtype
    plan = _plan(window, shape[0], shape[window.channel_axis], *settings)
    run = by_channels.kernel(kind, settings[1], dtype, plan.lanes)

    def work(start: int, stop: int) -> None:
        offsets = np.empty(2 * plan.lanes, np.int64)
        run(*arrays, scratch(plan.tile, dtype), offsets, plan.table, start, stop)

    threads.split(work, plan.tasks, plan.grain)


def _by_rows(kind: int, arrays: Any, shape: Shape, window: Window, settings: Any) -> None:
    dtype, row, (padded, backward) = arrays[0].dtype, window.axes[-1], settings
    run = by_rows.kernel(kind, backward, dtype, window.axes)
    table = np.array([*_three_axes(window.axes), padded, by_rows.margin(row)], np.int64)
    room = 0 if backward else by_rows.room(window.axes)
    if backward and any(axis.reach for axis in window.axes):
        arrays[2].fill(0)

    def work(start: int, stop: int) -> None:
        run(*arrays, scratch(room, dtype), table, start, stop)

    rows = math.prod((*shape[:2], *window.out[:-1]))
    threads.split(work, rows, max(1, 2 * _GRAIN // (row.out * math.prod(window.size))))


def _pool(kind: int, dy: Host | None, x: Host, window: Window, padded: bool = True) -> Host:
    native = x.dtype.newbyteorder("=")
    result_shape = window.result_shape(x.shape) if dy is None else x.shape
    if not x.size:
        return np.empty(result_shape, native)
    if x.dtype.kind == "b":
        return _pool(kind, dy, x.view(np.uint8), window).view(np.bool_)
    last = window.channels_last
    other = (0, x.ndim - 1, *range(1, x.ndim - 1)) if last else (0, *range(2, x.ndim), 1)
    narrow = x.shape[window.channel_axis] < (16 if x.size < _SMALL else 4)  # for a vector
    stored_otherwise = not x.flags.c_contiguous and x.transpose(other).flags.c_contiguous
    swap = stored_otherwise
    if narrow:  # to channels first, where that copies little or nothing
        swap = last and (stored_otherwise or x.size < _SMALL or x.shape[-1] == 1)
    if swap:
        moved = None if dy is None else dy.transpose(other)
        result = _pool(kind, moved, x.transpose(other), Window(window.axes, not last), padded)
        result = result.transpose(np.argsort(other))
        return packed(result) if narrow else result
    result = np.empty(result_shape, native)
    dtype = np.dtype(np.float32) if native.itemsize == 2 and native.name in HALF else native
    backward = dy is not None
    along_rows = (
        not last and x.size >= _SMALL and by_rows.suits(window.axes, len(x) * x.shape[1], backward)
    )
    launch = _by_rows if along_rows else _by_channels
    given = (x,) if dy is None else (dy,) if kind == AVG else (x, dy)
    tidy = dtype == native and all(a.dtype == dtype and a.flags.c_contiguous for a in given)
    for part in [slice(None)] if tidy else batches(x, result):
        out = result[part] if dtype == native else np.empty(result[part].shape, dtype)
        read = [read_only(packed(a[part], dtype)) for a in given]
        launch(kind, (read[0], read[-1], out.reshape(-1)), out.shape, window, (padded, backward))
        if dtype != native:
            result[part] = out
    return result


def max_pool(x: Host, window: Window) -> Host:
    return _pool(MAX, None, x, window)


def max_pool_grad(dy: Host, x: Host, window: Window) -> Host:
    return _pool(MAX, dy, x, window)


def avg_pool(x: Host, window: Window, count_include_pad: bool = True) -> Host:
    return _pool(AVG, None, x, window, count_include_pad)


def avg_pool_grad(dy: Host, x: Host, window: Window, count_include_pad: bool = True) -> Host:
    return _pool(AVG, dy, x, window, count_include_pad)


def _too_long(x: Array, window: Window) -> str | None:
    if math.prod([axis.length for axis in window.axes]) >= 1 << 31:
        return "kernels number a channel's elements in 32 bits"
    return None


def register(views: Views) -> None:
    """Make these kernels routes of the backend that `views` reads."""
    for entry in pools.routes(max_pool, avg_pool, max_pool_grad, avg_pool_grad, _too_long):
        views.route(*entry)
