"""Every use of numba's private names. If importing this fails, kernels decline with the cause.

numba's own disk cache checks nothing that it reads, and reads only where it can also write. So each
kernel is given one of ours in its place.
"""

import contextlib
import hashlib
import os
import pickle
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import llvmlite
import numba
import numpy as np
from llvmlite.binding import ffi
from numba.core import caching, codegen, compiler, compiler_lock, cpu, serialize
from numba.misc.appdirs import user_cache_dir

from portarr_ext.host import store

LOCKS = compiler_lock.global_compiler_lock._lock, ffi.lib._lock._lock
"""What a thread holds while it compiles, in the order in which it takes them."""

LEAN = {
    option: value
    for option, value in {"no_cfunc_wrapper": True, "_nrt": False}.items()
    if hasattr(cpu.CPUTargetOptions, option)
}
"""Options for a function that allocates nothing. They only save time."""

CPU_FEATURES: str = numba.config.CPU_FEATURES or codegen.get_host_cpu_features()

_SETTINGS = "OPT", "LOOP_VECTORIZE", "SLP_VECTORIZE", "BOUNDSCHECK"
_TOOLS = (
    sys.version,
    *(library.__version__ for library in (numba, llvmlite, np)),
    *(getattr(numba.config, setting) for setting in _SETTINGS),
)


class _Cache(caching.NullCache):
    """One function's machine code. Whatever goes wrong here, the function is compiled instead."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.name = f"{function.__module__}.{function.__qualname__}"

    def _path(self, types: Any, context: Any) -> Path:
        key = repr((self.name, types, context.codegen().magic_tuple(), _TOOLS))
        folder = os.environ.get("PORTARR_CACHE_DIR") or user_cache_dir("portarr", appauthor=False)
        return Path(folder, f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.kernel")

    def load_overload(self, types: Any, context: Any) -> Any:
        with contextlib.suppress(Exception):
            if data := store.read(self._path(types, context)):
                context.refresh()
                return compiler.CompileResult._rebuild(context, *pickle.loads(data))
        return None

    def save_overload(self, types: Any, result: Any) -> None:
        with contextlib.suppress(Exception):
            if not result.library.has_dynamic_globals:  # addresses in this process
                data = serialize.dumps(result._reduce())
                store.write(self._path(types, result.target_context), data)


def kernel(function: Callable[..., Any], types: Any = None, **options: Any) -> Any:
    """`function`, compiled for `types` alone or else for those of each call, and kept on disk."""
    # Serial and without the GIL: numba's own parallel layers do not survive forks or threads.
    compiled = numba.njit(nogil=True, error_model="numpy", **options)(function)
    compiled._cache = _Cache(function)
    if types is not None:
        compiled.compile(types)
        compiled.disable_compile()
    return compiled
