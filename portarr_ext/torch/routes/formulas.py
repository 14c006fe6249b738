"""Activations and a loss by torch's own functions, which autograd takes in one step each."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

import portarr as pa
from portarr.plugin import Array, route
from portarr_ext.floors import older
from portarr_ext.torch.distributed import declines_dtensor


def softplus(x: Array) -> Array:
    return functional.softplus(x, threshold=40)  # at its default of 20, float64 would show a step


def elu(x: Array, alpha: float = 1.0) -> Array:
    """`elu` by `expm1`, since torch 2.6's own may lose digits near 0."""
    return torch.where(x > 0, x, alpha * torch.expm1(x.clamp(max=0)))


def binary_cross_entropy(logits: Array, target: Array) -> Array:
    return functional.binary_cross_entropy_with_logits(logits, target, reduction="none")


def _as_ours(native: Callable[..., Array]) -> Callable[..., Array]:
    """A route from another module counts as a user's, for which no kernel may stand."""
    return lambda *args: native(*args)


_NATIVE: list[tuple[Callable[..., Any], Callable[..., Array]]] = [
    (pa.sigmoid, torch.sigmoid),
    (pa.log_sigmoid, functional.logsigmoid),
    (pa.silu, functional.silu),
    (pa.softplus, softplus),
    (pa.mish, functional.mish),
    (pa.erf, torch.erf),
    (pa.leaky_relu, functional.leaky_relu),
    (pa.elu, elu if older(torch, "2.13") else functional.elu),
    (pa.binary_cross_entropy, binary_cross_entropy),
    (pa.hardswish, functional.hardswish),
]
for _function, _native in _NATIVE:
    route(_function, "torch", declines=declines_dtensor)(_as_ours(_native))
