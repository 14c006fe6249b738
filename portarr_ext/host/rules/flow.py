"""Loops that stop early, and branches, as jumps in the list of kernels."""

from collections.abc import Sequence
from typing import Any

from portarr.plugin import Scan, Site
from portarr_ext.host.kernels import control
from portarr_ext.host.runtime.frames import Call, Kernel
from portarr_ext.host.target import HOST
from portarr_ext.lowering.lower import Lowering
from portarr_ext.lowering.rules.scan import Carry, ScanArrays
from portarr_ext.lowering.steps import Step
from portarr_ext.lowering.views import Buffer, View

_NOTHING = Call(control.nothing, None)


class _Marker(Kernel):
    """A step that is never dropped."""

    def kept(self, live: set[Buffer]) -> Step:
        return self


def _mark(
    lowering: Lowering, reads: Sequence[View] = (), writes: Sequence[View] = (), call: Any = None
) -> Kernel:
    lowering.barrier()
    return lowering.add(_Marker(reads, writes, call or _NOTHING))


@HOST.rules.add("while_loop")
def _while_loop(lowering: Lowering, loop: Any, site: Any, *arrays: View) -> Sequence[View]:
    first, in_test, in_body = loop.parted(arrays)
    counts = loop.bound is not None
    carry = Carry(lowering, [*first, *[View.number(0, "int64")] * counts])
    start = _mark(lowering, carry.before, carry.inside)
    values, counted = carry.inside[: len(first)], carry.inside[len(first) :]
    (going,) = lowering.program(loop.bodies[0], [*values, *in_test])
    for count in counted:
        room = lowering.each("less", count, loop.bound, gives="bool")
        going = lowering.apply("logical_and", "bool", going, room)
    # The loop may end here, so the whole carry must still be what it was.
    test = _mark(lowering, [going := lowering.stored(going), *carry.inside])
    new = lowering.program(loop.bodies[1], [*values, *in_body])
    carry.update([*new, *(lowering.each("add", count, 1) for count in counted)])
    end = _mark(lowering, carry.after, (), Call(control.branch, control.Branch(None, start)))
    lowering.loops.append((start, end))
    test.call = Call(control.branch, control.Branch(going, _mark(lowering)))
    return tuple(carry.after[: len(first)])


@HOST.rules.add("counted_scan", lambda scan, *args: scan.length > 0)
def _counted_scan(lowering: Lowering, scan: Scan, site: Site, *arrays: View) -> Sequence[View]:
    loop, after = ScanArrays(lowering, scan, arrays, False), _Marker((), (), _NOTHING)

    def turn(reads: Sequence[View], writes: Sequence[View], start: Step | None = None) -> Step:
        frame = control.Turns(loop.done, reads[0], loop.slices, start or after, scan.reverse)
        return _Marker(reads, writes, Call(control.advance if start else control.begin, frame))

    results = loop.lower(turn, turn)
    lowering.add(after)
    return results


@HOST.rules.add("cond")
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
