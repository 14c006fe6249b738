"""L-BFGS with a backtracking line search, which denoises a signal by its total variation.

The direction is Nocedal and Wright's algorithm 7.4, over a ring of the latest steps.
"""

from collections.abc import Callable, Iterator
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np

import portarr as pa
from benchmarks.harness import Work
from benchmarks.workloads import Workload, by_hand, called, normal

SIZE, HISTORY, STEPS = 200, 10, 60


class Library(NamedTuple):
    """What the program needs of portarr, JAX or torch."""

    xp: Any
    value_and_grad: Callable[..., Any]
    while_loop: Callable[..., Any]
    scan: Callable[..., Any]
    with_row: Callable[..., Any]
    jit: Callable[..., Any] = lambda f: f
    """For the parts of a step, in a library that leaves the loops to Python."""


def _minimiser(library: Library) -> Callable[[Any], Any]:
    xp, value_and_grad, while_loop, scan, with_row, jit = library

    @jit
    @value_and_grad
    def objective(x: Any, signal: Any) -> Any:
        jumps = x[1:] - x[:-1]
        return xp.sum((x - signal) ** 2) / 2 + xp.sum(xp.sqrt(jumps * jumps + 0.01)) * 4

    @jit
    def direction(g: Any, k: Any, steps: Any, changes: Any, weights: Any, scale: Any) -> Any:
        def back(q: Any, i: Any) -> Any:
            alpha = weights[i] * xp.sum(steps[i] * q)
            return q - alpha * changes[i], alpha

        def forth(r: Any, pair: Any) -> Any:
            i, alpha = pair
            return r + steps[i] * (alpha - weights[i] * xp.sum(changes[i] * r)), alpha

        oldest_first = (k + xp.arange(HISTORY)) % HISTORY
        q, alphas = scan(back, g, oldest_first, reverse=True)
        d = -scan(forth, scale * q, (oldest_first, alphas))[0]
        return d, xp.sum(d * g)

    @jit
    def remembered(k: Any, s: Any, y: Any, steps: Any, changes: Any, weights: Any) -> Any:
        i, curvature = k % HISTORY, xp.sum(s * y)
        pairs = (steps, s), (changes, y), (weights, 1 / curvature)
        return *(with_row(ring, i, new) for ring, new in pairs), curvature / xp.sum(y * y)

    def minimise(signal: Any) -> Any:
        def step(state: Any) -> Any:
            k, x, (value, g), memory = state
            d, slope = direction(g, k, *memory)
            length, found = while_loop(
                lambda trial: trial[1][0] > value + 1e-4 * trial[0] * slope,
                lambda trial: (trial[0] / 2, objective(x + trial[0] / 2 * d, signal)),
                (xp.ones(()), objective(x + d, signal)),
            )
            s = length * d
            return k + 1, x + s, found, remembered(k, s, found[1] - g, *memory[:3])

        def going(state: Any) -> Any:
            return (state[0] < STEPS) & (xp.max(xp.abs(state[2][1])) > 1e-3)

        rings = xp.zeros((HISTORY, SIZE)), xp.zeros((HISTORY, SIZE)), xp.zeros(HISTORY)
        first = xp.asarray(0), signal, objective(signal, signal), (*rings, xp.ones(()))
        return while_loop(going, step, first)[1]

    return minimise


def _ours(signal: Any) -> Any:
    def with_row(ring: Any, i: Any, new: Any) -> Any:
        return pa.dynamic_update_slice(ring, new[None, ...], i)

    library = Library(pa.namespace(signal), pa.value_and_grad, pa.while_loop, pa.scan, with_row)
    return _minimiser(library)(signal)


def _in_jax(signal: Any) -> Work:
    jax = import_module("jax")
    loops = jax.lax.while_loop, jax.lax.scan
    library = Library(jax.numpy, jax.value_and_grad, *loops, lambda x, i, new: x.at[i].set(new))
    return by_hand("jax").call(_minimiser(library), signal)


def _in_torch(signal: Any) -> Work:
    torch = import_module("torch")

    def scan(f: Any, carry: Any, xs: Any, reverse: bool = False) -> Any:
        ys = [None] * HISTORY
        for n in range(HISTORY)[:: -1 if reverse else 1]:
            row = (xs[0][n, None], xs[1][n]) if type(xs) is tuple else xs[n, None]
            carry, ys[n] = f(carry, row)
        return carry.reshape(SIZE), torch.stack(ys)

    library = Library(
        torch,
        lambda f: lambda *args: torch.func.grad_and_value(f)(*args)[::-1],
        pa.while_loop,  # which is Python's, outside `compile`
        scan,
        lambda x, i, new: x.index_copy(0, i[None], new[None]),
        torch.compile,
    )
    return by_hand("torch").call(_minimiser(library), "cpu", signal)


def workloads(device: str) -> Iterator[Workload]:
    levels, noise = normal((SIZE // 20,), (SIZE,))
    signal = np.repeat(3 * levels, 20) + noise
    yield Workload(
        f"{STEPS} steps of L-BFGS with a line search, {SIZE} unknowns",
        called(_ours, device, signal),
        {"jax.jit": lambda: _in_jax(signal), "torch.compile": lambda: _in_torch(signal)},
        0.5,
        tolerance=1e-2,
    )
