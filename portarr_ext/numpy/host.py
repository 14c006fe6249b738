"""NumPy's arrays as host kernels take them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from portarr.fusion import Launch
from portarr.plugin import FLOATING, Array, dtype_of, host_dtype
from portarr_ext.host.fusion import HostCompiler
from portarr_ext.host.routes import HostRoutes
from portarr_ext.numpy import backend, private

_PLAIN = frozenset({np.ndarray, np.memmap, np.matrix})


def not_floating(x: Array, *rest: Any) -> str | None:
    return None if dtype_of(x) in FLOATING else "it is for real floating dtypes"


class NumpyHost(HostRoutes):
    def declines(self, *values: Any) -> str | None:
        for x in values:
            if type(x) not in _PLAIN and isinstance(x, np.ndarray):
                return f"a kernel would lose the meaning of a {type(x).__name__}"
        return None


class NumpyCompiler(HostCompiler):
    def declines(self, launch: Launch) -> str | None:
        for column in (own for own in launch.columns if set(map(type, own)) != {np.ndarray}):
            if not all(isinstance(x, np.ndarray) for x in column):
                return "a NumPy scalar has no address"
            if reason := host.declines(*column):
                return reason
        return super().declines(launch)

    def addresses(self, arrays: Sequence[Array], written: bool) -> Any:
        return private.addresses(arrays, written)

    def writable(self, arrays: Sequence[Array]) -> bool:
        return bool(self.addresses(arrays, True).all())

    def tidy(self, x: Array) -> Array:
        return np.array(x, host_dtype(x.dtype.name), order="C")

    def empty(self, like: Sequence[Array], shapes: Sequence[Any], dtype: str) -> list[Array]:
        own = host_dtype(dtype)
        return [np.empty(shape, own) for shape in shapes]


compiler = NumpyCompiler()
host = NumpyHost(backend, np.ndarray, compiler)
