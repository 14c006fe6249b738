"""Conjugate gradients in a `while_loop`, for a screened Poisson equation on a square."""

from collections.abc import Callable
from functools import partial
from typing import Any

import portarr as pa
from benchmarks.gpu.stencil import laplacian
from benchmarks.harness import Work
from benchmarks.workloads import Workload, by_hand, called, normal, place_of

SCREENING = 1e-3
ENOUGH = 1e-20
"""The squared residual at which to stop. No run reaches it, so each takes all of its rounds."""


def improve(pad: Callable[[Any], Any], state: Any) -> Any:
    count, x, residual, direction, square = state
    image = SCREENING * direction - laplacian(pad(direction))
    length = square / (direction * image).sum()
    residual = residual - length * image
    new = (residual * residual).sum()
    return count + 1, x + length * direction, residual, residual + new / square * direction, new


def solve(while_loop: Any, body: Callable[[Any], Any], b: Any, zero: Any, rounds: int) -> Any:
    """The solution, by any library's loop."""
    start = zero, 0 * b, b, b, (b * b).sum()
    return while_loop(lambda state: (state[0] < rounds) & (state[-1] > ENOUGH), body, start)[1]


def in_portarr(b: Any, rounds: int) -> Any:
    xp, body = pa.namespace(b), partial(improve, partial(pa.pad, widths=[(1, 1), (1, 1)]))
    return solve(pa.while_loop, body, b, xp.zeros((), dtype=xp.int32), rounds)


def in_jax(b: Any, rounds: int) -> Work:
    import jax

    body = partial(improve, lambda x: jax.numpy.pad(x, 1))
    return by_hand("jax").call(lambda b: solve(jax.lax.while_loop, body, b, 0, rounds), b)


def in_torch(place: str, b: Any, rounds: int) -> Work:
    import torch

    def while_loop(unfinished: Callable[[Any], Any], body: Callable[[Any], Any], state: Any) -> Any:
        while unfinished(state):
            state = body(state)
        return state

    pad = partial(torch.nn.functional.pad, pad=[1] * 4)
    body = torch.compile(lambda state: improve(pad, state))
    zero = torch.zeros((), dtype=torch.int32, device=place)
    return by_hand("torch").call(partial(solve, while_loop, body), place, b, zero, rounds)


def workload(device: str, toy: bool) -> Workload:
    side, rounds = (16, 10) if toy else (1024, 200)
    (b,) = normal((side, side))
    peers = {
        "jax.jit": partial(in_jax, b, rounds),
        "torch.compile": partial(in_torch, place_of(device), b, rounds),
    }
    name = f"{rounds} rounds of conjugate gradients, {side:,}²"
    ours = called(in_portarr, device, b, rounds)
    return Workload(name, ours, dict(peers), 0.8, ("torch.compile",))
