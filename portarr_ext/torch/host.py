"""torch's CPU tensors as host kernels take them."""

from typing import Any

import torch

from portarr.fusion import Launch
from portarr_ext.host.fusion import HostCompiler
from portarr_ext.host.routes import HostRoutes
from portarr_ext.torch import backend
from portarr_ext.torch.opaque import opaque
from portarr_ext.torch.tables import TensorTables


class TorchCompiler(TensorTables, HostCompiler):
    def declines(self, launch: Launch) -> str | None:
        if not (x := launch.columns[0][0]).is_cpu:
            return f"host kernels cannot read {x.device.type} memory"
        return TensorTables.declines(self, launch) or HostCompiler.declines(self, launch)

    def serves(self, place: str | None) -> bool:
        return place == "cpu"


class TorchHost(HostRoutes):
    def declines(self, *values: Any) -> str | None:
        for x in values:
            if isinstance(x, torch.Tensor) and not x.is_cpu:
                return f"host kernels cannot read {x.device.type} memory"
        if torch.is_autocast_enabled("cpu"):
            return "autocast cannot see into a kernel"
        return opaque(*values)


compiler = TorchCompiler()
host = TorchHost(backend, torch.Tensor, compiler)
