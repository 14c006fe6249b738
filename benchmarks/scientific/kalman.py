"""The gradient of a Kalman filter's likelihood: a long loop of tiny products, solves and logs."""

from collections.abc import Iterator
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np

import portarr as pa
from benchmarks.harness import Work
from benchmarks.workloads import Workload, by_hand, called, normal

STATES, MEASURED, STEPS = 4, 2, 500


def step(xp: Any, model: Any, belief: Any, y: Any) -> Any:
    """The next mean and covariance, and minus twice the log likelihood of `y`, less a constant."""
    (moves, sees, drift, noise), (mean, spread) = model, belief
    mean, spread = moves @ mean, moves @ spread @ moves.T + drift
    error, expected = y - sees @ mean, sees @ spread @ sees.T + noise
    gain = xp.linalg.solve(expected, sees @ spread).T
    cost = error @ xp.linalg.solve(expected, error) + xp.linalg.slogdet(expected)[1]
    return (mean + gain @ error, spread - gain @ sees @ spread), cost


def _gradient(xp: Any, scan: Any, grad: Any, model: Any, start: Any, ys: Any) -> Any:
    return grad(lambda model: xp.sum(scan(partial(step, xp, model), start, ys)[1]))(model)


def _ours(model: Any, start: Any, ys: Any) -> Any:
    def grad(f: Any) -> Any:
        return lambda x: pa.value_and_grad(f)(x)[1]

    return _gradient(pa.namespace(ys), pa.scan, grad, model, start, ys)


def _in_jax(*args: Any) -> Work:
    jax = import_module("jax")
    return by_hand("jax").call(lambda *a: _gradient(jax.numpy, jax.lax.scan, jax.grad, *a), *args)


def _in_torch(*args: Any) -> Work:
    torch = import_module("torch")
    compiled = torch.compile(partial(step, torch))

    def gradient(model: Any, belief: Any, ys: Any) -> Any:
        model, total = [x.detach().requires_grad_() for x in model], 0
        belief = [x.detach().requires_grad_() for x in belief]  # so that one graph serves all steps
        for y in ys:
            belief, cost = compiled(model, [*belief], y)
            total = total + cost
        return torch.autograd.grad(total, model)

    return by_hand("torch").call(gradient, "cpu", *args)


def workloads(device: str) -> Iterator[Workload]:
    turn, sees, ys = normal((STATES, STATES), (MEASURED, STATES), (STEPS, MEASURED))
    one, noise = (np.eye(size, dtype=np.float32) for size in (STATES, MEASURED))
    args = (0.8 * one + turn / 10, sees, one / 10, noise), (0 * one[0], one), ys
    yield Workload(
        f"gradient of a Kalman filter's likelihood, {STATES} states, {STEPS} steps",
        called(_ours, device, *args),
        {"jax.jit": partial(_in_jax, *args), "torch.compile": partial(_in_torch, *args)},
        0.5,
    )
