"""The pool of threads that runs serial, GIL-free kernels side by side."""

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any


def count() -> int:
    """How many threads kernels may use: the process's CPUs, or `OMP_NUM_THREADS` if fewer."""
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    asked = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return min(cpus, int(asked)) if asked.isdecimal() and int(asked) else cpus


@functools.cache
def _pool(pid: int) -> ThreadPoolExecutor:
    """One pool for each process: a forked child has none of its parent's threads."""
    return ThreadPoolExecutor(os.cpu_count(), "portarr")


class _Blas:
    """BLAS's thread count is one setting for the process, so its users are counted."""

    def __init__(self) -> None:
        from threadpoolctl import ThreadpoolController

        self.libraries = ThreadpoolController().select(user_api="blas")
        self.lock = threading.Lock()
        self.users = 0
        self.limit: Any = None

    @contextlib.contextmanager
    def serial(self) -> Iterator[None]:
        with self.lock:
            if not self.users:
                self.limit = self.libraries.limit(limits=1)
            self.users += 1
        try:
            yield
        finally:
            with self.lock:
                self.users -= 1
                if not self.users:
                    self.limit.restore_original_limits()


_blas: dict[int, _Blas] = {}


def _serial_blas() -> contextlib.AbstractContextManager[None]:
    pid = os.getpid()
    return (_blas.get(pid) or _blas.setdefault(pid, _Blas())).serial()


def split(
    work: Callable[[int, int], object], size: int, grain: int = 1, *, blas: bool = False
) -> None:
    """Call `work(start, stop)` on parts of `range(size)`, none much shorter than `grain`.

    `blas` says that `work` calls BLAS, which is then held to one thread while several work.
    """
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

    with _serial_blas() if blas else contextlib.nullcontext():
        helpers = []
        with contextlib.suppress(RuntimeError):  # a pool takes no work once Python is exiting
            for _ in range(threads - 1):
                helpers.append(_pool(os.getpid()).submit(drain))
        try:
            drain()
        finally:
            # All must have stopped writing before an error from any of them is raised.
            errors = [helper.exception() for helper in helpers if not helper.cancel()]
    for error in filter(None, errors):
        raise error
