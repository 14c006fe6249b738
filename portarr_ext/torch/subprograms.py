"""A compiled function as one node of autograd's graph, with a compiled way back."""

from typing import Any

import torch

from portarr.plugin import Array, Arrays, Pullback, Subprogram, While
from portarr_ext.torch import private


class _Compiled(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, pullback: Pullback, *inputs: Array) -> tuple[Array, ...]:
        results, count = pullback.split.forward.of(inputs), len(pullback.subprogram.made)
        context.pullback, context.count = pullback, len(inputs)
        context.save_for_backward(*inputs, *results[count:])
        results = [y.detach() for y in results[:count]]  # autograd would forbid a write to a view
        context.mark_non_differentiable(*(results[i] for i in pullback.constants))
        context.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    def backward(context: Any, *dys: Array | None) -> tuple[Array | None, ...]:
        saved, count, pullback = context.saved_tensors, context.count, context.pullback
        # For a second derivative, autograd must see how the residuals come from the inputs.
        residuals = None if torch.is_grad_enabled() else saved[count:]
        if any(dy is not None and private.is_batch_of_gradients(dy) for dy in dys):
            grads = _by_autograd(pullback, saved[:count], dys)
        else:
            grads = pullback(saved[:count], residuals, dys)
        return None, *map(dict(zip(pullback.wanted, grads, strict=True)).get, range(count))


def _by_autograd(pullback: Pullback, inputs: Arrays, dys: Arrays) -> Arrays:
    """The gradients by torch's own rules, which are all that its older batching can follow."""
    nested = torch.is_grad_enabled()
    with torch.enable_grad():
        apart = [x.view_as(x) for x in inputs]  # one input may be computed from another
        pairs = zip(pullback.subprogram.bodies[0](*apart), dys, strict=True)
        ys, dys = zip(*((y, dy) for y, dy in pairs if dy is not None), strict=True)
    wanted = [apart[i] for i in pullback.wanted]
    return torch.autograd.grad(ys, wanted, dys, allow_unused=True, create_graph=nested)


def followed(subprogram: Subprogram, inputs: Arrays) -> Arrays | None:
    """`Runner.followed`, for a call that only autograd keeps from its kernels."""
    (body,) = subprogram.bodies
    if any(x.requires_grad for x in body.constants.values()):
        return None
    if any(x.is_inference() for x in inputs):  # which autograd refuses to save
        return None
    # A loop's compiled gradient needs room for `max_steps`, and autograd's only for those taken.
    # But only the compiled one has the checks of `trap_nans`.
    primitives = subprogram.primitives
    checked = any(primitive.gradient_check for primitive in primitives)
    if not checked and any(isinstance(primitive, While) for primitive in primitives):
        return None
    pullback = subprogram.pullback([i for i, x in enumerate(inputs) if x.requires_grad])
    return pullback and _Compiled.apply(pullback, *inputs)
