"""The wave equation on a square with fixed edges, as a long `scan`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import portarr as pa
from benchmarks.gpu.stencil import laplacian
from benchmarks.harness import Work
from benchmarks.workloads import Workload, by_hand, called, place_of


def step(pad: Callable[[Any], Any], u: Any, v: Any, stiffness: Any) -> tuple[Any, Any]:
    v = v + stiffness * laplacian(pad(u))
    return u + v, v


def evolve(u: Any, v: Any, stiffness: Any, steps: int) -> Any:
    pad = partial(pa.pad, widths=[(1, 1), (1, 1)])
    last, _ = pa.scan(lambda c, _: (step(pad, c[0], c[1], stiffness), None), (u, v), length=steps)
    return last[0]


def in_jax(unroll: int, *args: Any) -> Work:
    import jax

    def evolve(u: Any, v: Any, stiffness: Any, steps: int) -> Any:
        def body(carry: Any, _: None) -> Any:
            return step(lambda u: jax.numpy.pad(u, 1), carry[0], carry[1], stiffness), None

        return jax.lax.scan(body, (u, v), length=steps, unroll=unroll)[0][0]

    return by_hand("jax").call(evolve, *args)


def in_torch(place: str, *args: Any) -> Work:
    import torch

    compiled = torch.compile(lambda *xs: step(lambda u: torch.nn.functional.pad(u, [1] * 4), *xs))

    def evolve(u: Any, v: Any, stiffness: Any, steps: int) -> Any:
        for _ in range(steps):
            u, v = compiled(u, v, stiffness)
        return u

    return by_hand("torch").call(evolve, place, *args)


def workload(device: str, toy: bool) -> Workload:
    side, steps = (16, 20) if toy else (512, 5000)
    x, y = np.meshgrid(*[np.linspace(-1, 1, side, dtype=np.float32)] * 2)
    u = np.exp(-100 * ((x - 0.2) ** 2 + y**2))
    args = u, np.zeros_like(u), 0.25 + 0.1 * x * y, steps
    peers = {
        "jax.jit": partial(in_jax, 1, *args),
        "jax.jit, unrolled by 10": partial(in_jax, 10, *args),
        "torch.compile": partial(in_torch, place_of(device), *args),
    }
    name = f"a wave equation, {side}², {steps:,} steps"
    return Workload(name, called(evolve, device, *args), dict(peers), 0.8, ("torch.compile",))
