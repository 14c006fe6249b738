"""All that kernels ask of an array library and of the GPU. CuPy compiles and launches them."""

import functools
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from portarr.plugin import Array, Backend
from portarr_ext.floors import too_old

THREADS = 256
OPTIONS = ("--fmad=false", "--std=c++17")
"""For NVRTC. It would fuse a product into a sum, and so round it unlike the same product elsewhere:
`max(x * y) - x * y` could be negative. CuPy 13 would ask for C++11. Repeat none of the options that
CuPy always adds: CUDA 12 refuses that."""
PROBE = """#include <cuda_bf16.h>
extern "C" __global__ void probe(const __grid_constant__ int unused) {}"""
"""Like the real kernels, it does not build without CUDA's headers, or for too old a GPU."""


@functools.cache
def _kernel(source: str, name: str) -> Any:
    import cupy

    return cupy.RawKernel(source, name, OPTIONS)  # compiled on first use on each device


@functools.cache
def missing(gpu: int) -> str | None:
    """Why no kernel can be compiled for that GPU, if none can. For tensors that are not CuPy's."""
    try:
        import cupy

        if reason := too_old(cupy):
            return reason
        with cupy.cuda.Device(gpu):
            _kernel(PROBE, "probe").compile()
    except Exception as error:  # no CuPy, no NVRTC, no headers, or too old a driver or GPU
        cause = str(error).strip().partition("\n")[0]
        remedy = "install the extra portarr[cupy], or portarr[cupy-cuda12] for CUDA 12"
        return f"CuPy cannot compile CUDA here ({cause}); {remedy}"
    return None


class Driver:
    """The defaults serve CuPy. Code above a driver uses only what CuPy's arrays have in common
    with NumPy's, so that tests can run it on a CPU."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend

    def address(self, x: Array) -> int:
        """Where the first element of `x` is."""
        return x.data.ptr

    def current(self, x: Array) -> AbstractContextManager[Any]:
        """Makes the device of `x` CuPy's current one."""
        return x.device

    def stream(self, x: Array) -> Any:
        """The library's current stream on the device of `x`, as CuPy's; None if it is CuPy."""
        return None

    def empty(self, like: Array, shape: Sequence[int], dtype: str) -> Array:
        """A new C-contiguous array beside `like`."""
        return self.backend.full(like, tuple(shape), dtype, None)

    def packed(self, x: Array, dtype: str | None = None) -> Array:
        """`x`, C-contiguous and in `dtype`; copied only if it is not."""
        return x.astype(self.backend.dtype(dtype) if dtype else x.dtype, order="C", copy=False)

    def launch(
        self, like: Array, source: str, name: str, blocks: int, *args: Any, threads: int = THREADS
    ) -> None:
        """Queue a kernel beside `like`, without waiting.

        An array goes as its address, None as a null pointer, an int as 64 bits, `bytes` by value.
        """
        if blocks:
            with self.current(like):
                values = tuple(map(self._argument, args))
                self.start(source, name, blocks, threads, values, self.stream(like))

    def _argument(self, value: Any) -> Any:
        if isinstance(value, bytes):
            return np.frombuffer(value, f"V{len(value)}")  # CuPy passes one element by value
        return np.int64(value or 0 if isinstance(value, int | None) else self.address(value))

    def start(
        self, source: str, name: str, blocks: int, threads: int, args: Any, stream: Any
    ) -> None:
        """Launch on the current device."""
        _kernel(source, name)((blocks,), (threads,), args, stream=stream)

    def gemm(self, *args: int) -> None:
        """`cublasGemmStridedBatchedEx`, after its handle, on the current device and stream."""
        from cupy.cuda import cublas, get_cublas_handle

        handle = get_cublas_handle()
        mode = cublas.getMathMode(handle)
        # CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION: or partial sums may be in half precision
        cublas.setMathMode(handle, mode | 16)
        try:
            cublas.gemmStridedBatchedEx(handle, *args)
        finally:
            cublas.setMathMode(handle, mode)
