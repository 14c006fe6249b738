"""RMS, batch and group normalisation on torch.

Half precision goes through float32, since the CPU's kernels sum a weight's gradient in half.
"""

from typing import Any

import torch
from torch.nn import functional

import portarr as pa
from portarr.ops.channels import channel_affine, channel_moments, channel_sums
from portarr.plugin import Array, route
from portarr_ext.torch import private
from portarr_ext.torch.distributed import declines_dtensor
from portarr_ext.torch.host import host


def _wide(x: Array) -> Array:
    return x.float() if x is not None and x.itemsize == 2 else x


def _first(x: Array, last: bool) -> Array:
    return _wide(x).movedim(-1, 1) if last else _wide(x)


def _back(y: Array, x: Array, last: bool) -> Array:
    return (y.movedim(1, -1) if last else y).to(x.dtype)


def _declines(x: Array, *rest: Any) -> str | None:
    if x.numel() == 0 or not rest[-2]:
        return "torch needs an eps above 0, and an array that is not empty"
    return declines_dtensor(x)


@route(pa.rms_norm, "torch")
def rms_norm(x: Array, weight: Array, eps: float) -> Array:
    return functional.rms_norm(_wide(x), x.shape[-1:], _wide(weight), eps).to(x.dtype)


def _group_declines(x: Array, groups: int, *rest: Any) -> str | None:
    return "torch refuses one value in a group" if x.numel() == groups else _declines(x, *rest)


@route(pa.group_norm, "torch", declines=_group_declines)
def group_norm(x: Array, groups: int, weight: Array, bias: Array, eps: float, last: bool) -> Array:
    if weight is None and bias is not None:  # torch's backward pass fails with a bias alone
        weight = bias.new_ones(bias.shape)
    # With channels last in memory, the CPU's kernel loses the variance of values far from 0.
    planes = _first(x, last).contiguous()
    return _back(functional.group_norm(planes, groups, _wide(weight), _wide(bias), eps), x, last)


@route(pa.batch_norm, "torch", declines=_declines)
def batch_norm(
    x: Array, mean: Array, var: Array, weight: Array, bias: Array, eps: float, last: bool
) -> Array:
    y = functional.batch_norm(_first(x, last), mean, var, _wide(weight), _wide(bias), eps=eps)
    return _back(y, x, last)


def _train_declines(x: Array, *rest: Any) -> str | None:
    if not torch.compiler.is_compiling() and private.transforms_active():
        return "torch.func cannot follow torch's writes to the running statistics"
    return _declines(x, *rest)


@route(pa.batch_norm_train, "torch", declines=_train_declines)
def batch_norm_train(x: Array, mean: Array, var: Array, *rest: Any) -> tuple[Array, Array, Array]:
    weight, bias, momentum, eps, last = rest
    mean, var, affine = mean.clone(), var.clone(), (_wide(weight), _wide(bias))
    y = functional.batch_norm(_first(x, last), mean, var, *affine, True, momentum, eps)
    return _back(y, x, last), mean.clone(), var.clone()  # autograd keeps those that it was given


# The passes, for a program or a batch of these operations.


def _empty(x: Array, *rest: Any) -> str | None:
    return None if x.numel() else "an array is empty"


@route(channel_moments, "torch", declines=_empty)
def moments(x: Array, last: bool) -> tuple[Array, Array]:
    var, mean = torch.var_mean(_wide(x), 1 if last else 2, correction=0)
    return mean, var


@route(channel_affine, "torch")
def affine(x: Array, centre: Array, scale: Array, shift: Array, last: bool) -> Array:
    centre, scale, shift = (a.unsqueeze(1 if last else 2) for a in (centre, scale, shift))
    return torch.addcmul(shift, x - centre, scale).to(x.dtype)


def _torch_is_quicker(x: Array, *rest: Any) -> str | None:
    return None if x.numel() >= 2**15 else "torch's own is as quick on a small array"


host.route(pa.rms_norm, _torch_is_quicker)
host.route(channel_moments, _torch_is_quicker)
host.route(channel_affine, _torch_is_quicker)
host.route(channel_sums, _torch_is_quicker)
