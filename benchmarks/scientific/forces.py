"""Reductions over all pairs of 4,096 points, written as arrays of every pair."""

from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from typing import Any

import portarr as pa
from benchmarks.harness import Row, Work, peak
from benchmarks.workloads import Workload, called, finished, normal

POINTS = 4096
SOFTENING = 0.01


def squared_distances(xp: Any, x: Any) -> Any:
    return xp.sum((x[:, None] - x[None]) ** 2, axis=-1)


def forces(xp: Any, x: Any, mass: Any) -> Any:
    apart = x[None] - x[:, None]
    pull = mass * (xp.sum(apart * apart, axis=-1) + SOFTENING) ** -1.5
    return mass[:, None] * xp.sum(apart * pull[..., None], axis=1)


def energy(xp: Any, x: Any, mass: Any) -> Any:
    return -xp.sum(mass[:, None] * mass / xp.sqrt(squared_distances(xp, x) + SOFTENING)) / 2


def density(xp: Any, x: Any, mass: Any) -> Any:
    return xp.sum(mass * xp.exp(-2 * squared_distances(xp, x)), axis=1)


def _peers(f: Callable[..., Any], gradient: bool, *args: Any) -> dict[str, Callable[[], Work]]:
    def in_jax() -> Work:
        jax = import_module("jax")
        body = partial(f, jax.numpy)
        jitted = jax.jit(jax.grad(body) if gradient else body)
        return finished(partial(jitted, *pa.to_device(args, "jax:cpu:0")), "jax")

    def in_torch() -> Work:
        torch = import_module("torch")
        body = partial(f, torch)
        jitted = torch.compile(torch.func.grad(body) if gradient else body)
        return partial(jitted, *pa.to_device(args, "torch:cpu"))

    return {"jax.jit": in_jax, "torch.compile": in_torch}


def _ours(f: Callable[..., Any], gradient: bool, device: str, *args: Any) -> Work:
    def body(x: Any, mass: Any) -> Any:
        return f(pa.namespace(x), x, mass)

    def slope(x: Any, mass: Any) -> Any:
        return pa.value_and_grad(body)(x, mass)[1]

    return called(slope if gradient else body, device, *args)


def workloads(device: str) -> Iterator[Workload]:
    x, mass = normal((POINTS, 3), (POINTS,))
    for name, f, gradient, target in (
        ("all-pairs forces", forces, False, 0.3),
        ("all-pairs forces as a gradient", energy, True, 0.3),
        ("kernel density estimate", density, False, None),
    ):
        ours, peers = _ours(f, gradient, device, x, abs(mass)), _peers(f, gradient, x, abs(mass))
        yield Workload(f"{name}, {POINTS:,} points", ours, peers, target)


def memory() -> Iterator[Row]:
    """The most that each program holds on NumPy, with what it keeps between calls."""
    for name, ours, *_ in workloads("numpy"):
        yield Row(
            f"peak memory, {name}, numpy", peak(ours, after=ours), "its budget", 1e7, 1.0, "B"
        )
