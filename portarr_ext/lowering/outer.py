"""Lowering outer arrays, such as the distances between all pairs of points.

Such an array belongs to no region. Each region that reads it computes it from the small arrays, so
reductions along any of its axes need no memory for it. A region has one set of reduced loops, and
so a short axis, such as that of a point's coordinates, becomes separate terms.
"""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from portarr.ops.scatter import COMBINE
from portarr.program.outer import GROWTH, SMALLEST
from portarr_ext.lowering.axes import Misfit, flat, merged, reach, reach_of_all, through
from portarr_ext.lowering.builder import Builder, Positions, common_shape, term_view
from portarr_ext.lowering.region import MOST_TERMS, REPEATABLE, Pending, Region
from portarr_ext.lowering.terms import Term
from portarr_ext.lowering.views import Parts, View

SHORT = 32
"""The longest axis that may become separate terms."""
_EACH_TURN = 16
"""The cost up to which a loop computes one at each turn, and does not read it."""
_OFTEN, _CACHED = 8, 1 << 21
"""A costlier one that so many regions have read is stored, if it is no larger than this."""
_MOST_STEPS = MOST_TERMS * 2 // 3
"""Of the functions in one outer array. Its loads are terms too."""


@dataclass(eq=False)
class Outer:
    """An elementwise function of outer or small views. An offset counts its elements in C order."""

    term: Term
    operands: Sequence[View]
    inside: dict["Outer", None]
    """All the outer arrays that it is made of, each after those that it needs."""
    readers: set[Region] = field(default_factory=set)
    made: View | None = None
    """It as a term of one region, which can store it."""
    settled: bool = False
    """Whether something has needed it in memory, so that all later work takes that term."""

    @property
    def cost(self) -> int:
        return sum(x.term.cost for x in (self, *self.inside))


def is_outer(x: View) -> bool:
    return type(x.source) is Outer and not x.source.settled


def is_made_of(shape: Sequence[int], operands: Sequence[View]) -> bool:
    """Whether an array of that shape would be outer, if it were computed from these operands."""
    size = math.prod(shape)
    small = (is_outer(x) or GROWTH * reach_of_all(x.axes) <= size for x in operands)
    return size >= SMALLEST and all(small)


def _seen_as(x: View, y: View) -> View:
    """View `y`, which has the shape of an outer array, as `x` views that array."""
    return y._replace(axes=tuple([through(axis, flat(y.axes)) for axis in x.axes]))


def _steps(x: View, opens: Callable[[View], bool] = lambda x: True) -> dict[View, list[View]]:
    """List the outer views in `x` with their operands, all at its shape, and each after those."""
    found: dict[View, list[View]] = {}
    waiting = [x] if is_outer(x) and opens(x) else []
    while waiting:
        y, operands = waiting[-1], None
        with contextlib.suppress(Misfit):
            operands = [_seen_as(y, operand) for operand in y.source.operands]
        unknown = [z for z in operands or () if is_outer(z) and z not in found and opens(z)]
        if unknown:
            waiting += reversed(unknown)
        else:
            found[waiting.pop()] = operands or []
    return {y: operands for y, operands in found.items() if operands}


def _resized(x: View, shape: Sequence[int]) -> View:
    """Give new lengths to axes along which `x` only repeats."""
    pairs = zip(x.axes, shape, strict=True)
    return x._replace(axes=tuple([y if reach(y) > 1 else merged([(n, 0)]) for y, n in pairs]))


def _without(x: View, axis: int) -> View:
    return x._replace(axes=(*x.axes[:axis], *x.axes[axis + 1 :]))


class OuterBuilder(Builder):
    """A builder that puts off the work of outer arrays until a region reads them."""

    def __init__(self, parts: int) -> None:
        super().__init__(parts)
        self._computed: dict[View, View] = {}
        """The term that each outer view was last made into."""
        self._sliced: dict[tuple[View, tuple[range, ...]], View] = {}

    def _made(self, outer: Outer) -> View:
        if outer.made is None:
            op, dtype, _, loose = outer.term
            outer.made = super().apply(op, dtype, *outer.operands, loose=bool(loose))
        return outer.made

    def settled(self, x: View) -> View:
        """Make an outer view a term of a region, which is how all later work will get it."""
        if type(outer := x.source) is not Outer:
            return x
        made, outer.settled = self._made(outer), True
        try:
            return _seen_as(x, made)
        except Misfit:
            return x._replace(source=self.tidy(made).source)

    def invariant(self, x: View) -> View:
        """Make a view fit for a loop or a branch, ahead of which it is stored if it has to be."""
        if type(x.source) is Parts:
            return x._replace(source=Parts(*map(self.invariant, x.source)))
        if not is_outer(x) or x.source.cost > _EACH_TURN:
            return self.settled(x)
        for outer in (*x.source.inside, x.source):
            self._made(outer)
        return x

    def barrier(self) -> None:
        super().barrier()
        self._sliced.clear()  # a slice that one branch has stored is not there for the other

    # Views

    def stored(self, x: View) -> View:
        return super().stored(self.settled(x))

    def movable(self, x: View) -> View:
        return super().movable(self.settled(x))

    def materialised(self, x: View) -> View:
        if not is_outer(x):
            return super().materialised(self.settled(x))
        for outer in (*x.source.inside, x.source):
            for operand in (y for y in outer.operands if not is_outer(y)):
                self.materialised(operand)
        return x

    def part(self, x: View, spans: Sequence[range]) -> View:
        spans, shape = tuple(spans), [*map(len, spans)]

        def is_cut(y: View) -> bool:
            return any(reach(y.axes[i]) > 1 for i, n in enumerate(shape) if n < y.shape[i])

        def sliced(y: View) -> View:
            if not is_cut(y):
                return _resized(y, shape)
            return self._sliced.get((y, spans)) or Builder.part(self, y, spans)

        for y, operands in _steps(
            x, lambda y: is_cut(y) and (y, spans) not in self._sliced
        ).items():
            op, dtype, _, loose = y.source.term
            self._sliced[y, spans] = self.apply(
                op, dtype, *map(sliced, operands), loose=bool(loose)
            )
        return sliced(x)

    # Work

    def apply(self, op: str, dtype: str, *operands: View, loose: bool = False) -> View:
        operands = tuple([x if is_outer(x) else self.settled(x) for x in operands])
        if not is_made_of(shape := common_shape(*[x.shape for x in operands]), operands):
            return super().apply(op, dtype, *operands, loose=loose)
        operands = tuple([x.broadcast(shape) for x in operands])
        once = [
            n if any(reach(x.axes[i]) > 1 for x in operands) else 1 for i, n in enumerate(shape)
        ]
        if tuple(once) != shape:
            narrow = [_resized(x, once) for x in operands]
            return self.apply(op, dtype, *narrow, loose=loose).broadcast(shape)
        outers = [x.source for x in operands if is_outer(x)]
        inside = dict.fromkeys(y for x in outers for y in (*x.inside, x))
        if len(inside) > _MOST_STEPS:
            return super().apply(op, dtype, *operands, loose=loose)
        # No product is fused into a sum, so every region that computes it gets the same bits.
        term = Term(op, dtype, leaf=(loose and op != "multiply") or None)
        return View.of(Outer(term, operands, inside), dtype, shape)

    def reduce(self, op: str, x: View, along: Sequence[int]) -> View:
        x = x if is_outer(x) else self.settled(x)
        if not is_outer(x) or all(x.shape[i] == 1 for i in along):
            return super().reduce(op, x, along)
        if (axis := self._short_axis(x, along)) is not None:
            spans, rest = [*map(range, x.shape)], [i - (i > axis) for i in along if i != axis]
            each = ([*spans[:axis], range(k, k + 1), *spans[axis + 1 :]] for k in spans[axis])
            slices = [_without(self.part(x, cut), axis) for cut in each]
            if axis in along:
                combine = functools.partial(self.apply, COMBINE[op], x.dtype)
                return self.reduce(op, functools.reduce(combine, slices), rest)
            results = [self.reduce(op, y, rest) for y in slices]
            return self._stacked(results, axis - sum(i < axis for i in along))
        if len(along) > 1 and x.shape[last := max(along)] > SHORT:  # so threads can share the rows
            return self.reduce(op, super().reduce(op, x, [last]), [i for i in along if i != last])
        return super().reduce(op, x, along)

    def _short_axis(self, x: View, along: Sequence[int]) -> int | None:
        """Find an axis to write out: a reduced one, or one along which a term would be repeated."""
        short = [i for i, n in enumerate(x.shape) if 1 < n <= SHORT and x.size >= n * SMALLEST]
        steps = _steps(x) if short else {}
        views = {*steps, *itertools.chain(*steps.values())}
        for i in sorted(short, key=lambda i: (i not in along, x.shape[i])) if x in steps else ():
            moving = {y for y in views if reach(y.axes[i]) > 1}
            fits = len(views) + len(moving) * (x.shape[i] - 1) <= MOST_TERMS
            if fits and (i in along or not moving.issuperset(steps)):
                return i
        return None

    def _stacked(self, arrays: Sequence[View], axis: int) -> View:
        shape = arrays[0].shape
        y = View.new(arrays[0].dtype, (*shape[:axis], len(arrays), *shape[axis:]))
        for k, x in enumerate(arrays):
            self.store(x, _without(y.along(axis, range(k, k + 1)), axis))
        return y

    def store(self, x: View, target: View, over: bool = False) -> None:
        super().store(self.settled(x), target, over)

    def copy(self, x: View, target: View) -> None:
        super().copy(self.settled(x), target)

    # Regions

    def _hosts(self, operands: Sequence[View]) -> Iterator[tuple[Region, Positions]]:
        """Offer those of the operands, and then those that hold parts of the outer ones."""
        yield from super()._hosts(operands)
        steps = [step for x in operands for step in _steps(x).items()]
        views = dict.fromkeys(y for x, given in steps for y in (self._computed.get(x, x), *given))
        yield from super()._hosts([*views])

    def _term(self, region: Region, positions: Positions, x: View) -> int:
        if type(x.source) is not Outer:
            return super()._term(region, positions, x)
        terms: dict[View, int] = {}

        def is_worth_computing(y: View) -> bool:
            if (size := reach_of_all(y.axes)) < region.size:
                return y.source.cost <= REPEATABLE
            return len(y.source.readers) < _OFTEN or size > _CACHED or y.source.cost <= _EACH_TURN

        def term(y: View) -> int:
            if type(y.source) is Outer and y in terms:
                return terms[y]
            y = self.settled(y)
            if type(source := y.source) is Pending and source.region is not region:
                y = self.stored(y) if source.by_row else self.materialised(y)
            if not region.open:  # what was just stored needs its results
                raise Misfit
            return Builder._term(self, region, positions, y)

        for y, operands in _steps(x, is_worth_computing).items():
            op, dtype, _, loose = y.source.term
            terms[y] = region.add(op, dtype, [*map(term, operands)], loose)
            y.source.readers.add(region)
            self._computed[y] = term_view(region, positions, terms[y])
        return term(x)
