"""Moving one array, with at most one copy."""

import math

import ml_dtypes
import numpy as np

from portarr.dispatch.backend import Array, Backend, Host, Wrapper
from portarr.dispatch.device import array_device, device_at
from portarr.dispatch.dtypes import COMPLEX, FLOATING, INTEGER, NARROWER, complex_of, host_dtype
from portarr.dispatch.escapes import note_escape
from portarr.dispatch.registry import backend_of
from portarr.errors import DeviceError

_ALIGNMENT = 64  # JAX takes over memory aligned to this, and copies any other a second time


def aligned_empty(shape: tuple[int, ...], dtype: str) -> Host:
    """An uninitialised C-contiguous host array that any backend can adopt as it is."""
    size = math.prod(shape) * host_dtype(dtype).itemsize
    buffer = np.empty(size + _ALIGNMENT, np.uint8)
    return np.ndarray(shape, host_dtype(dtype), buffer, -buffer.ctypes.data % _ALIGNMENT)


def is_floating(dtype: str) -> bool:
    """Whether `dtype` is a real floating one, of which those of 8 bits or fewer are only stored."""
    return dtype in FLOATING or (dtype.startswith("float") and hasattr(ml_dtypes, dtype))


def at_precision(dtype: str, precision: str | None) -> str:
    """What `dtype` becomes when floating arrays are cast to `precision`."""
    if precision is not None and is_floating(dtype):
        return precision
    if precision is not None and dtype in COMPLEX:
        return complex_of(precision)
    return dtype


def held_as(dtype: str, held: frozenset[str]) -> str | None:
    """`dtype`, or its narrower twin if a device holds only that; None if it holds neither."""
    return next((name for name in (dtype, NARROWER.get(dtype)) if name in held), None)


def move(
    x: Array, target: Backend, place: str, dtype: str, copy: bool | None, fresh: bool = False
) -> Array:
    """`x` at that place and in that dtype. `fresh` says that nothing else refers to its memory.

    Errors are worded to follow the array's path.
    """
    source = backend_of(x)
    if isinstance(source, Wrapper):
        return source.transfer(x, target, place, dtype, copy)
    here, have = source.place(x), source.dtype_name(x)
    if source is target and here in (place, None) and have == dtype and not copy:
        return x
    if here is not None and not source.holds_values(here) and target.holds_values(place):
        raise DeviceError(f"is on {array_device(x)} and has no values; make a new one with similar")
    if copy is False and (have != dtype or source is target):
        raise _cannot_share(x, target, place)
    if have != dtype and {have, dtype} <= INTEGER and 0 not in x.shape:
        _check_range(x, source, dtype, device_at(target, place))
    if source is target:
        return target.move(x, place, dtype)
    if (special := source.special(x)) is not None:
        raise DeviceError(f"is {special}, which would lose its meaning on {target.name}")
    if here is None:
        raise DeviceError(
            f"is being traced and cannot leave {source.name}; move it outside the jit"
        )
    note_escape(x, f"a move to {device_at(target, place)}")
    if (direct := target.receive(x, source, place, dtype, copy is False)) is not None:
        return direct

    host = source.to_host(x)
    shared = source.shares_host(here)
    if copy is False:
        if shared and host.dtype.isnative and target.adopts_host(place):
            result = target.from_host(host, place)
            # Either side may have had to copy, and would do so again.
            if host.size == 0 or np.may_share_memory(target.to_host(result), source.to_host(x)):
                return result
        raise _cannot_share(x, target, place)
    tidy = host.flags.c_contiguous and host.flags.aligned and host.dtype == host_dtype(dtype)
    tidy = tidy and min(host.strides, default=0) >= 0  # a reversed axis of 1 counts as contiguous
    if not tidy and (converted := target.convert_host(host, place, dtype)) is not None:
        return converted
    if not tidy or (shared and not fresh and target.adopts_host(place)):
        original, host = host, aligned_empty(host.shape, dtype)
        with np.errstate(over="ignore", invalid="ignore"):
            np.copyto(host, original, casting="unsafe")
    return target.from_host(host, place)


def _check_range(x: Array, source: Backend, dtype: str, device: str) -> None:
    limits, have = np.iinfo(dtype), source.dtype_name(x)
    # Found where the array is, but for uint64, which several libraries cannot reduce.
    xp, x = (np, source.to_host(x)) if have == "uint64" else (source.xp, x)
    for value in (int(xp.min(x)), int(xp.max(x))):
        if not limits.min <= value <= limits.max:
            raise DeviceError(
                f"holds {value}, which does not fit {dtype}, and {device} has no "
                f"{have}; enable 64-bit types there, or leave this array behind"
            )


def _cannot_share(x: Array, target: Backend, place: str) -> DeviceError:
    return DeviceError(
        f"is on {array_device(x)}, and cannot reach {device_at(target, place)} in the dtype and "
        "layout needed there without a copy; leave out copy=False"
    )
