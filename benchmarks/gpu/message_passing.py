"""The gradient of two layers of message passing, over weighted edges in no order."""

from functools import partial
from typing import Any

import numpy as np

import portarr as pa
from benchmarks.harness import Work
from benchmarks.workloads import Workload, by_hand, called, normal, place_of


def loss(params: Any, sources: Any, targets: Any, strengths: Any) -> Any:
    h, *matrices = params
    xp = pa.namespace(h)
    for w in matrices:
        messages = xp.take(h, sources, axis=0) * strengths
        h = xp.tanh(pa.scatter(xp.zeros_like(h), targets, messages, reduce="sum") @ w)
    return xp.sum(h * h)


def gradient(*args: Any) -> Any:
    return pa.value_and_grad(loss)(*args)[1]


def in_jax(*args: Any) -> Work:
    import jax

    def loss(params: Any, sources: Any, targets: Any, strengths: Any) -> Any:
        h, *matrices = params
        for w in matrices:
            h = jax.numpy.tanh(jax.ops.segment_sum(h[sources] * strengths, targets, len(h)) @ w)
        return (h * h).sum()

    return by_hand("jax").call(jax.grad(loss), *args)


def in_torch(place: str, compiled: bool, *args: Any) -> Work:
    import torch

    def loss(params: Any, sources: Any, targets: Any, strengths: Any) -> Any:
        h, *matrices = params
        for w in matrices:
            messages = h.index_select(0, sources) * strengths
            h = torch.tanh(torch.zeros_like(h).index_add(0, targets, messages) @ w)
        return (h * h).sum()

    params, *edges = pa.to_device(args, f"torch:{place}", copy=True)
    params = [x.requires_grad_() for x in params]
    f = torch.compile(loss, dynamic=False) if compiled else loss
    return lambda: torch.autograd.grad(f(params, *edges), params)


def workload(device: str, toy: bool) -> Workload:
    nodes, edges, width = (16, 128, 4) if toy else (1 << 18, 1 << 22, 32)
    params = [*normal((nodes, width)), *normal(*[(width, width)] * 2, scale=width**-0.5, seed=1)]
    rng = np.random.default_rng(2)
    sources, targets = (rng.integers(nodes, size=edges, dtype=np.int32) for _ in range(2))
    args = params, sources, targets, rng.random((edges, 1), np.float32) * 0.4
    peers = {
        "jax.jit": partial(in_jax, *args),
        "torch": partial(in_torch, place_of(device), False, *args),
        "torch.compile": partial(in_torch, place_of(device), True, *args),
    }
    name = f"gradient of message passing, {edges:,} edges of {width} features"
    return Workload(name, called(gradient, device, *args), dict(peers), 1.0, ("torch.compile",))
