"""torch's CPU tensors as host kernels take them."""

from typing import Any

import torch

from portarr_ext.host.routes import HostRoutes
from portarr_ext.torch import backend
from portarr_ext.torch.memory import TensorMemory
from portarr_ext.torch.opaque import opaque


class TorchHost(HostRoutes):
    def declines(self, *values: Any) -> str | None:
        for x in values:
            if isinstance(x, torch.Tensor) and not x.is_cpu:
                return f"host kernels cannot read {x.device.type} memory"
        if torch.is_autocast_enabled("cpu"):
            return "autocast cannot see into a kernel"
        return opaque(*values)


host = TorchHost(backend, torch.Tensor, TensorMemory())
