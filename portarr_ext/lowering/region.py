"""Elementwise work and reductions that one kernel will do.

A region's space is a row of positions. An array that it computes is a view of those, which can be
transposed, reshaped and broadcast like any other. Each operand is one axis: its offset at each
position.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from portarr.plugin import HALF, host_dtype
from portarr_ext.lowering import axes
from portarr_ext.lowering.axes import Axis, Misfit, cuts, finest, merged, numbered, reach
from portarr_ext.lowering.steps import Nest, Step
from portarr_ext.lowering.terms import REDUCTIONS, Extent, Role, Store, Term, needed
from portarr_ext.lowering.views import Buffer, View

MOST_TERMS = 500
"""Of a region, and of the copies that it stores. Its operands must fit in a kernel's arguments."""
_MOST_LARGE = 8
"""Of the operands that are as large as a region, all of which must be kept until it runs."""
_MOST_COPIED = 200
REPEATABLE = 4
"""The cost up to which a term is computed again wherever it is broadcast."""


def number_bytes(value: float, dtype: str) -> bytes:
    """A number of that dtype as a register holds it, which for half precision is as float32."""
    with np.errstate(over="ignore"):
        held = np.array(value, host_dtype(dtype))
    return (held.astype(np.float32) if dtype in HALF else held).tobytes()


class Pending(NamedTuple):
    """The source of a view of a term."""

    region: "Region"
    term: int
    by_row: bool
    """Whether its views leave out the reduced factors."""


class Region(Step):
    """A leaf of one of its terms is a number's bytes, or a view with one axis."""

    def __init__(self, size: int) -> None:
        super().__init__((), ())
        self.size = size
        self.open = True
        """It takes no more terms once a later step depends on it."""
        self.rows: Axis | None = None
        """The row of each position, if it reduces: the reduced factors have stride 0."""
        self.ordered = False
        """Whether positions may store to one place, and so must keep their order. It then reduces
        nothing, as a kernel's inner loops are either the reduced ones or the ordered ones."""
        self.terms: list[Term] = []
        self.stores: list[tuple[Store, View]] = []
        self._numbers: dict[Term, int] = {}
        self._cuts, self.large = {size}, 0
        """How many operands of its own size it keeps alive until it runs."""
        self._lead: Axis = ()
        """The operand with the most elements, whose order results follow."""
        self._memory: dict[tuple[int, bool, bool], View] = {}

    @property
    def has_room(self) -> bool:
        return len(self.terms) < MOST_TERMS and self.large < _MOST_LARGE

    def _admitted(self, axis: Axis) -> Axis:
        if not (lengths := cuts(axis)) <= self._cuts:
            finest(self._cuts | lengths)
            self._cuts |= lengths
        return axis

    def add(self, op: str, dtype: str, args: Sequence[int] = (), leaf: object = None) -> int:
        term = Term(op, dtype, tuple(args), leaf)
        if (number := self._numbers.get(term)) is None:
            if type(leaf) is View:
                self._admitted(axis := leaf.axes[0])
                self.large += op == "load" and reach(axis) == self.size >= 1024
                self._lead = (
                    axis if op == "load" and reach(axis) > reach(self._lead) else self._lead
                )
            number = self._numbers[term] = len(self.terms)
            self.terms.append(term)
        return number

    def number(self, value: float, dtype: str) -> int:
        # LLVM makes rotations only of constant shifts and masks. An int64 is more often a stride.
        if "int" in dtype and (abs(value) <= 1 or "64" not in dtype):
            return self.add("integer", dtype, leaf=int(value))
        return self.add("number", dtype, leaf=number_bytes(value, dtype))

    def reduce_to(self, rows: Axis) -> None:
        if self.ordered or self.rows not in (None, rows := numbered(rows)):
            raise Misfit
        self.rows = self._admitted(rows)

    def _positions(self, by_row: bool) -> Axis:
        """Of all the elements, or of the first of each row, as an operand."""
        if not (by_row and self.rows):
            return ((self.size, 1),) if self.size != 1 else ()
        sizes, moves = zip(*self.rows, strict=True)
        steps = zip(sizes, axes.dense(sizes, ()), moves, strict=True)
        return merged((size, step if moving else 0) for size, step, moving in steps)

    def stretched(self, positions: Sequence[Axis]) -> tuple[Axis, ...]:
        """A view of rows that has been broadcast, as one of all the positions in those rows."""
        sizes = [size for size, _ in self.rows or ()]
        steps = zip(sizes, axes.dense(sizes, ()), self.rows or (), strict=True)
        inside = merged((size, step) for size, step, (_, moving) in steps if not moving)
        repeats = [size for axis in positions for size, stride in axis if not stride]
        if np.prod(repeats, dtype=object) != axes.length(inside):
            raise Misfit
        parts = iter(axes.parted(inside, repeats))
        return tuple(
            axes.flat((factor,) if factor[1] else next(parts) for factor in axis)
            for axis in positions
        )

    def laid(self, positions: Sequence[Axis], x: Sequence[Axis]) -> Axis:
        """The axes `x` of an array whose elements are at these positions, as an operand."""
        return self._admitted(_laid(self.size, tuple(positions), tuple(x)))

    def repeats_exactly(self, term: int) -> bool:
        """Whether a term has the same bits in any kernel: nothing in it may round in two ways."""
        terms = (self.terms[i] for i in needed(self.terms, [term]))
        return not any(op == "sum" or (op == "multiply" and leaf) for op, _, _, leaf in terms)

    def copied(self, source: Pending, positions: Axis) -> int:
        """A term that is another's, computed here too. It raises `Misfit` if that is wasteful."""
        other = source.region
        if other is self and positions == self._positions(source.by_row):
            return source.term
        originals = needed(other.terms, [source.term])
        terms = [other.terms[i] for i in originals]
        once = reach(positions) == self.size or numbered(positions) == self.rows
        if not (other.open and other.has_room) or len(terms) > _MOST_COPIED:
            raise Misfit
        rows = None
        if any(term.op in REDUCTIONS for term in terms):
            positions = other.stretched([positions])[0] if source.by_row else positions
            if reach(positions) != self.size:
                raise Misfit
            rows = axes.through(positions, other.rows or ())
        elif not once and sum(term.cost for term in terms) > REPEATABLE:
            raise Misfit
        leaves = [
            x._replace(axes=(self._admitted(axes.through(positions, x.axes[0])),))
            if type(x := term.leaf) is View
            else x
            for term in terms
        ]
        if rows is not None:
            self.reduce_to(rows)
        numbers: dict[int, int] = {}
        for i, (op, dtype, args, _), leaf in zip(originals, terms, leaves, strict=True):
            numbers[i] = self.add(op, dtype, [numbers[arg] for arg in args], leaf)
        return numbers[source.term]

    def layout(self, by_row: bool, in_c_order: bool = False) -> Axis:
        """Where a result would lie in a buffer of its own."""
        positions = self._positions(by_row)
        if in_c_order or not self._lead:
            return numbered(positions)
        sizes = finest(cuts(positions) | cuts(self._lead))
        moving, like = axes.strides(positions, sizes), axes.strides(self._lead, sizes)
        kept = [i for i, stride in enumerate(moving) if stride]
        steps = iter(axes.dense([sizes[i] for i in kept], [like[i] for i in kept]))
        return merged(
            (n, next(steps) if moves else 0) for n, moves in zip(sizes, moving, strict=True)
        )

    def in_memory(self, x: View) -> View:
        """A view of one of its terms, as a view of a buffer that the region fills."""
        _, term, by_row = x.source
        self.open = False
        for in_c_order in (False, True):
            layout = self.layout(by_row, in_c_order)
            if (key := (term, by_row, in_c_order)) not in self._memory:
                dtype = self.terms[term].dtype
                self._memory[key] = View(Buffer(dtype, reach(layout)), dtype, (layout,))
                self.stores.append((Store(term), self._memory[key]))
            try:
                found = tuple([axes.through(axis, self._memory[key].axes[0]) for axis in x.axes])
            except Misfit:
                continue
            return x._replace(source=self._memory[key].source, axes=found)
        raise Misfit

    def kept(self, live: set[Buffer]) -> Nest | None:
        stores = [pair for pair in self.stores if (pair[1].source.within or pair[1].source) in live]
        if not stores:
            return None
        roots = [i for store, _ in stores for i in store.terms]
        places: dict[int | None, int] = {}
        leaves: dict[type, dict[Any, int]] = {View: {}, bytes: {}}
        terms: list[Term] = []
        for i in needed(self.terms, roots):
            op, dtype, args, leaf = self.terms[i]
            if (listed := leaves.get(type(leaf))) is not None:
                leaf = listed.setdefault((leaf, dtype) if op == "number" else leaf, len(listed))
            places[i] = len(terms)
            terms.append(Term(op, dtype, tuple([places[arg] for arg in args]), leaf))
        operands: list[View] = [*leaves[View], *(y for _, y in stores)]
        final = tuple(Store(places[term], places.get(at), how) for (term, at, how), _ in stores)
        reduces = any(term.op in REDUCTIONS for term in terms)
        loops, operands = _loops(operands, self.rows if reduces else None, final)
        reads, writes = operands[: -len(final)], operands[-len(final) :]
        numbers = [raw for raw, _ in leaves[bytes]]
        return Nest(reads, writes, loops, tuple(terms), numbers, final)


@functools.lru_cache(4096)
def _laid(outer: int, positions: tuple[Axis, ...], x: tuple[Axis, ...]) -> Axis:
    factors: list[tuple[int, int, int]] = []
    for axis_positions, other in zip(positions, x, strict=True):
        if len(axis_positions) == 1 == len(other):
            factors.append((axis_positions[0][1], *other[0]))
        else:
            sizes = finest(cuts(axis_positions) | cuts(other))
            steps = (axes.strides(axis, sizes) for axis in (axis_positions, other))
            factors += zip(next(steps), sizes, next(steps), strict=True)
    operand = []
    for step, size, stride in sorted(factors, reverse=True):
        operand += [(outer // (step * size), 0), (size, stride)]  # a reduced factor is a gap
        outer = step
    return merged([*operand, (outer, 0)])


def _loops(
    operands: Sequence[View], rows: Axis | None, stores: Sequence[Store]
) -> tuple[list[Extent], list[View]]:
    """As few loops as serve, and the operands with an axis for each."""
    given = [x.axes[0] for x in operands]
    sizes = finest(set().union(*map(cuts, given), cuts(rows or ())))
    columns = [axes.strides(axis, sizes) for axis in given]
    written = zip(columns[-len(stores) :], stores, strict=True)
    indexed = [column for column, store in written if store.at is not None]
    lead = columns[max(range(len(given)), key=lambda i: (reach(given[i]), -i))]
    # Stores at an index keep their order, as the last one wins.
    order = axes.dense(sizes, () if indexed else lead)
    loops: list[tuple[int, Role, list[int]]] = []
    for i in sorted(range(len(sizes)), key=lambda i: -order[i]):
        size, steps = sizes[i], [column[i] for column in columns]
        role: Role = "free" if all(column[i] for column in indexed) else "ordered"
        if rows and not axes.strides(rows, sizes)[i]:
            role = "reduced"
        if role == "free" and not any(steps):  # only terms that were dropped varied along it
            continue
        if loops and loops[-1][1:] == (role, [size * step for step in steps]):
            size *= loops.pop()[0]
        loops.append((size, role, steps))
    return (
        [Extent(size, role) for size, role, _ in loops],
        [
            x._replace(axes=tuple([((size, steps[i]),) for size, _, steps in loops]))
            for i, x in enumerate(operands)
        ],
    )
