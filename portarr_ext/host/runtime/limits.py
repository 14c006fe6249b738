"""The limits that users set on threads, with threadpoolctl or torch, while a process runs."""

import functools
import sys

import threadpoolctl

from portarr.dispatch.forks import lock_that_forks_await

_searching = lock_that_forks_await()


class _Kernels(threadpoolctl.LibController):
    """Host kernels as a pool of threadpoolctl's. With Apple's BLAS it has no other to limit."""

    user_api = internal_api = "portarr"
    filename_prefixes = ("libllvmlite", "llvmlite")
    limit = 256

    def get_num_threads(self) -> int:
        return _Kernels.limit

    def set_num_threads(self, num_threads: int) -> None:
        _Kernels.limit = num_threads

    def get_version(self) -> None:
        return None


threadpoolctl.register(_Kernels)


def _has_threads(pool: threadpoolctl.LibController) -> bool:
    """A library built without threads always reports 1, as do the stubs in torch for Windows."""
    layer = getattr(pool, "threading_layer", None)
    return layer not in ("disabled", "sequential") and "libiompstubs" not in pool.filepath


@functools.lru_cache(1)
def _pools(modules: int) -> list[threadpoolctl.LibController]:
    """They are looked for again when the count of modules shows that more may have been loaded."""
    with _searching:
        return [*filter(_has_threads, threadpoolctl.ThreadpoolController().lib_controllers)]


def lowest_limit() -> int:
    """The size of the smallest thread pool. That also shows a limit set before any kernel ran."""
    limits = [pool.num_threads for pool in _pools(len(sys.modules))]
    # OpenMP's limit belongs to the thread that set it, and torch's to the whole process.
    if of_torch := getattr(sys.modules.get("torch"), "get_num_threads", None):
        limits.append(of_torch())
    return min(filter(None, limits), default=sys.maxsize)
