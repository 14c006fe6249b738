"""Keeping cuDNN from rounding float32 to TF32, which it does by default."""

import contextlib
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import backends

from portarr.plugin import Array

_lock = threading.RLock()  # the settings are the whole process's


def _settings() -> list[tuple[Any, str, Any]]:
    """What to set, outermost first. Nothing, if torch's matrix products use TF32 too."""
    if not hasattr(backends.cudnn, "conv"):  # before torch 2.9
        return [] if backends.cuda.matmul.allow_tf32 else [(backends.cudnn, "allow_tf32", False)]
    if backends.cuda.matmul.fp32_precision == "tf32":
        return []
    levels = backends, backends.cudnn, backends.cudnn.conv
    return [(level, "fp32_precision", "ieee") for level in levels]


@contextlib.contextmanager
def without_tf32() -> Iterator[None]:
    # A level that follows the one above reads as if it had been set, and once it is set it follows
    # no more. So one is touched only if it does not follow, and can then be put back as it was.
    with _lock, contextlib.ExitStack() as undo:
        for level, name, wanted in _settings():
            if (was := getattr(level, name)) != wanted:
                setattr(level, name, wanted)
                undo.callback(setattr, level, name, was)
        yield


def true_float32(x: Array) -> AbstractContextManager[None]:
    """The context in which to convolve `x`."""
    if x.is_cuda and not torch.compiler.is_compiling():
        return without_tf32()
    return contextlib.nullcontext()
