"""Convolution on torch."""

from typing import Any

import torch
from torch.nn import functional as F

import portarr as pa
from portarr.plugin import Array, Window, operation_of, route
from portarr_ext.padding import shared_out
from portarr_ext.torch import cudnn
from portarr_ext.torch.distributed import declines_dtensor
from portarr_ext.torch.operands import HALF, SIGNED

_CONV = {3: F.conv1d, 4: F.conv2d, 5: F.conv3d}


def _working(x: Array) -> Any:
    """The dtype in which to convolve `x`."""
    return torch.float32 if x.is_cpu and x.dtype in HALF else x.dtype


def _enter(x: Array, window: Window, dtype: Any) -> Array:
    return (x.movedim(-1, 1) if window.channels_last else x).to(dtype)


def _leave(y: Array, window: Window) -> Array:
    return y.movedim(1, -1) if window.channels_last else y


def _padded(x: Array, window: Window) -> tuple[Array, list[int], list[int]]:
    """`x` with the padding that torch cannot be given, its widths, and the padding that is left."""
    first, padding = shared_out(window)
    pads = [n for pair in first[::-1] for n in pair]
    return (F.pad(x, pads) if any(pads) else x), pads, [both for both, _ in padding]


def _thinned(x: Array, w: Array, window: Window) -> tuple[Array, tuple[int, ...]]:
    """`x` without the elements that a window of one steps over, and the stride that is left.

    oneDNN would drop them itself, but for a few channels stored last its `dw` is then garbage.
    """
    if not x.is_cpu or max(window.size) > 1 or w.shape[1] % 16 == 0:
        return x, window.stride
    return x[:, :, *[slice(None, None, step) for step in window.stride]], window.size


def _in_float32(by: int, x: Array, w: Array, y: Array | None, *geometry: Any) -> Array:
    """A convolution or one of its gradients, without TF32 there or in any of its derivatives."""
    if cudnn.is_exported():
        return cudnn.by_products(by, x, w, y, *geometry)
    if torch.compiler.is_compiling():
        from portarr_ext.torch.dynamo.convolution import in_graph  # which imports dynamo, slowly

        return in_graph(by, x, w, y, *geometry)
    return cudnn.differentiable(lambda *args: cudnn.computed(*args, *geometry), by, x, w, y)


def _declines(x: Array, w: Array, *_: Any) -> str | None:
    if reason := declines_dtensor(x):
        return reason
    if x.dtype in SIGNED:
        return None
    if not x.is_floating_point():
        return "torch convolves only floating tensors on every device"
    if 0 in x.shape or 0 in w.shape:
        return "a tensor is empty"
    if x.is_mps and x.ndim == 5:
        # UNIMPLEMENTED_XFAILLIST and SKIPLIST in torch/testing/_internal/common_mps.py
        return "MPS does not convolve reliably in three dimensions"
    return None


@route(pa.conv, "torch", declines=_declines)
def conv(x: Array, w: Array, bias: Array | None, window: Window, groups: int) -> Array:
    if x.dtype in SIGNED:
        bits = [None if a is None else a.view(SIGNED[x.dtype]) for a in (x, w, bias)]
        return operation_of(pa.conv)(*bits, window, groups).view(x.dtype)
    dtype = _working(x)
    planes, _, padding = _padded(_enter(x, window, dtype), window)
    planes, stride = _thinned(planes, w, window)
    bias = None if bias is None else bias.to(dtype)
    geometry = stride, padding, window.dilation, groups
    if cudnn.rounds(x) and not torch.is_autocast_enabled("cuda"):
        y = _in_float32(cudnn.Y, planes, w, None, *geometry)
        y = y if bias is None else y + bias.reshape(-1, *[1] * len(padding))
    else:
        y = _CONV[x.ndim](planes, w.to(dtype), bias, *geometry)
    return _leave(y if dtype == x.dtype else y.to(x.dtype), window)


@route(pa.conv_grad, "torch", declines=lambda dy, x, w, *_: _declines(x, w))
def conv_grad(
    dy: Array, x: Array, w: Array, window: Window, groups: int, needs: tuple[bool, bool]
) -> tuple[Array, Array]:
    dtype = _working(x)
    whole, pads, padding = _padded(_enter(x, window, dtype), window)
    planes, stride = _thinned(whole, w, window)
    dy, steps = _enter(dy, window, dtype), (stride, padding, window.dilation)
    dx: Array
    dw: Array
    if cudnn.rounds(x):
        dx = _in_float32(cudnn.X, planes, w, dy, *steps, groups) if needs[0] else None
        dw = _in_float32(cudnn.W, planes, w, dy, *steps, groups) if needs[1] else None
    else:
        options = *steps, False, [0] * len(padding), groups, [*needs, False]
        dx, dw, _ = torch.ops.aten.convolution_backward(dy, planes, w.to(dtype), None, *options)
    if needs[0]:
        for at, step in enumerate(window.stride, 2) if stride != window.stride else ():
            shape = (*whole.shape[: at + 1], *dx.shape[at + 1 :])
            dx = torch.ops.aten.slice_backward(dx, shape, at, 0, shape[at], step)
        dx = _leave(F.pad(dx, [-n for n in pads]) if any(pads) else dx, window).to(x.dtype)
    return dx, dw.to(w.dtype) if needs[1] else None
