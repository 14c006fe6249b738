"""Padding, which writes each element once where a join for each axis would copy them all."""

from collections.abc import Callable, Sequence
from typing import Any

from portarr.ops.pad import Widths
from portarr.ops.resize import Stretch, sources
from portarr_ext.lowering.lower import Lowering
from portarr_ext.lowering.rules.basic import take
from portarr_ext.lowering.table import SHARED
from portarr_ext.lowering.views import View


def _around(
    lowering: Lowering, x: View, y: View, starts: Sequence[int], edge: Callable[[int, range], View]
) -> View:
    """Write `x` into `y` at `starts`, and about it what `edge` gives for an axis and a span."""
    rest = y
    for axis, (start, length, size) in enumerate(zip(starts, x.shape, y.shape, strict=True)):
        for span in filter(None, (range(start), range(start + length, size))):
            lowering.store(edge(axis, span), rest.along(axis, span))
        rest = rest.along(axis, range(start, start + length))
    lowering.store(x, rest)
    return y


def framed(lowering: Lowering, x: View, y: View, starts: Sequence[int], value: Any = 0) -> View:
    """Write `x` into `y` at `starts`, and one number about it."""
    number = View.number(value, x.dtype)
    if not lowering.target.fills_padding:
        return _around(lowering, x, y, starts, lambda axis, span: number)
    lowering.store(number, y)
    spans = [range(start, start + length) for start, length in zip(starts, x.shape, strict=True)]
    lowering.store(x, y.part(spans), over=True)
    return y


@SHARED.add("pad")
def _pad(lowering: Lowering, x: View, widths: Widths, mode: Any, value: Any) -> View:
    sizes = [length + sum(pair) for length, pair in zip(x.shape, widths, strict=True)]
    y, starts = View.new(x.dtype, sizes, lowering.order(x)), [before for before, _ in widths]
    if mode == "constant":
        return framed(lowering, x, y, starts, value)
    x = lowering.stored(x)
    sides = zip(x.shape, sizes, starts, strict=True)
    places = [sources(Stretch(-1, n, size, mode, before))[0][0] for n, size, before in sides]

    def edge(axis: int, span: range) -> View:
        found = take(lowering, x, View.constant(places[axis][span]), axis)
        for later in range(axis + 1, len(sizes)):
            if any(widths[later]):
                found = take(lowering, found, View.constant(places[later]), later)
        return found

    return _around(lowering, x, y, starts, edge)
