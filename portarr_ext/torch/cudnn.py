"""Keeping cuDNN from rounding float32 to TF32, which it does by default."""

import contextlib
import functools
import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

import torch
from torch import backends
from torch.autograd import forward_ad
from torch.nn import functional as F

from portarr.plugin import Array
from portarr_ext.torch import private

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


def rounds(x: Array) -> bool:
    """Whether torch's own convolutions of `x` may use TF32. ONNX leaves that to its runtime."""
    if not (x.is_cuda and x.dtype == torch.float32):
        return False
    return not (is_exported() and torch.onnx.is_in_onnx_export())


def is_exported() -> bool:
    """Whether a graph is being traced that may hold only torch's own operators."""
    exporting = getattr(torch.compiler, "is_exporting", torch.compiler.is_compiling)  # from 2.7
    return exporting() or torch.jit.is_tracing()


# A convolution and its two gradients are the derivatives of one sum, that of `conv(x, w) * y`, by
# each of its three factors. The sum is linear in each, so theirs are again of these three.

X, W, Y = range(3)


def computed(by: int, x: Array, w: Array, y: Array | None, *geometry: Any) -> Array:
    """The derivative `by` one factor, of which only the shape is read."""
    stride, padding, dilation, groups = geometry
    options = stride, padding, dilation, False, [0] * len(padding), groups
    with without_tf32():
        if by == Y:
            return torch.convolution(x, w, None, *options)
        needs = [by == X, by == W, False]
        return torch.ops.aten.convolution_backward(y, x, w, None, *options, needs)[by]


def by_products(by: int, x: Array, w: Array, y: Array, *geometry: Any) -> Array:
    """`computed` as a matrix product for each tap, which torch keeps in float32 by itself."""
    stride, padding, dilation, groups = geometry
    sides = [n for both in padding[::-1] for n in (both, both)]
    padded = F.pad(x, sides).unflatten(1, (groups, -1))
    filters, terms = w.unflatten(0, (groups, -1)), []
    y = y if by == Y else y.unflatten(1, (groups, -1))
    spread: Array = padded.new_zeros(padded.shape) if by == X else None
    for tap in itertools.product(*[range(n) for n in w.shape[2:]]):
        axes = zip(tap, w.shape[2:], padded.shape[3:], stride, dilation, strict=True)
        seen = ..., *[slice(k * d, n - (size - 1 - k) * d, s) for k, size, n, s, d in axes]
        if by == X:
            spread[seen] += torch.einsum("ngo...,goc->ngc...", y, filters[..., *tap])
        elif by == W:
            terms.append((y.flatten(3) @ padded[seen].flatten(3).mT).sum(0))
        else:
            term = torch.einsum("ngc...,goc->ngo...", padded[seen], filters[..., *tap])
            terms = [terms[0] + term if terms else term]
    if by == X:
        return F.pad(spread.flatten(1, 2), [-n for n in sides])
    return torch.stack(terms, -1).reshape(w.shape) if by == W else terms[0].flatten(1, 2)


def differentiable(compute: Callable[..., Array], by: int, *factors: Array | None) -> Array:
    """`compute(by, x, w, y)`, all of whose derivatives, of any order, are calls of `compute`."""
    unread = None if by == Y else cast(Array, factors[by]).detach()
    return _Derivative.apply(compute, by, *_with(factors, by, unread))


def _with(factors: Sequence[Array | None], at: int, new: Array | None) -> list[Array | None]:
    return [*factors[:at], new, *factors[at + 1 :]]


class _Derivative(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(compute: Callable[..., Array], by: int, x: Array, w: Array, y: Array) -> Array:
        return compute(by, x, w, y)

    @staticmethod
    def setup_context(context: Any, inputs: Any, output: Array) -> None:
        context.compute, context.by, *factors = inputs
        context.set_materialize_grads(False)  # zeros times an infinite factor would be NaN
        context.save_for_backward(*factors)
        context.save_for_forward(*factors)

    @staticmethod
    def backward(context: Any, g: Array | None) -> tuple[Array | None, ...]:
        factors = _with(context.saved_tensors, context.by, g)
        grads = (
            differentiable(context.compute, at, *factors) if needed and g is not None else None
            for at, needed in enumerate(context.needs_input_grad[2:])
        )
        return None, None, *grads

    @staticmethod
    def jvp(context: Any, *tangents: Array | None) -> Array:
        # torch turns forward mode off here, so an outer one would take the tangents for constants.
        with private.forward_mode():
            saved = context.saved_tensors
            factors = [x if x is None else forward_ad.unpack_dual(x).primal for x in saved]
            terms = (
                differentiable(context.compute, context.by, *_with(factors, at, tangent))
                for at, tangent in enumerate(tangents[2:])
                if tangent is not None and at != context.by
            )
            return functools.reduce(torch.add, terms)
