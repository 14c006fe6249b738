"""`conv` and its gradients, as contractions over the windows of a padded copy."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from portarr.plugin import Axis, Window, promote
from portarr_ext.lowering.axes import merged
from portarr_ext.lowering.lower import Lowering
from portarr_ext.lowering.rules.pad import framed
from portarr_ext.lowering.table import SHARED
from portarr_ext.lowering.views import View

_AT_ONCE = 1 << 21
"""The elements of the images that are padded at a time, where there are many times that."""


def _standard(x: View, window: Window) -> View:
    """With its channels second."""
    return x.moved(window.channel_axis, 1)


def _padded(lowering: Lowering, x: View, axes: Sequence[Axis]) -> View:
    """The elements from the first window's first to the last one's last."""
    sizes = [(axis.out - 1) * axis.stride + axis.span for axis in axes]
    inside = [
        range(max(0, -axis.before), min(length, size - axis.before))
        for axis, size, length in zip(axes, sizes, x.shape[2:], strict=True)
    ]
    whole = [range(n) for n in x.shape[:2]]
    if not all(inside):
        return lowering.stored(View.number(0, x.dtype, (*x.shape[:2], *sizes)))
    if [*map(len, inside)] == sizes:
        return lowering.plain(x).part([*whole, *inside])
    if tuple(map(len, inside)) != x.shape[2:]:
        x = lowering.plain(x).part([*whole, *inside])
    channels, last = x.shape[1], abs(lowering.order(x)[1]) == 1
    # Pixels that lie a power of two apart would push each other out of the cache.
    room = channels + 16 * (last and channels % 128 == 0)
    shape = (x.shape[0], *sizes, room) if last else (x.shape[0], room, *sizes)
    y = View.new(x.dtype, shape).moved(len(shape) - 1 if last else 1, 1).along(1, range(channels))
    starts = (span.start + axis.before for axis, span in zip(axes, inside, strict=True))
    return framed(lowering, x, y, [0, 0, *starts])


def _windows(lowering: Lowering, x: View, axes: Sequence[Axis], groups: int) -> View:
    """As `(groups, batch, *out, channels, *taps)`."""
    x = _padded(lowering, x, axes)
    pairs = [*zip(axes, x.strides[2:], strict=True)]
    outs = [merged([(axis.out, axis.stride * step)]) for axis, step in pairs]
    within = [merged([(axis.size, axis.dilation * step)]) for axis, step in pairs]
    batch, group, channel, *_ = x.split(1, x.shape[1] // groups).axes
    return x._replace(axes=(group, batch, *outs, channel, *within))


def _correlated(lowering: Lowering, x: View, w: View, axes: Sequence[Axis]) -> View:
    """With `w` as `(groups, out, in, *taps)`. Half precision gives float32."""
    rank, groups = len(axes), w.shape[0]
    windows = _windows(lowering, x, axes, groups)
    a = windows.grouped([0], range(1, rank + 2), range(rank + 2, 2 * rank + 3))
    y = lowering.contract(a, w.grouped([0], range(2, rank + 3), [1]))
    y = lowering.reshaped(y, (groups, x.shape[0], *(axis.out for axis in axes), w.shape[1]))
    return y.grouped([1], [0, rank + 2], *([i] for i in range(2, rank + 2)))


def _parts(lowering: Lowering, x: View) -> list[range]:
    """Runs of images, so that a call's working memory does not grow with the batch."""
    count, split = x.shape[0], lowering.eager and x.size > 4 * _AT_ONCE
    step = max(1, _AT_ONCE * count // x.size) if split else count
    return [range(start, min(start + step, count)) for start in range(0, count, step)]


def _by_parts(
    lowering: Lowering, f: Callable[[View], View], x: View, like: View, window: Window
) -> View:
    """`f` takes and gives images whose channels are second. `x` and `like` are the window's."""
    parts = _parts(lowering, max(x, like, key=lambda view: view.size))
    if len(parts) == 1:
        return f(_standard(x, window)).moved(1, window.channel_axis)
    x, y = lowering.plain(x), View.new(like.dtype, like.shape)
    for part in parts:
        lowering.store(f(_standard(x.along(0, part), window)), _standard(y.along(0, part), window))
    return y


def _by_group(lowering: Lowering, w: View, groups: int) -> View:
    return lowering.plain(w).split(0, w.shape[0] // groups)


@SHARED.add("conv")
def conv(
    lowering: Lowering, x: View, w: View, bias: View | None, window: Window, groups: int
) -> View:
    dtype = promote(*(view.dtype for view in (x, w, bias) if view))
    filters = _by_group(lowering, lowering.astype(w, dtype), groups)

    def part(x: View) -> View:
        y = _correlated(lowering, lowering.astype(x, dtype), filters, window.axes)
        if bias is not None:
            shift = bias._replace(axes=(*bias.axes, *[()] * len(window.axes)))
            y = lowering.apply("add", y.dtype, y, lowering.astype(shift, y.dtype))
        return lowering.astype(y, dtype)

    shape = window.result_shape(x.shape, w.shape[0])
    return _by_parts(lowering, part, x, View.number(0, dtype, shape), window)


class _Phase(NamedTuple):
    """The elements of an axis with one remainder by the stride, and the taps that read them."""

    elements: range
    taps: range
    start: int
    """The window whose last such tap reads the first element."""
    gap: int


def _phases(window: Window) -> Iterator[tuple[_Phase, ...]]:
    def along(length: int, size: int, stride: int, dilation: int, before: int) -> Iterator[_Phase]:
        common = math.gcd(stride, dilation)
        for first in range(min(stride, length)):
            found = (t for t in range(size) if not (first + before - t * dilation) % stride)
            taps = range(next(found, size), size, stride // common)
            start = (first + before - taps[-1] * dilation) // stride if taps else 0
            yield _Phase(range(first, length, stride), taps, start, dilation // common)

    axes = (along(x.length, x.size, x.stride, x.dilation, x.before) for x in window.axes)
    return itertools.product(*axes)


def _input_gradient(lowering: Lowering, w: View, window: Window, dy: View, dtype: str) -> View:
    """Each phase is a convolution of `dy` with stride 1, by its taps in reverse."""
    phases, space = [*_phases(window)], range(3, 3 + len(window.axes))
    shape = dy.shape[0], w.shape[0] * w.shape[2], *(axis.length for axis in window.axes)
    dx = None
    for phase in sorted(phases, key=lambda phase: not all(part.taps for part in phase)):
        y = View.number(0, dtype)
        if all(part.taps for part in phase):
            filters = w.part([*map(range, w.shape[:3]), *(part.taps for part in phase)])
            axes = [
                Axis(length, len(x.elements), len(x.taps), dilation=x.gap, before=-x.start)
                for length, x in zip(window.out, phase, strict=True)
            ]
            y = _correlated(lowering, dy, filters.flipped(space).moved(2, 1), axes)
            y = lowering.astype(y, dtype)
        if len(phases) == 1:
            return y.broadcast(shape)
        dx = dx or View.new(dtype, shape, lowering.order(y))
        lowering.store(y, dx.part([*map(range, shape[:2]), *(part.elements for part in phase)]))
    assert dx is not None
    return dx


def _weight_gradient(lowering: Lowering, dy: View, x: View, window: Window, groups: int) -> View:
    """As `(groups, out, in, *taps)`."""
    rank, windows = len(window.axes), _windows(lowering, x, window.axes, groups)
    last = abs(windows.strides[rank + 2]) == 1
    inner = [*range(rank + 2, 2 * rank + 3)]
    inner = [*inner[1:], inner[0]] if last else inner  # the rows of a tile share their lines
    dy = lowering.plain(dy).split(1, dy.shape[1] // groups)
    b = dy.grouped([1], [0, *range(3, rank + 3)], [2])
    dw = lowering.contract(windows.grouped([0], inner, range(1, rank + 2)), b)
    dw = lowering.reshaped(dw, (groups, *(windows.shape[i] for i in inner), dy.shape[2]))
    return (dw.moved(rank + 1, 1) if last else dw).moved(rank + 2, 1)


@SHARED.add("conv_grad")
def conv_grad(
    lowering: Lowering,
    dy: View,
    x: View,
    w: View,
    window: Window,
    groups: int,
    needs: tuple[bool, bool],
) -> tuple[View | None, View | None]:
    dx = dw = None
    wide = promote(x.dtype, w.dtype, "float32")
    if needs[0]:
        filters = _by_group(lowering, lowering.astype(w, wide), groups)

        def part(dy: View) -> View:
            return _input_gradient(lowering, filters, window, lowering.astype(dy, wide), x.dtype)

        dx = _by_parts(lowering, part, dy, x, window)
    if needs[1]:
        parts = _parts(lowering, x)
        given = [lowering.plain(view) if parts[1:] else view for view in (dy, x)]
        for images in parts:
            of_dy, of_x = (
                lowering.astype(_standard(view.along(0, images), window), wide) for view in given
            )
            share = _weight_gradient(lowering, of_dy, of_x, window, groups)
            dw = lowering.stored(lowering.apply("add", share.dtype, dw, share)) if dw else share
        assert dw is not None
        dw = lowering.astype(dw.grouped([0, 1], *([i] for i in range(2, len(dw.axes)))), w.dtype)
    return dx, dw
