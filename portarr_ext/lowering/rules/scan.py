"""`scan`, as its body's steps between two that turn, and `remat`."""

from collections.abc import Sequence
from typing import Any

from portarr.plugin import Nested, Site
from portarr_ext.lowering.lower import Lowering
from portarr_ext.lowering.steps import Slice, Turn
from portarr_ext.lowering.table import SHARED
from portarr_ext.lowering.views import Buffer, View


class Carry:
    """A loop's arrays, each in one place before, inside and after it."""

    def __init__(self, lowering: Lowering, first: Sequence[View]) -> None:
        self.lowering, self.before = lowering, [lowering.tidy(x) for x in first]
        self.inside, self.after = ([x.twin() for x in self.before] for _ in range(2))
        groups = zip(self.before, self.inside, self.after, strict=True)
        lowering.tied += [[x.source for x in group] for group in groups]

    def update(self, new: Sequence[View]) -> None:
        """Only when all have been computed is any replaced."""
        made = [self.lowering.tidy(x) for x in new]
        self.lowering.barrier()
        for x, y in zip(made, self.after, strict=True):
            self.lowering.copy(x, y)


def _slice(x: View, reverse: bool) -> tuple[View, Slice]:
    """The view of one step's part, and how that moves."""
    x = x.flipped([0]) if reverse else x
    moving = Buffer(x.source.dtype, 0, within=x.source.within or x.source)
    return View(moving, x.dtype, x.axes[1:]), Slice(moving, x, x.strides[0] * moving.itemsize)


@SHARED.add("scan", lambda scan, *args: scan.length > 0)
def _scan(lowering: Lowering, scan: Any, site: Any, *arrays: View) -> Sequence[View]:
    first, xs, closed = scan.parted(arrays)
    xs = [x if len((x := lowering.stored(own)).axes[0]) <= 1 else lowering.tidy(x) for own in xs]
    carry, done = Carry(lowering, first), View.new("int64", ())
    ys = [View.new(dtype, shape) for shape, dtype in scan.made[len(first) :]]
    slices = [_slice(x, scan.reverse) for x in (*xs, *ys)]
    parts, turns = [part for part, _ in slices], (done, scan.length, [own for _, own in slices])
    lowering.barrier()
    start = lowering.add(Turn([*carry.before, *xs], [*carry.inside, *ys, done], *turns))
    results = lowering.program(scan.bodies[0], [*carry.inside, *parts[: len(xs)], *closed])
    for y, target in zip(results[len(first) :], parts[len(xs) :], strict=True):
        lowering.store(y, target)
    carry.update(results[: len(first)])
    lowering.barrier()
    end = lowering.add(Turn([*carry.after, *xs, *ys, done], (), *turns, start))
    lowering.loops.append((start, end))
    return *carry.after, *ys


@SHARED.add("remat")
def _remat(lowering: Lowering, remat: Nested, site: Site, *arrays: View) -> Sequence[View]:
    lowering.barrier()  # or its work could join an earlier region, whose results would have to last
    return tuple(lowering.program(remat.bodies[0], arrays))
