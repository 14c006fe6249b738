"""`conv` and its gradients on NumPy arrays, each as strided products."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from portarr.ops.conv_generic import conv_dtype
from portarr.plugin import HALF, Axis, Host, Window, host_dtype
from portarr_ext.host import threads
from portarr_ext.host.contract import Loop, Product, contract, plan
from portarr_ext.host.simd_source import batches
from portarr_ext.host.tile import lanes_of
from portarr_ext.host.views import packed

Shape = tuple[int, ...]
Margins = tuple[tuple[int, int], ...]


class _Layout(NamedTuple):
    """A packed array's shape, and its steps in elements."""

    shape: Shape
    batch: int
    channel: int
    space: Shape


class _Padding(NamedTuple):
    """The copy of an array that products read, zeros around it and perhaps transposed."""

    layout: _Layout
    inside: tuple[slice, ...]
    order: Shape


def _layout(batch: int, channels: int, space: Sequence[int], last: bool) -> _Layout:
    shape = (batch, *space, channels) if last else (batch, channels, *space)
    steps = tuple(math.prod(shape[i + 1 :]) for i in range(len(shape)))
    return _Layout(shape, steps[0], *((1, steps[1:-1]) if last else (steps[1], steps[2:])))


def _padding(shape: Shape, last: bool, margins: Margins, lanes: int) -> _Padding:
    """With `lanes`, the copy has its channels last and fills whole vectors of them."""
    order = tuple(range(len(shape)))
    if lanes and not last:
        order, last = (0, *order[2:], 1), True
    batch, *rest = (shape[i] for i in order)
    channels = rest.pop(-1 if last else 0)
    space = [n + before + after for n, (before, after) in zip(rest, margins, strict=True)]
    inside = [slice(before, before + n) for n, (before, _) in zip(rest, margins, strict=True)]
    inside.insert(len(inside) if last else 0, slice(channels))
    layout = _layout(batch, channels + (-channels % lanes if lanes else 0), space, last)
    return _Padding(layout, tuple(inside), order)


def _padded(x: Host, padding: _Padding, dtype: np.dtype[Any]) -> Host:
    x = x.transpose(padding.order)
    if x.shape == padding.layout.shape:
        return packed(x, dtype)
    copy = np.empty(padding.layout.shape, dtype)
    inside = copy[(slice(None), *padding.inside)]
    if x.dtype == dtype and x.strides[-1] == x.itemsize and x.shape[-1] <= 32:
        row = np.dtype((np.void, x.shape[-1] * x.itemsize))  # NumPy is slow over short rows
        x, inside = x.view(row), inside.view(row)

    def work(start: int, stop: int) -> None:
        copy[start:stop] = 0
        inside[start:stop] = x[start:stop]

    threads.split(work, len(x), 1 + (1 << 17) // padding.layout.batch)
    return copy


def _loops(*columns: Sequence[int]) -> list[Loop]:
    return list(zip(*columns, strict=True))


def _times(a: Sequence[int], b: Sequence[int]) -> list[int]:
    return [i * j for i, j in zip(a, b, strict=True)]


def _with_channels(channels: Loop, taps: list[Loop]) -> list[Loop]:
    """The nest whose inner loops take the shorter steps in its first array."""
    return [*taps, channels] if channels[1] == 1 else [channels, *taps]


def _lanes(w: Shape, groups: int, dtype: np.dtype[Any]) -> int:
    """A depthwise filter has one column in each group, so its lanes are the groups instead."""
    return lanes_of(dtype) if groups > 2 and w[:2] == (groups, 1) else 0


def _grouped(
    dtype: np.dtype[Any],
    lanes: int,
    rows: list[Loop],
    columns: Loop,
    depth: list[Loop],
    groups: tuple[int, int, int, int],
    starts: tuple[int, int, int] = (0, 0, 0),
) -> Product:
    if lanes:
        columns, groups = (groups[0], groups[2], groups[3]), (1, 0, 0, 0)
    return plan(dtype, rows, columns, depth, groups, starts, bool(lanes))


@functools.lru_cache(256)
def _over_x(
    x: Shape, w: Shape, window: Window, groups: int, dtype: np.dtype[Any]
) -> tuple[_Padding, Product, Product]:
    """How to pad `x`, and the products that then give the result and `dw`."""
    lanes, outs = _lanes(w, groups, dtype), w[0] // groups
    margins = tuple((axis.before, max(axis.reach, 0)) for axis in window.axes)
    padding = _padding(x, window.channels_last, margins, lanes)
    xs, ws = padding.layout, _layout(w[0], w[1], w[2:], False)
    ys = _layout(x[0], w[0], window.out, window.channels_last)
    places = [
        (x[0], xs.batch, ys.batch),
        *_loops(window.out, _times(xs.space, window.stride), ys.space),
    ]
    taps = _loops(window.size, _times(xs.space, window.dilation), ws.space)
    taps = _with_channels((w[1], xs.channel, ws.channel), taps)
    gx, gw, gy = w[1] * xs.channel, outs * ws.batch, outs * ys.channel
    return (
        padding,
        _grouped(dtype, lanes, places, (outs, ws.batch, ys.channel), taps, (groups, gx, gw, gy)),
        _grouped(dtype, lanes, taps, (outs, ys.channel, ws.batch), places, (groups, gx, gy, gw)),
    )


def _phases(axis: Axis) -> list[tuple[range, range, int]]:
    """The input's elements, by their remainder modulo the stride.

    The same taps read all of a class. With them comes the window whose first such tap reads the
    class's first element.
    """
    found = []
    period = axis.stride // math.gcd(axis.stride, axis.dilation)
    for k in range(min(period, axis.size)):
        window, first = divmod(k * axis.dilation - axis.before, axis.stride)
        if first < axis.length:
            found.append(
                (range(first, axis.length, axis.stride), range(k, axis.size, period), -window)
            )
    return found


@functools.lru_cache(256)
def _over_dy(
    x: Shape, w: Shape, window: Window, groups: int, dtype: np.dtype[Any]
) -> tuple[_Padding, list[Product]]:
    """How to pad `dy`, and a product for each class of elements of `dx` that any tap reads."""
    lanes, outs, axes = _lanes(w, groups, dtype), w[0] // groups, window.axes
    phases = [_phases(axis) for axis in axes]
    # How many windows back a class's next tap lies.
    back = [axis.dilation // math.gcd(axis.stride, axis.dilation) for axis in axes]
    margins = tuple(
        (
            max([0, *((len(taps) - 1) * step - o for _, taps, o in found)]),
            max([0, *(o + len(places) - axis.out for places, _, o in found)]),
        )
        for axis, found, step in zip(axes, phases, back, strict=True)
    )
    padding = _padding(window.result_shape(x, w[0]), window.channels_last, margins, lanes)
    ys, ws = padding.layout, _layout(w[0], w[1], w[2:], False)
    xs = _layout(x[0], w[1] * groups, [axis.length for axis in axes], window.channels_last)
    steps = (groups, outs * ys.channel, outs * ws.batch, w[1] * xs.channel)
    products = []
    for phase in itertools.product(*phases):
        rows, depth = [(x[0], ys.batch, xs.batch)], []
        y_start = w_start = x_start = 0
        for i, (places, taps, o) in enumerate(phase):
            rows.append((len(places), ys.space[i], places.step * xs.space[i]))
            depth.append((len(taps), -back[i] * ys.space[i], taps.step * ws.space[i]))
            y_start += (o + margins[i][0]) * ys.space[i]
            w_start += taps.start * ws.space[i]
            x_start += places.start * xs.space[i]
        depth = _with_channels((outs, ys.channel, ws.batch), depth)
        columns, starts = (w[1], ws.channel, xs.channel), (y_start, w_start, x_start)
        products.append(_grouped(dtype, lanes, rows, columns, depth, steps, starts))
    return padding, products


@functools.cache
def _dtypes(name: str) -> tuple[np.dtype[Any], np.dtype[Any]]:
    """A result's dtype, and that in which it is summed."""
    return host_dtype(name), host_dtype("float32" if name in HALF else name)


def conv(x: Host, w: Host, bias: Host | None, window: Window, groups: int) -> Host:
    kept, dtype = _dtypes(conv_dtype(x, w, bias))
    y = np.empty(window.result_shape(x.shape, len(w)), kept)
    w, bias = packed(w, dtype), None if bias is None else packed(bias, dtype)
    for part in batches(x, y):
        xs, ys = x[part], y[part]
        padding, product, _ = _over_x(xs.shape, w.shape, window, groups, dtype)
        sums = ys if kept == dtype else np.empty(ys.shape, dtype)
        contract(product, _padded(xs, padding, dtype), w, sums, bias)
        if sums is not ys:
            ys[...] = sums
    return y


def _dx(dy: Host, x: Host, w: Host, window: Window, groups: int) -> Host:
    dx = np.empty(x.shape, x.dtype.newbyteorder("="))
    for part in batches(x, dy):
        dxs = dx[part]
        padding, products = _over_dy(dxs.shape, w.shape, window, groups, w.dtype)
        sums = dxs if dx.dtype == w.dtype else np.empty(dxs.shape, w.dtype)
        if len(products) < math.prod(window.stride):
            sums[...] = 0
        padded = _padded(dy[part], padding, w.dtype)
        for product in products:
            contract(product, padded, w, sums)
        if sums is not dxs:
            dxs[...] = sums
    return dx


def _dw(dy: Host, x: Host, w: Host, window: Window, groups: int, dtype: np.dtype[Any]) -> Host:
    def share(part: slice) -> Host:
        xs, sums = x[part], np.empty(w.shape, dtype)
        padding, _, product = _over_x(xs.shape, w.shape, window, groups, dtype)
        contract(product, _padded(xs, padding, dtype), packed(dy[part], dtype), sums)
        return sums

    dw = functools.reduce(np.add, map(share, batches(x, dy)))
    return dw.astype(w.dtype.newbyteorder("="), copy=False)


def conv_grad(
    dy: Host, x: Host, w: Host, window: Window, groups: int, needs: tuple[bool, bool]
) -> tuple[Host | None, Host | None]:
    dtype = _dtypes(conv_dtype(x, w))[1]
    return (
        _dx(dy, x, packed(w, dtype), window, groups) if needs[0] else None,
        _dw(dy, x, w, window, groups, dtype) if needs[1] else None,
    )
