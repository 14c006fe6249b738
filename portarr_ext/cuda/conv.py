"""Convolution as a kernel that lays windows out in columns, and a product through cuBLAS."""

import math
from collections.abc import Iterator

from portarr.plugin import FLOATING, Array, Window, astype, dtype_of, wide_dtype
from portarr_ext.cuda.driver import Driver
from portarr_ext.cuda.geometry import Geometry
from portarr_ext.cuda.products import INT_LIMIT, gemm

COLUMNS = 2**26
"""How many elements of columns to hold at a time, unless one example needs more."""


def declines(x: Array, w: Array, bias: Array, window: Window, *_: object) -> str | None:
    """Why cuBLAS cannot take this convolution, if it cannot."""
    if dtype_of(x) not in FLOATING:
        return "cuBLAS has no integer product"
    if max(w.size, math.prod(window.out)) >= INT_LIMIT:
        return "cuBLAS takes 32-bit sizes"
    return None if x.size and w.size else "an operand is empty"


def _first(x: Array, window: Window) -> Array:
    """A view of `x` with its channels first."""
    return x.transpose(0, x.ndim - 1, *range(1, x.ndim - 1)) if window.channels_last else x


def _parts(x: Array, w: Array, window: Window) -> Iterator[slice]:
    depth = max(x.shape[1] * math.prod(window.size), len(w))
    step = max(1, COLUMNS // (depth * math.prod(window.out)))
    return (slice(start, start + step) for start in range(0, len(x), step))


def _geometry(x: Array, window: Window) -> Geometry:
    """The geometry of the columns of `x`, which have the most planes and so set the index type."""
    return Geometry(window, len(x) * x.shape[1] * math.prod(window.size), 1)


def _unfold(driver: Driver, x: Array, window: Window, groups: int) -> Array:
    shape = (groups, x.shape[1] // groups * math.prod(window.size), len(x) * math.prod(window.out))
    columns = driver.empty(x, shape, dtype_of(x))
    _geometry(x, window).launch(
        driver, "columns", "unfold", x, columns.size, x, columns, *x.shape[:2]
    )
    return columns


def conv(driver: Driver, x: Array, w: Array, bias: Array, window: Window, groups: int) -> Array:
    dtype = dtype_of(x)
    y = driver.empty(x, window.result_shape(x.shape, len(w)), dtype)
    x, filters = _first(x, window), driver.packed(w).reshape(groups, len(w) // groups, -1)
    for part in _parts(x, w, window):
        columns = _unfold(driver, driver.packed(x[part]), window, groups)
        sums = driver.empty(x, (*filters.shape[:2], columns.shape[2]), wide_dtype(dtype))
        gemm(driver, filters, columns, sums)
        if bias is not None:
            sums += astype(bias, wide_dtype(dtype)).reshape(groups, -1, 1)
        _first(y, window)[part] = sums.reshape(len(w), -1, *window.out).swapaxes(0, 1)
    return y


def conv_grad(
    driver: Driver,
    dy: Array,
    x: Array,
    w: Array,
    window: Window,
    groups: int,
    needs: tuple[bool, bool],
) -> tuple[Array, Array]:
    dtype = dtype_of(x)
    filters = driver.packed(w).reshape(groups, len(w) // groups, -1)
    dx = driver.empty(x, x.shape, dtype) if needs[0] else None
    dw = driver.empty(x, filters.shape, wide_dtype(dtype)) if needs[1] else None
    x, dy = _first(x, window), _first(dy, window)
    for part in _parts(x, w, window):
        rows = driver.packed(dy[part].swapaxes(0, 1)).reshape(*filters.shape[:2], -1)
        if dx is not None:
            spread = driver.empty(x, (groups, filters.shape[2], rows.shape[2]), wide_dtype(dtype))
            gemm(driver, filters.swapaxes(1, 2), rows, spread)
            sums = driver.empty(x, x[part].shape, wide_dtype(dtype))
            _geometry(sums, window).launch(
                driver, "columns", "fold", sums, sums.size, spread, sums, *sums.shape[:2]
            )
            _first(dx, window)[part] = sums
        if dw is not None:
            columns = _unfold(driver, driver.packed(x[part]), window, groups)
            gemm(driver, rows, columns.swapaxes(1, 2), dw, beta=int(part.start > 0))
    return dx, None if dw is None else astype(dw.reshape(w.shape), dtype)
