"""Pools and `conv`: NumPy's routes, run on each chunk and the borders that its windows cross."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

import portarr as pa
from portarr.ops.operands import widened
from portarr.plugin import Array, Host, Window, operation_of, route
from portarr_ext.dask.blocks import gather, scatter, sizes_of, solid
from portarr_ext.dask.tiles import Tiling
from portarr_ext.pools import GRADIENTS


def _with_options(operation: Callable[..., Host], options: tuple[Any, ...], *args: Any) -> Host:
    return operation(*args, *options)


def _register_pool(function: Callable[..., Any], gradient: Callable[..., Any]) -> None:
    forward, backward = operation_of(function), operation_of(gradient)

    @route(function, "dask", kind="kernel")
    def pool_in_chunks(x: Array, window: Window, *options: Any) -> Array:
        tiling = Tiling(x, window)
        work = functools.partial(_with_options, forward, options)
        arrays = [gather(x, tiling.reads)]
        return tiling.map(forward.name, work, arrays, sizes_of(tiling.writes), x.dtype)

    @route(gradient, "dask", kind="kernel")
    def pool_grad_in_chunks(dy: Array, x: Array, window: Window, *options: Any) -> Array:
        tiling, wide = Tiling(x, window), widened(x)
        work = functools.partial(_with_options, backward, options)
        arrays = [gather(dy, tiling.writes), gather(wide, tiling.reads)]
        parts = tiling.map(backward.name, work, arrays, sizes_of(tiling.reads), wide.dtype)
        return scatter(parts, tiling.reads, x).astype(x.dtype)


for _function, _gradient in GRADIENTS.items():
    _register_pool(_function, _gradient)
_register_pool(pa.lp_pool, pa.lp_pool_grad)  # Dask's own arithmetic fails on some empty chunks


def _not_global(x: Array, window: Window) -> str | None:
    if set(window.out) == {1} and x.size and any(x.numblocks[at] > 1 for at, _ in window.placed()):
        return None
    return "it is for one window over several chunks"


def _space(window: Window) -> tuple[int, ...]:
    return tuple(position for position, _ in window.placed())


@route(pa.adaptive_max_pool, "dask", declines=_not_global)
def global_max(x: Array, window: Window) -> Array:
    return widened(solid(x)).max(axis=_space(window), keepdims=True).astype(x.dtype)


@route(pa.adaptive_avg_pool, "dask", declines=_not_global)
def global_mean(x: Array, window: Window) -> Array:
    return solid(x).mean(axis=_space(window), dtype=np.float64, keepdims=True).astype(x.dtype)


@route(pa.conv, "dask", kind="kernel")
def conv_in_chunks(x: Array, w: Array, bias: Array | None, window: Window, groups: int) -> Array:
    tiling = Tiling(x, window, w.shape[0])
    arrays = [gather(x, tiling.reads), w.rechunk(-1), None if bias is None else bias.rechunk(-1)]
    work = functools.partial(_with_options, operation_of(pa.conv), (groups,))
    return tiling.map("conv", work, arrays, sizes_of(tiling.writes), x.dtype)


def _conv_dx(groups: int, dy: Host, x: Host, w: Host, window: Window) -> Host:
    return operation_of(pa.conv_grad)(dy, x, w, window, groups, (True, False))[0]


def _conv_dw(groups: int, dy: Host, x: Host, w: Host, window: Window) -> Host:
    dw = operation_of(pa.conv_grad)(dy, x, w, window, groups, (False, True))[1]
    return np.expand_dims(dw, tuple(range(x.ndim)))


@route(pa.conv_grad, "dask", kind="kernel")
def conv_grad_in_chunks(
    dy: Array, x: Array, w: Array, window: Window, groups: int, needs: tuple[bool, bool]
) -> tuple[Array, Array]:
    """Both gradients, whatever `needs` says: the one that is not used is never computed."""
    tiling = Tiling(x, window, w.shape[0])
    wide, filters = widened(x), widened(w).rechunk(-1)
    arrays = [gather(widened(dy), tiling.writes), gather(wide, tiling.reads), filters]
    work = functools.partial(_conv_dx, groups)
    parts = tiling.map("conv_dx", work, arrays, sizes_of(tiling.reads), wide.dtype)
    dx = scatter(parts, tiling.reads, x)

    one_each = tuple((1,) * len(ranges) for ranges in tiling.reads)
    work = functools.partial(_conv_dw, groups)
    parts = tiling.map("conv_dw", work, arrays, one_each + filters.chunks, filters.dtype)
    dw = parts.sum(axis=tuple(range(x.ndim))).rechunk(w.chunks)
    return dx.astype(x.dtype), dw.astype(w.dtype)
