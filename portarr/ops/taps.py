"""Reading windows one tap at a time, so that generic code holds no window-sized copy.

The standard has no scatter, so gradients gather too: each element reads the windows over it.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from portarr.dispatch.arrays import astype, constant, dtype_of, namespace
from portarr.dispatch.backend import Array, Host
from portarr.dispatch.dtypes import working_dtype
from portarr.ops.operands import reshaped
from portarr.ops.window import Axis


def matched(dy: Array, x: Array) -> Array:
    """`dy` in the dtype in which a gradient of `x` accumulates."""
    return astype(dy, working_dtype(dtype_of(x)))


def constant_along(values: Any, x: Array, position: int, dtype: str) -> Array:
    """Host values as an array beside `x` that broadcasts along its axis at `position`."""
    return constant(np.reshape(values, (-1,) + (1,) * (x.ndim - 1 - position)), x, dtype)


def keep(x: Array, position: int, kept: Host, fill: Any = 0) -> Array:
    """`x` where `kept` holds along one axis, and `fill` elsewhere."""
    if kept.all():
        return x
    return namespace(x).where(
        constant_along(kept, x, position, "bool"), x, constant(fill, x, dtype_of(x))
    )


def pick(x: Array, position: int, index: Host) -> Array:
    """The elements at `index` along one axis, and zero where `index` lies outside it."""
    clipped = np.clip(index, 0, x.shape[position] - 1)
    first, last = int(clipped[0]), int(clipped[-1])
    step = max(1, (last - first) // max(1, len(index) - 1))
    if np.array_equal(clipped, np.arange(first, last + 1, step)):
        picked = x[(*(slice(None),) * position, slice(first, last + 1, step), ...)]
    else:
        picked = namespace(x).take(x, constant(clipped, x, "int32"), axis=position)
    return keep(picked, position, clipped == index)


def readers(axis: Axis) -> Iterator[Host]:
    """Indices that, between them, give each input element every window that holds it, or -1."""
    i = np.arange(axis.length)
    if axis.uneven:  # the relation is symmetric
        first, held = axis._replace(length=axis.out, out=axis.length).extents()
        yield from (np.where(j < held, first + j, -1) for j in range(held.max()))
        return
    for j in range(-(-axis.span // axis.stride)):
        o = (i + axis.before) // axis.stride - j
        offset = i + axis.before - o * axis.stride
        holds = (offset < axis.span) & (offset % axis.dilation == 0) & (o >= 0) & (o < axis.out)
        if holds.any() or not j:
            yield np.where(holds, o, -1)


def runs_of_taps(axis: Axis) -> Iterator[Host]:
    """The numbers of a window's taps, in runs that are read together.

    A run has one tap, unless windows are long. All windows' runs then hold about twice the input.
    """
    length = 2 * axis.length // axis.out
    length = length if min(length, axis.size) > 16 else 1
    for start in range(0, axis.size, length):
        yield np.arange(start, min(start + length, axis.size))


def pick_runs(x: Array, position: int, index: Host) -> Array:
    """`pick`, for a run of indices for each window. The run is one more axis after `position`."""
    picked = pick(x, position, index.ravel())
    return reshaped(picked, (*x.shape[:position], *index.shape, *x.shape[position + 1 :]))
