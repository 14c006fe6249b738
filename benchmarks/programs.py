"""Whole programs under `compile`, against the fastest peer of each.

python -m benchmarks.programs                          # every row
python -m benchmarks.programs digits ode --device numpy
python -m benchmarks.programs transformer --alone      # with no peers, as for a profiler
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np

import portarr as pa
from benchmarks import workloads
from benchmarks.harness import Row, Work, compare, peak, show
from benchmarks.workloads import Workload
from examples import transformer

HOST = "numpy", "torch:cpu"
EVERY = *HOST, "jax:cpu:0", "mlx"


def _model(name: str, device: str, **sizes: Any) -> Workload:
    return getattr(import_module("benchmarks.models"), name)(device, **sizes)  # it imports torch


PROGRAMS: dict[str, tuple[Callable[[str], Workload], Sequence[str]]] = {
    "digits": (workloads.digits_step, EVERY),
    "transformer": (workloads.transformer_step, EVERY),
    "transformer-256": (partial(workloads.transformer_step, width=256), HOST),
    "ode": (workloads.ode_gradient, EVERY),
    "sinkhorn": (workloads.sinkhorn_sweeps, HOST),
    "per-example": (workloads.per_example_gradients, ["numpy"]),
    "hessian": (workloads.hessian_product, ["numpy"]),
    "minilm-14": (partial(_model, "minilm_batch", longest=12), HOST),
    "minilm-42": (partial(_model, "minilm_batch", longest=40), HOST),
    "minilm-128": (partial(_model, "minilm_batch", longest=126), HOST),
    "chat": (partial(_model, "chat_token"), HOST),
    "chat-bfloat16": (partial(_model, "chat_token", dtype="bfloat16"), HOST),
    "resnet-1": (partial(_model, "resnet_inference"), HOST),
    "resnet-8": (partial(_model, "resnet_inference", batch=8), HOST),
    "resnet-training": (partial(_model, "resnet_step"), HOST),
}
"""What builds each workload, and the devices on which it has a row."""


def agreeing(workload: Workload) -> dict[str, Work]:
    """The peers, once they have given portarr's results on three calls in a row."""
    peers = {name: make() for name, make in workload.peers.items()}
    for _ in range(3):
        expected = _numbers(workload.ours())
        for name, peer in peers.items():
            limit = workload.tolerance * np.abs(expected).max()
            np.testing.assert_allclose(_numbers(peer()), expected, 0, limit, err_msg=name)
    return peers


def _numbers(result: Any) -> Any:
    arrays = pa.leaves(pa.to_device([result], "numpy", dtype="float32"))
    return np.concatenate([x.ravel() for x in arrays])


def timed(workload: Workload, device: str, alone: bool = False) -> Iterator[Row]:
    work = f"{workload.name}, {device}"
    if alone:
        yield compare(work, workload.ours, {"itself": workload.ours}, rounds=3)
        return
    peers = agreeing(workload)
    counted = {name: peer for name, peer in peers.items() if name not in workload.beside}
    if counted:
        yield compare(work, workload.ours, counted, workload.target, rounds=9)
    for name in peers.keys() - counted.keys():
        yield compare(work, workload.ours, {name: peers[name]})


def hessian_cost(device: str) -> Iterator[Row]:
    workload = workloads.hessian_product(device)
    peers = {"one compiled gradient": workloads.mlp_gradient(device)}
    yield compare(f"{workload.name}, {device}", workload.ours, peers, 4.0)


def memory(device: str) -> Iterator[Row]:
    """What a step holds at most, with whatever its program keeps between calls."""

    def most(make: Callable[[Any], Any]) -> int:
        run = transformer.new_run(transformer.new_params(), device, lr=1e-4)
        args = run.params, run.state, *transformer.batch(transformer.MANUAL, run.rng)
        make(transformer.descend.__wrapped__)(*args)  # the kernels are compiled
        step = partial(make(transformer.descend.__wrapped__), *args)
        return peak(step, after=step)

    work = f"peak memory, training step, transformer of 2 × 128, {device}"
    yield Row(work, most(pa.compile), "the eager step", most(lambda f: f), 1.0, "B")


def first_call(name: str, device: str, peer: str = "") -> float:
    """The seconds of a workload's first call, or its peer's. Only a new process has a true one."""
    workload = PROGRAMS[name][0](device)
    work = workload.peers[peer]() if peer else workload.ours
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def first_calls(device: str) -> Iterator[Row]:
    def in_new_process(folder: str, *args: str) -> float:
        code = "import sys, benchmarks.programs as p; print(p.first_call(*sys.argv[1:]))"
        env = os.environ | {"PORTARR_CACHE_DIR": folder, "TMPDIR": folder}  # MLX's is in TMPDIR
        return float(subprocess.check_output([sys.executable, "-c", code, *args], env=env))

    for name in ("digits", "transformer", "ode"):
        with tempfile.TemporaryDirectory() as folder:
            cold, warm = (in_new_process(folder, name, device) for _ in range(2))
            jit = in_new_process(folder, name, "jax:cpu:0", "jax.jit")
        title = f"{PROGRAMS[name][0](device).name}, {device}"
        for cache, seconds, aim in (("cold", cold, 10), ("warm", warm, 2)):
            work = f"first call, {cache}, {title}"
            yield Row(work, seconds, "jax.jit", jit)
            if name == "transformer":
                yield Row(work, seconds, "its budget", aim, 1.0)


def long_tape(device: str) -> Iterator[Row]:
    def chain(x: Any) -> Any:
        for _ in range(5000):
            x = x * 0.5 + 1
        return x.sum()

    torch = import_module("torch")
    x, tensor = pa.to_device(np.ones(4, np.float32), device), torch.ones(4, requires_grad=True)
    yield compare(
        f"gradient of 10,000 tiny operations, not compiled, {device}",
        lambda: pa.value_and_grad(chain)(x),
        {"torch": lambda: torch.autograd.grad(chain(tensor), tensor)},
    )


OTHERS: dict[str, tuple[Callable[[str], Iterator[Row]], Sequence[str]]] = {
    "hessian-cost": (hessian_cost, ["numpy"]),
    "memory": (memory, ["numpy"]),
    "first-calls": (first_calls, EVERY),
    "long-tape": (long_tape, ["numpy"]),
}


def rows(
    names: Sequence[str] = (), devices: Sequence[str] = (), alone: bool = False
) -> Iterator[Row]:
    for name in names or [*PROGRAMS, *OTHERS]:
        for device in devices or (PROGRAMS | OTHERS)[name][1]:
            if name in OTHERS:
                yield from OTHERS[name][0](device)
            else:
                yield from timed(PROGRAMS[name][0](device), device, alone)


def main(known: Sequence[str], rows: Callable[..., Iterator[Row]]) -> None:
    parser = argparse.ArgumentParser(description="Time whole programs beside their peers.")
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(known)}; all by default")
    parser.add_argument("--device", action="append", default=[], help="may be given again")
    parser.add_argument("--alone", action="store_true", help="time portarr, and no peer")
    args = parser.parse_args()
    if unknown := set(args.names) - set(known):
        parser.error(f"no workload is named {', '.join(sorted(unknown))}")
    show(rows(args.names, args.device, args.alone))


if __name__ == "__main__":
    main([*PROGRAMS, *OTHERS], rows)
