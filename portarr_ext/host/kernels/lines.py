"""How the kernels that work along one axis find their lines."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from portarr_ext.host.llvm.code import Lanes
from portarr_ext.host.runtime import threads
from portarr_ext.host.runtime.frames import Call, Task
from portarr_ext.lowering.axes import dense


class Lines(NamedTuple):
    """An array with no gaps, as `(outer, length, inner)`. Each line runs along the second axis."""

    outer: Any
    length: Any
    inner: Any

    @classmethod
    def of(cls, shape: tuple[int, ...], like: list[int], axis: int) -> "Lines":
        """For an array whose axes are in the order of the strides `like`."""
        inner = dense(shape, like)[axis]
        return cls(math.prod(shape) // (shape[axis] * inner), shape[axis], inner)

    def call(self, write: Any, frame: Any, cycles: float, scratch: int = 0) -> Call:
        """A kernel's call, whose tasks are rectangles of `outer` by `inner`."""
        sharing = threads.worth(cycles)
        parts = 1 if sharing == 1 else 4 * sharing
        columns = -(-self.inner // -(-parts // self.outer) // 16) * 16
        task = -(-self.outer // parts), columns
        return Call(write, frame, (self.outer, self.inner), task, cycles, scratch)

    def starts(self, task: Task, width: int, ragged: bool) -> Iterator[tuple[Lanes, Lanes | None]]:
        """The offset of each vector of neighbouring lines in a task, and its lanes if not all."""
        for row in task.code.range(task.top, task.bottom):
            for column in task.code.range(task.left, task.right, width):
                used = (task.right - column).at_most(width) if ragged else None
                yield row * self.length * self.inner + column, used
