"""Fused kernels on torch's CPU tensors, and optimiser steps on any of its tensors."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch

from portarr.fusion import Launch, register_compiler
from portarr.optim import Stepper, register_stepper
from portarr.plugin import Array
from portarr_ext.host import fusion, jit
from portarr_ext.torch import backend
from portarr_ext.torch.distributed import gathered, is_distributed, placed
from portarr_ext.torch.optimizer import RuleOptimizer
from portarr_ext.torch.tables import TensorTables


class TorchCompiler(TensorTables, fusion.HostCompiler):
    def declines(self, launch: Launch) -> str | None:
        if not (x := launch.columns[0][0]).is_cpu:
            return f"host kernels cannot read {x.device.type} memory"
        return super().declines(launch) or jit.MISSING


class TorchStepper(Stepper):
    def context(self) -> AbstractContextManager[Any]:
        return torch.no_grad()

    def overwrite(self, x: Array, new: Array) -> Array:
        repeats = any(n > 1 and not step for n, step in zip(x.shape, x.stride(), strict=True))
        locked = x.is_inference() and not torch.is_inference_mode_enabled()
        return new if repeats or locked else x.copy_(new)

    def renew(self, old: Sequence[Array], new: Sequence[Array]) -> Sequence[Array]:
        return [*map(_renewed, old, new)]

    def whole(self, share: Array) -> Array:
        return gathered(share)

    def adapt(self, *args: Any) -> Any:
        return RuleOptimizer(*args)


def _renewed(old: Array, new: Array) -> Array:
    if is_distributed(old):
        new = placed(new, old)
    if new is old or not old.requires_grad:
        return new
    new = backend.as_parameter(old, new)
    new.grad = None  # the old value's gradient, to which the next backward pass would add
    return new


register_compiler("torch", TorchCompiler())
register_stepper("torch", TorchStepper())
