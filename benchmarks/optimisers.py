"""Optimiser steps, in place and on MiniLM-L6's shapes unless a row says otherwise."""

import functools
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

import portarr as pa
from benchmarks.harness import Row, Work, compare, peak, show
from benchmarks.shapes import minilm
from portarr import optim

Shapes = tuple[tuple[int, ...], ...]
MINILM: Shapes = tuple(minilm().values())
SMALL: Shapes = ((256,),) * 1000
UNFUSED = ("Adamax", "NAdam", "RAdam", "Adadelta", "RMSprop", "Rprop")


@dataclass(frozen=True)
class Tamed(optim.Rule):
    """A rule that no library has a kernel for."""

    lr: float = 1e-3
    decay: float = 0.9

    def init(self, xp: Any, x: Any) -> Any:
        return xp.zeros_like(x), xp.ones_like(x)

    def apply(self, xp: Any, state: Any, x: Any, dx: Any, t: Any) -> tuple[Any, Any]:
        mean = self.decay * state[0] + (1 - self.decay) * dx
        spread = self.decay * state[1] + (1 - self.decay) * xp.abs(dx - mean)
        return (mean, spread), self.lr * mean / xp.maximum(xp.abs(mean) + spread, 1e-8)


@functools.cache
def _values(shapes: Shapes) -> list[dict[str, Any]]:
    rng = np.random.default_rng(0)
    named = {f"p{n}": shape for n, shape in enumerate(shapes)}
    return [{k: rng.standard_normal(s, np.float32) for k, s in named.items()} for _ in range(2)]


def arrays(device: str, shapes: Shapes = MINILM, dtype: str = "float32") -> list[dict[str, Any]]:
    """Fresh parameters and gradients."""
    return [pa.to_device(tree, device, dtype=dtype, copy=True) for tree in _values(shapes)]


def ours(rule: optim.Rule, params: Any, grads: Any) -> Work:
    run = [optim.setup(rule, params), params]

    def step() -> None:
        run[:] = optim.update(run[0], run[1], grads, inplace=True)

    return step


def in_torch(make: Any, shapes: Shapes = MINILM, dtype: str = "float32", **options: Any) -> Work:
    params, grads = arrays("torch:cpu", shapes, dtype)
    for name, x in params.items():
        x.requires_grad_().grad = grads[name]
    return make(list(params.values()), **options).step


def fused_adam(shapes: Shapes = MINILM) -> dict[str, Work]:
    return {"torch fused Adam": in_torch(torch.optim.Adam, shapes, fused=True)}


def against_fused_adam() -> Iterator[Row]:
    peer = fused_adam()
    for device in ("numpy", "torch:cpu"):
        yield compare(f"Adam, {device}", ours(optim.Adam(), *arrays(device)), peer, 1.0)
    clipped = optim.chain(optim.ClipValue(1.0), optim.AdamW())
    for name, rule in {"a user's rule": Tamed(), "chain(ClipValue, AdamW)": clipped}.items():
        yield compare(f"{name}, torch:cpu", ours(rule, *arrays("torch:cpu")), peer, 1.25)
    yield compare("LAMB, torch:cpu", ours(optim.LAMB(), *arrays("torch:cpu")), peer)
    adapter = in_torch(functools.partial(optim.as_torch, optim.Adam()))
    yield compare("as_torch(Adam)", adapter, peer)


def small_arrays() -> Iterator[Row]:
    peer = fused_adam(SMALL)
    for device in ("numpy", "torch:cpu"):
        step = ours(optim.Adam(), *arrays(device, SMALL))
        yield compare(f"Adam on 1,000 arrays of 256, {device}", step, peer, 0.7)


def against_foreach() -> Iterator[Row]:
    for name in UNFUSED:
        peer = {"torch foreach": in_torch(getattr(torch.optim, name), foreach=True)}
        step = ours(getattr(optim, name)(), *arrays("torch:cpu"))
        yield compare(f"{name}, torch:cpu", step, peer, 0.25, rounds=3)
    peer = {"torch Adafactor": in_torch(torch.optim.Adafactor)}
    step = ours(optim.Adafactor(), *arrays("torch:cpu"))
    yield compare("Adafactor, torch:cpu", step, peer, 1.0, rounds=3)
    matrices = tuple(shape for shape in MINILM[5:21] if len(shape) == 2)  # one layer's
    peer = {"torch Muon": in_torch(torch.optim.Muon, matrices)}
    step = ours(optim.Muon(), *arrays("torch:cpu", matrices))
    yield compare(f"Muon on {len(matrices)} matrices, torch:cpu", step, peer, 1.0, rounds=3)


def on_jax() -> Iterator[Row]:
    import jax
    import optax

    adam, (params, grads) = optax.adam(1e-3), arrays("jax:cpu:0")

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def optax_step(state: Any, params: Any, grads: Any) -> Any:
        updates, state = adam.update(grads, state)
        return state, optax.apply_updates(params, updates)

    def repeated(step: Any, *run: Any) -> Work:
        current = list(run)

        def work() -> None:
            current[:] = step(*current, grads)
            jax.block_until_ready(current[1])

        return work

    peer = {"optax, jitted with donation": repeated(optax_step, adam.init(params), params)}
    for name, step in {
        "Adam, jax": functools.partial(optim.update, inplace=True),
        "Adam, inside jax.jit": jax.jit(optim.update, donate_argnums=(0, 1)),
    }.items():
        params = arrays("jax:cpu:0")[0]
        yield compare(name, repeated(step, optim.setup(optim.Adam(), params), params), peer, 1.1)


def on_mlx() -> Iterator[Row]:
    import mlx.core as mx
    import mlx.optimizers

    adam, (params, grads) = mlx.optimizers.Adam(1e-3), arrays("mlx")

    def step() -> None:
        params.update(adam.apply_gradients(grads, params))
        mx.eval(params, adam.state)

    work = ours(optim.Adam(), *arrays("mlx"))
    yield compare("Adam, mlx", work, {"mlx.optimizers.Adam": step}, 1.0, rounds=3)


def memory() -> Iterator[Row]:
    params, grads = arrays("numpy")
    step = ours(optim.Adam(), params, grads)
    step()
    matrix = 384 * 384 * 4
    yield Row(
        "memory allocated by an Adam step, numpy", peak(step), "one 384×384 weight", matrix, 1, "B"
    )


_FIRST_STEP = """
import time, numpy as np, portarr as pa
from benchmarks.shapes import minilm
x, dx = ({k: np.ones(s, np.float32) for k, s in minilm().items()} for _ in range(2))
state = pa.optim.setup(pa.optim.Adam(), x)
start = time.perf_counter()
pa.optim.update(state, x, dx, inplace=True)
print(time.perf_counter() - start)
"""


def first_step() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        for cache, aim in (("cold", 3.0), ("warm", 1.5)):
            environment = os.environ | {"PORTARR_CACHE_DIR": folder}
            printed = subprocess.check_output([sys.executable, "-c", _FIRST_STEP], env=environment)
            yield Row(
                f"first Adam step, {cache} cache, numpy", float(printed), "its budget", aim, 1.0
            )


def rows() -> Iterator[Row]:
    for part in (
        against_fused_adam,
        small_arrays,
        against_foreach,
        on_jax,
        on_mlx,
        memory,
        first_step,
    ):
        yield from part()


if __name__ == "__main__":
    show(rows())
