"""The kernel of a region: loops around terms, with one loop in the lanes of a vector.

A task's rows are the turns of the outer loops, and its columns those of the vector's loop. Inner
loops are the reduced or the ordered ones; they are gone through once for each depth of reductions.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from portarr.dispatch.cache import cached_property
from portarr.ops.scatter import COMBINE
from portarr.plugin import HALF, host_dtype, wide_dtype
from portarr_ext.host.llvm.code import BITS, Lanes, Variable
from portarr_ext.host.llvm.exponentials import loose_exp
from portarr_ext.host.llvm.functions import compute
from portarr_ext.host.llvm.pointers import Pointer, first_lanes, rounded
from portarr_ext.host.runtime.frames import Task
from portarr_ext.lowering.memory import LINE
from portarr_ext.lowering.terms import REDUCTIONS, Store, Term, depths, varying

_WORTH_SAVING = 12
"""The cost from which a later pass reads a term back, and does not compute it again."""
MOST_SAVED = 4
NEAR = 1, 2, -1
"""The strides at which whole vectors are loaded. The parts of a complex array have the second."""
_AT_A_TIME = 16
"""How many terms of a long sum a lane adds in float32, before it adds that to a float64."""
_AHEAD = 8
"""How many turns ahead an inner loop asks for lines that no CPU would foresee."""
_STREAMED_AHEAD = 2048
"""The bytes ahead at which a stream is asked for. A CPU's own requests stop at each page's end."""


class Moves(NamedTuple):
    """Along which loops an operand's offset, or a term's value, changes."""

    at_all: bool
    inside: bool
    """Along an inner loop."""
    lanes: bool


@dataclass(frozen=True)
class Form:
    """What a kernel is compiled for."""

    terms: tuple[Term, ...]
    stores: tuple[Store, ...]
    moves: tuple[Moves, ...]
    steps: tuple[int | None, ...]
    """For each operand, the stride of its lanes if that is one of `NEAR`."""
    width: int
    whole: bool
    """Whether a row has any whole vector."""
    ragged: bool
    """Whether it ends with a part of one."""
    across: bool
    """Whether the vector's loop is an inner one."""
    unrolled: tuple[int | None, ...] = ()
    """For each other inner loop, its size if that is small."""
    long: bool = False
    """Whether sums have so many terms that float32 would lose digits."""
    saves: bool = False
    """Whether the terms of a row fit in scratch memory."""
    far: bool = False
    """Whether the last inner loop has long strides."""
    woven: tuple[int, ...] = ()
    """The results whose elements alternate in memory with those of the next."""
    single: bool = False
    """Whether the vector's loop is the last of several inner ones, and has just one turn."""
    streamed: tuple[int, ...] = ()
    """The operands that are read in order, and are too large to be in a near cache."""


class Loop(NamedTuple):
    size: Any
    strides: Sequence[Any]


class Frame(NamedTuple):
    form: Form
    operands: Sequence[Any]
    """Each is a pointer, or the first offset of a `position`."""
    numbers: Sequence[Any]
    outer: Sequence[Loop]
    inner: Sequence[Loop]
    lane_strides: Sequence[Any]


class _At(NamedTuple):
    """A point in the loops, and the terms that are known there."""

    offsets: Sequence[Lanes]
    known: dict[int, Lanes]
    used: Lanes | None = None
    """The lanes that are in use, if not all."""

    def moved(self, turns: Lanes, strides: Sequence[Any]) -> "_At":
        offsets = [at + turns * stride for at, stride in zip(self.offsets, strides, strict=True)]
        return _At(offsets, dict(self.known), self.used)


def _moves(form: Form) -> list[Moves]:
    """Along which loops each term changes."""
    of_reductions = Moves(at_all=True, inside=False, lanes=not form.across)
    columns = zip(of_reductions, *form.moves, strict=True)
    found = (varying(form.terms, operands, reductions) for reductions, *operands in columns)
    return [*map(Moves, *found)]


def nest(task: Task, frame: Frame) -> None:
    _Writer(task, frame).rows()


class _Writer:
    def __init__(self, task: Task, frame: Frame) -> None:
        self.task, self.code, self.frame = task, task.code, frame
        self.form = form = frame.form
        self.terms, self.moves, self.depths = form.terms, _moves(form), depths(form.terms)
        self.stores = [*enumerate(form.stores, len(frame.operands) - len(form.stores))]
        self.lane_strides = [
            step or (stride if moves.lanes else 0)
            for step, moves, stride in zip(form.steps, form.moves, frame.lane_strides, strict=True)
        ]

    def rows(self) -> None:
        code, task, (*slow, fast) = self.code, self.task, self.frame.outer
        start = _At([code.number(0)] * len(self.frame.operands), {})
        self._hoist(start, lambda moves: not moves.at_all)
        if code.unrolls or not slow:  # a kernel that is unrolled has one task
            for turns in itertools.product(*(code.range(0, loop.size) for loop in slow)):
                at = start
                for i, loop in zip(turns, slow, strict=True):
                    at = at.moved(i, loop.strides)
                self._rows(at, task.top, fast.size if slow else task.bottom)
            return
        row = code.variable(task.top)
        with code.as_long_as(lambda: row.value < task.bottom):
            at, first = start, row.value % fast.size
            rest = row.value // fast.size
            for loop in reversed(slow):
                at, rest = at.moved(rest % loop.size, loop.strides), rest // loop.size
            turns = (fast.size - first).at_most(task.bottom - row.value)
            self._rows(at, first, first + turns)
            row.value += turns

    def _rows(self, at: _At, first: Any, end: Any) -> None:
        """Some turns of the last outer loop."""
        for i in self.code.range(first, end):
            row = at.moved(i, self.frame.outer[-1].strides)
            self._hoist(row, lambda moves: not (moves.inside or moves.lanes))
            for part in [row] if self.form.across else self._vectors(row):
                self._passes(part)

    def _hoist(self, at: _At, wanted: Callable[[Moves], bool], depth: int = 0) -> None:
        for i, moves in enumerate(self.moves):
            if wanted(moves) and self.depths[i] <= depth:
                self._value(i, at)

    def _vectors(self, at: _At) -> Iterator[_At]:
        form, left, right = self.form, self.task.left, self.task.right
        if form.single:
            yield at.moved(self.code.number(0), self.lane_strides)
            return
        end = left + ((right - left) & -form.width) if form.ragged else right
        for column in self.code.range(left, end, form.width) if form.whole else ():
            yield at.moved(column, self.lane_strides)
        if form.ragged:
            with self.code.when(end < right):
                yield at.moved(end, self.lane_strides)._replace(used=right - end)

    def _inside(self, at: _At, level: int = 0) -> Iterator[_At]:
        if level == len(self.frame.inner):
            yield from self._vectors(at) if self.form.across else [at]
            return
        (size, strides), fixed = self.frame.inner[level], self.form.unrolled[level]
        for i in map(self.code.number, range(fixed)) if fixed else self.code.range(0, size):
            own = at.moved(i, strides)
            if self.form.far and level + 1 == len(self.frame.inner):
                self._prefetch(own.moved(self.code.number(_AHEAD), strides))
            yield from self._inside(own, level + 1)

    def _prefetch(self, at: _At) -> None:
        for x, offset, moves in zip(self.frame.operands, at.offsets, self.form.moves, strict=True):
            if type(x) is Pointer and moves.inside and moves.lanes:
                for lane in range(0, self.form.width, 16):
                    (x + offset + lane).prefetch()

    def _passes(self, at: _At) -> None:
        inner = [pair for pair in self.stores if self._is_inside(*pair)]
        passes = []
        for depth in range(max(self.depths) + 1):
            sums = [i for i, x in enumerate(self.terms) if x.op in REDUCTIONS]
            sums = [i for i in sums if self.depths[i] == depth + 1]
            stores = [pair for pair in inner if self._depth(pair[1]) == depth]
            roots = [*(self.terms[i].args[0] for i in sums), *(own.term for _, own in stores)]
            passes.append((sums, stores, roots))
        saved = self._saved([roots for *_, roots in passes]) if self.form.saves else {}
        for depth, (sums, stores, roots) in enumerate(passes):
            self._hoist(at, lambda moves: not moves.inside, depth)
            if not roots:
                continue
            totals = {i: self.code.variable(self._neutral(i)) for i in sums}
            zeros, turns = self.code.number(0, "float64", self.form.width), self.code.variable(0)
            long = {i: self.code.variable(zeros) for i in sums if self._is_long(i)}
            place = self.code.variable(self.task.scratch.address)
            for own in self._inside(at):
                for i, first in saved.items() if depth else ():
                    if first < depth:
                        own.known[i] = self._kept(place, saved, i).load(self.form.width)
                for i, total in totals.items():
                    total.value = self._added(i, total.value, own)
                for i in (i for i, first in saved.items() if first == depth):
                    self._kept(place, saved, i).store(self._value(i, own).repeated(self.form.width))
                self._store(stores, own)
                place.value += self._kept_bytes(saved)
                turns.value += 1
                with self.code.when((turns.value & _AT_A_TIME - 1) == 0) if long else nullcontext():
                    self._carry(totals, long)
            self._carry(totals, long)
            for i, total in (totals | long).items():
                combine = functools.partial(compute, COMBINE[self.terms[i].op])
                result = total.value.folded(combine) if self.form.across else total.value
                at.known[i] = rounded(result, self.terms[i].dtype)
        self._store([pair for pair in self.stores if pair not in inner], at)

    def _is_inside(self, operand: int, store: Store) -> bool:
        if store.at is not None:  # every turn counts, even if all store the same
            return True
        return self.form.moves[operand].inside or self.moves[store.term].inside

    def _depth(self, store: Store) -> int:
        return max(self.depths[i] for i in store.terms)

    # Terms that one pass leaves in scratch memory for later ones

    def _saved(self, passes: Sequence[Sequence[int]]) -> dict[int, int]:
        """For each, the pass that computes it."""
        costs: list[int] = []
        for term, moves in zip(self.terms, self.moves, strict=True):
            own = min(term.cost + sum(costs[i] for i in term.args), _WORTH_SAVING)
            costs.append(own * moves.inside)
        first: dict[int, int] = {}
        saved: dict[int, int] = {}
        for depth, roots in enumerate(passes):
            waiting, seen = [*roots], set()
            while waiting:
                if (i := waiting.pop()) in seen or not self.moves[i].inside:
                    continue
                seen.add(i)
                earlier = first.setdefault(i, depth) < depth
                if (
                    earlier
                    and costs[i] >= _WORTH_SAVING
                    and self.moves[i].lanes
                    and len(saved) < MOST_SAVED
                ):
                    saved[i] = first[i]
                elif i not in saved:
                    waiting += self.terms[i].args
        return saved

    def _kept_bytes(self, terms: Any) -> int:
        return sum(-(-BITS[wide_dtype(self.terms[i].dtype)] // 8) for i in terms) * self.form.width

    def _kept(self, place: Any, saved: dict[int, int], i: int) -> Pointer:
        before = self._kept_bytes([*saved][: [*saved].index(i)])
        return Pointer.at(place.value + before, wide_dtype(self.terms[i].dtype))

    # Reductions

    def _is_long(self, i: int) -> bool:
        op, dtype, _, _ = self.terms[i]
        return self.form.long and op == "sum" and wide_dtype(dtype) == "float32"

    def _carry(self, totals: dict[int, Variable], long: dict[int, Variable]) -> None:
        for i, wide in long.items():
            wide.value += totals[i].value.astype("float64")
            totals[i].value = 0

    def _neutral(self, i: int) -> Lanes:
        op, dtype = self.terms[i].op, wide_dtype(self.terms[i].dtype)
        if op == "sum":
            return self.code.number(0, dtype, self.form.width)
        limits: Any = np.iinfo(dtype) if "int" in dtype else None
        ends = (limits.min, limits.max) if limits else (-math.inf, math.inf)
        value = op == "min" if dtype == "bool" else ends[op == "min"]
        return self.code.number(value, dtype, self.form.width)

    def _added(self, i: int, total: Lanes, at: _At) -> Lanes:
        op, _, (arg,), _ = self.terms[i]
        if op == "sum" and self._fuses(arg) and total.dtype == self.terms[arg].dtype:
            a, b = (self._value(own, at) for own in self.terms[arg].args)
            new = a.times_plus(b, total)
        else:
            new = compute(COMBINE[op], total, self._value(arg, at).astype(total.dtype))
        if at.used is None or not self.form.across:
            return new
        return first_lanes(at.used, self.form.width).select(new, total)

    # Terms

    def _fuses(self, i: int) -> bool:
        """Whether it is a product that may be added with no rounding of its own."""
        op, dtype, _, loose = self.terms[i]
        return (
            op == "multiply"
            and bool(loose)
            and dtype in ("float32", "float64")
            and self._uses[i] == 1
        )

    @cached_property
    def _uses(self) -> list[int]:
        used = [i for term in self.terms for i in term.args] + [x.term for x in self.form.stores]
        return np.bincount(used, minlength=len(self.terms)).tolist()

    def _value(self, i: int, at: _At) -> Lanes:
        waiting = [i]
        while waiting:
            if (own := waiting[-1]) in at.known:
                waiting.pop()
            elif unknown := [arg for arg in self.terms[own].args if arg not in at.known]:
                waiting += reversed(unknown)
            else:
                at.known[own] = self._computed(own, at)
        return at.known[i]

    def _computed(self, i: int, at: _At) -> Lanes:
        op, dtype, args, leaf = self.terms[i]
        values = [at.known[arg] for arg in args]
        if op == "number":
            return self.frame.numbers[leaf]
        if op == "integer":
            return self.code.number(leaf, dtype)
        if op == "load":
            return self._load(leaf, at, *values)
        if op == "position":
            first = (self.frame.operands[leaf] + at.offsets[leaf]).astype(dtype)
            if not self.form.moves[leaf].lanes:
                return first
            stride = self.code.number(self.lane_strides[leaf]).astype(dtype)
            return first + self.code.numbers(range(self.form.width), dtype) * stride
        if op == "exp" and leaf:
            return rounded(loose_exp(*values), dtype)
        if op == "add":
            for product, other in (args, args[::-1]):
                if self._fuses(product) and {*self.terms[product].args} <= at.known.keys():
                    a, b = (at.known[arg] for arg in self.terms[product].args)
                    return a.times_plus(b, at.known[other])
        return rounded(values[0] if op == "astype" else compute(op, *values), dtype)

    def _lanes(self, operand: int, at: _At, further: Lanes | None) -> list[Lanes]:
        """The offset of each lane. Those that are not in use repeat the last that is."""
        lanes = map(self.code.number, range(self.form.width))
        used = lanes if at.used is None else (i.at_most(at.used - 1) for i in lanes)
        offsets = [i * self.lane_strides[operand] for i in used]
        return offsets if further is None else [x + further.lane(i) for i, x in enumerate(offsets)]

    def _load(self, operand: int, at: _At, further: Lanes | None = None) -> Lanes:
        x = self.frame.operands[operand] + at.offsets[operand]
        if further is not None and further.width == 1:
            x, further = x + further, None
        if further is None and not self.form.moves[operand].lanes:
            return x.load()
        step, width = self.form.steps[operand], self.form.width
        if further is None and operand in self.form.streamed:
            for start in range(0, width * host_dtype(x.dtype).itemsize, LINE):
                (x.of("uint8") + (_STREAMED_AHEAD + start)).prefetch()
        if further is None and (step == 1 or width == 1):
            return x.load(width, at.used)
        if further is None and at.used is None and step == -1:
            return (x + (1 - width)).load(width).shuffled(range(width)[::-1])
        if further is None and at.used is None and step == 2:  # and nothing beyond the last lane
            lanes = [*range(0, width, 2), *range(width + 1, 2 * width, 2)]
            return x.load(width).shuffled(lanes, (x + (width - 1)).load(width))
        return x.gather(self._lanes(operand, at, further))

    def _store(self, stores: Sequence[tuple[int, Store]], at: _At) -> None:
        # A result may have the place of an operand, so nothing is stored until all is known.
        values = {
            operand: [self._stored(operand, term, at), *(self._value(i, at) for i in index)]
            for operand, (term, *index) in ((operand, store.terms) for operand, store in stores)
        }
        for operand in self.form.woven:
            if {operand, operand + 1} <= values.keys():
                self._weave(operand, values.pop(operand)[0], values.pop(operand + 1)[0], at)
        for operand, store in (pair for pair in stores if pair[0] in values):
            value, *further = values[operand]
            if store.combine:
                value = compute(store.combine, self._load(operand, at, *further), value)
            y = functools.reduce(
                operator.add, further, self.frame.operands[operand] + at.offsets[operand]
            )
            if not self.form.moves[operand].lanes:
                y.store(value.lane(0))
            elif self.form.steps[operand] == 1:
                y.store(value.repeated(self.form.width), at.used)
            else:
                y.scatter(value.repeated(self.form.width), self._lanes(operand, at, None))

    def _weave(self, operand: int, even: Lanes, odd: Lanes, at: _At) -> None:
        width, y = self.form.width, self.frame.operands[operand] + at.offsets[operand]
        lanes = [i // 2 + i % 2 * width for i in range(2 * width)]
        both = even.repeated(width).shuffled(lanes, odd.repeated(width))
        y.store(both, None if at.used is None else 2 * at.used)

    def _stored(self, operand: int, i: int, at: _At) -> Lanes:
        """A term, or what it only rounds as its store will."""
        op, dtype, args, _ = self.terms[i]
        twice = op == "astype" and dtype in HALF and dtype == self.frame.operands[operand].dtype
        return self._value(args[0] if twice else i, at)
