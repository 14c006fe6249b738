"""A lowered program as one native call."""

import os
import weakref
from array import array
from collections.abc import Sequence
from typing import Any

import numpy as np

from portarr_ext.host.kernels import control, loops, table
from portarr_ext.host.kernels.control import ARENA, FIRST, ZERO
from portarr_ext.host.runtime import cores, driver, threads
from portarr_ext.host.runtime.frames import Call, Kernel, Places, linked
from portarr_ext.host.runtime.pauses import Pause
from portarr_ext.lowering.memory import LINE, Placed, aligned
from portarr_ext.lowering.steps import Nest, Step, Table
from portarr_ext.lowering.views import Buffer

_MOST_KEPT = 1 << 26
"""The most working memory that is kept for any script's next call, to spare its page faults.

Compiled functions that need more share one piece, which is freed when the last of them is dropped.
"""


class Spare(list[tuple[Any, int, int]]):
    """Working memory that no call is using: none, or one piece as `_workspace` gives it."""


_small = Spare()
_large = weakref.WeakValueDictionary[None, Spare]()


def call_of(step: Step) -> Call:
    if isinstance(step, Kernel):
        return step.call
    if type(step) is Table:
        return table.call(step)
    return loops.call(step) if type(step) is Nest else control.copy(*step.reads, *step.writes)


def entry(call: Call, places: Places) -> driver.Entry:
    down, across = (-(-whole // part) for whole, part in zip(call.grid, call.task, strict=True))
    sharing = min(down * across, threads.worth(call.cycles))
    sizes = *call.grid, *call.task, across, down * across, sharing, int(call.cycles)
    return driver.Entry(*linked(call, places), *sizes)


class Script(Places):
    """Kernels in order, with the places of their buffers."""

    def __init__(self, placed: Placed, given: Sequence[Buffer]) -> None:
        """The addresses of the `given` inputs and results come with each run."""
        super().__init__(placed.steps)
        self._placed, self.arena = placed, placed.size
        self._slots = {x: slot for slot, x in enumerate(given, FIRST)}
        # The steps of a repeated block come several times, and are linked once.
        calls, linked_once = {step: call_of(step) for step in self.positions}, {}
        for step, call in calls.items():
            self.at = self.positions[step]
            linked_once[step] = entry(call, self)
        entries = [linked_once[step] for step in placed.steps]
        pauses = {step: step.linked(self) for step in calls if isinstance(step, Pause)}
        self._pauses = {i: pauses[step] for i, step in enumerate(placed.steps) if step in pauses}
        self.scratch = aligned(max((call.scratch for call in calls.values()), default=0))
        self.cycles = sum(calls[step].cycles for step in placed.steps)
        self.entries, self.slots = np.array(entries, np.int64), FIRST + len(self._slots)
        self._threads = max((own.threads for own in entries), default=1)
        size = self.arena + self.scratch * self._threads
        self._spare = (
            _small if placed.eager or size <= _MOST_KEPT else _large.setdefault(None, Spare())
        )
        self._start = self.entries.ctypes.data
        self._first, self._last = (
            array("q", [0] * FIRST),
            array("q", [0] * len(self._slots))[len(given) :],
        )
        self._drive = driver.driver()
        del self._placed, self._slots, self.positions

    def of(self, buffer: Buffer) -> tuple[int, int]:
        if buffer.within is not None:
            return self._slots.setdefault(buffer, FIRST + len(self._slots)), 0
        if buffer.constant is not None:
            self.kept.append(buffer.constant)
            return ZERO, buffer.constant.ctypes.data
        if buffer in self._placed.offsets:
            return ARENA, self._placed.offsets[buffer]
        return self._slots[self._placed.outside[buffer]], 0

    def run(self, addresses: Any, like: Any) -> None:
        """Go through the kernels, for the arrays at these addresses."""
        slots, count, at = self._first + addresses + self._last, len(self.entries), 0
        sharing = min(self._threads, cores.allowed()) if self._threads > 1 else 1
        arena, scratch, spare = self.arena, self.scratch, self._spare
        space = _workspace(arena + scratch * sharing, spare)
        slots[ARENA] = space[1]
        where = slots.buffer_info()[0], space[1] + arena, scratch
        while at < count:
            if sharing > 1:
                at = self._drive_with_team(at, count, where, sharing)
            else:
                at = self._drive(self._start, at, count, *where, 0, 1)
            if at < 0:
                self._pauses[-1 - at](slots, like)
                at = -at
        # Not after an error, whose traceback may hold arrays on this memory.
        if (spare is not _small or space[2] <= _MOST_KEPT) and not spare:
            spare.append(space)

    def _drive_with_team(self, at: int, count: int, where: tuple[int, ...], sharing: int) -> int:
        """Go on from an entry with the helper threads, unless another call has them."""
        team = threads.team(os.getpid())
        helped = team.lock.acquire(blocking=False)
        try:
            if helped:
                team.grow(sharing)
            return self._drive(self._start, at, count, *where, team.board * helped, sharing)
        finally:
            if helped:
                team.lock.release()


def release() -> None:
    """Free the working memory that scripts share."""
    for spare in (_small, *_large.values()):
        spare.clear()


def _workspace(size: int, spare: Spare) -> tuple[Any, int, int]:
    """Memory of at least that many bytes, its first whole line, and its size from there."""
    try:
        if (space := spare.pop())[2] >= size:
            return space
        del space
    except IndexError:
        pass
    memory = np.empty(size + LINE, np.uint8)
    return memory, aligned(memory.ctypes.data), size
