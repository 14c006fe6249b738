"""What kernels that use `simd` share on the Python side."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from portarr.plugin import Host
from portarr_ext.host import jit

# A helper is called only by kernels, and compiles in half the time without a way in from Python.
_HEADER = """\
from portarr_ext.host.simd import *
helper = numba.njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)
"""


def compiled(source: str, dtype: np.dtype[Any], lanes: int) -> Any:
    """The module of `source`, which may use `simd`, `helper`, `LANES` and `T`."""
    return jit.load(f"{_HEADER}T, LANES = np.{dtype.name}, {lanes}\n{source}")


def read_only(x: Host) -> Host:
    """A packed array as a flat one of the single type for which kernels compile their inputs."""
    flat = x.reshape(-1)
    flat.setflags(write=False)
    return flat


def scratch(size: int, dtype: np.dtype[Any]) -> Host:
    """Room for `size` elements that start on a cache line, wherever in the array that is."""
    return np.empty(size + 64, dtype)


def batches(x: Host, y: Host) -> Iterator[slice]:
    """Runs of the batch axis short enough for a converted or padded copy to stay in cache."""
    each = max(math.prod(x.shape[1:]), math.prod(y.shape[1:]), 1)
    parts = max(1, min(len(x), len(x) * each >> 21))
    return (slice(len(x) * i // parts, len(x) * (i + 1) // parts) for i in range(parts))
