"""The one set of threads that helps with kernels. They spin between kernels, and then sleep."""

import contextlib
import functools
import os
import sys
import threading
from collections.abc import Iterator
from contextvars import ContextVar

import numpy as np

from portarr_ext.host.runtime import driver

_WORTH_A_THREAD = 15_000
"""The cycles of a kernel for each thread that shares it."""
_MOST = 256
_alone = ContextVar("alone", default=False)


def count() -> int:
    """How many threads kernels may use: the process's CPUs, or `OMP_NUM_THREADS` if fewer."""
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    asked = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return min(cpus, int(asked)) if asked.isdecimal() and int(asked) else cpus


def worth(cycles: float) -> int:
    """How many threads should share so much work."""
    if cycles < 2 * _WORTH_A_THREAD or _alone.get():
        return 1
    return min(count(), _MOST, int(cycles // _WORTH_A_THREAD))


@contextlib.contextmanager
def alone() -> Iterator[None]:
    """Plan kernels that will each be run by one thread."""
    token = _alone.set(True)
    try:
        yield
    finally:
        _alone.reset(token)


class Team:
    """Helpers for whichever thread holds `lock`. Any other works alone meanwhile."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self._bells: list[threading.Lock] = []
        self._memory = np.zeros(driver.Board.WORDS + driver.APART * _MOST, np.int64)
        self.board = self._memory.ctypes.data

    def wake(self, threads: int) -> None:
        """Have so many at work, with the caller."""
        with contextlib.suppress(RuntimeError):  # no thread can start: the others do its share
            while len(self._bells) < threads - 1 and not sys.is_finalizing():
                self._start(len(self._bells) + 1)
        for bell in self._bells[: threads - 1]:
            if bell.locked():
                bell.release()

    def _start(self, number: int) -> None:
        bell, helper = threading.Lock(), driver.helper()

        def serve() -> None:
            while bell.acquire():
                helper(self.board, number)

        threading.Thread(target=serve, name=f"portarr-{number}", daemon=True).start()
        self._bells.append(bell)


@functools.cache
def team(pid: int) -> Team:
    """A forked child has none of its parent's threads, and so gets its own."""
    return Team()
