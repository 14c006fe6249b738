"""One contender's measurements, in a process that nothing else has warmed or filled.

python -m benchmarks.gpu.contender wave cupy:0    # prints them as JSON
"""

import argparse
import json
import time
from collections.abc import Iterator
from dataclasses import asdict
from importlib import import_module
from typing import Any

import numpy as np

import portarr as pa
from benchmarks.gpu import KERNELS, WORKLOADS, timing
from benchmarks.workloads import place_of

Facts = dict[str, Any]
_SAMPLES = 1024
"""The most elements of each array that are compared."""


def sampled(result: Any) -> list[float]:
    """Elements from all over each array of a result."""
    rng, found = np.random.default_rng(0), []
    for x in pa.leaves(pa.to_device([result], "numpy", dtype="float32")):
        found += x.ravel()[rng.choice(x.size, min(x.size, _SAMPLES), replace=False)].tolist()
    return found


def difference(ours: list[float], theirs: list[float]) -> float:
    """The relative distance between two samples. It is NaN if they cannot be compared."""
    if len(ours) != len(theirs):
        return np.nan
    return float(np.linalg.norm(np.subtract(ours, theirs)) / np.linalg.norm(theirs))


def measured(name: str, device: str, peer: str, toy: bool, first_only: bool) -> Iterator[Facts]:
    """Facts about portarr on `device`, or else about the peer, each as soon as it is known."""
    if name in KERNELS:
        for row in import_module(f"benchmarks.gpu.{name}").rows(device, toy):
            yield {row.work: asdict(row)}
        return
    workload = WORKLOADS[name](device, toy)
    yield {"workload": workload._asdict() | {"ours": None, "peers": [*workload.peers]}}
    work = workload.peers[peer]() if peer else workload.ours
    timing.wait()
    start = time.perf_counter()
    timing.wait(result := work())
    yield {"first": time.perf_counter() - start}
    if first_only:
        return
    results = sampled(result)
    del result
    library = ("jax" if "jax" in peer else "torch") if peer else device.partition(":")[0]
    with timing.peak_memory(None if place_of(device) == "cpu" else library) as sizes:
        results += [*sampled(work()), *sampled(work())]
    yield {"results": results, "memory": max(sizes)}
    yield {"seconds": timing.medians(work)[0]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("name", choices=[*WORKLOADS, *KERNELS])
    parser.add_argument("device")
    parser.add_argument("peer", nargs="?", default="")
    parser.add_argument("--toy", action="store_true")
    parser.add_argument("--first-only", action="store_true")
    for facts in measured(**vars(parser.parse_args())):
        print(json.dumps(facts), flush=True)


if __name__ == "__main__":
    main()
