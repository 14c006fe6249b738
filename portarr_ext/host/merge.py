"""The small kernels of a long loop as few kernels, which are compiled for their very sizes.

A kernel that serves every shape spends longer on finding its operands and counting its loops than
on a few elements. Merged, each is written out in turn, and results pass on in registers.
"""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from portarr_ext.host.kernels import control
from portarr_ext.host.llvm.pointers import Pointer
from portarr_ext.host.runtime.frames import Call, Kernel, Located, Task
from portarr_ext.host.runtime.pauses import Pause
from portarr_ext.host.runtime.script import call_of
from portarr_ext.lowering.memory import Placed
from portarr_ext.lowering.steps import Step
from portarr_ext.lowering.views import Buffer, View

_LONG = 32
"""The steps of a loop, with those of the loops around it, that may repay a kernel of its own."""
_SMALL = 2000
"""The most cycles of a kernel that is merged."""
_UNROLLED = 200
"""The most cycles of one whose loops are written out."""
_MOST_KERNELS = 64
_MOST_LOCAL = 256
"""The bytes of a buffer that may lie in registers or on the stack."""
_JUMPS = {control.begin, control.advance, control.branch, control.nothing}


@dataclass(frozen=True)
class _Known:
    """A number of a frame that is a part of the code."""

    number: int


@dataclass(frozen=True)
class _Local:
    """A view of memory that only one merged kernel has."""

    number: int
    dtype: str
    count: int
    offset: int


class _Part(NamedTuple):
    write: Callable[[Task, Any], None]
    frame: Any
    grid: tuple[_Known, _Known]
    unrolls: bool


def _call(task: Task, run: Callable[[Task], object]) -> None:
    run(task)


def _merged_kernel(task: Task, parts: Sequence[_Part]) -> None:
    code, memory = task.code, dict[int, Pointer]()

    def filled(x: Any) -> Any:
        if type(x) is _Known:
            return code.number(x.number)
        if type(x) is _Local:
            if x.number not in memory:
                memory[x.number] = Pointer.local(code, x.dtype, x.count)
            return memory[x.number] + x.offset
        return _mapped(filled, x)

    for write, frame, (rows, columns), code.unrolls in filled(parts):
        zero = code.number(0)
        write(task._replace(top=zero, bottom=rows, left=zero, right=columns), frame)


def _mapped(f: Callable[[Any], Any], x: Any) -> Any:
    """A tuple or a list of a frame, with `f` of each part. Anything else stays as it is."""
    return getattr(type(x), "_make", tuple)(map(f, x)) if isinstance(x, tuple | list) else x


def _is_written_out(call: Call) -> bool:
    """Whether it is compiled again for its sizes. One that reads them from tables is called."""

    def is_plain(x: Any) -> bool:
        if type(x) in (Call, Located, np.ndarray):
            return False
        return type(x) is View or not isinstance(x, tuple | list) or all(map(is_plain, x))

    return call.write not in _JUMPS and is_plain(call.frame)


def _merged_call(calls: Sequence[Call], local: dict[Buffer, Buffer]) -> Call:
    numbers: dict[Buffer, int] = {}

    def sized(x: Any) -> Any:
        if type(x) is View and (home := local.get(x.source)):
            return _Local(numbers.setdefault(home, len(numbers)), home.dtype, home.count, x.offset)
        return _Known(x) if type(x) is int else x if type(x) is View else _mapped(sized, x)

    def part(call: Call) -> _Part:
        if _is_written_out(call):
            return _Part(call.write, sized(call.frame), sized(call.grid), call.cycles <= _UNROLLED)
        pair = (call.write, call.frame) if call.write in _JUMPS else (_call, call)
        return _Part(*pair, sized(call.grid), False)

    cycles, scratch = sum(x.cycles for x in calls), max(x.scratch for x in calls)
    return Call(_merged_kernel, [*map(part, calls)], cycles=cycles, scratch=scratch)


def _in_long_loops(steps: Sequence[Step]) -> set[Step]:
    found, loops = set(), list[tuple[Step, float]]()  # the start of each that is open
    for step in reversed(steps):
        if loops and loops[-1][0] is step:
            loops.pop()
        if isinstance(step, control.Marker) and step.to and step.turns:
            loops.append((step.to, step.turns * (loops[-1][1] if loops else 1)))
        if loops and loops[-1][1] >= _LONG:
            found.add(step)
    return found


def _is_small(step: Step, call: Call) -> bool:
    whole = all(task >= size for task, size in zip(call.task, call.grid, strict=True))
    pauses = isinstance(step, Pause) and not _is_written_out(call)
    return whole and call.cycles <= _SMALL and not pauses and call.write != control.set_addresses


def _runs(steps: Sequence[Step], small: set[Step]) -> Iterator[list[Step]]:
    """The steps in runs, each of which is entered only at its start."""
    ends = {step.to for step in steps if isinstance(step, control.Marker)}
    run: list[Step] = []
    for step, following in itertools.pairwise([*steps, None]):
        assert step is not None
        run.append(step)
        # A loop's turn also moves the slices that later kernels read.
        turns = isinstance(step, control.Marker) and step.turns
        last = step in ends or turns or isinstance(step, Pause) or len(run) == _MOST_KERNELS
        if last or not {step, following} <= small:
            yield run
            run = []


def _local(placed: Placed, run_of: dict[Step, int]) -> dict[Buffer, Buffer]:
    """For each small buffer that only the sized kernels of one run use, the one that it lies on."""
    group = {x: [x] for step in placed.steps for x in step.buffers()}
    for x, y in placed.same:
        both = [*group.get(x, [x]), *group.get(y, [y])]
        group |= dict.fromkeys(both, both)
    users = {(group[x][0], run_of.get(step)) for step in placed.steps for x in step.buffers()}
    runs = Counter(home for home, _ in users)
    return {
        x: home
        for home, run in users
        if run is not None and runs[home] == 1 and home.count * home.itemsize <= _MOST_LOCAL
        if all(x in placed.offsets and x.dtype == home.dtype for x in group[home])
        for x in group[home]
    }


def merged(placed: Placed) -> Placed:
    """With one step for each run of small kernels in a long loop."""
    calls = {step: call_of(step) for step in _in_long_loops(placed.steps)}
    if not (small := {step for step, call in calls.items() if _is_small(step, call)}):
        return placed
    runs, steps = [*_runs(placed.steps, small)], []
    members = ((step, i) for i, run in enumerate(runs) if run[1:] for step in run)
    native = ((step, i) for step, i in members if not isinstance(step, Pause))
    local = _local(placed, {step: i for step, i in native if _is_written_out(calls[step])})
    for *others, last in runs:
        if others:  # jumps and pauses know the run as its last step
            call = _merged_call([calls[step] for step in (*others, last)], local)
            last = last if isinstance(last, Kernel) else Kernel((), (), call)
            last.call = call
        steps.append(last)
    return placed._replace(steps=steps)
