"""One call of a function on the tape, and what keeps its saved arrays from changing."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np

from portarr.dispatch.backend import Host
from portarr.dispatch.registry import find_backend
from portarr.errors import GradientError
from portarr.grad.standin import written_in_place

SMALL = 2**16
"""The most elements of a constant that is copied."""

_open = ContextVar("portarr_recording", default=False)


class Recording:
    """What the stand-ins of one call have in common."""

    def __init__(self) -> None:
        self.open = True
        self.locked: list[Host] = []

    def keep(self, x: Any) -> Any:
        """A value that the function can reach too, made safe to read in the backward pass.

        A small array is copied. A large one would cost too much, so it is read-only for now.
        """
        backend = find_backend(x)
        if backend is None or not backend.mutable or backend.special(x):
            return x
        if math.prod(x.shape) <= SMALL:
            return x.copy("K") if isinstance(x, np.ndarray) else backend.xp.asarray(x, copy=True)
        if isinstance(x, np.ndarray):
            for host in (x.base, x):
                # NumPy makes an array writable again only if it can tell that its memory is.
                if isinstance(host, np.ndarray) and host.flags.writeable and _owned(host):
                    host.flags.writeable = False
                    self.locked.append(host)
        return x


def _owned(host: Any) -> bool:
    root = host if host.base is None else host.base
    return isinstance(root, np.ndarray) and root.flags.owndata


@contextmanager
def recording() -> Iterator[Recording]:
    """Record inside the block."""
    if _open.get():
        raise GradientError(
            "value_and_grad was nested inside another on the tape, which takes first derivatives "
            "only; use torch, JAX or MLX for higher ones, or make this call outside"
        )
    current, token = Recording(), _open.set(True)
    try:
        yield current
    except ValueError as error:
        if isinstance(error.__cause__, GradientError):  # NumPy rewords it, in `array[0] = x`
            raise written_in_place("array[...] = x") from error
        if current.locked and "read-only" in str(error):
            raise written_in_place("changing an array after the tape has used it") from error
        raise
    finally:
        _open.reset(token)
        current.open = False
        for host in current.locked:
            host.flags.writeable = True
