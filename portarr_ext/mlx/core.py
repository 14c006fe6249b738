"""`mlx.core`, with what older releases lack or get wrong put right."""

import builtins
from types import SimpleNamespace
from typing import Any

import mlx.core as mx
import numpy as np

from portarr.plugin import DTYPES, Array, host_dtype
from portarr_ext.floors import older

OLD = older(mx, "0.32")


def __getattr__(name: str) -> Any:
    if name.startswith("__") and not name.startswith("__array_"):
        raise AttributeError(name)
    found = _FILLS[name] if name in _FILLS and not hasattr(mx, name) else getattr(mx, name)
    return globals().setdefault(name, found)


def safely_laid_out(x: Array) -> Array:
    """Before 0.32, MLX gathers wrongly from a transposed array, and compiles a reversed one so."""
    return mx.contiguous(x) if OLD else x


def take(a: Array, /, indices: Any, axis: int | None = None, **options: Any) -> Array:
    if a.size or axis is None or not a.shape[axis]:
        return mx.take(safely_laid_out(a), indices, axis, **options)
    axis %= a.ndim  # older releases take nothing from an empty array
    return a.reshape(*a.shape[:axis], *np.shape(indices), *a.shape[axis + 1 :])


def _where(condition: Any, x: Any, y: Any, /, **options: Any) -> Array:
    """Before 0.32, a kernel with NaN as a constant does not build, so a number is computed."""

    def computed(own: Any, other: Any) -> Any:
        if type(own) is float and own != own and isinstance(other, mx.array):
            own = mx.array(own, other.dtype if mx.issubdtype(other.dtype, mx.inexact) else None)
        return mx.full((), own) if isinstance(own, mx.array) and not own.ndim else own

    return mx.where(condition, computed(x, y), computed(y, x), **options)


def _finding_nan(find: Any) -> Any:
    def found(a: Array, /, *args: Any, **options: Any) -> Array:
        """Before 0.32, `argmax` and `argmin` pass over NaN."""
        nans = mx.isnan(a)
        first = mx.argmax(nans, *args, **options)
        return mx.where(mx.any(nans, *args, **options), first, find(a, *args, **options))

    return found


if OLD:
    where, argmax, argmin = _where, _finding_nan(mx.argmax), _finding_nan(mx.argmin)
else:
    where = mx.where


def matmul(a: Array, b: Array, /, **options: Any) -> Array:
    y = mx.matmul(a, b, **options)
    return y if y.size else mx.zeros_like(y)  # older releases may crash as they compute nothing


def floor_divide(a: Any, b: Any, /, **options: Any) -> Array:
    y = mx.floor_divide(a, b, **options)
    if mx.issubdtype(y.dtype, mx.floating):
        # MLX rounds the quotient before it floors it, so its 1 // 0.1 is 10 beside 1 % 0.1 > 0.
        whole = mx.round((a - mx.remainder(a, b)) / b)
        beyond = mx.isinf(b) & mx.isfinite(a) & (a != 0) & ((a < 0) != (b < 0))
        y = where(mx.isinf(a) & (b != 0), mx.nan, mx.where(beyond, -1, y))  # as in Python
        return mx.where(whole < y, whole, y)
    if not (OLD and mx.issubdtype(y.dtype, mx.signedinteger)):
        return y
    return y - (a - y * b != mx.remainder(a, b))  # older releases round towards zero


def _asarray(a: Any, dtype: Any = None, *, copy: bool | None = None) -> Array:
    if copy is False and not isinstance(a, mx.array):
        raise ValueError("this MLX cannot make an array without a copy; leave out copy=False")
    return mx.array(a, dtype)


def _from_dlpack(x: Any, /, *, copy: bool | None = None) -> Array:
    return _asarray(x if isinstance(x, mx.array) else np.from_dlpack(x), copy=copy)


def _result_type(*values: Any) -> Any:
    return mx.concatenate([mx.zeros(0, getattr(x, "dtype", x)) for x in values]).dtype


def _isdtype(dtype: Any, kind: Any) -> bool:
    if isinstance(kind, tuple):
        return builtins.any(_isdtype(dtype, one) for one in kind)  # `any` may be MLX's by now
    if isinstance(kind, str):
        name = "float16" if dtype == mx.bfloat16 else str(dtype).rpartition(".")[2]
        return np.isdtype(host_dtype(name), kind)
    return bool(dtype == kind)


def _flip(a: Array, /, axis: Any = None) -> Array:
    axes = np.lib.array_utils.normalize_axis_tuple(range(a.ndim) if axis is None else axis, a.ndim)
    return a[tuple(slice(None, None, -1 if i in axes else 1) for i in range(a.ndim))]


def _dtypes(*, device: Any = None, kind: Any = None) -> dict[str, Any]:
    names = sorted(DTYPES - {"bfloat16", "float16", "complex128"})
    dtypes = {name: getattr(mx, "bool_" if name == "bool" else name) for name in names}
    return {name: dtype for name, dtype in dtypes.items() if kind is None or _isdtype(dtype, kind)}


_INFO = SimpleNamespace(
    capabilities=lambda: {
        "boolean indexing": False,
        "data-dependent shapes": False,
        "max dimensions": 10,
    },
    default_device=mx.default_device,
    default_dtypes=lambda *, device=None: {
        "real floating": mx.float32,
        "complex floating": mx.complex64,
        "integral": mx.int32,
        "indexing": mx.int32,
    },
    devices=lambda: (mx.default_device(),),
    dtypes=_dtypes,
)

# Only what primitives need. `portarr.namespace` makes the other functions out of those.
_FILLS: dict[str, Any] = {
    "__array_api_version__": "2024.12",
    "__array_namespace_info__": lambda: _INFO,
    **{f"a{name[3:]}": getattr(mx, name) for name in dir(mx) if name.startswith("arc")},
    "asarray": _asarray,
    "bitwise_left_shift": mx.left_shift,
    "bitwise_right_shift": mx.right_shift,
    "can_cast": lambda from_, to: _result_type(from_, to) == to,
    "flip": _flip,
    "from_dlpack": _from_dlpack,
    "isdtype": _isdtype,
    "logical_xor": lambda a, b: mx.logical_not(a) != mx.logical_not(b),
    "pow": mx.power,
    "result_type": _result_type,
    "trunc": lambda a: mx.where(a < 0, mx.ceil(a), mx.floor(a)),
}
