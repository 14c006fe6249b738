"""torch's CUDA tensors and streams as portarr's kernels take them, which CuPy compiles."""

import functools
from typing import Any, NamedTuple

import torch

from portarr.plugin import Array
from portarr_ext.cuda.driver import Driver
from portarr_ext.floors import older


class _Handle(NamedTuple):
    """A stream in the form that CuPy 14 takes, which torch's own have only from 2.10."""

    address: int

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.address


@functools.lru_cache(64)
def _wrapped(address: int) -> Any:
    """A stream of torch's, which lasts as long as the process, as CuPy's."""
    import cupy

    if older(cupy, "14"):
        return cupy.cuda.ExternalStream(address)
    return cupy.cuda.Stream.from_external(_Handle(address))


class TorchDriver(Driver):
    def address(self, x: Array) -> int:
        return x.data_ptr()

    def current(self, x: Array) -> Any:
        import cupy

        return cupy.cuda.Device(x.device.index)

    def stream(self, x: Array) -> Any:
        return _wrapped(self.stream_address(x))

    def stream_address(self, x: Array) -> int:
        return torch.cuda.current_stream(x.device).cuda_stream

    def reserves_graph_memory(self) -> bool:
        return True  # each graph has a private pool
