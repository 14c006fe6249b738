"""The derivative of `x[key]`."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from portarr.dispatch.arrays import as_array, constant, dtype_of
from portarr.dispatch.backend import Array
from portarr.dispatch.registry import backend_of
from portarr.grad.graph import Patch
from portarr.grad.rules.elementwise import Pullbacks
from portarr.ops.lookup import embedding_grad


def positions(like: Array, shape: tuple[int, ...]) -> Array:
    """An array beside `like` whose elements are their own numbers."""
    backend = backend_of(like)
    numbers = backend.xp.arange(math.prod(shape), device=backend.device_argument(like))
    return backend.xp.reshape(numbers, shape)


def scatter(xp: Any, g: Array, picked: Array, shape: tuple[int, ...], axes: Any = None) -> Array:
    """Add up `g` at the `picked` positions among the first `axes` axes of `shape`."""
    axes = len(shape) if axes is None else axes
    count = math.prod(picked.shape)
    rows = xp.reshape(g, (count, math.prod(shape[axes:])))
    total = embedding_grad(rows, xp.reshape(picked, (count,)), math.prod(shape[:axes]))
    return xp.reshape(total, shape)


def _is_basic(part: Any) -> bool:
    integer = isinstance(part, int | np.integer) and not isinstance(part, bool)
    return integer or part is None or part is ... or isinstance(part, slice)


def getitem(xp: Any, y: Array, x: Array, key: Any) -> Pullbacks:
    shape = x.shape
    parts = key if isinstance(key, tuple) else (key,)
    if all(map(_is_basic, parts)):
        return (lambda g: _unslice(xp, g, _slices(parts, shape), shape),)
    # Whole rows are picked at once where the key leaves the last axes alone, as in `table[ids]`.
    axes, lead = len(shape), list(parts)
    if not any(part is ... for part in parts[:-1]):
        while lead[-1] is ... or (isinstance(lead[-1], slice) and lead[-1] == slice(None)):
            lead.pop()
        axes = sum(map(_axes_used, lead))
        key = tuple(lead)
    return (lambda g: scatter(xp, g, as_array(positions(g, shape[:axes])[key]), shape, axes),)


def _axes_used(part: Any) -> int:
    if _is_basic(part):
        return part is not None
    array = np.asarray(part) if isinstance(part, Sequence | bool | np.generic) else part
    return array.ndim if dtype_of(array) == "bool" else 1


def _slices(parts: tuple[Any, ...], shape: tuple[int, ...]) -> tuple[slice, ...]:
    """One slice for each axis, picking the same elements."""
    given = [part for part in parts if part is not None]
    at = given.index(...) if ... in given else len(given)
    given[at : at + 1] = [slice(None)] * (len(shape) - len(given) + (at < len(given)))
    return tuple(
        part if isinstance(part, slice) else slice(i := operator.index(part) % n, i + 1)
        for part, n in zip(given, shape, strict=True)
    )


def _unslice(xp: Any, g: Array, slices: tuple[slice, ...], shape: tuple[int, ...]) -> Any:
    picked = [range(n)[part] for n, part in zip(shape, slices, strict=True)]
    g = xp.reshape(g, tuple(map(len, picked)))
    backend = backend_of(g)
    if backend.mutable and shape:
        return Patch(slices, g)

    def zeros(axis: int, length: int) -> Array:
        return backend.full(g, (*g.shape[:axis], length, *g.shape[axis + 1 :]), dtype_of(g), 0)

    for axis, (n, own) in enumerate(zip(shape, picked, strict=True)):
        if own.step == 1 and 0 < len(own) < n:
            pieces = zeros(axis, own.start), g, zeros(axis, n - own.stop)
            g = xp.concat([piece for piece in pieces if piece.shape[axis]], axis=axis)
        elif own != range(n):
            source = np.full(n, len(own))
            source[np.array(own, dtype=int)] = np.arange(len(own))
            padded = xp.concat([g, zeros(axis, 1)], axis=axis)
            g = xp.take(padded, constant(source, g, "int32"), axis=axis)
    return g
