"""NumPy's arrays, and SciPy's sparse ones, which trees keep whole."""

import sys
from collections.abc import Mapping, Sequence
from operator import attrgetter
from typing import Any

import numpy as np

from portarr.plugin import DTYPES, FLOAT8, OPAQUE, Array, Backend, Host, NodeKind, host_dtype
from portarr_ext.numpy.namespace import xp
from portarr_ext.standard import WITH_NUMPYS_HALVES

_DTYPES = DTYPES | FLOAT8 | {"float6_e2m3fn", "float6_e3m2fn", "float4_e2m1fn"}


def _holds_numbers(x: Array) -> bool:
    dtype = x.dtype
    # bfloat16 and the other dtypes of ml_dtypes have the kind of records, but are user-defined.
    return dtype.kind in "fiubc" or (dtype.kind == "V" and dtype.isbuiltin == 2)


class NumpyBackend(Backend):
    protocol = 1
    name = "numpy"
    array_types = (np.ndarray,)
    xp = xp
    composed_for_half = WITH_NUMPYS_HALVES
    routes = "portarr_ext.numpy.routes"
    signature = attrgetter("__class__", "dtype", "shape")
    is_array = staticmethod(_holds_numbers)

    def owns(self, cls: type) -> bool:
        sparse = sys.modules.get("scipy.sparse")
        if sparse is not None and issubclass(cls, (sparse.sparray, sparse.spmatrix)):
            return True
        return super().owns(cls)

    def node_kind(self, cls: type) -> NodeKind | None:
        # Generators keep their seeds in arrays, which are no part of a user's data.
        whole = np.generic | np.dtype | np.random.Generator | np.random.RandomState
        seeds = np.random.BitGenerator | np.random.SeedSequence
        return OPAQUE if issubclass(cls, whole | seeds) else None

    def special(self, x: Array) -> str | None:
        if type(x) is np.ndarray:
            return None
        if isinstance(x, np.ma.MaskedArray):
            return "a masked array (pass its .filled() values and its .mask)"
        return None if isinstance(x, np.ndarray) else "a sparse array (pass its .toarray())"

    def memory(self, x: Array) -> tuple[int, tuple[int, ...]] | None:
        return (x.ctypes.data, x.strides) if isinstance(x, np.ndarray) else None

    def adds_in_order(self, function: str, x: Array, axes: Sequence[int]) -> bool:
        # NumPy adds in pairs only along consecutive elements.
        last = x.flags.c_contiguous and axes[0] == x.ndim - len(axes)
        return function == "cumulative_sum" or not last

    def devices(self) -> Mapping[str, Any]:
        return {"": "cpu"}

    def place(self, x: Array) -> str:
        return ""

    def device_argument(self, x: Array) -> Any:
        return None

    def speed(self, place: str) -> int:
        return 2

    def dtypes(self, place: str) -> frozenset[str]:
        return _DTYPES

    def dtype(self, name: str) -> Any:
        return host_dtype(name)

    def to_host(self, x: Array) -> Host:
        return np.asarray(x)

    def from_host(self, host: Host, place: str) -> Array:
        return host

    def move(self, x: Array, place: str, dtype: str) -> Array:
        return x.astype(host_dtype(dtype))
