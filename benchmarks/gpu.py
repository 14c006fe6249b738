"""Steps, operations and whole programs on the first CUDA GPU, against its bandwidth and torch."""

import math
import os
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import jax
import torch
from torch.nn import functional

import portarr as pa
from benchmarks.harness import Row, Work, show
from benchmarks.programs import PROGRAMS, agreeing
from benchmarks.shapes import minilm
from portarr import optim

MINILM = list(minilm().values())
UNFUSED = ["RMSprop", "Adamax", "NAdam", "RAdam", "Adadelta"]
ROUNDS = 5
QUEUED = 10
"""Calls between two waits for the GPU, so that the host may run ahead as it does in training."""


def _seconds(call: Work) -> float:
    start = time.perf_counter()
    for _ in range(QUEUED):
        call()
    torch.cuda.synchronize()  # the whole device, and so CuPy's and JAX's work too
    return (time.perf_counter() - start) / QUEUED


def timed(work: str, ours: Work, peers: Mapping[str, Work], target: float | None) -> Row:
    """Median times over rounds that alternate between the contenders, after one to warm up."""
    if target:
        with pa.strict():  # once only, as watching routes takes time
            ours()
    rounds = [[*map(_seconds, (ours, *peers.values()))] for _ in range(1 + ROUNDS)]
    mine, *theirs = map(statistics.median, zip(*rounds[1:], strict=True))
    best, peer = min(zip(theirs, peers, strict=True))
    return Row(work, mine, peer, best, target)


def our_step(rule: optim.Rule, shapes: Sequence[Any], place: str, device: str) -> Work:
    params, grads = (
        pa.to_device([torch.randn(shape, device=place) for shape in shapes], device)
        for _ in range(2)
    )
    state = optim.setup(rule, params)

    def step() -> None:
        nonlocal state, params
        state, params = optim.update(state, params, grads, inplace=True)

    return step


def torch_step(name: str, shapes: Sequence[Any], place: str, **options: bool) -> Work:
    params = [torch.randn(shape, device=place, requires_grad=True) for shape in shapes]
    for x in params:
        x.grad = torch.randn_like(x)
    return getattr(torch.optim, name)(params, **options).step


def steps(place: str, device: str, large: Sequence[Any]) -> Iterator[Row]:
    count = sum(map(math.prod, large))
    # Adam reads four arrays and writes three: the traffic of copying half of one seven times.
    source, copy = torch.empty((2, count // 2), device=place)
    peers = {"a copy of as many bytes": partial(in_turn, *[partial(copy.copy_, source)] * 7)}
    work = f"Adam, {count / 1e6:g}M float32 parameters, {device}"
    yield timed(work, our_step(optim.Adam(), large, place, device), peers, round(1 / 0.85, 3))
    del source, copy, peers

    for name in ("Adam", *UNFUSED):
        mode, target = ("foreach", 0.4) if name in UNFUSED else ("fused", 1.0)
        ours = our_step(getattr(optim, name)(), MINILM, place, device)
        theirs = {f"torch {mode}": torch_step(name, MINILM, place, **{mode: True})}
        yield timed(f"{name}, MiniLM-L6's shapes, {device}", ours, theirs, target)


def pool_gradient(pool: Callable[..., Any], x: Any, dy: Any) -> Any:
    x = x.detach().requires_grad_()
    return torch.autograd.grad(pool(x, 3, 2, 1), x, dy)


def operations(place: str, device: str, batch: int) -> Iterator[Row]:
    x, dy = (torch.randn(batch, 64, side, side, device=place) for side in (112, 56))
    mine, my_dy = pa.to_device((x, dy), device)
    for name in ("max_pool", "avg_pool"):
        theirs, label = getattr(functional, f"{name}2d"), f"3×3, {tuple(x.shape)}, {device}"
        ours = partial(getattr(pa, name), mine, 3, stride=2, padding=1)
        yield timed(f"{name} {label}", ours, {"torch": partial(theirs, x, 3, 2, 1)}, 1.2)
        back = partial(getattr(pa, f"{name}_grad"), my_dy, mine, 3, stride=2, padding=1)
        peers = {"torch": partial(pool_gradient, theirs, x, dy)}
        yield timed(f"{name} and its gradient, {label}", partial(in_turn, ours, back), peers, 1.2)
    for dtype in (torch.float32, torch.float16):
        a, b = torch.randn(2, 4 * batch, 512, 64, device=place, dtype=dtype)
        ours = partial(pa.batched_matmul, *pa.to_device((a, b), device), transpose_b=True)
        work = f"batched_matmul {tuple(a.shape)}, {dtype}, {device}"
        yield timed(work, ours, {"torch": partial(torch.bmm, a, b.mT)}, 1.2)


def programs(device: str) -> Iterator[Row]:
    """They have no targets on a GPU, and may take generic routes."""
    for build, _ in PROGRAMS.values():
        workload = build(device)
        yield timed(f"{workload.name}, {device}", workload.ours, agreeing(workload), None)


def in_turn(*calls: Work) -> None:
    for call in calls:
        call()


def rows() -> Iterator[Row]:
    for device in [pa.Device("torch:cuda:0"), pa.Device("cupy:0")]:
        yield from steps("cuda:0", device, [(5000, 4000)] * 20)
        torch.cuda.empty_cache()
    yield from operations("cuda:0", "cupy:0", 64)
    # Or a float32 peer would compute in fewer bits.
    torch.backends.cudnn.allow_tf32 = False
    jax.config.update("jax_default_matmul_precision", "highest")
    for name in ("torch:cuda:0", "cupy:0"):
        yield from programs(name)


if __name__ == "__main__":
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    show(rows())
