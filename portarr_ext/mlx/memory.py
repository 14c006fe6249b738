"""MLX's arrays as host kernels reach them."""

import ctypes
import functools
from array import array
from collections.abc import Callable, Sequence

import mlx.core as mx
import numpy as np

from portarr.plugin import Array, Arrays, Type
from portarr_ext.lowering.routine import Addresses, Memory, Strides
from portarr_ext.mlx import backend, private


def _address(x: Array) -> int:
    view = private.buffer_slot().view(x)
    address = ctypes.addressof(ctypes.c_char.from_buffer(view)) if view.c_contiguous else 0
    return 0 if address % view.itemsize else address


class MlxMemory(Memory):
    overwrites = False  # another array, or a pending operation, may share any array's memory

    def addresses(self, arrays: Arrays, new: Arrays = ()) -> Addresses:
        mx.eval(arrays)
        return array("q", [*map(_address, (*arrays, *new))])

    def allocator(self, made: Sequence[Type]) -> Callable[[Array], list[Array]]:
        # MLX has no array without values. A copy of untouched pages waits for none of its threads.
        zeros = functools.partial(np.zeros, dtype="uint8")
        makers = [
            functools.partial(mx.array, zeros(shape), backend.dtype(dtype)) for shape, dtype in made
        ]
        return lambda like: [make() for make in makers]

    def strided(self, x: Array) -> tuple[Array, int, Strides]:
        host = np.require(backend.to_host(x), requirements="A")
        return host, host.ctypes.data, tuple([step // host.itemsize for step in host.strides])
