"""An array library that behaves as a small GPU's does, and computes with NumPy.

It has two devices and no float64, and never reads from or to the host unasked. This module is its
array-API namespace: each function is NumPy's of that name, run as a `kernel`.
"""

import functools
from typing import Any

import numpy as np

from toygpu.array import DEVICES, DTYPES, Array, Device, download, kernel, upload

__all__ = ["DEVICES", "DTYPES", "Array", "Device", "download", "gemm", "upload"]

_ON_THE_HOST = {"e", "inf", "nan", "pi", "newaxis", "isdtype", "broadcast_shapes"}


def gemm(a: Array, b: Array) -> Array:
    """The vendor's own product: float32 matrices only."""
    if {a.ndim, b.ndim} != {2} or {a.dtype, b.dtype} != {DTYPES["float32"]}:
        raise TypeError("gemm takes two float32 matrices")
    return kernel(np.dot)(a, b)


@functools.cache
def __getattr__(name: str) -> Any:
    if name in DTYPES:
        return DTYPES[name]
    if name in _ON_THE_HOST:
        return getattr(np, name)
    if name in ("finfo", "iinfo"):
        return lambda x: getattr(np, name)(getattr(x, "dtype", x))
    function = None if name.startswith("_") else vars(np).get(name)
    if not callable(function) or isinstance(function, type):
        raise AttributeError(f"toygpu has no {name}")
    return kernel(function)
