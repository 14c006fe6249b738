"""The gradient through an adaptive solver of a small neural ODE.

The steps are Bogacki and Shampine's (1989). JAX has no gradient of a `while_loop`, so its solver is
a scan whose later steps are skipped.
"""

from collections.abc import Iterator
from functools import partial
from importlib import import_module
from typing import Any

import portarr as pa
from benchmarks.harness import Work
from benchmarks.workloads import Workload, by_hand, called, normal

STATES, HIDDEN, END, TOLERANCE, MAX_STEPS = 8, 32, 10.0, 1e-5, 512


def _field(xp: Any, params: Any, y: Any) -> Any:
    w1, b1, w2 = params
    return w2 @ xp.tanh(w1 @ y + b1) - y / 2


def _step(xp: Any, stop_gradient: Any, params: Any, state: Any) -> Any:
    t, dt, y, k1 = state
    dt = xp.minimum(dt, END - t)
    k2 = _field(xp, params, y + dt / 2 * k1)
    k3 = _field(xp, params, y + dt * 0.75 * k2)
    new = y + dt * (2 / 9 * k1 + k2 / 3 + 4 / 9 * k3)
    k4 = _field(xp, params, new)
    error = stop_gradient(dt * (-5 / 72 * k1 + k2 / 12 + k3 / 9 - k4 / 8) / (1 + xp.abs(y)))
    size = xp.sqrt(xp.mean(error * error)) / TOLERANCE
    taken, factor = size <= 1, xp.clip(0.9 * size ** (-1 / 3), 0.2, 5.0)
    t, y, k1 = (xp.where(taken, *pair) for pair in ((t + dt, t), (new, y), (k4, k1)))
    return t, dt * factor, y, k1


def _start(xp: Any, params: Any, y: Any) -> Any:
    return xp.zeros(()), xp.ones(()) / 100, y, _field(xp, params, y)


@pa.value_and_grad
def _ours(params: Any, y: Any) -> Any:
    xp = pa.namespace(y)
    step, start = partial(_step, xp, pa.stop_gradient, params), _start(xp, params, y)
    return xp.sum(pa.while_loop(lambda s: s[0] < END, step, start, max_steps=MAX_STEPS)[2] ** 2)


def _in_jax(*args: Any) -> Work:
    jax = import_module("jax")
    jnp, lax = jax.numpy, jax.lax

    def loss(params: Any, y: Any) -> Any:
        @jax.checkpoint
        def step(state: Any, _: None) -> Any:
            taken = partial(_step, jnp, lax.stop_gradient, params)
            return lax.cond(state[0] < END, taken, lambda same: same, state), None

        return jnp.sum(lax.scan(step, _start(jnp, params, y), length=MAX_STEPS)[0][2] ** 2)

    return by_hand("jax").call(jax.value_and_grad(loss), *args)


def _in_torch(*args: Any) -> Work:
    torch = import_module("torch")
    step = torch.compile(partial(_step, torch, torch.detach))

    def gradient(params: Any, y: Any) -> Any:
        params = [x.detach().requires_grad_() for x in params]
        state = _start(torch, params, y.detach().requires_grad_())
        while state[0] < END:
            state = step(params, (state[0].detach(), state[1].detach(), *state[2:]))
        loss = torch.sum(state[2] ** 2)
        return loss.detach(), torch.autograd.grad(loss, params)

    return by_hand("torch").call(gradient, "cpu", *args)


def workloads(device: str) -> Iterator[Workload]:
    *params, y = normal((HIDDEN, STATES), (HIDDEN,), (STATES, HIDDEN), (STATES,), scale=0.5)
    yield Workload(
        f"gradient of an adaptive ODE solver, {STATES} states",
        called(_ours, device, params, y),
        {"jax.jit": lambda: _in_jax(params, y), "torch.compile": lambda: _in_torch(params, y)},
        0.5,
        tolerance=1e-2,
    )
