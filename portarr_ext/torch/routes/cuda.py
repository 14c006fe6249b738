"""Fusion for CUDA tensors: portarr's kernels, which CuPy compiles, or else `torch._foreach_*`."""

from typing import Any

import torch

from portarr.fusion import Launch, register_compiler
from portarr.plugin import Array
from portarr_ext.cuda.compiler import CudaCompiler
from portarr_ext.cuda.driver import Driver, missing
from portarr_ext.torch import backend
from portarr_ext.torch.routes.cuda_foreach import ForeachCompiler, elsewhere
from portarr_ext.torch.tables import TensorTables


class TorchDriver(Driver):
    def address(self, x: Array) -> int:
        return x.data_ptr()

    def current(self, x: Array) -> Any:
        import cupy

        return cupy.cuda.Device(x.device.index)

    def stream(self, x: Array) -> Any:
        import cupy

        return cupy.cuda.Stream.from_external(torch.cuda.current_stream(x.device))


class TorchCudaCompiler(TensorTables, CudaCompiler):
    device_type = "cuda"

    def declines(self, launch: Launch) -> str | None:
        reason = elsewhere(launch, self.device_type) or TensorTables.declines(self, launch)
        return reason or missing() or CudaCompiler.declines(self, launch)


if torch.backends.cuda.is_built():
    register_compiler("torch", ForeachCompiler("cuda"))
    register_compiler("torch", TorchCudaCompiler(TorchDriver(backend)))
