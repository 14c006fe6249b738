"""Gradients by torch's autograd."""

import torch

from portarr import GradientError
from portarr.grad import Autodiff, register_autodiff
from portarr.grad.autodiff import Differentiable, Differentiated
from portarr.plugin import Array
from portarr_ext.torch.arrays import inside


class TorchAutodiff(Autodiff):
    def value_and_grad(self, f: Differentiable, arrays: list[Array]) -> Differentiated:
        # Inside another call the results stay differentiable, or that one would see zeros.
        nested = inside.get()
        token = inside.set(True)
        try:
            with torch.inference_mode(False), torch.enable_grad():
                inputs = [_input(x, nested) for x in arrays]
                loss, others = f(inputs)
                grads = [None] * len(inputs)
                if loss.requires_grad:
                    grads = torch.autograd.grad(
                        loss, inputs, allow_unused=True, create_graph=nested
                    )
        finally:
            inside.reset(token)
        if not nested:
            loss, others = loss.detach(), [x.detach() if x.requires_grad else x for x in others]
        seen: set[int] = set()
        return loss, others, [_own(g, x, seen) for g, x in zip(grads, inputs, strict=True)]

    def stop_gradient(self, x: Array) -> Array:
        return x.detach()

    def stored_grad(self, x: Array) -> Array | None:
        if x.is_leaf or x.retains_grad:
            return x.grad
        raise GradientError(
            "was computed from other tensors, so torch keeps no .grad for it; make it a leaf "
            "with .detach().requires_grad_(), or use value_and_grad"
        )


def _input(x: Array, nested: bool) -> Array:
    """A new tensor on the same memory, so that the caller's keeps its `.grad` and its flags."""
    if nested and x.requires_grad:
        return x.view_as(x)
    return (x.clone() if x.is_inference() else x).detach().requires_grad_()


def _own(grad: Array, x: Array, seen: set[int]) -> Array:
    """Autograd hands one tensor to both sides of a sum, and expands the gradient of a total."""
    if grad is None or grad.layout != torch.strided:
        return grad
    root = grad if grad._base is None else grad._base
    if id(root) in seen or (grad.stride() != x.stride() and not grad.is_contiguous()):
        return torch.empty_like(x).copy_(grad)
    seen.add(id(root))
    return grad


register_autodiff("torch", TorchAutodiff())
