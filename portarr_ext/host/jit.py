"""Turning generated source into numba kernels: the one way in which any is loaded."""

import functools
import hashlib
import importlib.util
import linecache
import logging
import os
import re
import sys
import threading
import time
import warnings
from collections.abc import Iterable
from types import ModuleType
from typing import Any

from portarr import PortarrWarning
from portarr_ext.floors import too_old

_HEADER = """\
import numba
import numpy as np
from portarr_ext.host.private import LEAN, kernel
"""
_IMPORT = re.compile(r"^ *(?:from|import) (portarr(?:_ext)?\b[\w.]*)( \w+ \([^)]*|.*)", re.M)
_LARGE = 1 << 18  # elements in a call, from which the want of a kernel is worth a warning
# No later than portarr's import: the core imports `logging`, which counts time from its own.
_STARTED = time.time() - logging.makeLogRecord({}).relativeCreated / 1000

_lock = threading.RLock()
_locks: list[Any] = [_lock]


def _hold() -> None:
    for lock in _locks:
        lock.acquire()


def _release() -> None:
    for lock in reversed(_locks):
        lock.release()


# A fork waits for a compilation. The child would inherit its locks, and no thread to free them.
if sys.platform != "win32":
    os.register_at_fork(before=_hold, after_in_parent=_release, after_in_child=_release)


@functools.cache
def missing() -> str | None:
    """Why no kernel can be compiled, if none can. This imports numba."""
    with _lock:
        try:
            import numba

            if reason := too_old(numba):
                return reason
            if numba.config.DISABLE_JIT:
                return "NUMBA_DISABLE_JIT turns host kernels off"
            from portarr_ext.host import private
        except Exception as error:  # as when NumPy is newer than numba allows
            cause = f"{type(error).__name__}: {error}"
            return f"host kernels need numba ({cause}); install the extra portarr[fast]"
        _locks[1:] = private.LOCKS
    return None


def declines(sizes: Iterable[int]) -> str | None:
    """`missing()`, for a call on arrays of these sizes that a kernel would otherwise take."""
    if (reason := missing()) and sum(sizes) >= _LARGE:
        _warn_once(reason)
    return reason


@functools.cache
def _warn_once(reason: str) -> None:
    warnings.warn(PortarrWarning(f"large arrays take slower routes: {reason}"), stacklevel=1)


@functools.cache
def has_avx512() -> bool:
    """Whether kernels have 32 registers of a whole cache line each."""
    from portarr_ext.host.private import CPU_FEATURES

    return "+avx512f" in CPU_FEATURES


@functools.cache
def _text(module: str) -> tuple[str, bool]:
    """The source of a module, and whether it is a package. Other names have no source."""
    spec: Any = importlib.util.find_spec(module)
    if spec is None:
        return "", False
    text = spec.loader.get_data(spec.origin).decode("latin-1")
    if os.path.isfile(spec.origin) and _STARTED < os.path.getctime(spec.origin) <= time.time():
        text += f"# {_STARTED}"  # after an upgrade this process runs other code than the file's
    return text, spec.parent == module


def _digest(source: str) -> str:
    """Of `source`, and of each of portarr's modules that it imports, however indirectly."""
    texts, seen = [source], set()
    for text in texts:
        for module, names in _IMPORT.findall(text):
            inside = re.findall(r"\w+", names) if _text(module)[1] else ()
            for name in (module, *(f"{module}.{name}" for name in inside)):
                if name not in seen:
                    seen.add(name)
                    texts.append(_text(name)[0])
    return hashlib.sha256("\0".join(texts).encode()).hexdigest()[:32]


@functools.cache
def load(source: str) -> ModuleType:
    """Import `source`, in which `np`, `numba`, and `kernel` and `LEAN` from `private` are defined.

    The module's name is the key of its kernels on disk, so whatever shapes them must be in `source`
    or be imported by it.
    """
    text = _HEADER + source
    with _lock:
        if reason := missing():
            raise ImportError(reason)
        name = f"portarr_kernel_{_digest(text)}"
        if name not in sys.modules:
            file = f"{name}.py"
            linecache.cache[file] = len(text), None, text.splitlines(True), file  # for tracebacks
            sys.modules[name] = module = ModuleType(name)  # numba looks a function's globals up
            try:
                exec(compile(text, file, "exec"), vars(module))
            except BaseException:
                del sys.modules[name]
                raise
        return sys.modules[name]
