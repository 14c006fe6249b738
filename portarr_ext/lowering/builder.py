"""Gathering a program's work into regions, and those into a list of steps."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from portarr.dispatch.dtypes import complex_of, real_part
from portarr.plugin import COMPLEX, HALF
from portarr_ext.lowering import axes
from portarr_ext.lowering.axes import Axis, Misfit, merged, reach, reach_of_all
from portarr_ext.lowering.region import MOST_TERMS, Pending, Region
from portarr_ext.lowering.steps import Copy, Step
from portarr_ext.lowering.terms import Store
from portarr_ext.lowering.views import Buffer, Counting, Number, Parts, View

_SHARED = 1 << 16
"""The size from which a reduction to a few numbers is done in parts, for threads to share."""
_each_merged = functools.lru_cache(4096)(lambda positions: tuple(map(merged, positions)))
common_shape = functools.lru_cache(1024)(np.broadcast_shapes)

Positions = tuple[Axis, ...]


class Builder:
    """Work joins the region of one of its operands, until a step needs that region in memory.

    A region has its turn where its last term was added, and stores whatever is asked of it later.
    """

    def __init__(self, parts: int) -> None:
        self._parts = parts
        self._steps: dict[Step, None] = {}
        self._block: set[Region] = set()
        self.loops: list[tuple[Step, Step]] = []
        """The first and the last step of each loop, inner loops first."""
        self.tied: list[Sequence[Buffer]] = []
        """Buffers that must have one place: a loop's carry before, inside and after."""

    def add(self, step: Step) -> Any:
        """Make a step the last. The views that it reads are `stored`."""
        self._steps.pop(step, None)
        self._steps[step] = None
        return step

    def barrier(self) -> None:
        """Keep earlier work out of the regions to come, and theirs out of it."""
        for region in self._block:
            region.open = False
        self._block = set()

    def finished(self, results: Sequence[Buffer]) -> list[Step]:
        """The steps that these buffers need, with a `Nest` for each region."""
        live, steps = set(results), []
        for step in reversed(self._steps):
            if (kept := step.kept(live)) is not None:
                live.update(x.source.within or x.source for x in kept.reads if _in_memory(x))
                steps.append(kept)
        return steps[::-1]

    # Views

    def stored(self, x: View) -> View:
        """`x` as a view of a buffer."""
        if type(x.source) is Pending:
            return x.source.region.in_memory(x)
        return x if type(x.source) is Buffer else self._tidy_once(x)

    def _tidy_once(self, x: View) -> View:
        """`tidy`, but still only a broadcast along the axes that it is one along."""
        once = x._replace(axes=tuple(axis if reach(axis) > 1 else () for axis in x.axes))
        return self.tidy(once).broadcast(x.shape)

    def tidy(self, x: View, like: Sequence[int] = ()) -> View:
        """`x` as the whole of a buffer: in C order, or in that of the strides `like`."""
        self.copy(x, y := View.new(x.dtype, x.shape, like))
        return y

    def packed(self, x: View, like: Sequence[int] = ()) -> View:
        """`tidy`, for a step that only reads it: `x` itself, if that is laid out so."""
        fits = _in_memory(x) and x.source.dtype == real_part(x.dtype)
        return x if fits and x.axes == View.new(x.dtype, x.shape, like).axes else self.tidy(x, like)

    def apart(self, x: View, like: View | None, taken: set[Buffer]) -> View:
        """`x` as the whole of a buffer that is not `taken`, laid out as `like` or in C order."""
        fresh = x.whole and x.source not in taken and x.source.constant is None
        if not fresh or x.axes != (like or View.new(x.dtype, x.shape)).axes:
            x = self.tidy(x, like.strides if like else ())
        taken.add(x.source)
        return x

    def plain(self, x: View) -> View:
        """`x` in memory, with one stride for each axis."""
        return y if (y := self.stored(x)).plain else self.tidy(x)

    def order(self, x: View) -> list[int]:
        """The strides that `x` has in memory, or would have."""
        if type(x.source) is Parts:
            return self.order(self.parts(x)[0])
        if type(x.source) is Pending:
            layout = x.source.region.layout(x.source.by_row)
            with contextlib.suppress(Misfit):
                x = x._replace(axes=tuple(axes.through(axis, layout) for axis in x.axes))
        return x.strides

    def reshaped(self, x: View, shape: Sequence[int]) -> View:
        try:
            return x.reshaped(shape)
        except Misfit:
            return self.tidy(x).reshaped(shape)

    def materialised(self, x: View) -> View:
        """`x`, with the same bits wherever it is used."""
        exact = type(x.source) is not Pending or x.source.region.repeats_exactly(x.source.term)
        return x if exact else self.stored(x)

    def movable(self, x: View) -> View:
        """`x`, fit to be sliced or flipped."""
        return self.stored(x) if type(x.source) in (Pending, Parts) else x

    def part(self, x: View, spans: Sequence[range]) -> View:
        cut = [i for i, span in enumerate(spans) if len(span) < x.shape[i]]
        x = self.movable(x) if cut else x
        return (x if all(len(x.axes[i]) == 1 for i in cut) else self.tidy(x)).part(spans)

    def parts(self, z: View) -> list[View]:
        """The real and the imaginary part of a complex view."""
        dtype, source = real_part(z.dtype), z.source
        if type(source) is Buffer:
            return [z._replace(dtype=dtype, offset=z.offset + i) for i in range(2)]
        if type(source) is Number:
            return [View.number(x, dtype, z.shape) for x in (source.value.real, source.value.imag)]
        if z.axes == paired(*source).axes:
            return [*source]
        return [self.tidy(x)._replace(axes=z.axes) for x in source]

    # Work

    def apply(self, op: str, dtype: str, *operands: View, loose: bool = False) -> View:
        """An elementwise function of operands that broadcast, or `astype`. `loose` is a `leaf`."""
        shape = common_shape(*[x.shape for x in operands])

        def add(region: Region, positions: Positions, operands: Sequence[View]) -> View:
            terms = [self._term(region, positions, x) for x in operands]
            return term_view(region, positions, region.add(op, dtype, terms, loose or None))

        return self._joining(add, [x.broadcast(shape) for x in operands])

    def astype(self, x: View, dtype: str) -> View:
        if x.dtype == dtype or (x.dtype in HALF and dtype == "float32" and _is_read(x)):
            return x._replace(dtype=dtype)  # a register holds half precision so anyway
        return self.apply("astype", dtype, x)

    def reduce(self, op: str, x: View, along: Sequence[int]) -> View:
        """The `sum`, `max` or `min` along some axes, which it drops."""
        shape = x.shape
        kept = [i for i in range(len(shape)) if i not in along]
        if (rows := math.prod(shape[i] for i in kept)) == x.size:
            return x._replace(axes=tuple(x.axes[i] for i in kept))
        if x.size >= _SHARED and rows < self._parts * (
            16 if 1 in (self.order(x)[i] for i in kept) else 0.25
        ):
            for i, parts in ((i, parts) for i in along for parts in range(self._parts, 3, -1)):
                if not shape[i] % parts and x.size > 1024 * rows * parts:
                    x = self.reshaped(x, (*shape[:i], parts, shape[i] // parts, *shape[i + 1 :]))
                    x = self._reduced(op, x, [n + (n >= i) for n in along])
                    return self._reduced(op, x, [sum(n < i for n in kept)])
        return self._reduced(op, x, along)

    def _reduced(self, op: str, x: View, along: Sequence[int]) -> View:
        def add(region: Region, positions: Positions, operands: Sequence[View]) -> View:
            moving = [() if i in along else axis for i, axis in enumerate(positions)]
            repeated = View(None, "", tuple(moving)).broadcast(x.shape).axes
            if reach_of_all(positions) != region.size:
                raise Misfit
            region.reduce_to(region.laid(positions, repeated))
            term = region.add(op, x.dtype, [self._term(region, positions, operands[0])])
            kept = tuple(axis for i, axis in enumerate(moving) if i not in along)
            return term_view(region, kept, term)

        return self._joining(add, [x])

    def alongside(self, views: Sequence[View]) -> list[View]:
        """The views, broadcast together, as terms of a region that one of them is already in."""
        shape, found = common_shape(*[x.shape for x in views]), list[View]()

        def add(region: Region, positions: Positions, operands: Sequence[View]) -> View:
            terms = [
                term_view(region, positions, self._term(region, positions, x)) for x in operands
            ]
            found[:] = [y._replace(dtype=x.dtype) for x, y in zip(views, terms, strict=True)]
            return found[0]

        views = [x.broadcast(shape) for x in views]
        if not self._joining(add, views).source.region.has_room:
            self._in_new_region(add, views, views[0])
        return found

    def together(self, views: Sequence[View]) -> list[View]:
        """Those of the first one's shape as terms of one region, which all their work will join."""
        found = [*map(self.stored, views)]
        alike = [i for i, x in enumerate(found) if x.shape == found[0].shape]

        def add(region: Region, positions: Positions, operands: Sequence[View]) -> View:
            for i, x in zip(alike, operands, strict=True):
                term = self._term(region, positions, x)
                found[i] = term_view(region, positions, term)._replace(dtype=x.dtype)
            return found[0]

        if found:
            self._in_new_region(add, [found[i] for i in alike], found[0]).source.region.large = 0
        return found

    def gathered(self, x: View, at: View) -> View:
        """The elements that lie `at` elements beyond those of `x`, which is in memory."""

        def add(region: Region, positions: Positions, operands: Sequence[View]) -> View:
            leaf = _operand(region, positions, x)
            term = region.add(
                "load", leaf.dtype, [self._term(region, positions, operands[0])], leaf
            )
            return term_view(region, positions, term)._replace(dtype=x.dtype)

        return self._joining(add, [at.broadcast(x.shape)], leading=x)

    def store(self, x: View, target: View, over: bool = False) -> None:
        """Write `x` to part of a buffer; `over` what earlier steps wrote there, if they did."""
        if x.dtype in COMPLEX:
            parts = self.alongside([part.broadcast(target.shape) for part in self.parts(x)])
            for part, place in zip(parts, self.parts(target), strict=True):
                self.store(part, place, over)
            return
        x = x.broadcast(target.shape)
        if type(x.source) is Pending and x.source.region in self._block:
            region, term, _ = x.source
            roomy = len(region.stores) < MOST_TERMS
            if roomy and reach_of_all(x.axes) == x.size and (region.open or not over):
                with contextlib.suppress(Misfit):
                    region.stores.append((Store(term), _operand(region, x.axes, target)))
                    if region.open:
                        self.add(region).open = False
                    return
        self.scatter(x, target)

    def scatter(
        self, x: View, target: View, at: View | None = None, how: str | None = None
    ) -> None:
        """A `Store` of `x`, in a region of its own."""

        def add(region: Region, positions: Positions, operands: Sequence[View]) -> View:
            region.ordered = at is not None and reach_of_all(target.axes) < target.size
            term, *further = (self._term(region, positions, view) for view in operands)
            store = Store(term, further[0] if further else None, how)
            region.stores.append((store, _operand(region, positions, target)))
            return term_view(region, positions, term)

        operands = [view.broadcast(target.shape) for view in (x, at) if view is not None]
        self._in_new_region(add, operands, target).source.region.open = False

    def copy(self, x: View, target: View) -> None:
        """`store`, to the whole of a buffer. If they are laid out alike, it may take no work."""
        y = x
        if type(x.source) is Pending and reach_of_all(x.axes) == x.size:
            y = self.stored(x)
        if y.axes == target.axes and y.whole and y.dtype == target.dtype:
            self.add(Copy([y], [target]))
        else:
            self.store(x, target)

    # Regions

    def _joining(
        self, add: Callable[..., View], operands: Sequence[View], leading: Any = None
    ) -> View:
        for region, positions in self._hosts(operands):
            with contextlib.suppress(Misfit):
                y = add(region, positions, operands)
                self.add(region)
                return y
        return self._in_new_region(add, operands, leading or operands[0])

    def _hosts(self, operands: Sequence[View]) -> Iterator[tuple[Region, Positions]]:
        """The open regions that could compute from the operands, with the result's positions."""
        pending = [x for x in operands if type(x.source) is Pending]
        pending.sort(key=lambda x: (x.source.region.rows is None, -len(x.source.region.terms)))
        for x in pending:
            region, positions = x.source.region, x.axes
            repeats = reach_of_all(positions) < x.size
            if region.open and region.has_room and (x.source.by_row or not repeats):
                try:
                    positions = region.stretched(positions) if repeats else positions
                except Misfit:
                    continue
                yield region, positions

    def _in_new_region(
        self, add: Callable[..., View], operands: Sequence[View], like: View
    ) -> View:
        region, positions = Region(like.size), View.of(None, "", like.shape).axes
        try:
            y = add(region, positions, operands)
        except Misfit:
            region = Region(like.size)
            y = add(region, positions, [*map(self._tidy_once, operands)])
        self._block.add(self.add(region))
        return y

    def _term(self, region: Region, positions: Positions, x: View) -> int:
        if type(x.source) is Number:
            return region.number(x.source.value, x.dtype)
        if type(x.source) is Pending:
            with contextlib.suppress(Misfit):
                return region.copied(x.source, region.laid(positions, x.axes))
            if x.source.region is region:
                raise Misfit
            x = self.stored(x)
        leaf = _operand(region, positions, x)
        return region.add("position" if x.source is Counting else "load", leaf.dtype, (), leaf)


def paired(re: View, im: View) -> View:
    """The complex view that has these parts."""
    dtype = complex_of(re.dtype)
    if _in_memory(re) and re.source.dtype == re.dtype and im == re._replace(offset=re.offset + 1):
        return re._replace(dtype=dtype)
    return View.of(Parts(re, im), dtype, re.shape)


def _in_memory(x: View) -> bool:
    return type(x.source) is Buffer


def _is_read(x: View) -> bool:
    return type(x.source) in (Buffer, Pending)


def _operand(region: Region, positions: Positions, x: View) -> View:
    dtype = x.source.dtype if _in_memory(x) else x.dtype
    return View(x.source, dtype, (region.laid(positions, x.axes),), x.offset)


def term_view(region: Region, positions: Positions, term: int) -> View:
    source = Pending(region, term, reach_of_all(positions) < region.size)
    return View(source, region.terms[term].dtype, _each_merged(positions))
