"""NumPy views of a backend's arrays, so that one kernel serves any array in host memory."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from portarr.plugin import Array, Host, route
from portarr_ext.host import jit

_PLAIN = frozenset({np.ndarray, np.memmap, np.matrix})


def packed(x: Host, dtype: Any = None) -> Host:
    """`x` as numba takes it: C-contiguous, aligned and in native byte order. Copies only if not."""
    x = np.asarray(x, dtype or x.dtype.newbyteorder("="), order="C")
    return x if x.flags.aligned else x.copy()


class Views:
    """How kernels see NumPy's arrays. Another backend with host memory overrides each part."""

    backend = "numpy"
    array_type: type[Array] = np.ndarray

    def declines(self, *values: Any) -> str | None:
        """Why a kernel cannot take the arrays among `values`, if it cannot."""
        for x in values:
            if type(x) not in _PLAIN and isinstance(x, np.ndarray):
                return f"a kernel would lose the meaning of a {type(x).__name__}"
        return None

    def view(self, x: Array) -> Host:
        """The memory of `x`, with its strides."""
        return np.asarray(x)

    def wrap(self, host: Host) -> Array:
        """A kernel's new array as one of the backend's, on the same memory."""
        return host

    def route(
        self,
        function: Callable[..., Any],
        kernel: Callable[..., Any],
        declines: Callable[..., str | None] | None = None,
    ) -> None:
        """Register `kernel`, which takes and returns NumPy arrays, as a route of `function`.

        `declines` sees the backend's own arrays, and only if they can be viewed.
        """

        def refuses(*args: Any) -> str | None:
            reason = self.declines(*args) or (declines(*args) if declines else None)
            sizes = (math.prod(x.shape) for x in args if isinstance(x, self.array_type))
            return reason or jit.declines(sizes)

        @functools.wraps(kernel)
        def run(*args: Any) -> Any:
            result = kernel(*[self.view(x) if isinstance(x, self.array_type) else x for x in args])
            if isinstance(result, tuple):
                return tuple(None if y is None else self.wrap(y) for y in result)
            return self.wrap(result)

        vars(refuses)["by_signature"] = getattr(declines, "by_signature", None)
        route(function, self.backend, kind="kernel", declines=refuses)(run)


views = Views()
