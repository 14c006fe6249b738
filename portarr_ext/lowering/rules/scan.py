"""`scan`, as its body's steps between two that turn, and `remat`."""

import math
from collections.abc import Sequence

from portarr.plugin import Nested, Program, Scan, Site
from portarr_ext.lowering.lower import Lowering
from portarr_ext.lowering.steps import Slice, Step, Turn
from portarr_ext.lowering.table import SHARED
from portarr_ext.lowering.views import Buffer, View

_HOISTED = 1 << 12
"""The most elements of an array that is computed before a loop. A larger one may be quicker to
compute again than to read."""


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


def hoisted(
    lowering: Lowering, body: Program, closed: Sequence[View]
) -> tuple[Program, Sequence[View]]:
    """A loop's body without the small work that is the same at every step, which is lowered now.

    `closed` are its last inputs. With the new body come those that take their place.
    """
    count = len(body.inputs) - len(closed)
    fixed, before, inside = dict.fromkeys([*body.inputs[count:], *body.constants]), [], []
    for node in body.nodes:
        pure = not (node.raises or node.primitive.effect or node.programs)
        small = node.is_view or all(math.prod(y.type.shape) <= _HOISTED for y in node.results)
        if pure and small and all(x in fixed for x in node.operands):
            before.append(node)
            fixed.update(dict.fromkeys(node.results))
        else:
            inside.append(node)
    once = Program(body.site, body.inputs[count:], before, [*fixed], body.constants)
    rest = Program(body.site, [*body.inputs[:count], *fixed], inside, body.outputs)
    return rest, [*map(lowering.invariant, lowering.program(once, closed))]


def _slice(x: View, reverse: bool) -> tuple[View, Slice]:
    """The view of one step's part, and how that moves."""
    x = x.flipped([0]) if reverse else x
    moving = Buffer(x.source.dtype, 0, within=x.source.within or x.source)
    return View(moving, x.dtype, x.axes[1:]), Slice(moving, x, x.strides[0] * moving.itemsize)


class ScanArrays:
    """A scan's arrays, and the slices of them that its body sees."""

    def __init__(self, lowering: Lowering, scan: Scan, arrays: Sequence[View], flip: bool) -> None:
        (first, given, closed), self._lowering = scan.parted(arrays), lowering
        self._body, self._closed = hoisted(lowering, scan.bodies[0], closed)
        self.xs = [
            y if len((y := lowering.stored(x)).axes[0]) <= 1 else lowering.tidy(y) for x in given
        ]
        self.carry, self.done = Carry(lowering, first), View.new("int64", ())
        self.ys = [View.new(dtype, shape) for shape, dtype in scan.made[len(first) :]]
        pairs = [_slice(x, flip) for x in (*self.xs, *self.ys)]
        self._rows, self.slices = [row for row, _ in pairs], [moving for _, moving in pairs]

    def lower(self, start: Step, end: Step) -> Sequence[View]:
        """Add the body between two steps, which are given their reads and writes."""
        lowering, carry, xs, ys = self._lowering, self.carry, self.xs, self.ys
        start.reads, start.writes = [*carry.before, *xs], [*carry.inside, *ys, self.done]
        end.reads = [*carry.after, *xs, *ys, self.done]
        lowering.barrier()
        lowering.add(start)
        given = [*carry.inside, *self._rows[: len(xs)], *self._closed]
        count, known = len(carry.inside), dict(zip(self._body.inputs, given, strict=True))
        rows = [*zip(self._body.outputs[count:], self._rows[len(xs) :], strict=True)]
        for y, target in rows:
            if y in known:  # first, so that the next carry may take the place of this one
                lowering.store(known[y], target)
        results = lowering.program(self._body, given)
        for (y, target), result in zip(rows, results[count:], strict=True):
            if y not in known:
                lowering.store(result, target)
        carry.update(results[:count])
        lowering.barrier()
        lowering.loops.append((start, lowering.add(end)))
        return *carry.after, *ys


@SHARED.add("scan", lambda scan, *args: scan.length > 0)
def _scan(lowering: Lowering, scan: Scan, site: Site, *arrays: View) -> Sequence[View]:
    loop = ScanArrays(lowering, scan, arrays, scan.reverse)
    turns = loop.done, scan.length, loop.slices
    return loop.lower(start := Turn((), (), *turns), Turn((), (), *turns, start))


@SHARED.add("remat")
def _remat(lowering: Lowering, remat: Nested, site: Site, *arrays: View) -> Sequence[View]:
    lowering.barrier()  # or its work could join an earlier region, whose results would have to last
    return tuple(lowering.program(remat.bodies[0], arrays))
