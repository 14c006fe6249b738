"""Turning generated source into numba kernels, cached on disk."""

import functools
import hashlib
import importlib.util
import os
import sys
import tempfile
import threading
from pathlib import Path
from types import ModuleType

from portarr import ArgumentError

MISSING = (
    None
    if all(map(importlib.util.find_spec, ("numba", "platformdirs", "threadpoolctl")))
    else "host kernels need numba; install the extra portarr[fast]"
)
"""The reason with which every host kernel declines, if there is one."""

# Serial and without the GIL: numba's own parallel layers do not survive forks or Python threads.
_HEADER = """\
import numba
import numpy as np

kernel = numba.njit(nogil=True, cache=True, error_model="numpy")
"""

_STAMP = 1_000_000_000
_lock = threading.RLock()


@functools.cache
def has_avx512() -> bool:
    """Whether kernels have 32 registers of a whole cache line each."""
    from numba import config
    from numba.core.codegen import get_host_cpu_features

    return "+avx512f" in (config.CPU_FEATURES or get_host_cpu_features())


@functools.cache
def load(source: str) -> ModuleType:
    """Import `source`, in which `np`, `numba` and the decorator `kernel` are defined.

    numba caches only functions of a real file whose module is in `sys.modules`.
    """
    import platformdirs

    text = _HEADER + source
    name = f"portarr_kernel_{hashlib.sha256(text.encode()).hexdigest()[:24]}"
    folder = Path(os.environ.get("PORTARR_CACHE_DIR") or platformdirs.user_cache_dir("portarr"))
    path = folder / f"{name}.py"
    with _lock:
        if name in sys.modules:
            return sys.modules[name]
        if not path.exists():
            _write(path, text)
        module = ModuleType(name)
        module.__file__ = str(path)
        sys.modules[name] = module
        try:
            exec(compile(text, path, "exec"), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
    return module


def _write(path: Path, text: str) -> None:
    """Make the file appear whole, as other processes may be reading or writing it too."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("wb", dir=path.parent, delete=False) as file:
            file.write(text.encode())
        # numba's cache is keyed on the time of the source, so every writer gives it the same.
        os.utime(file.name, (_STAMP, _STAMP))
        os.replace(file.name, path)
    except OSError as error:
        raise ArgumentError(
            f"compiled kernels cannot be kept in {path.parent} ({error.strerror}); set "
            "PORTARR_CACHE_DIR to a folder that you can write to"
        ) from error
