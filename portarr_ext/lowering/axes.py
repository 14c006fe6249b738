"""Axes as products of strided factors, so that nearly any reshape of any view is a view."""

import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import TypeAlias

Factor: TypeAlias = tuple[int, int]
"""A size, and a stride in elements."""
Axis: TypeAlias = tuple[Factor, ...]
"""The slowest factor comes first. None has size 1, and no two neighbours could be one."""
_remembered = functools.lru_cache(4096)
"""A program has few distinct axes, and asks the same of them again and again."""


class Misfit(Exception):
    """Two ways to factor an axis have nothing finer in common, as 2 × 3 and 3 × 2."""


def merged(factors: Iterable[Factor]) -> Axis:
    axis: list[Factor] = []
    for size, stride in factors:
        if size == 1:
            continue
        if axis and axis[-1][1] == size * stride:
            size *= axis.pop()[0]
        axis.append((size, stride))
    return tuple(axis)


def flat(axes: Iterable[Axis]) -> Axis:
    """Several axes as one."""
    return merged(itertools.chain.from_iterable(axes))


@_remembered
def reach_of_all(axes: tuple[Axis, ...]) -> int:
    """How many elements some axes go through, without those that they only repeat."""
    return math.prod(map(reach, axes))


@_remembered
def length(axis: Axis) -> int:
    return math.prod([size for size, _ in axis])


@_remembered
def reach(axis: Axis) -> int:
    """Its length without the factors along which an element is only repeated."""
    return math.prod([size for size, stride in axis if stride])


@_remembered
def cut(axis: Axis, inner: int) -> tuple[Axis, Axis]:
    """The axis as two, of which the second has that length."""
    at = len(axis)
    while inner > 1:
        size, stride = axis[at := at - 1]
        if inner < size and not size % inner:
            return (*axis[:at], (size // inner, stride * inner)), ((inner, stride), *axis[at + 1 :])
        if inner % size:
            raise Misfit
        inner //= size
    return axis[:at], axis[at:]


def parted(axis: Axis, shape: Sequence[int]) -> tuple[Axis, ...]:
    """One axis as several, of these lengths."""
    return _parted(axis, tuple(shape))


@_remembered
def _parted(axis: Axis, shape: tuple[int, ...]) -> tuple[Axis, ...]:
    axes = []
    for size in reversed(shape):
        axis, inner = cut(axis, size)
        axes.append(inner)
    return tuple(axes[::-1])


@_remembered
def cuts(axis: Axis) -> frozenset[int]:
    """The length of each factor together with those after it."""
    return frozenset(itertools.accumulate((size for size, _ in reversed(axis)), int.__mul__))


def finest(lengths: Iterable[int]) -> list[int]:
    """The sizes of the factors of an axis that has all of these `cuts`."""
    pairs = [*itertools.pairwise(sorted({1, *lengths}))]
    if any(outer % inner for inner, outer in pairs):
        raise Misfit
    return [outer // inner for inner, outer in reversed(pairs)]


def strides(axis: Axis, sizes: Sequence[int]) -> tuple[int, ...]:
    """Its strides, for factors that are as fine as its own or finer."""
    return tuple([own[0][1] for own in parted(axis, sizes)])


@_remembered
def through(positions: Axis, axis: Axis) -> Axis:
    """Where the elements lie that are at these positions along `axis`."""
    return flat(
        cut(cut(axis, size * step)[1], step)[0] if step else ((size, 0),)
        for size, step in positions
    )


def dense(sizes: Sequence[int], like: Sequence[int]) -> list[int]:
    """Strides with no gaps, in the order of those of `like`. Where that has 0, the order is C's."""
    return [*_dense(tuple(sizes), tuple(like))]


@_remembered
def _dense(sizes: tuple[int, ...], like: tuple[int, ...]) -> list[int]:
    moving = [i for i, stride in enumerate(like) if stride]
    order = list(range(len(sizes)))
    for place, i in zip(moving, sorted(moving, key=lambda i: -abs(like[i])), strict=True):
        order[place] = i
    found, step = [0] * len(sizes), 1
    for i in reversed(order):
        found[i], step = step, step * sizes[i]
    return found


@_remembered
def numbered(axis: Axis) -> Axis:
    """The positions, in C order, of the elements that it does not only repeat."""
    steps = iter(dense([size for size, stride in axis if stride], ()))
    return merged((size, next(steps) if stride else 0) for size, stride in axis)
