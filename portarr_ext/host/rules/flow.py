"""Loops and branches, as jumps in the list of kernels."""

import math
from collections.abc import Sequence
from typing import Any

from portarr.plugin import Scan, Site
from portarr_ext.host.kernels import control
from portarr_ext.host.kernels.control import Branch, Marker, Turns
from portarr_ext.host.runtime.frames import Call
from portarr_ext.host.target import HOST
from portarr_ext.lowering.lower import Lowering
from portarr_ext.lowering.rules.scan import Carry, ScanArrays, hoisted
from portarr_ext.lowering.views import View

_NOTHING = Call(control.nothing, None)


def _mark(lowering: Lowering, reads: Sequence[View] = (), writes: Sequence[View] = ()) -> Marker:
    lowering.barrier()
    return lowering.add(Marker(reads, writes, _NOTHING))


def _jump(marker: Marker, to: Marker, unless: View | None = None) -> None:
    marker.call, marker.to = Call(control.branch, Branch(unless, to)), to


@HOST.rules.add("while_loop")
def _while_loop(lowering: Lowering, loop: Any, site: Any, *arrays: View) -> Sequence[View]:
    first, in_test, in_body = loop.parted(arrays)
    test_body, in_test = hoisted(lowering, loop.bodies[0], in_test)
    body, in_body = hoisted(lowering, loop.bodies[1], in_body)
    counts = loop.bound is not None
    carry = Carry(lowering, [*first, *[View.number(0, "int64")] * counts])
    start = _mark(lowering, carry.before, carry.inside)
    values, counted = carry.inside[: len(first)], carry.inside[len(first) :]
    (going,) = lowering.program(test_body, [*values, *in_test])
    for count in counted:
        room = lowering.each("less", count, loop.bound, gives="bool")
        going = lowering.apply("logical_and", "bool", going, room)
    # The loop may end here, so the whole carry must still be what it was.
    test = _mark(lowering, [going := lowering.stored(going), *carry.inside])
    new = lowering.program(body, [*values, *in_body])
    carry.update([*new, *(lowering.each("add", count, 1) for count in counted)])
    end = _mark(lowering, carry.after)
    end.turns = loop.bound if counts else math.inf
    lowering.loops.append((start, end))
    _jump(end, start)
    _jump(test, end, going)
    return tuple(carry.after[: len(first)])


@HOST.rules.add("scan")
@HOST.rules.add("counted_scan", lambda scan, *args: scan.length > 0)
def _scan(lowering: Lowering, scan: Scan, site: Site, *arrays: View) -> Sequence[View]:
    loop = ScanArrays(lowering, scan, arrays, False)
    start, end = Marker((), (), _NOTHING), Marker((), (), _NOTHING, turns=scan.length)
    for marker, other, write in ((start, end, control.begin), (end, start, control.advance)):
        count = loop.carry.inside[0] if scan.counted else scan.length  # the carry has one place
        marker.call = Call(write, Turns(loop.done, count, loop.slices, other, scan.reverse))
        marker.to = other
    return loop.lower(start, end)


@HOST.rules.add("cond")
def _cond(lowering: Lowering, cond: Any, site: Any, chosen: View, *arrays: View) -> Sequence[View]:
    results = [View.new(dtype, shape) for shape, dtype in cond.made]
    marks = [_mark(lowering, [chosen := lowering.stored(chosen)])]
    for body, given in zip(cond.bodies, cond.parted(arrays), strict=True):
        for y, target in zip(lowering.program(body, given), results, strict=True):
            lowering.copy(y, target)
        marks.append(_mark(lowering, results))
    _jump(marks[0], marks[1], chosen)
    _jump(marks[1], marks[2])
    return tuple(results)
