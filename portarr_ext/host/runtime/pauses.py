"""Steps at which the list of kernels waits while Python works on its memory."""

import ctypes
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from portarr.plugin import Array, Host, host_dtype
from portarr_ext.host.runtime.frames import Kernel, Places, place_of
from portarr_ext.lowering.views import View


@dataclass(eq=False)
class Pause(Kernel):
    """A kernel that may return `PAUSED`, and the function that Python then calls.

    The function gets one of the call's own arrays, and a NumPy array on each view that is `shown`.
    It must keep none of those.
    """

    function: Callable[..., object]
    shown: Sequence[View]

    def linked(self, places: Places) -> Callable[[Sequence[int], Array], object]:
        """Its function, as one of the slots and of one of the call's arrays."""
        function, readers = self.function, [_reader(x, places) for x in self.shown]
        return lambda slots, like: function(like, *[read(slots) for read in readers])


def _reader(x: View, places: Places) -> Callable[[Sequence[int]], Host]:
    """The function from the slots to the array of a view that has one stride for each axis."""
    (slot, start), shape, dtype = place_of(x, places), x.shape, host_dtype(x.dtype)
    strides = tuple([stride * x.source.itemsize for stride in x.strides])
    reaches = [(size - 1) * stride for size, stride in zip(shape, strides, strict=True)]
    before = -sum(reach for reach in reaches if reach < 0)
    memory: Any = (ctypes.c_char * (sum(map(abs, reaches)) + dtype.itemsize)).from_address
    lowest = start - before
    return lambda slots: np.ndarray(shape, dtype, memory(slots[slot] + lowest), before, strides)
