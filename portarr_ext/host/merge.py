"""The small kernels of a long loop as few kernels, which are compiled for their very sizes.

A kernel that serves every shape spends longer on finding its operands and counting its loops than
on a few elements. Merged, each is written out in turn, and results pass on in registers.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence

from portarr_ext.host.kernels import control
from portarr_ext.host.kernels.control import Marker
from portarr_ext.host.kernels.merged import is_written_out, merged_call
from portarr_ext.host.runtime.frames import Call, Kernel
from portarr_ext.host.runtime.pauses import Pause
from portarr_ext.host.runtime.script import call_of
from portarr_ext.lowering.memory import Placed
from portarr_ext.lowering.steps import Step
from portarr_ext.lowering.views import Buffer

_LONG = 32
"""The steps of a loop, with those of the loops around it, that may repay a kernel of its own."""
_SMALL = 2000
"""The most cycles of a kernel that is merged."""
_MOST_KERNELS = 64
_MOST_LOCAL = 256
"""The bytes of a buffer that may lie in registers or on the stack."""


def _in_long_loops(steps: Sequence[Step]) -> set[Step]:
    found, loops = set(), list[tuple[Step, float]]()  # the start of each that is open
    for step in reversed(steps):
        if loops and loops[-1][0] is step:
            loops.pop()
        if isinstance(step, Marker) and step.to and step.turns:
            loops.append((step.to, step.turns * (loops[-1][1] if loops else 1)))
        if loops and loops[-1][1] >= _LONG:
            found.add(step)
    return found


def _is_small(step: Step, call: Call) -> bool:
    whole = all(task >= size for task, size in zip(call.task, call.grid, strict=True))
    pauses = isinstance(step, Pause) and not is_written_out(call)
    return whole and call.cycles <= _SMALL and not pauses and call.write != control.set_addresses


def _runs(steps: Sequence[Step], small: set[Step]) -> Iterator[list[Step]]:
    """The steps in runs, each of which is entered only at its start."""
    ends = {step.to for step in steps if isinstance(step, Marker)}
    run: list[Step] = []
    for step, following in itertools.zip_longest(steps, steps[1:]):
        run.append(step)
        last = step in ends or isinstance(step, Pause) or len(run) == _MOST_KERNELS
        if last or not {step, following} <= small:
            yield run
            run = []


def _groups(placed: Placed) -> dict[Buffer, list[Buffer]]:
    """For each buffer, those that pass their values on to each other by having one place."""
    groups = {x: [x] for step in placed.steps for x in step.buffers()}
    for x, y in placed.same:
        both = [*dict.fromkeys([*groups.get(x, [x]), *groups.get(y, [y])])]
        groups |= dict.fromkeys(both, both)
    return groups


def _may_be_local(group: Sequence[Buffer]) -> bool:
    first = group[0]
    return 0 < first.count * first.itemsize <= _MOST_LOCAL and all(
        x.dtype == first.dtype for x in group
    )


def _changing(end: Marker, groups: dict[Buffer, list[Buffer]]) -> dict[Buffer, list[Buffer]]:
    """A loop's slices, its count and the small arrays of its carry, each with its group."""
    slices = [x.moving for x in end.call.frame.slices] if end.call.write is control.advance else []
    carried = {x.source for x in end.reads if not x.source.within} - {x.within for x in slices}
    small = (x.source for x in end.reads if x.source in carried and _may_be_local(groups[x.source]))
    return {x: [x] for x in slices} | {x: groups[x] for x in small}


def merged(placed: Placed) -> Placed:
    """With one step for each run of small kernels in a long loop."""
    calls = {step: call_of(step) for step in _in_long_loops(placed.steps)}
    if not (small := {step for step, call in calls.items() if _is_small(step, call)}):
        return placed
    runs, groups = [*_runs(placed.steps, small)], _groups(placed)
    # Python, and a kernel that is only called, can read nothing local.
    written = {x for x in small if is_written_out(calls[x]) and not isinstance(x, Pause)}
    users: dict[Buffer, set[Step | None]] = defaultdict(set)
    for run in runs:
        for step in run:
            for x in step.buffers():
                users[groups[x][0]].add(run[0] if run[1:] and step in written else None)
    homes = (groups[x] for x, found in users.items() if len(found) == 1 and None not in found)
    in_arena = (group for group in homes if all(x in placed.offsets for x in group))
    local = {x: group[0] for group in in_arena if _may_be_local(group) for x in group}

    steps: list[Step] = []
    for *others, last in runs:
        if others:  # jumps and pauses know the run as its last step
            changing, native = None, all(x in written or isinstance(x, Marker) for x in others)
            if isinstance(last, Marker) and last.turns and steps[-1:] == [last.to] and native:
                changing = _changing(last, groups)
            held = {x: group[0] for group in (changing or {}).values() for x in group}
            members = [calls[step] for step in (*others, last)]
            call = merged_call(members, local | held, changing)
            last = last if isinstance(last, Kernel) else Kernel((), (), call)
            last.call = call
        steps.append(last)
    return placed._replace(steps=steps)
