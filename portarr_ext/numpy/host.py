"""NumPy's arrays as host kernels take them."""

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

import numpy as np

from portarr.plugin import FLOATING, Array, Arrays, Type, dtype_of, host_dtype
from portarr_ext.host.routes import HostRoutes
from portarr_ext.lowering.routine import Addresses, Memory
from portarr_ext.numpy import backend, private

_PLAIN = frozenset({np.ndarray, np.memmap, np.matrix})
_WRITABLE = attrgetter("flags.writeable")


def not_floating(x: Array, *rest: Any) -> str | None:
    return None if dtype_of(x) in FLOATING else "it is for real floating dtypes"


class NumpyHost(HostRoutes):
    def declines(self, *values: Any) -> str | None:
        for x in values:
            if type(x) not in _PLAIN and isinstance(x, np.ndarray):
                return f"a kernel would lose the meaning of a {type(x).__name__}"
        return None


class NumpyMemory(Memory):
    def addresses(self, arrays: Arrays, new: Arrays = ()) -> Addresses:
        return private.addresses((*arrays, *new))

    def writable(self, arrays: Arrays) -> bool:
        return all(map(_WRITABLE, arrays))

    def allocator(self, made: Sequence[Type]) -> Callable[[Array], list[Array]]:
        shapes, dtypes = [x.shape for x in made], [host_dtype(x.dtype) for x in made]
        return lambda like: [*map(np.empty, shapes, dtypes)]

    def tidy(self, x: Array) -> Array:
        return np.array(x, host_dtype(x.dtype.name), order="C")


host = NumpyHost(backend, np.ndarray, NumpyMemory())
