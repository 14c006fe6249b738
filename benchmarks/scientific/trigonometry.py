"""Trigonometry and powers of two million elements."""

from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np

import portarr as pa
from benchmarks.harness import Work
from benchmarks.workloads import Workload, called, normal

COUNT = 1 << 21


def mixture(xp: Any, x: Any, y: Any) -> Any:
    return xp.sin(x) * xp.cos(y) + xp.atan2(y, x) + xp.tan(x / 8) + xp.abs(x) ** (y / 4)


def great_circle(xp: Any, north: Any, east: Any) -> Any:
    haversine = xp.sin((north - 0.9) / 2) ** 2 + 0.6 * xp.cos(north) * xp.sin(east / 2) ** 2
    return 2 * xp.asin(xp.sqrt(xp.abs(haversine) / 2))


def _workload(name: str, f: Callable[..., Any], dtype: str, device: str) -> Workload:
    args = [x.astype(dtype) for x in normal((COUNT,), (COUNT,))]

    def in_jax() -> Work:
        jax = import_module("jax")
        wide = partial(jax.enable_x64, dtype == "float64")
        with wide():
            work = partial(jax.jit(partial(f, jax.numpy)), *map(jax.numpy.asarray, args))

        def run() -> object:
            with wide():
                return np.asarray(work())

        return run

    def in_torch() -> Work:
        torch = import_module("torch")
        return partial(torch.compile(partial(f, torch)), *map(torch.from_numpy, args))

    ours = called(lambda x, y: f(pa.namespace(x), x, y), device, *args)
    peers = {"jax.jit": in_jax, "torch.compile": in_torch}
    return Workload(f"{name} of 2M {dtype}", ours, peers, 0.5, tolerance=1e-5)


def workloads(device: str) -> Iterator[Workload]:
    yield _workload("trigonometry and powers", mixture, "float32", device)
    yield _workload("trigonometry and powers", mixture, "float64", device)
    yield _workload("great-circle distances", great_circle, "float32", device)
