"""How many threads kernels may use: what the machine gives, and what the user allows just now."""

import ctypes
import functools
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from portarr_ext.host.runtime.limits import lowest_limit

_CPUS = Path("/sys/devices/system/cpu")
_GROUPS, _MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def count() -> int:
    """The cores that kernels are planned for, looked up at most once a second.

    They are the fast ones within the process's affinity, a container's quota and `OMP_NUM_THREADS`.
    """
    return _count(os.getpid(), int(time.monotonic()))


@functools.lru_cache(1)
def _count(process: int, second: int) -> int:
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    cores = min(cpus, _fast_cores() or cpus, *_quotas())
    asked = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return min(cores, int(asked)) if asked.isdecimal() and int(asked) else cores


def _quotas() -> Iterator[int]:
    """The CPUs' worth of time, rounded up, that each of Linux's control groups above us allows."""
    for line in _words(_MEMBERSHIP):
        controllers, _, path = line.partition(":")[2].partition(":")
        if controllers and "cpu" not in controllers.split(","):
            continue
        # A container sees its own group at the root, whatever its path is.
        for group in (inner := Path(path.lstrip("/")), *inner.parents):
            names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
            words = [
                word for name in names for word in _words(_GROUPS / controllers / group / name)
            ]
            if len(words) == 2 and words[0].isdecimal():
                yield -(-int(words[0]) // int(words[1]))


def _words(path: Path) -> list[str]:
    try:
        return os.fsdecode(path.read_bytes()).split()
    except OSError:
        return []


@functools.cache
def _fast_cores() -> int:
    """How many of the machine's cores are not efficiency cores, or 0 if it does not say.

    Every thread waits for a kernel's last task, so a slow core would hold up the fast ones.
    """
    if sys.platform == "darwin":
        cores, size = ctypes.c_int(0), ctypes.c_size_t(4)
        where = ctypes.byref(cores), ctypes.byref(size), None, ctypes.c_size_t(0)
        ctypes.CDLL(None).sysctlbyname(b"hw.perflevel0.logicalcpu", *where)
        return cores.value
    capacities = [int(path.read_text()) for path in _CPUS.glob("cpu[0-9]*/cpu_capacity")]
    return sum(2 * capacity > max(capacities) for capacity in capacities)


def allowed() -> int:
    """The threads that a kernel may use now: no more than any other thread pool in the process."""
    return min(count(), lowest_limit())
