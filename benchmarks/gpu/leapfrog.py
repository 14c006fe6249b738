"""Chains of leapfrog steps under `vmap`, as in Hamiltonian Monte Carlo, on a logistic model."""

from collections.abc import Callable
from functools import partial
from typing import Any

import portarr as pa
from benchmarks.harness import Work
from benchmarks.workloads import Workload, by_hand, called, normal, place_of

STEP = 0.005


def energy(xp: Any, q: Any, signed: Any) -> Any:
    """The negative log posterior. Each row of `signed` is an example times its label's sign."""
    return xp.logaddexp(0.0, -(signed @ q)).sum() + (q * q).sum() / 2


def step(force: Callable[[Any, Any], Any], q: Any, p: Any, signed: Any) -> tuple[Any, Any]:
    q = q + STEP / 2 * p
    p = p - STEP * force(q, signed)
    return q + STEP / 2 * p, p


def in_portarr(q: Any, p: Any, signed: Any, steps: int) -> Any:
    def force(q: Any, signed: Any) -> Any:
        return pa.value_and_grad(partial(energy, pa.namespace(q)))(q, signed)[1]

    def chain(*start: Any) -> Any:
        return pa.scan(lambda c, _: (step(force, c[0], c[1], signed), None), start, length=steps)[0]

    return pa.vmap(chain)(q, p)


def in_jax(unroll: int, *args: Any) -> Work:
    import jax

    force = jax.grad(partial(energy, jax.numpy))

    def chains(q: Any, p: Any, signed: Any, steps: int) -> Any:
        scan = partial(jax.lax.scan, length=steps, unroll=unroll)
        chain = partial(scan, lambda c, _: (step(force, c[0], c[1], signed), None))
        return jax.vmap(chain)((q, p))[0]

    return by_hand("jax").call(chains, *args)


def in_torch(place: str, *args: Any) -> Work:
    import torch

    def force(q: Any, signed: Any) -> Any:
        return q - torch.sigmoid(-q @ signed.T) @ signed

    compiled = torch.compile(lambda *arrays: step(force, *arrays))

    def chains(q: Any, p: Any, signed: Any, steps: int) -> Any:
        for _ in range(steps):
            q, p = compiled(q, p, signed)
        return q, p

    return by_hand("torch").call(chains, place, *args)


def workload(device: str, toy: bool) -> Workload:
    chains, steps, examples, features = (4, 20, 16, 4) if toy else (1024, 1000, 256, 32)
    q, p, signed = normal((chains, features), (chains, features), (examples, features))
    args = 0.1 * q, p, signed, steps
    peers = {
        "jax.jit": partial(in_jax, 1, *args),
        "jax.jit, unrolled by 10": partial(in_jax, 10, *args),
        "torch.compile": partial(in_torch, place_of(device), *args),
    }
    name = f"{chains:,} chains of {steps:,} leapfrog steps, {examples} × {features} data"
    return Workload(name, called(in_portarr, device, *args), dict(peers), 0.8, ("torch.compile",))
