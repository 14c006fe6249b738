"""The stable order of each row, with NaN last.

In a short run, an element's place is the number of those that come before it, which vectors count.
Runs are then merged in pairs, with no branch on a comparison unless they are in order already.
"""

from typing import Any, NamedTuple

from portarr_ext.host.llvm.code import BITS, Lanes
from portarr_ext.host.llvm.jit import cpu
from portarr_ext.host.llvm.pointers import Pointer
from portarr_ext.host.runtime.frames import Task

RUN = 32


class Frame(NamedTuple):
    x: Any
    positions: Any
    length: Any


def scratch(length: int) -> int:
    """The bytes for the keys of a run, and for two copies of a row's keys and positions."""
    return 8 * (RUN + 4 * length)


def rank(x: Lanes) -> Lanes:
    """A signed integer that is in the order of the numbers, with NaN last and the zeros equal."""
    size = max(BITS[x.dtype], 32)
    top = (1 << size - 1) - 1
    if not x.floating:
        key = x.astype(f"int{size}")
        return key ^ ~top if x.dtype == f"uint{size}" else key
    bits = (x + 0).view(f"int{size}")
    return (x != x).select(top, (bits < 0).select(bits ^ top, bits))


class _Items(NamedTuple):
    keys: Pointer
    positions: Pointer


def _count_run(x: Pointer, first: Lanes, count: Lanes, keys: Pointer, into: _Items) -> None:
    code, width = x.code, cpu().lanes(keys.dtype.replace("int", "float"))
    for i in code.range(0, count):
        keys[i] = rank(x[first + i])
    for i in code.range(0, count, width):
        vector, before = (keys + i).load(width), code.variable(code.number(0, keys.dtype, width))
        lanes = code.numbers(range(width), keys.dtype) + i.astype(keys.dtype)
        for j in code.range(0, i):
            before.value += (keys[j] <= vector).astype(keys.dtype)
        end = (i + width).at_most(count)
        for j in code.range(i, end):
            earlier = (keys[j] == vector) & (j.astype(keys.dtype) < lanes)
            before.value += ((keys[j] < vector) | earlier).astype(keys.dtype)
        for j in code.range(end, count):
            before.value += (keys[j] < vector).astype(keys.dtype)
        for lane in range(width):
            with code.when(i + lane < count):
                place = first + before.value.lane(lane).astype("int64")
                into.keys[place], into.positions[place] = vector.lane(lane), first + i + lane


def _merge(items: _Items, first: Lanes, middle: Lanes, end: Lanes, into: _Items) -> None:
    """From both ends at once for as long as neither run can run out, and then from the front."""
    code = first.code
    low, high = (code.variable(i) for i in (first, middle))
    low_last, high_last = (code.variable(i - 1) for i in (middle, end))

    def move(source: Lanes, place: Lanes) -> None:
        into.keys[place], into.positions[place] = items.keys[source], items.positions[source]

    in_order = (middle == end) | (items.keys[middle - 1] <= items.keys[middle.at_most(end - 1)])
    for place in code.range(first, in_order.select(end, first)):
        move(place, place)
    safe = in_order.select(0, (middle - first).at_most(end - middle))
    for i in code.range(0, safe):
        a, b, c, d = low.value, high.value, low_last.value, high_last.value
        ahead = (items.keys[b] < items.keys[a]).astype("int64")
        behind = (items.keys[d] < items.keys[c]).astype("int64")
        move(a + ((b - a) & -ahead), first + i)
        move(d + ((c - d) & -behind), end - 1 - i)
        low.value, high.value = a + 1 - ahead, b + ahead
        low_last.value, high_last.value = c - behind, d - 1 + behind
    for place in code.range(first + safe, in_order.select(first, end - safe)):
        a, b = low.value, high.value
        less = items.keys[b.at_most(end - 1)] < items.keys[a]
        ahead = ((a == middle) | ((b < end) & less)).astype("int64")
        move(a + ((b - a) & -ahead), place)
        low.value, high.value = a + 1 - ahead, b + ahead


def argsort(task: Task, frame: Frame) -> None:
    code, length, words = task.code, frame.length, task.scratch.of("int64")
    dtype, run, copy = rank(frame.x[0]).dtype, code.variable(0), code.variable(0)

    def items(copy: Any) -> _Items:
        start = words + RUN + 2 * length * copy
        return _Items(start.of(dtype), start + length)

    for row in code.range(task.top, task.bottom):
        x, y = frame.x + row * length, frame.positions + row * length
        for first in code.range(0, length, RUN):
            _count_run(x, first, (length - first).at_most(RUN), words.of(dtype), items(0))
        run.value, copy.value = RUN, 0
        with code.as_long_as(lambda: run.value < length):
            for first in code.range(0, length, 2 * run.value):
                middle, end = ((first + n * run.value).at_most(length) for n in (1, 2))
                _merge(items(copy.value), first, middle, end, items(1 - copy.value))
            run.value, copy.value = 2 * run.value, 1 - copy.value
        for i in code.range(0, length):
            y[i] = items(copy.value).positions[i]
