"""When torch itself must see the work on its tensors, and no kernel can do it."""

from typing import Any

import torch
from torch.autograd import forward_ad

from portarr.plugin import Program, Rows, only_groups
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


def autocast_changes(program: Program, kind: str) -> bool:
    """Whether autocast is on, and would change a dtype. It leaves elementwise kernels alone."""
    if not (torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)):
        return False
    groups = [node.primitive for node in program.nodes if isinstance(node.primitive, Rows)]
    return not (groups and only_groups(program) and all(x.elementwise_body for x in groups))


def has_open_shape(x: Any) -> bool:
    """Whether it is a tensor of which an exporter has left a size symbolic."""
    return isinstance(x, torch.Tensor) and not all(type(size) is int for size in x.shape)


def with_fixed_shape(x: Any) -> Any:
    """`x`, whose exporter then knows that it must keep its present shape, as a program's do."""
    return x.expand([int(size) for size in x.shape]) if has_open_shape(x) else x
