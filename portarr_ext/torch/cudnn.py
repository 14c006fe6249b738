"""Keeping cuDNN from rounding float32 to TF32, which it does by default."""

import contextlib
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import backends

from portarr.plugin import Array

_lock = threading.RLock()  # the settings are the whole process's


def _settings() -> list[tuple[Any, str, Any]]:
    """What to set, outermost first. Nothing, if torch's matrix products use TF32 too."""
    if not hasattr(backends.cudnn, "conv"):  # before torch 2.9
        return [] if backends.cuda.matmul.allow_tf32 else [(backends.cudnn, "allow_tf32", False)]
    if backends.cuda.matmul.fp32_precision == "tf32":
        return []
    levels = backends, backends.cudnn, backends.cudnn.conv
    return [(level, "fp32_precision", "ieee") for level in levels]


@contextlib.contextmanager
def without_tf32() -> Iterator[None]:
    # A level that follows the one above reads as if it had been set, and once it is set it follows
    # no more. So one is touched only if it does not follow, and can then be put back as it was.
    with _lock, contextlib.ExitStack() as undo:
        for level, name, wanted in _settings():
            if (was := getattr(level, name)) != wanted:
                setattr(level, name, wanted)
                undo.callback(setattr, level, name, was)
        yield


def true_float32(x: Array) -> AbstractContextManager[None]:
    """The context in which to convolve `x`."""
    if x.is_cuda and not torch.compiler.is_compiling():
        return without_tf32()
    return contextlib.nullcontext()


def rounds_backwards(x: Array) -> bool:
    """Whether autograd would use TF32 for the gradients of a convolution of `x`."""
    if not (x.is_cuda and x.dtype == torch.float32 and torch.is_grad_enabled()):
        return False
    return not (torch.compiler.is_compiling() or torch.is_autocast_enabled("cuda"))


class Convolution(torch.autograd.Function):
    """`torch.convolution`, with TF32 off in its backward pass too.

    A function gives its `geometry`, as torch's transformations would take a tuple apart.
    """

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Array, w: Array, bias: Array, geometry: Any) -> Array:
        with without_tf32():
            return torch.convolution(x, w, bias, *geometry())

    @staticmethod
    def setup_context(context: Any, inputs: Any, output: Array) -> None:
        context.geometry = inputs[3]
        context.save_for_backward(*inputs[:2])
        context.save_for_forward(*inputs[:2])

    @staticmethod
    def backward(context: Any, dy: Array) -> tuple[Array, ...]:
        (x, w), needs = context.saved_tensors, context.needs_input_grad[:3]
        with without_tf32():
            rest = w.shape[:1], *context.geometry(), needs
            return *torch.ops.aten.convolution_backward(dy, x, w, *rest), None

    @staticmethod
    def jvp(context: Any, dx: Array, dw: Array, db: Array, _: Any) -> Array:
        (x, w), geometry = context.saved_tensors, context.geometry
        return Convolution.apply(dx, w, db, geometry) + Convolution.apply(x, dw, None, geometry)
