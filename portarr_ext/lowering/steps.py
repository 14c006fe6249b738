"""What a lowered program is made of. A target adds kinds of its own."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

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

    def buffers(self) -> Iterator[Buffer]:
        """Those whose memory it uses."""
        sources = (x.source for x in (*self.reads, *self.writes) if type(x.source) is Buffer)
        return (source.within or source for source in sources)

    def followed_by(self, step: "Step", later: bool) -> "Step | None":
        """One step for both, if there can be one. `later` steps may read its result too."""
        return None

    def sharing(self) -> Iterator[tuple[Buffer, Buffer]]:
        """Each buffer that it reads and one that it writes, which could be the same memory."""
        return iter(())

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
        own = [i for i, x in enumerate(self.reads) if x.source is source]
        gathers = any(term.op == "load" and term.args and term.leaf in own for term in self.terms)
        if len(own) != 1 or gathers or any(store.at is not None for store in self.stores):
            return None
        return None if self.reads[own[0]].offset else own[0]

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
