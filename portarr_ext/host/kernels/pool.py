"""The kernel of maximum and average pools, and of their gradients. Each lane is a channel.

A task's rows are images and its columns channels. Where the channels are planes, a vector's worth
of them is turned into scratch memory, and the result is turned back.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from portarr.plugin import wide_dtype
from portarr_ext.host.kernels.panels import turn_in, turn_out
from portarr_ext.host.llvm.code import Lanes
from portarr_ext.host.llvm.functions import compute
from portarr_ext.host.llvm.pointers import Pointer
from portarr_ext.host.runtime.frames import Task


@dataclass(frozen=True)
class Form:
    maximum: bool
    lowest: Any
    """The result for a window with no elements."""
    width: int
    ragged: bool
    planes: bool
    unrolled: tuple[int, ...] | None
    """The sizes of a whole window, if its taps are written out."""
    long: bool
    """Whether a window's sum has so many terms that float32 would lose digits."""


class Axis(NamedTuple):
    out: Any
    firsts: Any
    """For each window, the pixels before its first element."""
    counts: Any
    divisors: Any
    gap: Any
    """The pixels from one tap to the next."""


class Frame(NamedTuple):
    form: Form
    x: Any
    """None for an average's gradient."""
    y: Any
    """The result, or its gradient."""
    dx: Any
    axes: Sequence[Axis]
    channels: Any
    pixels: Any
    windows: Any
    bands: Any
    """How many rows each image is, split along its first axis."""


class _Window(NamedTuple):
    number: Lanes
    first: Lanes
    counts: Sequence[Any]
    divisor: Any


def pool(task: Task, frame: Frame) -> None:
    if frame.form.planes:
        return _planes(task, frame)
    code, out, width = task.code, frame.axes[0].out, frame.form.width
    for row in code.range(task.top, task.bottom):
        image, band = row // frame.bands, row % frame.bands
        x, y, dx = (
            start and start + image * size * frame.channels
            for start, size in zip(
                frame[1:4], (frame.pixels, frame.windows, frame.pixels), strict=True
            )
        )

        def vectors() -> Iterator[tuple[Lanes, Lanes | None]]:
            end = task.left + ((task.right - task.left) & -width)
            yield from ((channel, None) for channel in code.range(task.left, end, width))
            if frame.form.ragged:
                with code.when(end < task.right):
                    yield end, task.right - end

        span = out * band // frame.bands, out * (band + 1) // frame.bands
        _image(frame._replace(x=x, y=y, dx=dx), span, vectors)


def _planes(task: Task, frame: Frame) -> None:
    code, width = task.code, frame.form.width
    large = task.scratch.of(wide_dtype(frame.y.dtype))
    x, dx = large, large + frame.pixels * width * bool(frame.x and frame.dx)
    y = dx + frame.pixels * width
    inner = frame._replace(x=frame.x and x, y=y, dx=frame.dx and dx, channels=width)
    for first in code.range(task.left, task.right, width):
        planes = [(first + i).at_most(task.right - 1) for i in range(width)]

        def turn(
            array: Pointer, panel: Pointer, size: Lanes, back: bool, planes: Any = planes
        ) -> None:
            starts, squares = [plane * size for plane in planes], size & -width
            for at in code.range(0, squares, width):
                if back:
                    turn_out(panel + at * width, array + at, starts)
                else:
                    turn_in(array + at, starts, panel + at * width, width)
            for at in code.range(squares, size):
                if back:
                    (array + at).scatter((panel + at * width).load(width), starts)
                else:
                    (panel + at * width).store((array + at).gather(starts))

        if frame.x:
            turn(frame.x, x, frame.pixels, back=False)
        if frame.dx:
            turn(frame.y, y, frame.windows, back=False)
        _image(inner, (code.number(0), frame.axes[0].out), lambda: [(code.number(0), None)])
        if frame.dx:
            turn(frame.dx, dx, frame.pixels, back=True)
        else:
            turn(frame.y, y, frame.windows, back=True)


def _windows(axes: Sequence[Axis], span: tuple[Any, Any], outer: _Window) -> Iterator[_Window]:
    axis, *rest = axes
    for o in outer.number.code.range(*span):
        window = _Window(
            outer.number * axis.out + o,
            outer.first + axis.firsts[o],
            [*outer.counts, axis.counts[o]],
            axis.divisors[o] * outer.divisor,
        )
        yield from _windows(rest, (0, rest[0].out), window) if rest else [window]


def _taps(axes: Sequence[Axis], counts: Sequence[Any], first: Lanes) -> Iterator[Lanes]:
    """The pixels of a window. A count that is an int is written out."""
    count, code = counts[0], first.code
    for i in range(count) if type(count) is int else code.range(0, count):
        pixel = first + axes[0].gap * i
        yield from _taps(axes[1:], counts[1:], pixel) if counts[1:] else [pixel]


def _image(frame: Frame, span: tuple[Any, Any], vectors: Callable[[], Any]) -> None:
    code, form, zero = frame.y.code, frame.form, frame.y.code.number(0)
    if frame.dx:
        for pixel in code.range(0, frame.pixels):
            for channel, count in vectors():
                zeros = code.number(0, frame.dx.dtype, form.width)
                (frame.dx + pixel * frame.channels + channel).store(zeros, count)
    for window in _windows(frame.axes, span, _Window(zero, zero, [], 1)):
        whole = code.number(bool(form.unrolled), "bool")
        if form.unrolled:
            whole = math.prod(window.counts) == math.prod(form.unrolled)
            with code.when(whole):
                for channel, count in vectors():
                    _one(frame, window._replace(counts=form.unrolled), channel, count)
        with code.when(~whole):
            for channel, count in vectors():
                _one(frame, window, channel, count)


def _one(frame: Frame, window: _Window, channel: Lanes, count: Lanes | None) -> None:
    code, width = channel.code, frame.form.width
    y = frame.y + window.number * frame.channels + channel

    def places(x: Pointer) -> Iterator[Pointer]:
        for pixel in _taps(frame.axes, window.counts, window.first):
            yield x + pixel * frame.channels + channel

    if frame.x:
        dtype = "float64" if frame.form.long else wide_dtype(frame.x.dtype)
        total = code.variable(code.number(frame.form.lowest, dtype, width))
        tap, chosen = (code.variable(code.number(0, "int32", width)) for _ in range(2))
        for place in places(frame.x):
            new = place.load(width, count).astype(dtype)
            if frame.dx:  # the first of equals, but the last NaN
                chosen.value = ((new > total.value) | (new != new)).select(tap.value, chosen.value)
                tap.value += 1
            total.value = compute("maximum" if frame.form.maximum else "add", total.value, new)
    if not frame.dx:
        found = total.value.astype(wide_dtype(frame.x.dtype))
        y.store(found if frame.form.maximum else found / window.divisor, count)
        return
    dy = y.load(width, count)
    if frame.form.maximum:
        tap.value = 0
    else:
        dy = dy / window.divisor
    for place in places(frame.dx):
        share = (chosen.value == tap.value).select(dy, 0) if frame.form.maximum else dy
        place.store(place.load(width, count) + share, count)
        if frame.form.maximum:
            tap.value += 1
