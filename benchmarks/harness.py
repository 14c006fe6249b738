"""Timing portarr beside its peers. Each benchmark module yields `Row`s from `rows()`."""

import gc
import importlib
import statistics
import sys
import time
import timeit
import tracemalloc
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import portarr as pa
from portarr_ext.host.runtime import script

Work = Callable[[], object]


@dataclass(frozen=True)
class Row:
    work: str
    ours: float
    peer: str
    theirs: float
    target: float | None = None
    unit: str = "s"

    @property
    def ratio(self) -> float:
        return self.ours / self.theirs

    def __str__(self) -> str:
        missed = self.target is not None and self.ratio > self.target
        target = "" if self.target is None else f"{self.target:g}×{' (missed)' * missed}"
        ours, theirs = (_amount(value, self.unit) for value in (self.ours, self.theirs))
        return f"| {self.work} | {ours} | {self.peer}: {theirs} | {self.ratio:.3g}× | {target} |"


HEADER = "| work | portarr | fastest peer | ratio | target |\n|---|---|---|---|---|"


def _amount(value: float, unit: str) -> str:
    scales = {
        "s": ((1, "s"), (1e-3, "ms"), (1e-6, "µs")),
        "B": ((1e9, "GB"), (1e6, "MB"), (1e3, "kB")),
        "functions": ((1, "functions"),),
        "": ((1, ""),),
    }
    scale, name = next((s for s in scales[unit] if value >= s[0]), scales[unit][-1])
    return f"{value / scale:.3g} {name}".rstrip()


def _burst(work: Work, seconds: float) -> list[float]:
    # The last contender's idle threads spin for a while, and would take a core from this one.
    time.sleep(0.15)
    times: list[float] = []
    end = time.perf_counter() + seconds
    while len(times) < 2 or time.perf_counter() < end:
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return times[1:]


def compare(
    work: str, ours: Work, peers: Mapping[str, Work], target: float | None = None, rounds: int = 5
) -> Row:
    """Median times, after a warm-up, over bursts that alternate between the contenders."""
    contenders = [ours, *peers.values()]
    times: list[list[float]] = [[] for _ in contenders]
    for contender in contenders:
        contender()
    for _ in range(rounds):
        for samples, contender in zip(times, contenders, strict=True):
            samples += _burst(contender, 0.1)
    mine, *theirs = map(statistics.median, times)
    best, peer = min(zip(theirs, peers, strict=True))
    return Row(work, mine, peer, best, target)


def quickest(
    work: str, ours: Work, peers: Mapping[str, Work], target: float | None = None, rounds: int = 30
) -> Row:
    """For work on one thread: each contender's least CPU time, over rounds of one call each."""
    timers = [timeit.Timer(f, gc.enable, time.thread_time) for f in (ours, *peers.values())]
    times = [[timer.timeit(1) for timer in timers] for _ in range(rounds)]
    mine, *theirs = map(min, zip(*times, strict=True))
    best, peer = min(zip(theirs, peers, strict=True))
    return Row(work, mine, peer, best, target)


def peak(work: Work, after: Work | None = None) -> int:
    """The most memory that Python and NumPy hold during `work`, beyond what they held before.

    Whatever `after` leaves behind is counted too.
    """
    script.release()  # so that the working memory of host kernels is counted
    tracemalloc.start()
    if after:
        after()
        gc.collect()
        tracemalloc.reset_peak()
    work()
    most = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return most


def memory(work: str, call: Callable[..., Any], *inputs: Any) -> Row:
    """The most that a call on NumPy holds at once, beside the size of its inputs and results."""
    given, made = (sum(x.nbytes for x in pa.leaves(tree)) for tree in (inputs, call(*inputs)))
    most = given + peak(lambda: call(*inputs))
    return Row(f"peak memory, {work}", most, "inputs and output", given + made, unit="B")


def show(rows: Iterable[Row]) -> list[Row]:
    """Print rows as a Markdown table as they come."""
    print(HEADER)
    shown = []
    for row in rows:
        print(row)
        sys.stdout.flush()
        shown.append(row)
    return shown


def measure(name: str) -> list[Row]:
    """Run the benchmark module of that name."""
    return show(importlib.import_module(f"benchmarks.{name}").rows())
