"""The kernels that copy, pause, jump, and run other kernels."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from portarr_ext.host.kernels.nest import Loop
from portarr_ext.host.llvm.code import Lanes
from portarr_ext.host.llvm.pointers import Pointer
from portarr_ext.host.runtime.driver import PAUSED
from portarr_ext.host.runtime.frames import Call, Kernel, Task
from portarr_ext.lowering.steps import Slice, Step
from portarr_ext.lowering.views import Buffer, View

ZERO, ARENA, FIRST = range(3)
"""The slots: then come the inputs and the results, and last the buffers that move."""


@dataclass(eq=False)
class Marker(Kernel):
    """A step that jumps, or after which a jump goes on. It is never dropped."""

    to: Step | None = None
    turns: float = 0
    """For the end of a loop, the most steps that the loop takes."""

    def kept(self, live: set[Buffer]) -> Step:
        return self


def move(task: Task, frame: tuple[Pointer, Pointer]) -> None:
    x, y = (own.of("uint8") + task.left for own in frame)
    plain = task.code.number(False, "bool")
    task.code.call("llvm.memmove.p0.p0.i64", [y, x, task.right - task.left, plain])


def copy(x: View, y: View) -> Call:
    size = x.source.count * x.source.itemsize
    return Call(move, (x, y), (1, size), (1, 1 << 18), size / 8)


def pause(task: Task, frame: None) -> None:
    task.code.leave(PAUSED)


def pause_if_any(task: Task, frame: tuple[Pointer, Lanes]) -> None:
    flags, count = frame
    for i in task.code.range(0, count):
        with task.code.when(flags[i]):
            task.code.leave(PAUSED)


class Branch(NamedTuple):
    unless: Any
    """A bool; None to jump always."""
    to: Any


def branch(task: Task, frame: Branch) -> None:
    code = task.code
    with code.when(code.number(True, "bool") if frame.unless is None else ~frame.unless.load()):
        code.leave(frame.to)


def nothing(task: Task, frame: None) -> None:
    """Somewhere to jump to."""


class Turns(NamedTuple):
    done: Any
    count: Any
    """A number, or an integer in memory."""
    slices: Sequence[Slice]
    to: Any
    """The loop's other end."""
    backwards: bool = False
    """Whether the slices go from the last that counts to the first."""

    def loaded_count(self) -> Lanes:
        return self.count.load().astype("int64") if type(self.count) is Pointer else self.count


def begin(task: Task, frame: Turns) -> None:
    frame.done[0], count = 0, frame.loaded_count()
    for moving, first, step in frame.slices:
        moving.store(first.address + (count - 1) * step if frame.backwards else first.address)
    with task.code.when(count < 1):
        task.code.leave(frame.to)


def advance(task: Task, frame: Turns) -> None:
    frame.done.store(done := frame.done.load() + 1)
    for moving, _, step in frame.slices:
        moving.store(moving.load() - step if frame.backwards else moving.load() + step)
    with task.code.when(done < frame.loaded_count()):
        task.code.leave(frame.to)


class Addresses(NamedTuple):
    moving: Any
    places: Any
    """For each of those buffers, the one at whose address it is to be."""
    count: Any


def set_addresses(task: Task, frame: Addresses) -> None:
    for i in task.code.range(0, frame.count):
        place = frame.places + 2 * i
        task.slots[frame.moving[2 * i]] = task.slots[place[0]] + place[1]


class Each(NamedTuple):
    drive: Any
    entries: Any
    count: Any
    operands: Sequence[Any]
    loops: Sequence[Loop]
    arena_at: Any
    scratch_at: Any


def each(task: Task, frame: Each) -> None:
    """Run a list of kernels for each row, all in this thread's scratch memory."""
    code, slots, zero = task.code, task.scratch.of("int64"), task.code.number(0)
    slots[ZERO], slots[ARENA] = 0, (task.scratch + frame.arena_at).address
    for row in code.range(task.top, task.bottom):
        operands, rest = frame.operands, row
        for size, strides in reversed(frame.loops):
            at, rest = rest % size, rest // size
            operands = [x + at * stride for x, stride in zip(operands, strides, strict=True)]
        for slot, x in enumerate(operands, FIRST):
            slots[slot] = x.address
        where = slots.address, (task.scratch + frame.scratch_at).address
        alone = zero, zero, code.number(1)
        code.call_at(frame.drive, frame.entries.address, zero, frame.count, *where, *alone)
