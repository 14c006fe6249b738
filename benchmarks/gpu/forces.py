"""Softened gravity between all pairs of points."""

from functools import partial
from importlib import import_module
from typing import Any

import portarr as pa
from benchmarks.harness import Work
from benchmarks.workloads import Workload, by_hand, called, normal, place_of

SOFTENING = 0.01


def by_vectors(x: Any, mass: Any) -> Any:
    """The forces as most users write them."""
    xp, apart = pa.namespace(x), x[None, :, :] - x[:, None, :]
    inverse = 1 / xp.sqrt(xp.sum(apart * apart, axis=-1) + SOFTENING)
    return xp.sum(apart * (mass * inverse * inverse * inverse)[..., None], axis=1)


def by_coordinates(rsqrt: Any, stack: Any, x: Any, mass: Any) -> Any:
    """The forces with no short axis, which a peer's compiler makes one pass over the pairs."""
    apart = [x[None, :, k] - x[:, None, k] for k in range(3)]
    inverse = rsqrt(sum(d * d for d in apart) + SOFTENING)
    pull = mass * inverse * inverse * inverse
    return stack([(d * pull).sum(1) for d in apart], 1)


def in_jax(*args: Any) -> Work:
    jax = import_module("jax")
    return by_hand("jax").call(partial(by_coordinates, jax.lax.rsqrt, jax.numpy.stack), *args)


def in_torch(place: str, *args: Any) -> Work:
    torch = import_module("torch")
    compiled = torch.compile(by_coordinates, dynamic=False)
    return by_hand("torch").call(partial(compiled, torch.rsqrt, torch.stack), place, *args)


def workload(device: str, toy: bool) -> Workload:
    count = 32 if toy else 16384
    x, mass = normal((count, 3), (count,))
    args = x, abs(mass) / count
    peers = {
        "jax.jit": partial(in_jax, *args),
        "torch.compile": partial(in_torch, place_of(device), *args),
    }
    name = f"all-pairs forces on {count:,} points"
    return Workload(name, called(by_vectors, device, *args), dict(peers), 0.8)
