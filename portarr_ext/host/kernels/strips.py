"""The kernel of pools whose windows cover their input once. Lanes go along the last spatial axis.

A task's rows are those of the result, and its columns are vectors of windows.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from portarr_ext.host.kernels.nest import Loop
from portarr_ext.host.llvm.code import Lanes
from portarr_ext.host.llvm.functions import compute
from portarr_ext.host.llvm.pointers import Pointer
from portarr_ext.host.runtime.frames import Task


@dataclass(frozen=True)
class Form:
    maximum: bool
    size: int
    """Of a window, along the last axis."""
    channels: int
    """How many lie side by side at each pixel."""
    windows: int
    """In a vector."""

    @property
    def taps(self) -> list[list[int]]:
        """For each place in a window, its lanes in a vector of whole windows."""
        return [
            [
                (o * self.size + k) * self.channels + c
                for o in range(self.windows)
                for c in range(self.channels)
            ]
            for k in range(self.size)
        ]


class Frame(NamedTuple):
    form: Form
    x: Any
    """None for an average's gradient."""
    y: Any
    """The result, or its gradient."""
    dx: Any
    rows: Sequence[Loop]
    """From a row of the result to where its windows start."""
    lines: Sequence[Any]
    """The offset of each line of a window."""
    out: Any


def strips(task: Task, frame: Frame) -> None:
    code, form = task.code, frame.form
    for row in code.range(task.top, task.bottom):
        first, rest = code.number(0), row
        for size, (stride,) in reversed(frame.rows[1:]):
            first, rest = first + rest % size * stride, rest // size
        first += rest * frame.rows[0].strides[0]
        for column in code.range(task.left, task.right):
            # The last vector goes back to be whole, and writes some results again.
            o = (column * form.windows).at_most(frame.out - form.windows)
            starts = [first + o * (form.size * form.channels) + line for line in frame.lines]
            _vector(frame, frame.y + (row * frame.out + o) * form.channels, starts)


def _vector(frame: Frame, y: Pointer, starts: Sequence[Lanes]) -> None:
    form, taps = frame.form, frame.form.taps
    width, count = len(taps[0]), len(starts) * form.size
    lines = [(frame.x + start).load(width * form.size) for start in starts] if frame.x else []
    values = [line.shuffled(lanes) for line in lines for lanes in taps]
    if not frame.dx:
        combine = functools.partial(compute, "maximum" if form.maximum else "add")
        total = functools.reduce(combine, values)
        y.store(total if form.maximum else total / count)
        return
    # Where each element of a line finds its window's lane, and which place it has there.
    found = sorted((at, lane, k) for k, lanes in enumerate(taps) for lane, at in enumerate(lanes))
    _, spread, places = zip(*found, strict=True)
    dy = (y.load(width) if form.maximum else y.load(width) / count).shuffled(spread)
    chosen = _chosen(values).shuffled(spread) if form.maximum else None
    for n, start in enumerate(starts):
        tap = y.code.numbers([n * form.size + k for k in places], "int32")
        (frame.dx + start).store(dy if chosen is None else (chosen == tap).select(dy, 0))


def _chosen(values: Sequence[Lanes]) -> Lanes:
    """The position of the first of the largest, or of the last NaN."""
    best, chosen = values[0], values[0].code.number(0, "int32", values[0].width)
    for i, new in enumerate(values[1:], 1):
        better = (new > best) | (new != new)
        best, chosen = better.select(new, best), better.select(i, chosen)
    return chosen
