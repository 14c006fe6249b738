"""What a program's array is while it is being lowered: a view of something."""

import functools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from portarr.dispatch.dtypes import real_part
from portarr.plugin import COMPLEX, Host, host_dtype
from portarr_ext.lowering.axes import Axis, cut, dense, flat, length, merged, parted

_SMALL = 1 << 16


@dataclass(eq=False, slots=True)
class Buffer:
    """Memory that gets its values once. Buffers whose lives do not meet may share a place.

    One for complex numbers holds twice as many real ones: each real part, then the imaginary part.
    """

    dtype: str
    count: int
    constant: Any = None
    """The array on whose memory it is, if that never changes."""
    within: "Buffer | None" = None
    """The buffer through which it moves, as a loop goes from slice to slice."""

    def __post_init__(self) -> None:
        if self.dtype in COMPLEX:
            self.dtype, self.count = real_part(self.dtype), 2 * self.count

    @property
    def itemsize(self) -> int:
        return host_dtype(self.dtype).itemsize


class Number(NamedTuple):
    """The same value at every offset."""

    value: Any


class Parts(NamedTuple):
    """A complex array as two real ones, which may lie anywhere. An offset counts in C order."""

    re: "View"
    im: "View"


class Counting:
    """At each offset, that offset."""


@functools.lru_cache(4096)
def _axes(shape: tuple[int, ...], strides: tuple[int, ...]) -> tuple[Axis, ...]:
    return tuple(
        [merged([factor]) for factor in zip(shape, strides or dense(shape, ()), strict=True)]
    )


@functools.lru_cache(4096)
def _shape(axes: tuple[Axis, ...]) -> tuple[int, ...]:
    return tuple(map(length, axes))


@functools.lru_cache(4096)
def _broadcast(axes: tuple[Axis, ...], shape: tuple[int, ...]) -> tuple[Axis, ...]:
    pairs = zip(((),) * (len(shape) - len(axes)) + axes, shape, strict=True)
    return tuple([own or merged([(n, 0)]) for own, n in pairs])


@functools.lru_cache(4096)
def _count_if_dense(axes: tuple[Axis, ...]) -> int | None:
    """How many elements these axes go through, if that is each offset from 0 up, once."""
    factors = sorted((factor for axis in axes for factor in axis), key=lambda factor: -factor[1])
    count = math.prod(size for size, _ in factors)
    return count if merged(factors) == merged([(count, 1)]) else None


class View(NamedTuple):
    source: Any
    """A `Buffer`, a `Number`, `Counting`, `Parts`, or what a region will compute."""
    dtype: str
    """It may be float32 where the source holds half precision. If it is complex and in a buffer,
    the strides and the offset count real numbers."""
    axes: tuple[Axis, ...]
    offset: int = 0

    @classmethod
    def of(cls, source: Any, dtype: str, shape: Sequence[int], steps: Sequence[int] = ()) -> "View":
        """With these strides, or else in C order."""
        if dtype in COMPLEX and type(source) is Buffer:
            steps = [2 * step for step in steps or dense(shape, ())]
        return cls(source, dtype, _axes(tuple(shape), tuple(steps)))

    @classmethod
    def new(cls, dtype: str, shape: Sequence[int], like: Sequence[int] = ()) -> "View":
        """Of a new buffer, with its axes in the order of the strides `like`."""
        return cls.of(Buffer(dtype, math.prod(shape)), dtype, shape, dense(shape, like))

    @classmethod
    def constant(cls, x: Host) -> "View":
        """Of an array that never changes. A small one that is all one number takes no memory."""
        once = x[(*(slice(None if stride else 1) for stride in x.strides), ...)]
        own = np.require(once, host_dtype(dtype := x.dtype.name), ["C", "A"])
        if own.size <= _SMALL and own.tobytes() == own.flat[:1].tobytes() * own.size:
            return cls.number(own.flat[0].item(), dtype, x.shape)
        held = own.reshape(-1).view(own.real.dtype) if dtype in COMPLEX else own
        return cls.of(Buffer(dtype, own.size, constant=held), dtype, own.shape).broadcast(x.shape)

    @classmethod
    def number(cls, value: Any, dtype: str, shape: Sequence[int] = ()) -> "View":
        return cls(Number(value), dtype, ()).broadcast(shape)

    @property
    def shape(self) -> tuple[int, ...]:
        return _shape(self.axes)

    @property
    def size(self) -> int:
        return math.prod(_shape(self.axes))

    @property
    def strides(self) -> list[int]:
        """Of the fastest factor of each axis."""
        return [axis[-1][1] if axis else 0 for axis in self.axes]

    @property
    def plain(self) -> bool:
        """Whether each axis has one stride, as those of a library's arrays do."""
        return all(len(axis) <= 1 for axis in self.axes)

    @property
    def whole(self) -> bool:
        """Whether it holds each element of a buffer once."""
        source = self.source
        if self.dtype in COMPLEX:
            return View(source, real_part(self.dtype), (*self.axes, ((2, 1),)), self.offset).whole
        if type(source) is not Buffer or source.within or self.offset or source.dtype != self.dtype:
            return False
        return _count_if_dense(self.axes) == source.count

    def twin(self) -> "View":
        """The same view of a new buffer. It is `whole`."""
        return self._replace(source=Buffer(self.source.dtype, self.source.count))

    def reshaped(self, shape: Sequence[int]) -> "View":
        """It raises `Misfit` if that takes a copy."""
        return self._replace(axes=parted(flat(self.axes), shape))

    def permuted(self, order: Sequence[int]) -> "View":
        return self._replace(axes=tuple([self.axes[i] for i in order]))

    @property
    def mT(self) -> "View":
        return self.moved(-1, len(self.axes) - 2)

    def grouped(self, *groups: Iterable[int]) -> "View":
        """With one axis for each group of its axes."""
        return self._replace(axes=tuple([flat(self.axes[i] for i in group) for group in groups]))

    def moved(self, axis: int, to: int) -> "View":
        axes = list(self.axes)
        axes.insert(to, axes.pop(axis))
        return self._replace(axes=tuple(axes))

    def broadcast(self, shape: Sequence[int]) -> "View":
        axes = _broadcast(self.axes, tuple(shape))
        return self if axes == self.axes else View(self.source, self.dtype, axes, self.offset)

    def along(self, axis: int, span: range) -> "View":
        """The elements in a span of one axis. That axis has one factor, unless the span is all."""
        if span == range(length(self.axes[axis])):
            return self
        ((_, stride),) = self.axes[axis]
        axes = (
            *self.axes[:axis],
            merged([(len(span), span.step * stride)]),
            *self.axes[axis + 1 :],
        )
        return self._replace(axes=axes, offset=self.offset + span.start * stride)

    def part(self, spans: Sequence[range]) -> "View":
        x = self
        for axis, span in enumerate(spans):
            x = x.along(axis, span)
        return x

    def flipped(self, axes: Sequence[int]) -> "View":
        last = sum((size - 1) * stride for i in axes for size, stride in self.axes[i])
        turned = (
            tuple((size, -stride) for size, stride in axis) if i in axes else axis
            for i, axis in enumerate(self.axes)
        )
        return self._replace(axes=tuple(turned), offset=self.offset + last)

    def split(self, axis: int, inner: int) -> "View":
        """With one axis as two."""
        return self._replace(
            axes=(*self.axes[:axis], *cut(self.axes[axis], inner), *self.axes[axis + 1 :])
        )
