"""Functions that the tape follows by writing them with others. `xp` is the tape's namespace."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from portarr.dispatch.backend import Array
from portarr.errors import ArgumentError, GradientError
from portarr.grad.rules.reductions import along, axes_of
from portarr.ops.products import matmul


def _asarray(
    xp: Any, x: Any, dtype: Any = None, *, device: Any = None, copy: bool | None = None
) -> Array:
    if isinstance(x, list | tuple):
        x = xp.stack([xp.asarray(item, dtype=dtype, device=device) for item in x])
    if device is not None and device != x.device:
        raise GradientError("asarray cannot move an array on the tape; use portarr.to_device")
    return x if dtype is None else xp.astype(x, dtype, copy=False)


def _unstack(xp: Any, x: Array, *, axis: int = 0) -> tuple[Array, ...]:
    return tuple(xp.moveaxis(x, axis, 0))


def _broadcast_arrays(xp: Any, *arrays: Array) -> tuple[Array, ...]:
    shape = np.broadcast_shapes(*(x.shape for x in arrays))
    return tuple(xp.broadcast_to(x, shape) for x in arrays)


def _meshgrid(xp: Any, *arrays: Array, indexing: str = "xy") -> tuple[Array, ...]:
    if indexing not in ("xy", "ij"):
        raise ArgumentError(f"indexing must be 'xy' or 'ij', not {indexing!r}")
    axes = list(range(len(arrays)))
    if indexing == "xy":
        axes[:2] = axes[:2][::-1]
    lines = [
        xp.reshape(x, tuple(-1 if i == axis else 1 for i in range(len(axes))))
        for x, axis in zip(arrays, axes, strict=True)
    ]
    return _broadcast_arrays(xp, *lines)


def _diff(
    xp: Any, x: Array, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None
) -> Array:
    x = xp.concat([part for part in (prepend, x, append) if part is not None], axis=axis)
    for _ in range(min(n, x.shape[axis])):
        length = x.shape[axis] - 1
        later = along(axis % x.ndim, 1, None) if length else along(axis % x.ndim, 0, 0)
        x = x[later] - x[along(axis % x.ndim, 0, length)]
    return x


def _tensordot(xp: Any, a: Array, b: Array, axes: Any = 2) -> Array:
    pair: Any = axes if np.iterable(axes) else (range(-axes, 0), range(axes))
    of_a, of_b = axes_of(pair[0], a.ndim), axes_of(pair[1], b.ndim)
    summed = [a.shape[i] for i in of_a]
    if summed != [b.shape[i] for i in of_b]:
        raise ArgumentError(f"tensordot cannot contract {a.shape} and {b.shape} over {axes}")
    rest_a = [i for i in range(a.ndim) if i not in of_a]
    rest_b = [i for i in range(b.ndim) if i not in of_b]
    rows, columns = [a.shape[i] for i in rest_a], [b.shape[i] for i in rest_b]
    left = xp.reshape(xp.permute_dims(a, (*rest_a, *of_a)), (math.prod(rows), math.prod(summed)))
    right = xp.permute_dims(b, (*of_b, *rest_b))
    product = matmul(left, xp.reshape(right, (math.prod(summed), math.prod(columns))))
    return xp.reshape(product, (*rows, *columns))


def _vecdot(xp: Any, a: Array, b: Array, *, axis: int = -1) -> Array:
    a, b = xp.moveaxis(a, axis, -1), xp.moveaxis(b, axis, -1)
    return matmul(a[..., None, :], b[..., None])[..., 0, 0]


def _outer(xp: Any, a: Array, b: Array) -> Array:
    return xp.reshape(a, (-1, 1)) * xp.reshape(b, (1, -1))


def _cross(xp: Any, a: Array, b: Array, *, axis: int = -1) -> Array:
    (a0, a1, a2), (b0, b1, b2) = xp.unstack(a, axis=axis), xp.unstack(b, axis=axis)
    return xp.stack([a1 * b2 - a2 * b1, a2 * b0 - a0 * b2, a0 * b1 - a1 * b0], axis=axis)


def _trace(xp: Any, x: Array, *, offset: int = 0, dtype: Any = None) -> Array:
    return xp.sum(xp.linalg.diagonal(x, offset=offset), axis=-1, dtype=dtype)


def _matrix_norm(xp: Any, x: Array, *, keepdims: bool = False, ord: Any = "fro") -> Array:
    if ord != "fro":
        raise GradientError(f"linalg.matrix_norm has no gradient rule on the tape for ord={ord!r}")
    return xp.linalg.vector_norm(x, axis=(-2, -1), keepdims=keepdims)


COMPOSITES: dict[str, Callable[..., Any]] = {
    "asarray": _asarray,
    "unstack": _unstack,
    "broadcast_arrays": _broadcast_arrays,
    "meshgrid": _meshgrid,
    "diff": _diff,
    "matmul": lambda xp, a, b: matmul(a, b),
    "tensordot": _tensordot,
    "vecdot": _vecdot,
    "linalg.outer": _outer,
    "linalg.cross": _cross,
    "linalg.trace": _trace,
    "linalg.matrix_norm": _matrix_norm,
}
