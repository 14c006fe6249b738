"""The kernel that is several others in turn, written out for their sizes."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from portarr.plugin import host_dtype
from portarr_ext.host.kernels import control
from portarr_ext.host.llvm.pointers import Pointer
from portarr_ext.host.runtime.frames import Call, Located, Task
from portarr_ext.lowering.views import Buffer, View

_UNROLLED = 200
"""The most cycles of a kernel whose loops are written out."""
_AT_ONCE = 1 << 13
"""The cycles for which a kernel that is a whole loop goes on, before it returns to the driver."""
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


@dataclass(frozen=True)
class _Moving:
    """A view of a loop's slice, whose address is held locally."""

    address: _Local
    dtype: str
    offset: int


class _Part(NamedTuple):
    write: Callable[[Task, Any], None]
    frame: Any
    grid: tuple[_Known, _Known]
    unrolls: bool


class _Frame(NamedTuple):
    parts: Sequence[_Part]
    held: Sequence[tuple[Any, _Local]]
    """For a whole loop, each thing in memory that changes at every step, and its local copy."""
    most_steps: int | None


def _call(task: Task, run: Callable[[Task], object]) -> None:
    run(task)


def _merged_kernel(task: Task, frame: _Frame) -> None:
    code, memory = task.code, dict[int, Pointer]()

    def filled(x: Any) -> Any:
        if type(x) is _Known:
            return code.number(x.number)
        if type(x) is _Moving:
            return Pointer.at(filled(x.address).load(), x.dtype) + x.offset
        if type(x) is _Local:
            if x.number not in memory:
                memory[x.number] = Pointer.local(code, x.dtype, x.count)
            return memory[x.number] + x.offset
        return _mapped(filled, x)

    def write_parts() -> None:
        for write, given, (rows, columns), code.unrolls in map(filled, frame.parts):
            zero = code.number(0)
            write(task._replace(top=zero, bottom=rows, left=zero, right=columns), given)

    def copy(x: Pointer, y: Pointer, like: _Local) -> None:
        size = code.number(like.count * host_dtype(like.dtype).itemsize)
        control.move(task._replace(left=code.number(0), right=size), (x, y))

    if frame.most_steps is None:
        return write_parts()
    for place, local in frame.held:
        copy(place, filled(local), local)
    jump, done = code.variable(-1), code.variable(0)
    with code.as_long_as(lambda: (jump.value < 0) & (done.value < frame.most_steps)):
        done.value += 1
        with code.inlined(jump):
            write_parts()
    for place, local in frame.held:
        copy(filled(local), place, local)
    return code.leave(jump.value)


def _mapped(f: Callable[[Any], Any], x: Any) -> Any:
    """A tuple or a list of a frame, with `f` of each part. Anything else stays as it is."""
    return getattr(type(x), "_make", tuple)(map(f, x)) if isinstance(x, tuple | list) else x


def is_written_out(call: Call) -> bool:
    """Whether it is compiled again for its sizes. One that reads them from tables is called."""

    def is_plain(x: Any) -> bool:
        if type(x) in (Call, Located, np.ndarray):
            return False
        return type(x) is View or not isinstance(x, tuple | list) or all(map(is_plain, x))

    return call.write not in _JUMPS and is_plain(call.frame)


def merged_call(
    calls: Sequence[Call], local: dict[Buffer, Buffer], changing: Iterable[Buffer] | None
) -> Call:
    """The calls as one. Each buffer in `local` is replaced by local memory for the one it names.

    If the calls are a whole loop, those that are `changing` are copied there and back.
    """
    numbers: dict[Buffer, int] = {}

    def place(x: Buffer, offset: int = 0) -> _Local:
        dtype, count = ("int64", 1) if x.within else (x.dtype, x.count)
        return _Local(numbers.setdefault(x, len(numbers)), dtype, count, offset)

    def moved(x: Any) -> Any:
        if type(x) is not View:
            return place(x) if type(x) is Buffer and x in local else _mapped(moved, x)
        if (home := local.get(x.source)) is None:
            return x
        return _Moving(place(home), home.dtype, x.offset) if home.within else place(home, x.offset)

    def sized(x: Any) -> Any:
        return _Known(x) if type(x) is int else x if type(x) is View else _mapped(sized, x)

    def part(call: Call) -> _Part:
        grid = sized(call.grid)
        if is_written_out(call):
            return _Part(call.write, sized(moved(call.frame)), grid, call.cycles <= _UNROLLED)
        if call.write in _JUMPS:
            return _Part(call.write, moved(call.frame), grid, False)
        return _Part(_call, call, grid, False)

    cycles, scratch = sum(x.cycles for x in calls), max(x.scratch for x in calls)
    held = [(x if x.within else View(x, x.dtype, ()), place(local[x])) for x in changing or ()]
    steps = None if changing is None else math.ceil(_AT_ONCE / cycles)
    frame = _Frame([*map(part, calls)], held, steps)
    return Call(_merged_kernel, frame, cycles=cycles * (steps or 1), scratch=scratch)
