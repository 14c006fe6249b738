"""An array library that behaves as a small GPU's does, and computes with NumPy.

It has two devices and no float64, and never reads from or to the host unasked. This module is its
array-API namespace: each function is NumPy's of that name, run as a `kernel`.
"""

import functools
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import array_api_compat.numpy as host
import numpy as np

from toygpu.array import DEVICES, DTYPES, Array, Device, download, kernel, upload

__all__ = ["DEVICES", "DTYPES", "FUSABLE", "Array", "Device", "download", "fused", "gemm", "upload"]

_ON_THE_HOST = {"e", "inf", "nan", "pi", "newaxis", "isdtype", "broadcast_shapes"}


def gemm(a: Array, b: Array) -> Array:
    """The vendor's own product: float32 matrices only."""
    if {a.ndim, b.ndim} != {2} or {a.dtype, b.dtype} != {DTYPES["float32"]}:
        raise TypeError("gemm takes two float32 matrices")
    return kernel(np.dot)(a, b)


FUSABLE = frozenset({"add", "subtract", "multiply", "divide", "negative", "sqrt", "exp", "tanh"})


def fused(steps: Sequence[tuple[str, Sequence[int | float]]], results: Sequence[int]) -> Any:
    """One kernel for several of the `FUSABLE` functions, on float32 arrays.

    Its arguments and then its steps fill registers. An operand is a float, or a register's number.
    """

    def run(*arrays: Any) -> list[Any]:
        registers = [*arrays]
        for name, operands in steps:
            given = (np.float32(x) if type(x) is float else registers[int(x)] for x in operands)
            registers.append(getattr(np, name)(*given))
        return [registers[number] for number in results]

    return kernel(run)


def _kernels(module: Any) -> dict[str, Any]:
    public = {name: f for name, f in vars(module).items() if not name.startswith("_")}
    return {n: kernel(f) for n, f in public.items() if callable(f) and not isinstance(f, type)}


_FUNCTIONS = _kernels(np)


@functools.cache
def __getattr__(name: str) -> Any:
    if name in DTYPES:
        return DTYPES[name]
    if name in _ON_THE_HOST:
        return getattr(np, name)
    if name in ("finfo", "iinfo"):
        return lambda x: getattr(np, name)(getattr(x, "dtype", x))
    if name in ("linalg", "fft"):
        return SimpleNamespace(**_kernels(getattr(host, name)))
    if name not in _FUNCTIONS:
        raise AttributeError(f"toygpu has no {name}")
    return _FUNCTIONS[name]
