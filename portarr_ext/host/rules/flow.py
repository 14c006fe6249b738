"""Loops, branches and checks of indices, as jumps in the list of kernels."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from portarr.ops.lookup import in_range
from portarr_ext.host.kernels import control
from portarr_ext.host.runtime.frames import Call, Kernel
from portarr_ext.host.target import HOST
from portarr_ext.lowering.lower import Lowering
from portarr_ext.lowering.steps import Step
from portarr_ext.lowering.views import Buffer, View


class _Marker(Kernel):
    """A step that is never dropped."""

    def kept(self, live: set[Buffer]) -> Step:
        return self


def _mark(
    lowering: Lowering, reads: Sequence[View] = (), writes: Sequence[View] = (), call: Any = None
) -> Kernel:
    lowering.barrier()
    return lowering.add(_Marker(reads, writes, call or Call(control.nothing, None)))


class _Carry:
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


def _slice(x: View, reverse: bool) -> tuple[View, control.Slice]:
    """The view of one step's part, and how that moves."""
    x = x.flipped([0]) if reverse else x
    moving = Buffer(x.source.dtype, 0, within=x.source.within or x.source)
    return View(moving, x.dtype, x.axes[1:]), control.Slice(
        moving, x, x.strides[0] * moving.itemsize
    )


@HOST.rule("scan", lambda scan, *args: scan.length > 0, of_instance=True)
def _scan(lowering: Lowering, scan: Any, site: Any, *arrays: View) -> Sequence[View]:
    first, xs, closed = scan.parted(arrays)
    xs = [x if len((x := lowering.stored(own)).axes[0]) <= 1 else lowering.tidy(x) for own in xs]
    carry, done = _Carry(lowering, first), View.new("int64", ())
    ys = [View.new(dtype, shape) for shape, dtype in scan.made[len(first) :]]
    slices = [_slice(x, scan.reverse) for x in (*xs, *ys)]
    turns = control.Turns(done, scan.length, [moves for _, moves in slices])
    start = _mark(
        lowering, [*carry.before, *xs], [*carry.inside, *ys, done], Call(control.begin, turns)
    )
    parts = [part for part, _ in slices]
    results = lowering.program(scan.bodies[0], [*carry.inside, *parts[: len(xs)], *closed])
    for y, target in zip(results[len(first) :], parts[len(xs) :], strict=True):
        lowering.store(y, target)
    carry.update(results[: len(first)])
    call = Call(control.advance, turns._replace(start=start))
    lowering.loops.append((start, _mark(lowering, [*carry.after, *xs, *ys, done], (), call)))
    return *carry.after, *ys


@HOST.rule("while_loop", of_instance=True)
def _while_loop(lowering: Lowering, loop: Any, site: Any, *arrays: View) -> Sequence[View]:
    first, in_test, in_body = loop.parted(arrays)
    counts = loop.bound is not None
    carry = _Carry(lowering, [*first, *[View.number(0, "int64")] * counts])
    start = _mark(lowering, carry.before, carry.inside)
    values, counted = carry.inside[: len(first)], carry.inside[len(first) :]
    (going,) = lowering.program(loop.bodies[0], [*values, *in_test])
    for count in counted:
        room = lowering.apply("less", "bool", count, View.number(loop.bound, "int64"))
        going = lowering.apply("logical_and", "bool", going, room)
    # The loop may end here, so the whole carry must still be what it was.
    test = _mark(lowering, [going := lowering.stored(going), *carry.inside])
    new = lowering.program(loop.bodies[1], [*values, *in_body])
    carry.update(
        [*new, *(lowering.apply("add", "int64", n, View.number(1, "int64")) for n in counted)]
    )
    end = _mark(lowering, carry.after, (), Call(control.branch, control.Branch(None, start)))
    lowering.loops.append((start, end))
    test.call = Call(control.branch, control.Branch(going, _mark(lowering)))
    return tuple(carry.after[: len(first)])


@HOST.rule("cond", of_instance=True)
def _cond(lowering: Lowering, cond: Any, site: Any, chosen: View, *arrays: View) -> Sequence[View]:
    results = [View.new(dtype, shape) for shape, dtype in cond.made]
    marks = [_mark(lowering, [chosen := lowering.stored(chosen)])]
    for body, given in zip(cond.bodies, cond.parted(arrays), strict=True):
        for y, target in zip(lowering.program(body, given), results, strict=True):
            lowering.copy(y, target)
        marks.append(_mark(lowering, results))
        marks.append(_mark(lowering))
    marks[0].call = Call(control.branch, control.Branch(chosen, marks[2]))
    marks[1].call = Call(control.branch, control.Branch(None, marks[4]))
    return tuple(results)


@dataclass(eq=False)
class _Check(Kernel):
    error: Callable[[int], None]


def _raise(dtype: str, allowed: range, what: str, line: Any, found: int) -> None:
    try:
        in_range(np.array(found).astype(dtype), allowed, what)
    except IndexError as error:
        error.add_note(f"in the compiled in_range from {line}")
        raise


@HOST.rule("in_range")
def _in_range(lowering: Lowering, ids: View, allowed: range, what: str) -> View:
    ids, along = lowering.stored(ids), range(len(ids.axes))
    wide = lowering.astype(ids, "int64")
    ends = [lowering.reduce(op, wide, along) for op in ("min", "max")]
    ends = [*map(lowering.stored, ends)]
    call = Call(control.check, control.Check(ends[0], ends[1], allowed.start, allowed.stop))
    error = functools.partial(_raise, ids.dtype, allowed, what, lowering.line)
    lowering.add(_Check(ends, (), call, error))
    return ids
