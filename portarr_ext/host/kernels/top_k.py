"""The positions of the largest elements of each row, by a heap whose root is the worst so far."""

from typing import Any, NamedTuple

from portarr_ext.host.kernels.sort import rank
from portarr_ext.host.llvm.code import Lanes
from portarr_ext.host.llvm.pointers import Pointer
from portarr_ext.host.runtime.frames import Task

_WIDTH = 16


class Frame(NamedTuple):
    x: Any
    positions: Any
    length: Any
    k: Any


class _Heap(NamedTuple):
    ranks: Pointer
    positions: Pointer

    def _worse(self, a: tuple[Lanes, Lanes], b: tuple[Lanes, Lanes]) -> Lanes:
        return (a[0] < b[0]) | ((a[0] == b[0]) & (a[1] > b[1]))

    def item(self, i: Any) -> tuple[Lanes, Lanes]:
        return self.ranks[i], self.positions[i]

    def sink(self, item: tuple[Lanes, Lanes], start: Any, size: Lanes) -> None:
        """Put an item in place of the one at `start`, or as far below it as it belongs."""
        code = size.code
        at, child = code.variable(start), code.variable(0)

        def goes_down() -> Lanes:
            left, right = ((2 * at.value + n).at_most(size - 1) for n in (1, 2))
            child.value = self._worse(self.item(right), self.item(left)).select(right, left)
            return (2 * at.value + 1 < size) & self._worse(self.item(child.value), item)

        with code.as_long_as(goes_down):
            self.ranks[at.value], self.positions[at.value] = self.item(child.value)
            at.value = child.value
        self.ranks[at.value], self.positions[at.value] = item


def top_k(task: Task, frame: Frame) -> None:
    code, (_, _, length, k) = task.code, frame
    for row in code.range(task.top, task.bottom):
        x = frame.x + row * length
        heap = _Heap(task.scratch.of(rank(x[0]).dtype), frame.positions + row * k)
        for i in code.range(0, k):
            heap.sink((rank(x[k - 1 - i]), k - 1 - i), k - 1 - i, k)
        for start in code.range(k, length, _WIDTH):
            end = (start + _WIDTH).at_most(length)
            with code.when((rank((x + start).load(_WIDTH, end - start)) > heap.ranks[0]).any()):
                for i in code.range(start, end):
                    with code.when((key := rank(x[i])) > heap.ranks[0]):
                        heap.sink((key, i), 0, k)
        for i in code.range(1, k):
            last, worst = heap.item(k - i), heap.item(0)
            heap.sink(last, 0, k - i)
            heap.positions[k - i] = worst[1]
