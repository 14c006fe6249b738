"""The one geometry of every pool and of `conv`: where each window lies along each axis."""

import math
from typing import NamedTuple

import numpy as np

from portarr.dispatch.backend import Host


class Axis(NamedTuple):
    """The `out` windows along one spatial axis of `length` elements.

    Tap `k` of window `o` is element `o * stride + k * dilation - before`, if there is one: it may
    lie in the padding or, with `ceil_mode`, beyond it. On an `uneven` axis of an adaptive pool,
    window `o` instead runs from `floor(o * length / out)` to `ceil((o + 1) * length / out)`, and
    `size` is the longest window's.
    """

    length: int
    out: int
    size: int
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0
    uneven: bool = False

    @property
    def span(self) -> int:
        """The distance that a window covers."""
        return (self.size - 1) * self.dilation + 1

    @property
    def reach(self) -> int:
        """How far the last window extends past the input; negative if it ends short of the end."""
        return (self.out - 1) * self.stride + self.span - self.before - self.length

    @property
    def overruns(self) -> bool:
        """Whether a window reaches beyond the input."""
        return not self.uneven and (self.before > 0 or self.reach > 0)

    @property
    def in_padded(self) -> "Axis":
        """The same windows, in an input that has been padded as far as they reach."""
        length = self.before + self.length + max(self.reach, 0)
        return self._replace(length=length, before=0, after=0)

    def extents(self) -> tuple[Host, Host]:
        """For each window, its first element of the input and how many it holds, perhaps none."""
        o = np.arange(self.out)
        if self.uneven:
            first = o * self.length // self.out
            return first, -(-(o + 1) * self.length // self.out) - first
        start = o * self.stride - self.before
        skipped = np.maximum(-(start // self.dilation), 0)
        stop = np.minimum(-((start - self.length) // self.dilation), self.size)
        held = np.maximum(stop - skipped, 0)
        return np.where(held > 0, start + skipped * self.dilation, 0), held

    def divisors(self, count_include_pad: bool) -> Host:
        """This axis's factor of each average's divisor. It never counts `ceil_mode`'s overhang."""
        if count_include_pad and not self.uneven:
            padded = self._replace(length=self.before + self.length + self.after, before=0)
            return padded.extents()[1]
        return np.maximum(self.extents()[1], 1)


class Window(NamedTuple):
    """The windows of one call, as routes receive them. It is hashable."""

    axes: tuple[Axis, ...]
    channels_last: bool

    @property
    def size(self) -> tuple[int, ...]:
        return tuple([axis.size for axis in self.axes])

    @property
    def stride(self) -> tuple[int, ...]:
        return tuple([axis.stride for axis in self.axes])

    @property
    def dilation(self) -> tuple[int, ...]:
        return tuple([axis.dilation for axis in self.axes])

    @property
    def out(self) -> tuple[int, ...]:
        return tuple([axis.out for axis in self.axes])

    @property
    def uneven(self) -> bool:
        return any(axis.uneven for axis in self.axes)

    @property
    def large(self) -> bool:
        """Whether a window is better reduced than gone through one tap at a time."""
        return math.prod(self.size) > 1024

    @property
    def channel_axis(self) -> int:
        return len(self.axes) + 1 if self.channels_last else 1

    def placed(self) -> list[tuple[int, Axis]]:
        """Each spatial axis with its position among the array's axes."""
        return list(enumerate(self.axes, 1 if self.channels_last else 2))

    def result_shape(self, shape: tuple[int, ...], channels: int | None = None) -> tuple[int, ...]:
        """The shape of the result for an input of `shape`, by default with as many channels."""
        if channels is None:
            channels = shape[self.channel_axis]
        if self.channels_last:
            return (shape[0], *self.out, channels)
        return (shape[0], channels, *self.out)
