"""Running sums, products, maxima and minima, each in the order of its line."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from portarr_ext.host.kernels.lines import Lines
from portarr_ext.host.llvm.code import Lanes
from portarr_ext.host.runtime.frames import Task

COMBINE: dict[str, Callable[[Lanes, Lanes], Lanes]] = {
    "sum": operator.add,
    "prod": operator.mul,
    "max": lambda a, b: (a != a).select(a, a.at_least(b)),
    "min": lambda a, b: (a != a).select(a, a.at_most(b)),
}
"""A NaN stays, and the later of two zeros wins."""
_TOGETHER = 4
"""How many contiguous lines go at once, so that no step waits for the one before it."""


@dataclass(frozen=True)
class Form:
    """What a kernel is compiled for."""

    name: str
    total: str
    """The dtype of the running result."""
    width: int
    """How many neighbouring lines are in a vector. It is 1 for contiguous lines."""
    ragged: bool


class Frame(NamedTuple):
    form: Form
    x: Any
    y: Any
    lines: Lines


def running(task: Task, frame: Frame) -> None:
    if frame.form.width > 1:
        for start, used in frame.lines.starts(task, frame.form.width, frame.form.ragged):
            _run(frame, [start], used)
        return
    length, end = frame.lines.length, task.top + ((task.bottom - task.top) & -_TOGETHER)
    for row in task.code.range(task.top, end, _TOGETHER):
        _run(frame, [(row + i) * length for i in range(_TOGETHER)], None)
    for row in task.code.range(end, task.bottom):
        _run(frame, [row * length], None)


def _run(frame: Frame, starts: list[Lanes], used: Lanes | None) -> None:
    (form, x, y, lines), code = frame, starts[0].code

    def load(at: Lanes) -> Lanes:
        return (x + at).load(form.width, used).astype(form.total)

    totals = [code.variable(load(start)) for start in starts]
    for start, total in zip(starts, totals, strict=True):
        (y + start).store(total.value, used)
    for i in code.range(lines.inner, lines.length * lines.inner, lines.inner):
        for start, total in zip(starts, totals, strict=True):
            total.value = COMBINE[form.name](total.value, load(start + i))
        for start, total in zip(starts, totals, strict=True):
            (y + start + i).store(total.value, used)
