"""Fusion for CUDA tensors: portarr's kernels, which CuPy compiles, or else `torch._foreach_*`."""

import functools
from typing import Any, NamedTuple

import torch

from portarr.fusion import Launch, register_compiler
from portarr.plugin import Array
from portarr_ext.cuda.compiler import CudaCompiler
from portarr_ext.cuda.driver import Driver, missing
from portarr_ext.floors import older
from portarr_ext.torch import backend
from portarr_ext.torch.routes.cuda_foreach import ForeachCompiler, elsewhere
from portarr_ext.torch.tables import TensorTables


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
        return _wrapped(torch.cuda.current_stream(x.device).cuda_stream)


class TorchCudaCompiler(TensorTables, CudaCompiler):
    device_type = "cuda"

    def declines(self, launch: Launch) -> str | None:
        reason = elsewhere(launch, self.device_type) or TensorTables.declines(self, launch)
        gpu = launch.columns[0][0].device.index
        return reason or missing(gpu) or CudaCompiler.declines(self, launch)

    def serves(self, place: str | None) -> bool:
        kind, _, index = (place or "").partition(":")
        usable = kind == self.device_type and not missing(int(index or 0))
        return usable and CudaCompiler.serves(self, place)


if torch.backends.cuda.is_built():
    register_compiler("torch", ForeachCompiler("cuda"))
    register_compiler("torch", TorchCudaCompiler(TorchDriver(backend)))
