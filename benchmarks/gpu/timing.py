"""Time and memory of work that runs ahead of the host."""

import resource
import statistics
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module
from typing import Any

import portarr as pa
from benchmarks.harness import Row, Work

ROUNDS = 5
QUEUED = 10
"""The most calls between two waits for the GPU, so that the host may run ahead as in training."""
_ROUND_SECONDS = 0.5


def wait(result: Any = None) -> None:
    """Wait for the whole GPU, and for a result that JAX may not have launched yet."""
    if jax := sys.modules.get("jax"):
        jax.block_until_ready(result)
    if (torch := import_module("torch")).cuda.is_available():
        torch.cuda.synchronize()


def seconds(work: Work, calls: int = 1) -> float:
    """The time of one among so many queued calls."""
    start = time.perf_counter()
    for _ in range(calls - 1):
        work()
    wait(work())
    return (time.perf_counter() - start) / calls


def medians(*works: Work) -> list[float]:
    """Median times over rounds that alternate between the contenders, which have run before."""
    calls = [max(1, min(QUEUED, int(_ROUND_SECONDS / seconds(work)))) for work in works]
    rounds = [[*map(seconds, works, calls)] for _ in range(ROUNDS)]
    return [*map(statistics.median, zip(*rounds, strict=True))]


def kernel_row(title: str, ours: Work, peers: Mapping[str, Work], target: float) -> Row:
    """The row of work that must take no generic route."""
    with pa.strict():  # once only, as watching routes takes time
        ours()
    for peer in peers.values():
        wait(peer())
    mine, *theirs = medians(ours, *peers.values())
    best, name = min(zip(theirs, peers, strict=True))
    return Row(title, mine, name, best, target)


def in_turn(*works: Work) -> None:
    for work in works:
        work()


@contextmanager
def peak_memory(library: str | None) -> Iterator[list[int]]:
    """A list, whose maximum is then the most bytes that the library's arrays held on the GPU.

    torch and JAX count from the start of the process, as does the host's count, for no library.
    """
    found: list[int] = []
    if library == "cupy":  # whose pool keeps no maximum
        cupy = import_module("cupy")

        class Counter(cupy.cuda.MemoryHook):  # type: ignore[name-defined]
            name = "peak_memory"

            def malloc_postprocess(self, **_: object) -> None:
                found.append(cupy.get_default_memory_pool().used_bytes())

        with Counter():
            yield found
        return
    yield found
    if library == "torch":
        found.append(import_module("torch").cuda.max_memory_allocated())
    elif library == "jax":
        found.append(import_module("jax").devices("gpu")[0].memory_stats()["peak_bytes_in_use"])
    else:
        unit = 1 if sys.platform == "darwin" else 1024
        found.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit)
