"""A kernel's arguments. It is compiled for their structure, and reads their numbers as it runs.

| in a frame | the kernel gets |
|---|---|
| an int | an int64 |
| a `View` of a buffer, or a NumPy array | a `Pointer` to its first element |
| `Located` views | a `Pointer` to a slot and an offset in bytes for each |
| a `Buffer` that moves | a `Pointer` to its address |
| a `Scalar` | its value |
| a `Step` | the result that goes on after it |
| a `Call` | a function that runs it for a `Task` |
| a tuple or a list | the same of each part |
| anything else | the very value, which is so a part of the code |
"""

import functools
import operator
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from portarr.plugin import wide_dtype
from portarr_ext.host.llvm import jit
from portarr_ext.host.llvm.code import Code, Lanes
from portarr_ext.host.llvm.pointers import Pointer
from portarr_ext.lowering.steps import Step
from portarr_ext.lowering.views import Buffer, View


class Task(NamedTuple):
    """The rectangle of a kernel's work that one thread is to do."""

    slots: Pointer
    """The address of each array. The first is 0, so that an offset from it is any address."""
    top: Lanes
    bottom: Lanes
    left: Lanes
    right: Lanes
    scratch: Pointer
    """To bytes that only this thread uses."""

    @property
    def code(self) -> Code:
        return self.slots.code

    def run(self, kernel: Lanes, frame: Lanes) -> Lanes:
        """Call the kernel at an address, with the frame at another."""
        sides = map(self.code.number, (self.top, self.bottom, self.left, self.right))
        return self.code.call_at(kernel, frame, self.slots.address, *sides, self.scratch.address)


class Call(NamedTuple):
    """A kernel and its frame. Its work is a grid, which tasks of one size cover."""

    write: Callable[[Task, Any], None]
    frame: Any
    grid: tuple[int, int] = (1, 1)
    task: tuple[int, int] = (1, 1)
    cycles: float = 10
    """Roughly how long it takes one core."""
    scratch: int = 0
    owner: Any = None
    """Of memory whose addresses are in the frame as plain numbers."""


class Scalar(NamedTuple):
    raw: bytes
    dtype: str


class Located(list[View]):
    """Views of buffers, so many that a kernel must find them in a loop."""


@dataclass(eq=False)
class Kernel(Step):
    """A step that is one call."""

    call: Call


class Places:
    """Where the things lie that frames name."""

    def __init__(self, steps: Sequence[Step] = ()) -> None:
        self.kept: list[Any] = []
        """What owns the memory at each address that has been taken."""
        self.positions = {step: i for i, step in enumerate(steps)}
        self.at = 0
        """The position of the step that is being linked."""

    def of(self, buffer: Buffer) -> tuple[int, int]:
        """A slot, and the bytes from its address."""
        raise NotImplementedError


def linked(call: Call, places: Places) -> tuple[int, int]:
    """The addresses of its machine code and of its frame."""
    words: list[int] = []
    structure = _flattened(call.frame, words, places)
    frame, kernel = np.array(words, np.int64), _kernel(call.write, structure)
    places.kept += frame, kernel, call.owner
    return int(kernel), frame.ctypes.data


def place_of(x: View, places: Places) -> tuple[int, int]:
    """A slot, and the bytes from its address to the view's first element."""
    slot, start = places.of(x.source)
    return slot, start + x.offset * x.source.itemsize if x.offset else start


_name_of = functools.cache(operator.attrgetter("name"))
"""The name of a NumPy dtype, which NumPy works out anew each time."""


def _flattened(x: Any, words: list[int], places: Places) -> Any:
    kind = type(x)
    if kind is int:
        words.append(x)
    elif kind is View:
        words += place_of(x, places)
        return View, x.source.dtype
    elif kind is Located:
        listed = [word for view in x for word in place_of(view, places)]
        return _flattened(np.array(listed, np.int64), words, places)
    elif kind is np.ndarray:
        places.kept.append(x)
        words += 0, x.ctypes.data
        return View, _name_of(x.dtype)
    elif kind is Scalar:
        words.append(int.from_bytes(x.raw.ljust(8, b"\0"), sys.byteorder, signed=True))
        return Scalar, wide_dtype(x.dtype)
    elif kind is Buffer:
        words.append(places.of(x)[0])
    elif kind is Call:
        words += linked(x, places)
    elif isinstance(x, Step):
        words.append(places.positions[x] - places.at)
        return (int,)
    elif isinstance(x, tuple | list):
        return getattr(kind, "_make", tuple), *[_flattened(own, words, places) for own in x]
    else:
        return None, x
    return (kind,)


def _read(structure: Any, words: Iterator[Pointer], task: Task) -> Any:
    kind, *parts = structure
    if kind is None:
        return parts[0]
    if kind is int:
        return next(words).load()
    if kind is View:
        return Pointer.at(task.slots[next(words).load()] + next(words).load(), parts[0])
    if kind is Scalar:
        return next(words).of(parts[0]).load()
    if kind is Buffer:
        return task.slots + next(words).load()
    if kind is Call:
        return functools.partial(Task.run, kernel=next(words).load(), frame=next(words).load())
    return kind([_read(part, words, task) for part in parts])


@functools.lru_cache(2048)
def _kernel(write: Callable[[Task, Any], None], structure: Any) -> jit.Function:
    def whole(code: Code, frame: Lanes, slots: Lanes, *rest: Lanes) -> None:
        top, bottom, left, right, scratch = rest
        table, own = Pointer.at(slots, "int64"), Pointer.at(scratch, "uint8")
        task = Task(table, top, bottom, left, right, own)
        words = map(Pointer.at(frame, "int64").__add__, range(1 << 30))
        write(task, _read(structure, words, task))

    return jit.compiled(whole, 7)
