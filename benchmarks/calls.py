"""What a call costs: programs so small that their kernels take almost no time."""

import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module

import numpy as np

import portarr as pa
from benchmarks import workloads
from benchmarks.harness import Row, compare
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
    yield from first_updates()
