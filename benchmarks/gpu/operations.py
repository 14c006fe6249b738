"""Pools and products outside `compile`, against torch's own."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch.nn import functional

import portarr as pa
from benchmarks.gpu.timing import in_turn, kernel_row
from benchmarks.harness import Row
from benchmarks.workloads import place_of


def pool_gradient(pool: Callable[..., Any], x: Any, dy: Any) -> Any:
    x = x.detach().requires_grad_()
    return torch.autograd.grad(pool(x, 3, 2, 1), x, dy)


def rows(device: str, toy: bool) -> Iterator[Row]:
    if device.startswith("torch"):  # whose routes are the peers themselves
        return
    place, batch = place_of(device), 1 if toy else 64
    x, dy = (torch.randn(batch, 64, side, side, device=place) for side in (112, 56))
    mine, my_dy = pa.to_device((x, dy), device)
    for name in ("max_pool", "avg_pool"):
        theirs, label = getattr(functional, f"{name}2d"), f"3×3, {tuple(x.shape)}, {device}"
        ours = partial(getattr(pa, name), mine, 3, stride=2, padding=1)
        yield kernel_row(f"{name} {label}", ours, {"torch": partial(theirs, x, 3, 2, 1)}, 1.2)
        back = partial(getattr(pa, f"{name}_grad"), my_dy, mine, 3, stride=2, padding=1)
        peers = {"torch": partial(pool_gradient, theirs, x, dy)}
        both = partial(in_turn, ours, back)
        yield kernel_row(f"{name} and its gradient, {label}", both, peers, 1.2)
    for dtype in (torch.float32, torch.float16):
        a, b = torch.randn(2, 4 * batch, 512, 64, device=place, dtype=dtype)
        ours = partial(pa.batched_matmul, *pa.to_device((a, b), device), transpose_b=True)
        work = f"batched_matmul {tuple(a.shape)}, {dtype}, {device}"
        yield kernel_row(work, ours, {"torch": partial(torch.bmm, a, b.mT)}, 1.2)
