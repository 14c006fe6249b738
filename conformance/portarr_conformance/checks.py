"""What the kit's tests share: inputs, and holding every route to one answer."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pytest

import portarr as pa
from portarr.plugin import Host, dtype_of, host_dtype
from portarr_conformance import assert_close, each_route


def normal(*shape: int, dtype: str = "float32", seed: int = 0) -> Host:
    return np.random.default_rng((seed, *shape)).standard_normal(shape).astype(host_dtype(dtype))


def needs(device: pa.Device, dtype: str) -> None:
    """Skip a test of a dtype that the device does not declare."""
    if dtype not in device.dtypes:
        pytest.skip(f"{device} has no {dtype}")


def routes_in_use(function: Callable[..., Any], device: str) -> Iterator[str]:
    """`each_route`, but off NumPy without the generic turn of an operation that has a route.

    There only declined calls reach the generic body, and the other turns have run those. Only
    NumPy's routes can be missing altogether, and a compiling backend is slow at generic code.
    """
    for turn, route in enumerate(each_route(function, device)):
        if not turn or route != "generic route" or device == "numpy":
            yield route


def each_result(
    device: str, function: Callable[..., Any], args: Any, options: Any
) -> Iterator[tuple[Any, str]]:
    """Each route's result, with a note. It must be on `device`, and the inputs unchanged."""
    moved, keywords = pa.to_device((args, options), device, copy=True)
    for route in routes_in_use(function, device):
        note = f"{function.__name__}, {route}, {[np.shape(a) for a in args]}, {options}"
        with np.errstate(all="ignore"):
            result = function(*moved, **keywords)
            assert pa.device_of(result) == device, note
            yield result, note
    assert_close(moved, args, rtol=0, atol=0, note="an input was changed")


def holds(
    device: str,
    function: Callable[..., Any],
    expected: Any,
    *args: Any,
    dtype: str | None = None,
    atol: float | None = None,
    **options: Any,
) -> None:
    """Every route gives `expected` on `device`, in `dtype` (by default the first argument's)."""
    for result, note in each_result(device, function, args, options):
        assert_close(result, expected, atol=atol, note=note)
        assert dtype_of(result) == (dtype or dtype_of(args[0])), note


def agrees(
    device: str, function: Callable[..., Any], expected: Any, *args: Any, **options: Any
) -> None:
    """Every route gives `expected`, a tree of NumPy arrays of the right dtypes, on `device`."""
    for result, note in each_result(device, function, args, options):
        assert_close(result, expected, check_dtype=True, note=note)
