"""The pool of threads that runs serial, GIL-free kernels side by side."""

import functools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor


def count() -> int:
    """How many threads kernels may use: the process's CPUs, or `OMP_NUM_THREADS` if fewer."""
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    asked = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return min(cpus, int(asked)) if asked.isdecimal() and int(asked) else cpus


@functools.cache
def _pool(pid: int) -> ThreadPoolExecutor:
    """One pool for each process: a forked child has none of its parent's threads."""
    return ThreadPoolExecutor(os.cpu_count(), "portarr")


def split(work: Callable[[int, int], object], size: int, grain: int = 1) -> None:
    """Call `work(start, stop)` on parts of `range(size)`, none much shorter than `grain`."""
    threads = min(count(), size // grain) if size >= 2 * grain else 1
    if threads == 1:
        work(0, size)
        return
    # More parts than threads, taken in turn, so that a thread that starts late costs little.
    parts = min(4 * threads, size // grain)
    todo = iter(range(parts))

    def drain() -> None:
        for part in todo:
            work(size * part // parts, size * (part + 1) // parts)

    helpers = [_pool(os.getpid()).submit(drain) for _ in range(threads - 1)]
    try:
        drain()
    finally:
        for helper in helpers:
            if not helper.cancel():
                helper.result()
