"""Giving buffers their places: the same one where that spares a copy, and else in one arena."""

import bisect
import heapq
import itertools
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from portarr_ext.lowering.builder import Builder
from portarr_ext.lowering.steps import Copy, Step
from portarr_ext.lowering.views import Buffer

LINE = 64
"""Each place in an arena starts at a multiple of this many bytes."""
_SPAN = operator.attrgetter("first", "last")


def aligned(size: int) -> int:
    return -(-size // LINE) * LINE


@dataclass(eq=False, slots=True)
class _Life:
    buffer: Buffer
    first: int
    last: int


@dataclass(eq=False, slots=True)
class _Home:
    """Buffers that have one place, in the order of their lives."""

    lives: list[_Life]
    given: Buffer | None = None
    result: Buffer | None = None
    fixed: bool = False
    """Whether it cannot be written."""


class Placed(NamedTuple):
    steps: list[Step]
    offsets: dict[Buffer, int]
    """In bytes, of the buffers that lie in the arena."""
    outside: dict[Buffer, Buffer]
    """For each of the others, the input, result or constant on whose memory it is."""
    size: int
    """Of the arena."""
    same: Sequence[tuple[Buffer, Buffer]]
    """The pairs of which the second finds the values of the first in its place."""
    eager: bool = False


def _lives(
    steps: Sequence[Step], builder: Builder, inputs: Iterable[Buffer]
) -> dict[Buffer, _Life]:
    lives = {x: _Life(x, -1, -1) for x in inputs}
    ends = dict(builder.loops)
    places = {step: i for i, step in enumerate(steps)}
    loops: list[tuple[int, int]] = []  # those that are open, outermost first
    for i, step in enumerate(steps):
        for x in step.buffers():
            if (life := lives.get(x)) is None:
                life = lives[x] = _Life(x, i if x.constant is None else -1, i)
            elif life.last < i:
                life.last = i
            for start, end in loops:  # what a loop finds there must be there at each turn
                life.last = max(life.last, end) if life.first < start else life.last
        loops = [loop for loop in loops if loop[1] > i]
        if step in ends:
            loops.append((i, places[ends[step]]))
    return lives


def _meet(a: _Home, b: _Home, steps: Sequence[Step]) -> bool:
    """Whether their lives overlap, other than in a step that lets them share memory."""
    small, large = sorted((a.lives, b.lives), key=len)
    for life in small:
        at = bisect.bisect_left(large, life.first, key=lambda other: other.last)
        for other in itertools.islice(large, at, at + 3):
            early, late = sorted((life, other), key=_SPAN)
            if early.last > late.first or (
                early.last == late.first
                and (early.buffer, late.buffer) not in steps[late.first].sharing()
            ):
                return True
    return False


def placed(
    builder: Builder,
    steps: Sequence[Step],
    inputs: Sequence[Buffer],
    results: Sequence[Buffer],
    spare: Iterable[Buffer] = (),
) -> Placed:
    """A `spare` input may become a result."""
    lives, writable = _lives(steps, builder, inputs), set(spare)
    homes = {x: _Home([life], fixed=x.constant is not None) for x, life in lives.items()}
    for x in inputs:
        homes[x].given, homes[x].fixed = x, x not in writable
    for y in results:
        homes[y].result, lives[y].last = y, len(steps)

    def join(a: _Home, b: _Home) -> None:
        small, large = sorted((a, b), key=lambda home: len(home.lives))
        large.given, large.result = a.given or b.given, a.result or b.result
        for life in small.lives:
            bisect.insort(large.lives, life, key=_SPAN)
            homes[life.buffer] = large

    def offer(x: Buffer, y: Buffer, step: Step) -> None:
        a, b = homes[x], homes[y]
        if a is b or a.fixed or b.fixed or (a.given and b.given) or (a.result and b.result):
            return
        # The caller's memory is written only where that is the point of giving it.
        if (type(step) is Copy or not (a.given or b.given)) and not _meet(a, b, steps):
            join(a, b)

    for group in builder.tied:
        for x, y in itertools.pairwise(buffer for buffer in group if buffer in homes):
            join(homes[x], homes[y])
    for step in sorted(steps, key=lambda step: type(step) is not Copy):
        for x, y in step.sharing():
            offer(x, y, step)

    outside = {x: x for x in lives if x.constant is not None}
    outside |= {x: host for x, home in homes.items() if (host := home.given or home.result)}
    inside = dict.fromkeys(home for x, home in homes.items() if x not in outside)
    offsets, size = _packed(inside)
    needed = [
        step
        for step in steps
        if type(step) is not Copy or homes[step.reads[0].source] is not homes[step.writes[0].source]
    ]
    same = [(x.reads[0].source, x.writes[0].source) for x in {*steps}.difference(needed)]
    same += [pair for group in builder.tied for pair in itertools.pairwise(group)]
    return Placed(needed, offsets, outside, size, same)


def _packed(homes: Iterable[_Home]) -> tuple[dict[Buffer, int], int]:
    """Each in the lowest gap that is free for its life, which keeps few cache lines in use."""
    offsets: dict[Buffer, int] = {}
    gaps: list[list[int]] = []  # the start and the end of each, in order
    taken: list[tuple[int, int, int]] = []  # a heap of the last step, the start and the end
    top = total = 0
    for home in sorted(homes, key=lambda home: home.lives[0].first):
        first = home.lives[0]
        while taken and taken[0][0] < first.first:
            _free(gaps, *heapq.heappop(taken)[1:])
        if gaps and gaps[-1][1] == top:
            top = gaps.pop()[0]
        size = aligned(first.buffer.count * first.buffer.itemsize)
        for i, (start, end) in enumerate(gaps):
            if end - start >= size:
                gaps[i : i + 1] = [[start + size, end]] if end - start > size else []
                break
        else:
            start, top = top, top + size
        if size:
            heapq.heappush(taken, (max([life.last for life in home.lives]), start, start + size))
        for life in home.lives:
            offsets[life.buffer] = start
        total = max(total, top)
    return offsets, total


def _free(gaps: list[list[int]], start: int, end: int) -> None:
    """Add a gap, as one with any that it touches."""
    low = high = bisect.bisect(gaps, [start])
    if low and gaps[low - 1][1] == start:
        start = gaps[low := low - 1][0]
    if high < len(gaps) and gaps[high][0] == end:
        end, high = gaps[high][1], high + 1
    gaps[low:high] = [[start, end]]
