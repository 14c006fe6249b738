"""The one set of threads that helps with kernels. They spin between kernels, and then sleep."""

import contextlib
import ctypes
import functools
import os
import sys
import threading
from collections.abc import Iterator
from contextvars import ContextVar

import numpy as np

from portarr.plugin import Host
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


def _hang_bell(words: Host) -> None:
    """Give a thread a lock to sleep on. Python's own exist on every system, and need no GIL."""
    api = ctypes.pythonapi
    allocate = ctypes.PYFUNCTYPE(ctypes.c_int64)(("PyThread_allocate_lock", api))
    words[driver.BELL] = bell = allocate()
    for place, name in (driver.ACQUIRE, "acquire"), (driver.RELEASE, "release"):
        words[place] = ctypes.cast(api[f"PyThread_{name}_lock"], ctypes.c_void_p).value or 0
    driver.native(int(words[driver.ACQUIRE]), 2)(bell, 1)


class Team:
    """Helpers for whichever thread holds `lock`. Any other works alone meanwhile."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self._threads = 1
        self._memory = np.zeros(driver.Board.WORDS + driver.APART * _MOST, np.int64)
        self.board = self._memory.ctypes.data

    def grow(self, threads: int) -> None:
        """To so many, with the caller. If one cannot start, the others do its share."""
        while self._threads < threads and not sys.is_finalizing():
            number = self._threads
            _hang_bell(self._memory[driver.Board.WORDS + driver.APART * number :])
            self._helper = driver.helper()
            helper = threading.Thread(None, self._help, f"portarr-{number}", [number], daemon=True)
            try:
                helper.start()
            except RuntimeError:
                return
            self._threads += 1

    def _help(self, number: int) -> None:
        self._helper(self.board, number)  # this frame keeps the board, even as Python exits


@functools.cache
def team(pid: int) -> Team:
    """A forked child has none of its parent's threads, and so gets its own."""
    return Team()
