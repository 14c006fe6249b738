"""Optimiser steps on torch's tensors."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from portarr.plugin import Array, Stepper, register_stepper
from portarr_ext.torch import backend
from portarr_ext.torch.arrays import derivative_depth
from portarr_ext.torch.distributed import gathered, is_distributed, placed
from portarr_ext.torch.operands import locked
from portarr_ext.torch.optimizer import RuleOptimizer


class TorchStepper(Stepper):
    def context(self) -> AbstractContextManager[Any]:
        # A step in a function that is being differentiated is followed, as on every backend.
        followed = not torch.compiler.is_compiling() and derivative_depth.get()
        return nullcontext() if followed else torch.no_grad()

    def overwrite(self, x: Array, new: Array) -> Array:
        repeats = any(n > 1 and not step for n, step in zip(x.shape, x.stride(), strict=True))
        return new if repeats or locked(x) or new.grad_fn is not None else x.copy_(placed(new, x))

    def fit_to_replace(self, old: Sequence[Array], new: Sequence[Array]) -> Sequence[Array]:
        return [*map(_fit_to_replace, old, new)]

    def whole(self, share: Array) -> Array:
        return gathered(share)

    def adapt(self, *args: Any) -> Any:
        return RuleOptimizer(*args)


def _fit_to_replace(old: Array, new: Array) -> Array:
    if is_distributed(old):
        new = placed(new, old)
    if new is old or not old.requires_grad or new.grad_fn is not None:
        return new
    new = backend.as_parameter(old, new)
    new.grad = None  # the old value's gradient, to which the next backward pass would add
    return new


register_stepper("torch", TorchStepper())
