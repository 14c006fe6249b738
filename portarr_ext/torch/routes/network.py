"""Activations, normalisation, ids and attention on torch."""

import math

import torch
from torch.nn import functional

import portarr as pa
from portarr.dispatch.backend import LONG_PRODUCT
from portarr.ops.activations import gelu_within_bounds
from portarr.ops.attention import SCORES, with_one_mask
from portarr.plugin import Array, attention_grad, operation_of, route
from portarr_ext.floors import older
from portarr_ext.torch import private
from portarr_ext.torch.arrays import derivative_depth
from portarr_ext.torch.distributed import declines_dtensor
from portarr_ext.torch.host import host
from portarr_ext.torch.opaque import opaque
from portarr_ext.torch.operands import (
    SIGNED,
    is_cheap_to_read,
    nan_where,
    normalised,
    size_of,
    widened,
)
from portarr_ext.torch.routes.autodiff import TorchAutodiff

_UNSIGNED = (torch.uint8, *SIGNED)
_OLD_MPS = older(torch, "2.8")


@route(pa.relu, "torch")
def relu(x: Array) -> Array:
    return x.clone() if x.dtype in _UNSIGNED else torch.relu(x)


@route(pa.gelu, "torch")
def gelu(x: Array, approximate: bool) -> Array:
    def native(x: Array) -> Array:
        return functional.gelu(x, approximate="tanh" if approximate else "none")

    moderate = is_cheap_to_read(x) and size_of(x, ()) < 1e12
    return native(x) if moderate else gelu_within_bounds(native, x)


def _drifts(x: Array, axis: int) -> str | None:
    long = x.is_cpu and x.shape[axis] > LONG_PRODUCT
    return (
        "torch would keep one running total of so long an axis"
        if long and axis < x.ndim - 1
        else None
    )


@route(pa.softmax, "torch", declines=_drifts)
def softmax(x: Array, axis: int) -> Array:
    return torch.softmax(x, axis)


@route(pa.log_softmax, "torch", declines=_drifts)
def log_softmax(x: Array, axis: int) -> Array:
    if x.is_cpu and x.itemsize == 2:  # the CPU kernel rounds the sum to half precision
        return torch.log_softmax(x, axis, torch.float32).to(x.dtype)
    return torch.log_softmax(x, axis)


@route(pa.logsumexp, "torch")
def logsumexp(x: Array, axis: int) -> Array:
    """The generic body. torch's own gradient is NaN at `-inf`, and loses digits far from 0."""
    return operation_of(pa.logsumexp).generic(x, axis)


def _trains_in_half(x: Array) -> bool:
    """Whether torch would sum the gradient of this parameter in half precision."""
    trains = x is not None and x.requires_grad and torch.is_grad_enabled()
    return trains and x.is_cpu and x.itemsize == 2


@route(pa.layer_norm, "torch")
def layer_norm(x: Array, weight: Array, bias: Array, eps: float) -> Array:
    if _trains_in_half(weight) or _trains_in_half(bias):
        return layer_norm(widened(x), widened(weight), widened(bias), eps).to(x.dtype)
    return normalised(functional.layer_norm(x, x.shape[-1:], weight, bias, eps), x, (-1,))


@route(pa.embedding, "torch")
def embedding(table: Array, ids: Array) -> Array:
    if _trains_in_half(table):
        return functional.embedding(ids, table.float()).to(table.dtype)
    return functional.embedding(ids, table)


@route(pa.cross_entropy, "torch")
def cross_entropy(logits: Array, target: Array, reduction: str) -> Array:
    rows = widened(logits.flatten(0, -2))
    if target.ndim == logits.ndim:
        # torch's own gives NaN for a class that has a logit of -inf and a probability of 0.
        logs, wanted = torch.log_softmax(rows, -1), target.flatten(0, -2).to(rows.dtype)
        loss = -(logs.masked_fill(logs.isneginf() & (wanted == 0), 0) * wanted).sum(-1)
        loss = loss if reduction == "none" else getattr(loss, reduction)()
    else:
        # A traced id has had no check, and torch would pass over -100 in silence.
        ids = target.flatten().long()
        loss = functional.cross_entropy(rows, ids, reduction=reduction, ignore_index=-(2**63))
    loss = loss.reshape(logits.shape[:-1]) if reduction == "none" else loss
    return loss.to(logits.dtype) if logits.itemsize == 2 else loss


def _attention_declines(
    q: Array, k: Array, v: Array, mask: Array, causal: bool, scale: float
) -> str | None:
    if reason := declines_dtensor(q):
        return reason
    if not torch.compiler.is_compiling() and derivative_depth.get() > 1:
        return "torch's fused attention has no second derivative"
    if 0 in (q.numel(), k.numel(), v.numel()):
        return "torch's attention needs arrays that are not empty"
    if q.is_mps and _OLD_MPS and (q.ndim != 4 or q.shape[-3] != k.shape[-3]):
        return "before torch 2.8, MPS may crash on other than four axes, or on fewer key heads"
    if scale <= 0:
        return "torch scales after it masks, so its scale must be positive"
    if q.is_cpu and math.prod(q.shape[:-1]) * k.shape[-2] > SCORES:
        plain = q.ndim == 4 and q.shape[-1] == v.shape[-1]
        plain = plain and q.stride(-1) == k.stride(-1) == v.stride(-1) == 1
        if not plain or (mask is not None and (causal or mask.requires_grad)):
            return "torch would hold the whole score matrix"
    return None


@route(pa.attention, "torch", declines=_attention_declines)
def attention(q: Array, k: Array, v: Array, mask: Array, causal: bool, scale: float) -> Array:
    def native(mask: Array, causal: bool = False) -> Array:
        if mask is not None and mask.shape[-1] != k.shape[-2]:  # CUDA cannot broadcast this axis
            mask = mask.expand(*mask.shape[:-1], k.shape[-2]).contiguous()
        # Under torch.compile the comparison is symbolic, and only a branch makes it a bool.
        grouped = {"enable_gqa": True} if q.shape[-3] != k.shape[-3] else {}
        return functional.scaled_dot_product_attention(
            q, k, v, mask, is_causal=causal, scale=scale, **grouped
        )

    if mask is None and q.is_cpu and k.shape[-2] < 16:
        # With no mask and less than a vector of keys, torch turns a row of NaN into zeros.
        mask = q.new_zeros((1,) * (q.ndim - 1) + (k.shape[-2],))
    # Only the CPU's kernels all give zeros for a fully masked row.
    if mask is None or (q.is_cpu and not causal):
        y = native(mask, causal)
    else:
        y = with_one_mask(native, q, k, mask, causal)
    # torch takes a row whose scores overflow to -inf for one that is masked.
    return nan_where(y, (size_of(q, (-1,)) * size_of(k, (-3, -2, -1)) * max(scale, 1)).isinf())


@route(
    attention_grad,
    "torch",
    declines=lambda dy, *args: opaque(dy, *args) or _attention_declines(*args),
)
def fused_attention_grad(
    dy: Array, q: Array, k: Array, v: Array, mask: Array, causal: bool, scale: float
) -> tuple[Array, ...]:
    """By the backward pass of torch's fused kernel, after its forward pass once more."""
    if private.is_below_autograd():  # as a program may be on one call, and not on another
        return attention_grad.generic(dy, q, k, v, mask, causal, scale)

    def attend(qkv: list[Array]) -> list[Array]:
        saved = mask.clone() if mask is not None and mask.is_inference() else mask
        return [attention(qkv[0], qkv[1], qkv[2], saved, causal, scale)]

    return tuple(TorchAutodiff().vjp(attend, [q, k, v])[1]([dy]))


def _torch_is_quicker(x: Array, slow: bool) -> str | None:
    if slow and x.dtype == torch.float32 and x.numel() >= 2**18:
        return None
    return "torch's own is as quick"


# torch's tanh is slow, and it does not vectorise a softmax across short rows.
host.route(pa.gelu, _torch_is_quicker)
host.route(
    pa.softmax,
    lambda x, axis: _torch_is_quicker(x, axis == x.ndim - 1 and x.shape[-1] < 16),
)
