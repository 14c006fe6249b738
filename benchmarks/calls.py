"""What a call costs: programs so small that their kernels take almost no time."""

import itertools
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial, reduce
from importlib import import_module
from typing import Any

import numpy as np

import portarr as pa
from benchmarks import workloads
from benchmarks.harness import Row, compare, peak
from benchmarks.programs import EVERY, agreeing
from portarr import optim

LIBRARIES = {"numpy": "numpy", "torch:cpu": "torch", "jax:cpu:0": "jax.numpy", "mlx": "mlx.core"}


def small_programs() -> Iterator[Row]:
    for make in (workloads.tiny_step, workloads.one_sum, workloads.small_arrays):
        for device in EVERY:
            workload = make(device)
            target = None if device == "mlx" else workload.target
            yield compare(f"{workload.name}, {device}", workload.ours, agreeing(workload), target)


def lone_sums() -> Iterator[Row]:
    for device, library in LIBRARIES.items():
        x = pa.to_device(np.ones(24, np.float32), device)
        ours, theirs = (partial(xp.add, x, x) for xp in (pa.namespace(x), import_module(library)))
        yield compare(f"a lone xp.add, {device}", ours, {"the library's": theirs}, 1.5)


def _backward(f: Callable[..., Any]) -> Callable[..., Any]:
    def gradient(w: Any, x: Any) -> Any:
        (loss := f(leaf := w.detach().requires_grad_(), x)).backward()
        return loss.detach(), leaf.grad

    return gradient


def transformed_from_outside(steps: int = 150) -> Iterator[Row]:
    """A transformation of a compiled scan, beside the same transformation inside `compile`."""

    def loss(w: Any, x: Any) -> Any:
        xp = pa.namespace(w, x)
        x, _ = pa.scan(lambda x, _: (x + xp.tanh(x @ w) / steps, None), x, length=steps)
        return xp.sum(x * x)

    def row(name: str, device: str, outer: Any, inner: Any, shape: tuple[int, int]) -> Row:
        args = pa.to_device(workloads.normal((shape[1],) * 2, shape, scale=0.3), device)
        ours, twin = (
            lambda f=f: pa.synchronize(f(*args))
            for f in (outer(pa.compile(loss)), pa.compile(inner(loss)))
        )
        work = f"{name} of a compiled scan of {shape[0]} × {shape[1]}, {device}"
        return compare(work, ours, {"compiled whole": twin}, 1.5)

    vmap, small, large = partial(pa.vmap, in_axes=(None, 0)), (16, 32), (128, 64)
    for device in LIBRARIES:
        yield row("value_and_grad", device, pa.value_and_grad, pa.value_and_grad, small)
        yield row("vmap", device, vmap, vmap, small)
    callers = [
        ("value_and_grad of a caller", "numpy", lambda f: pa.value_and_grad(partial(f))),
        ("backward", "torch:cpu", _backward),
        ("jax.grad", "jax:cpu:0", import_module("jax").value_and_grad),
        ("mx.grad", "mlx", lambda f: import_module("mlx.core").value_and_grad(partial(f))),
    ]
    for (name, device, outer), shape in itertools.product(callers, (small, large)):
        yield row(name, device, outer, pa.value_and_grad, shape)


def memory_with_remat(blocks: int = 16) -> Iterator[Row]:
    def block(weights: Any, x: Any) -> Any:
        return x + pa.gelu(x @ weights[0]) @ weights[1]

    def most(f: Callable[..., Any]) -> int:
        def loss(layers: Any, x: Any) -> Any:
            return pa.namespace(x).sum(reduce(lambda y, weights: f(weights, y), layers, x) ** 2)

        layers = [workloads.normal((64, 512), (512, 64), scale=0.05) for _ in range(blocks)]
        step = partial(pa.compile(pa.value_and_grad(loss)), layers, *workloads.normal((2048, 64)))
        return peak(step, after=step)

    work = f"peak memory, gradient of {blocks} wide blocks under remat, numpy"
    yield Row(work, most(pa.remat(block)), "without it", most(block), 0.5, "B")


def first_update(device: str, how: str, count: int = 256) -> float:
    """The seconds of a first update of so many parameters, in a process that has taken others."""

    def seconds(shapes: list[tuple[int, ...]]) -> float:
        params, grads = (pa.to_device(workloads.normal(*shapes), device) for _ in range(2))
        state, plain = optim.setup(optim.Adam(), params), partial(optim.update, inplace=True)
        update: Callable[..., object] = pa.compile(plain) if how == "compiled" else plain
        start = time.perf_counter()
        update(state, params, grads)
        return time.perf_counter() - start

    seconds([(3,), (5,)])  # which loads the kernels
    return seconds([(16, 1 + n) for n in range(count)])


def first_updates() -> Iterator[Row]:
    def in_new_process(*args: str) -> float:
        code = "import sys, benchmarks.calls as c; print(c.first_update(*sys.argv[1:]))"
        return float(subprocess.check_output([sys.executable, "-c", code, *args]))

    for device in ("numpy", "torch:cpu"):
        compiled, plain = (in_new_process(device, how) for how in ("compiled", "plain"))
        work = f"a first compiled update of 256 parameters, {device}"
        yield Row(work, compiled, "the uncompiled first update", plain, 4.0)


def rows() -> Iterator[Row]:
    yield from small_programs()
    yield from lone_sums()
    yield from transformed_from_outside()
    yield from memory_with_remat()
    yield from first_updates()
