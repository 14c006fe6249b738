"""All that kernels ask of an array library and of the GPU. CuPy compiles and launches them."""

import functools
import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from portarr.plugin import Array, Backend, Host
from portarr_ext.cuda.source import typed
from portarr_ext.floors import too_old

THREADS = 256
OPTIONS = ("--fmad=false", "--std=c++17")
"""NVRTC's options. It would fuse a product into a sum, and round it unlike that product elsewhere:
`max(x * y) - x * y` could be negative. CuPy 13 would ask for C++11. Repeat none of the options that
CuPy always adds: CUDA 12 refuses that."""
_MOST_WORDS = 1000
"""The most words in one upload. With two more arguments, they fit the 4 KB that a kernel takes."""
BETWEEN_CAPTURES = threading.RLock()
"""A lock to hold while waiting for a whole device. CUDA forbids that during any graph's capture."""
PRELUDE = """#if __CUDA_ARCH__ < 700
#undef __grid_constant__
#define __grid_constant__
#endif
"""
"""Before sm_70, as on the GTX 10 series, a kernel copies a parameter whose address it takes."""
PROBE = """#include <cuda_bf16.h>
extern "C" __global__ void probe(const __grid_constant__ int unused) {}"""
"""A trial kernel. Like the real ones, it needs CUDA's headers and a recent enough GPU."""


@functools.lru_cache(4096)
def _kernel(source: str, name: str) -> Any:
    import cupy

    return cupy.RawKernel(PRELUDE + source, name, OPTIONS)  # compiled on first use on each device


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


@functools.cache
def _capability(gpu: int) -> int:
    import cupy

    return int(cupy.cuda.Device(gpu).compute_capability)


class Driver:
    """The defaults serve CuPy. Code above a driver uses only what CuPy's arrays have in common
    with NumPy's, so that tests can run it on a CPU."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend

    def capability(self, gpu: int) -> int:
        """The GPU's compute capability, such as 61 or 90."""
        return _capability(gpu)

    def address(self, x: Array) -> int:
        """Where the first element of `x` is."""
        return x.data.ptr

    def current(self, x: Array) -> AbstractContextManager[Any]:
        """Makes the device of `x` CuPy's current one."""
        return x.device

    def stream(self, x: Array) -> Any:
        """The library's current stream on the device of `x`, which is current, as CuPy's."""
        import cupy

        return cupy.cuda.get_current_stream()

    def stream_address(self, x: Array) -> int:
        """The address of the library's current stream on the device of `x`."""
        with self.current(x):
            return self.stream(x).ptr

    def reserves_graph_memory(self) -> bool:
        """Whether memory that is freed in a capture is then kept from arrays outside the graph."""
        import cupy

        return cupy.cuda.get_allocator() != cupy.get_default_memory_pool().malloc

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

    def upload(self, values: Host, address: int, stream: Any) -> None:
        """Queue a write of a few contiguous numbers, of 32 or 64 bits, on the current device."""
        words = values.reshape(-1).view(np.int32)
        room = min(_MOST_WORDS, max(64, 1 << len(words).bit_length()))
        for start in range(0, len(words), room):
            part, padded = words[start : start + room], np.zeros(room, np.int32)
            padded[: len(part)] = part
            args = padded.view(f"V{4 * room}"), np.int64(address + 4 * start), np.int64(len(part))
            self.start(typed("int32", "upload", WORDS=room), "upload", 1, THREADS, args, stream)

    def recorded(
        self, source: str, names: Iterable[str], start: Callable[[Any], None]
    ) -> Callable[[Any], None]:
        """A function like `start`, which launches these kernels on a stream, as one CUDA graph."""
        import cupy

        for name in names:  # loading one may wait for the device, which a capture forbids
            _kernel(source, name).compile()
        stream = cupy.cuda.Stream(non_blocking=True)
        with BETWEEN_CAPTURES:
            stream.begin_capture(cupy.cuda.runtime.streamCaptureModeRelaxed)
            try:
                start(stream)
            finally:
                graph = stream.end_capture()
        return graph.launch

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
