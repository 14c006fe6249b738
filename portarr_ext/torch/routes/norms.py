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
from portarr_ext.torch.operands import normalised, widened


def _enter(x: Array, last: bool) -> Array:
    return widened(x).movedim(-1, 1) if last else widened(x)


def _leave(y: Array, x: Array, last: bool) -> Array:
    return (y.movedim(1, -1) if last else y).to(x.dtype)


def _packed(vector: Array) -> Array:
    """A contiguous `vector`, as the backward pass of torch's CPU batch norm ignores strides."""
    return None if vector is None else widened(vector).contiguous()


def _declines(x: Array, *rest: Any) -> str | None:
    *_, eps, _channels_last = rest
    if x.numel() == 0 or not eps:
        return "torch needs an eps above 0, and an array that is not empty"
    return declines_dtensor(x)


@route(pa.rms_norm, "torch")
def rms_norm(x: Array, weight: Array, eps: float) -> Array:
    y = functional.rms_norm(widened(x), x.shape[-1:], widened(weight), eps)
    return normalised(y, x, (-1,)).to(x.dtype)


def _group_declines(x: Array, groups: int, *rest: Any) -> str | None:
    return "torch refuses one value in a group" if x.numel() == groups else _declines(x, *rest)


@route(pa.group_norm, "torch", declines=_group_declines)
def group_norm(x: Array, groups: int, weight: Array, bias: Array, eps: float, last: bool) -> Array:
    if weight is None and bias is not None:  # torch's backward pass fails with a bias alone
        weight = bias.new_ones(bias.shape)
    # With channels last in memory, the CPU's kernel loses the variance of values far from 0.
    planes = _enter(x, last).contiguous()
    y = functional.group_norm(planes, groups, widened(weight), widened(bias), eps)
    rows = x.shape[0], groups, -1
    y = normalised(y.reshape(rows), planes.reshape(rows), (2,))
    return _leave(y.reshape(planes.shape), x, last)


@route(pa.batch_norm, "torch", declines=_declines)
def batch_norm(
    x: Array, mean: Array, var: Array, weight: Array, bias: Array, eps: float, last: bool
) -> Array:
    y = functional.batch_norm(_enter(x, last), *map(_packed, (mean, var, weight, bias)), eps=eps)
    return _leave(y, x, last)


def _train_declines(x: Array, *rest: Any) -> str | None:
    if not torch.compiler.is_compiling() and private.transforms_active():
        return "torch.func cannot follow torch's writes to the running statistics"
    return _declines(x, *rest)


@route(pa.batch_norm_train, "torch", declines=_train_declines)
def batch_norm_train(x: Array, mean: Array, var: Array, *rest: Any) -> tuple[Array, Array, Array]:
    weight, bias, momentum, eps, last = rest
    weight, bias = _packed(weight), _packed(bias)
    mean, var = mean.clone(), var.clone()  # torch writes to them
    y = functional.batch_norm(
        planes := _enter(x, last), mean, var, weight, bias, True, momentum, eps
    )
    y = normalised(y, planes, (0, *range(2, x.ndim)))
    return _leave(y, x, last), mean.clone(), var.clone()  # autograd keeps those that it was given


# A program or a batch runs the norms as their generic bodies, which are made of these passes.


def _empty(x: Array, *rest: Any) -> str | None:
    return None if x.numel() else "an array is empty"


@route(channel_moments, "torch", declines=_empty)
def moments(x: Array, last: bool) -> tuple[Array, Array]:
    var, mean = torch.var_mean(widened(x), 1 if last else 2, correction=0)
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
