"""The array API standard on CuPy: array-api-compat's, made to honour devices.

CuPy allocates on the current device, and array-api-compat accepts `device=` and ignores it.
"""

from collections.abc import Callable
from typing import Any

import array_api_compat.cupy as compat
import cupy

from portarr.plugin import Array


def __getattr__(name: str) -> Any:
    if name.startswith("__") and not name.startswith("__array_"):
        raise AttributeError(name)
    return globals().setdefault(name, getattr(compat, name))


def _placed(name: str) -> Callable[..., Array]:
    """That function, on `device`; by default, on that of the array that is its first argument."""
    create = getattr(compat, name)

    def placed(*args: Any, device: Any = None, **kwargs: Any) -> Array:
        if device is None and args and isinstance(args[0], cupy.ndarray):
            device = args[0].device
        with cupy.cuda.Device(device):
            return create(*args, **kwargs)

    return placed


arange, asarray, eye = map(_placed, ("arange", "asarray", "eye"))
empty, full, linspace = map(_placed, ("empty", "full", "linspace"))
ones, zeros = map(_placed, ("ones", "zeros"))
empty_like, full_like = map(_placed, ("empty_like", "full_like"))
ones_like, zeros_like = map(_placed, ("ones_like", "zeros_like"))


def astype(x: Array, dtype: Any, /, *, copy: bool = True, device: Any = None) -> Array:
    with x.device:
        cast = x.astype(dtype, copy=copy)
    return cast if device is None else asarray(cast, device=device)
