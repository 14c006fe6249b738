"""When torch itself must see the work on its tensors, and no kernel can do it."""

from typing import Any

import torch
from torch.autograd import forward_ad

from portarr_ext.torch import private


def opaque(*values: Any) -> str | None:
    """Why torch itself must see the work on the tensors among `values`, if it must."""
    # First, so that torch.compile need trace nothing below.
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return "a tracer cannot see into a kernel"
    if private.transforms_active():
        return "torch.func cannot see into a kernel"
    if private.modes_active():
        return "a dispatch mode cannot see into a kernel"
    dual = private.may_have_tangents()
    for x in values:
        if not isinstance(x, torch.Tensor):
            continue
        if type(x) not in (torch.Tensor, torch.nn.Parameter) or x.layout != torch.strided:
            return "kernels take only plain dense tensors"
        if x.requires_grad and torch.is_grad_enabled():
            return "autograd cannot see into a kernel"
        if dual and forward_ad.unpack_dual(x).tangent is not None:
            return "forward-mode autodiff cannot see into a kernel"
    return None
