"""Checking one gradient against its parameter."""

from typing import Any

import numpy as np

from portarr.dispatch.arrays import dtype_of
from portarr.dispatch.backend import Array
from portarr.dispatch.device import array_device
from portarr.dispatch.dtypes import COMPLEX, working_dtype
from portarr.dispatch.registry import backend_of, find_backend
from portarr.errors import ArgumentError, ArgumentTypeError, DeviceError
from portarr.tree.path import quoted


def gradient_dtype(x: Array) -> str:
    """The dtype in which a gradient of `x` is made or summed."""
    return dtype_of(x) if dtype_of(x) in COMPLEX else working_dtype(dtype_of(x))


def as_gradient(path: str, x: Array, dx: Any) -> Array:
    """`dx` as an array that fits the parameter `x`."""
    backend = backend_of(x)
    # NumPy's arithmetic turns a 0-d array into a scalar.
    if isinstance(dx, np.number | float | complex) and x.ndim == 0:
        dtype = gradient_dtype(x)
        if dtype in COMPLEX or not np.iscomplexobj(dx):
            return backend.full(x, (), dtype, np.asarray(dx).item())
    where = f"the gradient at {quoted(path)}"
    own = find_backend(dx)
    if own is None:
        raise ArgumentTypeError(f"{where} must be an array or None, not a {type(dx).__name__}")
    if special := own.special(dx):
        raise ArgumentTypeError(f"{where} is {special}")
    if tuple(dx.shape) != tuple(x.shape):
        raise ArgumentError(
            f"{where} has shape {tuple(dx.shape)} but its parameter has {tuple(x.shape)}; "
            "gradients are never broadcast"
        )
    if elsewhere(x, dx):
        raise DeviceError(
            f"{where} is on {array_device(dx)} but its parameter is on {array_device(x)}; "
            "move it with to_device"
        )
    if dtype_of(dx) in COMPLEX and dtype_of(x) not in COMPLEX:
        raise ArgumentTypeError(f"{where} is complex but its parameter is not; pass its real part")
    return dx


def elsewhere(x: Array, other: Array) -> bool:
    """Whether two arrays are on different devices. A traced one goes with any of its backend's."""
    backend = backend_of(x)
    if backend_of(other) is not backend:
        return True
    return len({backend.place(x), backend.place(other)} - {None}) > 1
