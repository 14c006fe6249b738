"""The gradients of a logistic regression at many points at once, as for the chains of a sampler."""

from collections.abc import Iterator
from importlib import import_module
from typing import Any

import numpy as np

import portarr as pa
from benchmarks.harness import Work
from benchmarks.workloads import Workload, by_hand, called, normal

CHAINS, ROWS, FEATURES = 256, 2000, 50


def _loss(xp: Any, w: Any, x: Any, y: Any) -> Any:
    logits = x @ w
    return xp.sum(xp.logaddexp(xp.zeros_like(logits), logits) - y * logits) + xp.sum(w * w) / 2


def _gradient(w: Any, x: Any, y: Any) -> Any:
    return pa.value_and_grad(lambda w: _loss(pa.namespace(w), w, x, y))(w)[1]


def _in_jax(*args: Any) -> Work:
    jax = import_module("jax")
    gradient = jax.grad(lambda *given: _loss(jax.numpy, *given))
    return by_hand("jax").call(jax.vmap(gradient, (0, None, None)), *args)


def _in_torch(*args: Any) -> Work:
    torch = import_module("torch")
    gradient = torch.func.grad(lambda *given: _loss(torch, *given))
    return by_hand("torch").call(torch.compile(torch.vmap(gradient, (0, None, None))), "cpu", *args)


def workloads(device: str) -> Iterator[Workload]:
    w, x, noise = normal((CHAINS, FEATURES), (ROWS, FEATURES), (ROWS,), scale=0.5)
    args = w, x, (x @ w[0] + noise > 0).astype(np.float32)
    yield Workload(
        f"{CHAINS} vmapped gradients of a logistic regression, {ROWS} × {FEATURES}",
        called(pa.vmap(_gradient, (0, None, None)), device, *args),
        {"jax.jit": lambda: _in_jax(*args), "torch.compile": lambda: _in_torch(*args)},
        0.7,
    )
