"""The array API standard on CuPy: array-api-compat's, made to honour devices.

CuPy computes on the current device wherever its operands are: even `reshape` moves an array there
if it has to copy. And array-api-compat accepts `device=` and ignores it.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import array_api_compat.cupy as compat
import cupy
from cupy.cuda import Device

from portarr.plugin import Array

from_dlpack = cupy.from_dlpack  # it finds the device itself, and refuses any other


def __getattr__(name: str) -> Any:
    if name.startswith("__") and not name.startswith("__array_"):
        raise AttributeError(name)
    found = getattr(compat, name)
    is_function = callable(found) and not isinstance(found, type)
    return globals().setdefault(name, _placed(found) if is_function else found)


def _first_device(args: Iterable[Any]) -> Any:
    """The device of the first array among `args`, or of one that heads a list, as for `concat`."""
    for arg in args:
        x = arg[0] if isinstance(arg, list | tuple) and arg else arg
        if isinstance(x, cupy.ndarray):
            return x.device
    return None


def _placed(function: Callable[..., Any]) -> Callable[..., Any]:
    """That function, run on `device`; by default, on that of its arrays."""

    @functools.wraps(function)
    def placed(*args: Any, device: Any = None, **kwargs: Any) -> Any:
        device = _first_device(args) if device is None else device
        if device is None:
            return function(*args, **kwargs)
        with Device(device):
            return function(*args, **kwargs)

    return placed


def astype(x: Array, dtype: Any, /, *, copy: bool = True, device: Any = None) -> Array:
    with x.device:
        cast = x.astype(dtype, copy=copy)
    return cast if device is None else _placed(cupy.asarray)(cast, device=device)
