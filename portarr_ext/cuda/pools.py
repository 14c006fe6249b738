"""Pools and their gradients as CUDA kernels."""

from typing import Any

from portarr.ops import pool_generic
from portarr.plugin import FLOATING, Array, Window, astype, dtype_of, wide_dtype
from portarr_ext.cuda.driver import Driver
from portarr_ext.cuda.geometry import Geometry


def _geometry(x: Array, window: Window) -> Geometry:
    batch, channels = x.shape[0], x.shape[window.channel_axis]
    return Geometry(window, *((batch, channels) if window.channels_last else (batch * channels, 1)))


def _run(driver: Driver, name: str, x: Array, window: Window, count: int, *args: Any) -> None:
    dtype = dtype_of(x)
    least = "(-INF)" if dtype in FLOATING else f"T({int(pool_generic.lowest(dtype)) % 2**64}ULL)"
    part = name.removesuffix("_grad")
    _geometry(x, window).launch(driver, part, name, x, count, *args, LOWEST=least)


def _alike(driver: Driver, dy: Array, x: Array) -> Array:
    """`dy`, packed, in the dtype of `x` if it has that, or else in the one that `x` widens to."""
    return driver.packed(dy, None if dy.dtype == x.dtype else wide_dtype(dtype_of(x)))


def maximum(driver: Driver, x: Array, window: Window) -> Array:
    y = driver.empty(x, window.result_shape(x.shape), dtype_of(x))
    _run(driver, "maximum", x, window, y.size, driver.packed(x), y, None)
    return y


def maximum_grad(driver: Driver, dy: Array, x: Array, window: Window) -> Array:
    chosen = driver.empty(x, dy.shape, _geometry(x, window).index_dtype)
    _run(driver, "maximum", x, window, dy.size, driver.packed(x), None, chosen)
    dy = _alike(driver, dy, x)
    dx = driver.empty(x, x.shape, dtype_of(dy))
    _run(driver, "maximum_grad", dx, window, dx.size, dy, dx, chosen)
    return astype(dx, dtype_of(x))


def average(driver: Driver, x: Array, window: Window, count_include_pad: bool = True) -> Array:
    if window.large:  # one thread's running total would drift
        return pool_generic.avg_pool.generic(x, window, count_include_pad)
    y = driver.empty(x, window.result_shape(x.shape), dtype_of(x))
    _run(driver, "average", x, window, y.size, driver.packed(x), y, bool(count_include_pad))
    return y


def average_grad(
    driver: Driver, dy: Array, x: Array, window: Window, count_include_pad: bool = True
) -> Array:
    dy = _alike(driver, dy, x)
    dx = driver.empty(x, x.shape, dtype_of(dy))
    _run(driver, "average_grad", dx, window, dx.size, dy, dx, bool(count_include_pad))
    return astype(dx, dtype_of(x))
