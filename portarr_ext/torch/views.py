"""Host kernels' view of torch's CPU tensors."""

from typing import Any

import torch
from torch.autograd import forward_ad

from portarr.plugin import Array, Host
from portarr_ext.host.views import Views
from portarr_ext.torch import backend, private


def opaque(*values: Any) -> str | None:
    """Why torch itself must see the work on the tensors among `values`, if it must."""
    # First, so that torch.compile need trace nothing below.
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return "a tracer cannot see into a kernel"
    if private.transforms_active():
        return "torch.func cannot see into a kernel"
    if private.modes_active():
        return "a dispatch mode cannot see into a kernel"
    for x in values:
        if not isinstance(x, torch.Tensor):
            continue
        if type(x) not in (torch.Tensor, torch.nn.Parameter) or x.layout != torch.strided:
            return "kernels take only plain dense tensors"
        if x.requires_grad and torch.is_grad_enabled():
            return "autograd cannot see into a kernel"
        if forward_ad.unpack_dual(x).tangent is not None:
            return "forward-mode autodiff cannot see into a kernel"
    return None


class TorchViews(Views):
    backend = "torch"
    array_type = torch.Tensor

    def declines(self, *values: Any) -> str | None:
        for x in values:
            if isinstance(x, torch.Tensor) and not x.is_cpu:
                return f"host kernels cannot read {x.device.type} memory"
        if torch.is_autocast_enabled("cpu"):
            return "autocast cannot see into a kernel"
        return opaque(*values)

    def view(self, x: Array) -> Host:
        return backend.to_host(x)

    def wrap(self, host: Host) -> Array:
        return backend.from_host(host, "cpu")


views = TorchViews()
