"""What a lowered program is made of. A target adds kinds of its own."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from portarr.dispatch.cache import cached_property
from portarr_ext.lowering.axes import reach
from portarr_ext.lowering.checker import check
from portarr_ext.lowering.terms import Extent, Store, Term
from portarr_ext.lowering.views import Buffer, View


@dataclass(eq=False)
class Step:
    """It uses the sources of these views, of which it may read and write any part."""

    reads: Sequence[View]
    writes: Sequence[View]

    takes_epilogue = False
    """Whether it writes one view, and can take the region that reads that as an epilogue."""

    def buffers(self) -> Iterable[Buffer]:
        """Those whose memory it uses."""
        views = *self.reads, *self.writes
        return [source.within or source for x in views if type(source := x.source) is Buffer]

    def followed_by(self, step: "Step", later: bool) -> "Step | None":
        """One step for both, if there can be one. `later` steps may read its result too."""
        return None

    def sharing(self) -> Iterable[tuple[Buffer, Buffer]]:
        """Each buffer that it reads and one that it writes, which could be the same memory."""
        return ()

    def kept(self, live: set[Buffer]) -> "Step | None":
        """What is left of it if only these buffers are read later."""
        needed = not self.writes or any((y.source.within or y.source) in live for y in self.writes)
        return self if needed else None


class Copy(Step):
    """Of one whole buffer to another. It is dropped if the two can be given the same place."""

    def sharing(self) -> Iterator[tuple[Buffer, Buffer]]:
        yield self.reads[0].source, self.writes[0].source


@dataclass(eq=False)
class Nest(Step):
    """Loops around terms. Its operands are `reads`, then `writes`; each has an axis for each loop.

    The loops may be nested in any order, and come in that of the largest operand's memory.
    """

    loops: Sequence[Extent]
    terms: tuple[Term, ...]
    numbers: Sequence[bytes]
    """Each is in its term's dtype, or in float32 for half precision."""
    stores: tuple[Store, ...]
    """One for each of `writes`."""

    def __post_init__(self) -> None:
        check(self.loops, self.reads, self.writes, self.terms, self.stores)

    @property
    def sizes(self) -> list[int]:
        return [loop.size for loop in self.loops]

    @property
    def reduced(self) -> list[bool]:
        return [loop.role == "reduced" for loop in self.loops]

    @property
    def operands(self) -> list[View]:
        return [*self.reads, *self.writes]

    def sole_load(self, source: Buffer) -> int | None:
        """The operand by which it reads a buffer, if there is just one, and no index in the way."""
        loads = [i for i, x in enumerate(self.reads) if x.source is source]
        gathers = any(term.op == "load" and term.args and term.leaf in loads for term in self.terms)
        if len(loads) != 1 or gathers or any(store.at is not None for store in self.stores):
            return None
        return None if self.reads[loads[0]].offset else loads[0]

    def sharing(self) -> Iterator[tuple[Buffer, Buffer]]:
        if any(store.at is not None for store in self.stores):
            return
        gathered = {term.leaf for term in self.terms if term.op == "load" and term.args}
        sources = [x.source for x in self.operands]
        for y in (y for y in self.writes if self._one_for_each_row(y)):
            for i, x in enumerate(self.reads):
                alike = x.axes == y.axes and self._one_for_each_row(x) and i not in gathered
                alone = sources.count(x.source) == 1 == sources.count(y.source)
                if alike and alone and x.source.itemsize == y.source.itemsize:
                    yield x.source, y.source

    def _one_for_each_row(self, x: View) -> bool:
        """Whether it is a whole buffer that only the loops which are not reduced go through."""
        pairs = [*zip(x.axes, self.reduced, strict=True)]
        still = all(reach(axis) == 1 for axis, reduced in pairs if reduced)
        return (
            still and x._replace(axes=tuple([axis for axis, reduced in pairs if not reduced])).whole
        )


def copying(x: View, y: View) -> Nest:
    """The nest that copies one view to another. Each has one axis."""
    return Nest([x], [y], [Extent(x.size)], (Term("load", x.dtype, (), 0),), [], (Store(0),))


def as_nest(step: Step) -> Nest:
    """A nest as it is, and a `Copy` as one."""
    if type(step) is Nest:
        return step
    buffers = step.reads[0].source, step.writes[0].source
    return copying(*(View.of(x, x.dtype, [x.count]) for x in buffers))


@dataclass(eq=False)
class Table(Step):
    """A nest of at most one loop, which runs on each of some rows. Its own size means nothing.

    A row is cut into pieces, which any thread may take. Each piece has its own result of a
    reduction, and those of one row lie side by side.
    """

    nest: Nest
    columns: Sequence[Sequence[View]]
    """For each of the nest's operands, where it starts in each row."""
    sizes: Sequence[int]
    piece: int
    """The most elements of a piece. So a sum's order depends on no number of threads."""

    @classmethod
    def of(
        cls, nest: Nest, columns: Sequence[Sequence[View]], sizes: Sequence[int], piece: int
    ) -> "Table":
        count = len(nest.reads)
        reads, writes = ([*itertools.chain(*part)] for part in (columns[:count], columns[count:]))
        return cls(reads, writes, nest, columns, sizes, piece)

    @property
    def by_piece(self) -> list[int]:
        """The operands to which each piece writes one number."""
        return [
            i for i, y in enumerate(self.nest.writes, len(self.nest.reads)) if not any(y.strides)
        ]

    def sharing(self) -> Iterable[tuple[Buffer, Buffer]]:
        return self._sharing

    @cached_property
    def _sharing(self) -> dict[tuple[Buffer, Buffer], None]:
        uses = Counter(x.source for x in (*self.reads, *self.writes))
        column_of = {
            x.source: column for x, column in zip(self.nest.operands, self.columns, strict=True)
        }
        found: dict[tuple[Buffer, Buffer], None] = {}
        for read, written in () if any(self.nest.reduced) else self.nest.sharing():
            for x, y, size in zip(column_of[read], column_of[written], self.sizes, strict=True):
                a, b = x.source, y.source
                if uses[a] == 1 == uses[b] and a.count == size == b.count:
                    found[a, b] = None
        return found


class Slice(NamedTuple):
    """A buffer that goes through another."""

    moving: Any
    first: Any
    step: Any
    """In bytes."""


@dataclass(eq=False)
class Turn(Step):
    """One end of a loop of so many turns. It is never dropped."""

    done: View
    """Where a target may count them."""
    count: int
    slices: Sequence[Slice]
    start: Step | None = None
    """The step before the body, if this is the one after it."""

    def kept(self, live: set[Buffer]) -> Step:
        return self
