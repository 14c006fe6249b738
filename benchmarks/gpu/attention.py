"""Causal attention and its gradient on a long text, in bfloat16."""

from contextlib import nullcontext
from functools import partial
from typing import Any

import portarr as pa
from benchmarks.gpu.weights import Weights
from benchmarks.harness import Work
from benchmarks.workloads import Workload, called, place_of


def with_gradient(qkv: Any, dy: Any) -> Any:
    y, pull = pa.vjp(lambda qkv: pa.attention(*qkv, causal=True), qkv)
    return y, pull(dy)


def in_torch(place: str, kernel: str | None, *args: Any) -> Work:
    """By the fused kernel that has this name, or with None by `torch.compile`'s choice."""
    import torch
    from torch.nn.attention import SDPBackend, sdpa_kernel

    def attend(*qkv: Any) -> Any:
        return torch.nn.functional.scaled_dot_product_attention(*qkv, is_causal=True)

    qkv, dy = pa.to_device(args, f"torch:{place}", copy=True)
    qkv, f = [x.requires_grad_() for x in qkv], attend if kernel else torch.compile(attend)

    def work() -> Any:
        with sdpa_kernel(getattr(SDPBackend, kernel)) if kernel else nullcontext():
            y = f(*qkv)
        return y.detach(), torch.autograd.grad(y, qkv, dy)

    return work


def workload(device: str, toy: bool) -> Workload:
    shape = (1, 2, 16, 8) if toy else (1, 32, 8192, 64)
    weights, place = Weights("bfloat16"), place_of(device)
    *qkv, dy = (weights.normal(*shape) for _ in range(4))
    kernels = {"torch's FlashAttention": "FLASH_ATTENTION", "torch.compile": None}
    kernels |= {} if place == "cpu" else {"torch's cuDNN attention": "CUDNN_ATTENTION"}
    return Workload(
        f"causal attention and its gradient, {shape[1]} heads, {shape[2]:,} tokens, bfloat16",
        called(with_gradient, device, qkv, dy),
        {name: partial(in_torch, place, kernel, qkv, dy) for name, kernel in kernels.items()},
        1.1,
        ("torch.compile",),
        0.02,
    )
