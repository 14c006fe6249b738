"""The array API standard on MLX: `mlx.core`, with its gaps filled."""

import builtins
import math
from collections import namedtuple
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np

from portarr.plugin import Array
from portarr_ext.mlx import core as mx

bool = mx.bool_


def __getattr__(name: str) -> Any:
    if name.startswith("__") and not name.startswith("__array_"):
        raise AttributeError(name)
    return globals().setdefault(name, getattr(mx, name))


def _taking_device(create: Callable[..., Array]) -> Callable[..., Array]:
    # MLX's arrays have no device: its CPU and GPU share one memory.
    return lambda *args, device=None, **kwargs: create(*args, **kwargs)


arange, eye, from_dlpack = map(_taking_device, (mx.arange, mx.eye, mx.from_dlpack))
empty, ones, zeros = map(_taking_device, (mx.empty, mx.ones, mx.zeros))
empty_like, ones_like = map(_taking_device, (mx.empty_like, mx.ones_like))
zeros_like, linspace = map(_taking_device, (mx.zeros_like, mx.linspace))


def asarray(obj: Any, /, *, dtype: Any = None, device: Any = None, copy: Any = None) -> Array:
    if isinstance(obj, mx.array):
        return astype(obj, obj.dtype if dtype is None else dtype, copy=builtins.bool(copy))
    return mx.asarray(obj, dtype, copy=copy)


def astype(x: Array, dtype: Any, /, *, copy: Any = True, device: Any = None) -> Array:
    return x if x.dtype == dtype and not copy else mx.array(x).astype(dtype)


def full(shape: Any, fill_value: Any, *, dtype: Any = None, device: Any = None) -> Array:
    value = (
        np.array(fill_value, np.uint64) if dtype is not None and dtype == mx.uint64 else fill_value
    )  # past int64
    return mx.full(shape, mx.array(value, dtype))


def full_like(x: Array, /, fill_value: Any, *, dtype: Any = None, device: Any = None) -> Array:
    return full(x.shape, fill_value, dtype=x.dtype if dtype is None else dtype)


def reshape(x: Array, /, shape: Any, *, copy: Any = None) -> Array:
    return mx.reshape(x, shape)


def clip(x: Array, /, min: Any = None, max: Any = None) -> Array:
    return x if min is None and max is None else mx.clip(x, min, max).astype(x.dtype)


def _reducing(reduce: Callable[..., Array]) -> Callable[..., Array]:
    def reduction(
        x: Array, /, *, axis: Any = None, dtype: Any = None, keepdims: Any = False
    ) -> Any:
        result = reduce(x if dtype is None else x.astype(dtype), axis, keepdims)
        return result if dtype is None else result.astype(dtype)

    return reduction


sum, prod = _reducing(mx.sum), _reducing(mx.prod)


def _accumulating(scan: Callable[..., Array], initial: int) -> Callable[..., Array]:
    def cumulative(
        x: Array, /, *, axis: Any = None, dtype: Any = None, include_initial: Any = False
    ) -> Array:
        axis = axis or 0
        result = scan(x if dtype is None else x.astype(dtype), axis)
        if not include_initial:
            return result
        widths = [(int(i == axis % x.ndim), 0) for i in range(x.ndim)]
        return mx.pad(result, widths, constant_values=initial)

    return cumulative


cumulative_sum, cumulative_prod = _accumulating(mx.cumsum, 0), _accumulating(mx.cumprod, 1)


def diff(
    x: Array, /, *, axis: int = -1, n: int = 1, prepend: Any = None, append: Any = None
) -> Any:
    return mx.diff(mx.concat([p for p in (prepend, x, append) if p is not None], axis), n, axis)


def argsort(x: Array, /, *, axis: int = -1, descending: Any = False, stable: Any = True) -> Array:
    if not descending:
        return mx.argsort(x, axis).astype(mx.int32)
    return x.shape[axis] - 1 - mx.flip(argsort(mx.flip(x, axis), axis=axis), axis)


def sort(x: Array, /, *, axis: int = -1, descending: Any = False, stable: Any = True) -> Array:
    return mx.flip(mx.sort(x, axis), axis) if descending else mx.sort(x, axis)


def searchsorted(x1: Array, x2: Array, /, *, side: str = "left", sorter: Any = None) -> Array:
    return mx.searchsorted(x1 if sorter is None else x1[sorter], x2, side)


def sign(x: Array, /) -> Array:
    return mx.where(mx.isnan(x), x, mx.sign(x))  # MLX's sign of NaN is 0


def signbit(x: Array, /) -> Array:
    return mx.stop_gradient(x).view(getattr(mx, f"int{8 * x.itemsize}")) < 0


def _pair(x1: Any, x2: Any) -> tuple[Array, Array]:
    dtype = mx.result_type(*(x for x in (x1, x2) if isinstance(x, mx.array)))
    return asarray(x1, dtype=dtype), asarray(x2, dtype=dtype)


def copysign(x1: Any, x2: Any, /) -> Array:
    x1, x2 = _pair(x1, x2)
    return mx.where(signbit(x1) == signbit(x2), x1, -x1)


def hypot(x1: Any, x2: Any, /) -> Array:
    a, b = map(mx.abs, _pair(x1, x2))
    large, small = mx.maximum(a, b), mx.minimum(a, b)
    ratio = small / mx.where(large == 0, 1, large)  # squaring the sides could overflow
    return mx.where(mx.isinf(a) | mx.isinf(b), math.inf, large * mx.sqrt(1 + ratio * ratio))


def nextafter(x1: Any, x2: Any, /) -> Array:
    x1, x2 = _pair(x1, x2)
    start = mx.where(x1 == 0, copysign(x1, x2), x1)
    bits = start.view(getattr(mx, f"int{8 * x1.itemsize}"))
    stepped = mx.where((x2 > x1) != signbit(start), bits + 1, bits - 1).view(x1.dtype)
    return mx.where(mx.isnan(x1) | mx.isnan(x2), math.nan, mx.where(x1 == x2, x2, stepped))


def isin(x1: Any, x2: Any, /, *, invert: Any = False) -> Array:
    found = mx.any(mx.asarray(x1)[..., None] == mx.asarray(x2).reshape(-1), axis=-1)
    return ~found if invert else found


def matmul(x1: Array, x2: Array, /) -> Array:
    if mx.issubdtype(mx.result_type(x1, x2), mx.inexact):
        return mx.matmul(x1, x2)
    # MLX multiplies only floating matrices, and float32 is exact only to 2**24.
    a, b = x1[None] if x1.ndim == 1 else x1, x2[:, None] if x2.ndim == 1 else x2
    if a.shape[-1] != b.shape[-2]:
        raise ValueError(f"matmul cannot multiply shapes {x1.shape} and {x2.shape}")
    shape = (*mx.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
    total = mx.zeros(shape, mx.result_type(a, b))
    step = builtins.max(1, 2**22 // builtins.max(1, total.size))  # bounds each temporary
    for k in range(0, a.shape[-1], step):
        terms = a[..., k : k + step, None] * b[..., None, k : k + step, :]
        total = total + mx.sum(terms, axis=-2).astype(total.dtype)
    return mx.squeeze(total, [axis for axis, x in ((-2, x1), (-1, x2)) if x.ndim == 1])


# The size of these results depends on the values, which MLX's graphs cannot express, so the
# positions are found by NumPy, which reads MLX's memory where it is.

UniqueAll = namedtuple("UniqueAll", "values indices inverse_indices counts")
UniqueCounts = namedtuple("UniqueCounts", "values counts")
UniqueInverse = namedtuple("UniqueInverse", "values inverse_indices")


def nonzero(x: Array, /) -> tuple[Array, ...]:
    return tuple(mx.array(index) for index in np.nonzero(np.asarray(x != 0)))


def repeat(x: Array, repeats: Any, /, *, axis: Any = None) -> Array:
    if not isinstance(repeats, mx.array):
        return mx.repeat(x, repeats, axis)
    positions = np.arange(x.size if axis is None else x.shape[axis]).repeat(np.asarray(repeats))
    return mx.take(x, mx.array(positions), axis)


def unique_all(x: Array, /) -> UniqueAll:
    host = np.asarray(x.astype(mx.float32) if x.dtype == mx.bfloat16 else x)
    indices, inverse, counts = map(mx.array, np.unique_all(host)[1:])
    return UniqueAll(x.reshape(-1)[indices], indices, inverse, counts)


def unique_counts(x: Array, /) -> UniqueCounts:
    found = unique_all(x)
    return UniqueCounts(found.values, found.counts)


def unique_inverse(x: Array, /) -> UniqueInverse:
    found = unique_all(x)
    return UniqueInverse(found.values, found.inverse_indices)


def unique_values(x: Array, /) -> Array:
    return unique_all(x).values


def _vector_norm(x: Array, /, *, axis: Any = None, keepdims: Any = False, ord: Any = 2) -> Array:
    size = mx.abs(x)
    if math.isinf(ord):
        return (mx.max if ord > 0 else mx.min)(size, axis, keepdims)
    if ord == 0:
        return mx.sum(size != 0, axis, keepdims).astype(size.dtype)
    return mx.sum(size**ord, axis, keepdims) ** (1 / ord)


linalg = SimpleNamespace(
    **{name: value for name, value in vars(mx.linalg).items() if not name.startswith("_")},
    **{name: getattr(mx, name) for name in ("matrix_transpose", "outer", "tensordot", "vecdot")},
    matmul=matmul,
    vector_norm=_vector_norm,
    matrix_norm=lambda x, /, *, keepdims=False, ord="fro": mx.linalg.norm(
        x, ord, [-2, -1], keepdims
    ),
    diagonal=lambda x, /, *, offset=0: mx.diagonal(x, offset, -2, -1),
    trace=lambda x, /, *, offset=0, dtype=None: mx.trace(x, offset, -2, -1, dtype),
    svdvals=lambda x, /: mx.linalg.svd(x, compute_uv=False),
)
