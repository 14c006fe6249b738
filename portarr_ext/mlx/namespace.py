"""The array API standard on MLX: `mlx.core`, with its gaps filled."""

import builtins
import functools
import math
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import mlx.core as mx
import numpy as np

from portarr.dispatch.namespace import amended
from portarr.errors import PrecisionWarning, warn
from portarr.plugin import Array
from portarr_ext.mlx.linalg import linalg  # noqa: F401
from portarr_ext.standard import FACTORISATIONS, integer_matmul, taking_numpy_scalars

__array_api_version__ = "2024.12"
bool = mx.bool_


def __getattr__(name: str) -> Any:
    if name.startswith("__") and not name.startswith("__array_"):
        raise AttributeError(name)
    return globals().setdefault(name, getattr(mx, name))


def _ignoring_device(create: Callable[..., Array]) -> Callable[..., Array]:
    """`create` with the standard's `device=`. MLX's CPU and GPU share one memory."""

    @taking_numpy_scalars
    @functools.wraps(create)
    def created(*args: Any, device: object = None, **options: Any) -> Array:
        return create(*args, **options)

    return created


zeros, ones, linspace, from_dlpack = map(
    _ignoring_device, (mx.zeros, mx.ones, mx.linspace, mx.from_dlpack)
)
zeros_like, ones_like = map(_ignoring_device, (mx.zeros_like, mx.ones_like))
empty, empty_like = zeros, zeros_like
broadcast_shapes = np.broadcast_shapes


@_ignoring_device
def arange(start: float, /, stop: Any = None, step: float = 1, *args: Any, **options: Any) -> Array:
    bounds = *((0, start) if stop is None else (start, stop)), step
    y = mx.arange(*bounds, *args, **options)
    if not mx.issubdtype(y.dtype, mx.floating):
        return y
    # MLX adds each step to the last value, and so drifts.
    return mx.array(bounds[0] + np.arange(y.size) * float(step), y.dtype)


@_ignoring_device
def eye(n_rows: int, n_cols: Any = None, /, k: int = 0, dtype: Any = None, **options: Any) -> Array:
    shape, dtype = (n_rows, n_rows if n_cols is None else n_cols), dtype or mx.float32
    return (mx.arange(shape[1]) - mx.arange(shape[0])[:, None] == k).astype(dtype, **options)


@taking_numpy_scalars
def asarray(obj: Any, /, *, dtype: Any = None, device: Any = None, copy: Any = None) -> Array:
    if isinstance(obj, mx.array):
        return astype(obj, obj.dtype if dtype is None else dtype, copy=builtins.bool(copy))
    return mx.asarray(obj, dtype, copy=copy)


def astype(x: Array, dtype: Any, /, *, copy: Any = True, device: Any = None) -> Array:
    if x.dtype == dtype and not copy:
        return x
    y = mx.array(x).astype(dtype)
    # MLX would pass a gradient back through integers, and round it on the way.
    rounds = mx.issubdtype(x.dtype, mx.inexact) and not mx.issubdtype(dtype, mx.inexact)
    return mx.stop_gradient(y) if rounds else y


@taking_numpy_scalars
def full(shape: Any, fill_value: Any, *, dtype: Any = None, device: Any = None) -> Array:
    if dtype is not None and dtype == mx.uint64:  # MLX takes no Python integer past int64
        fill_value = np.array(fill_value, np.uint64)
    return mx.full(shape, mx.array(fill_value, dtype))


def full_like(x: Array, /, fill_value: Any, *, dtype: Any = None, device: Any = None) -> Array:
    return full(x.shape, fill_value, dtype=x.dtype if dtype is None else dtype)


def reshape(x: Array, /, shape: Any, *, copy: Any = None) -> Array:
    return mx.reshape(x, shape)


def _reducing(reduce: Callable[..., Array]) -> Callable[..., Array]:
    def reduction(
        x: Array, /, *, axis: Any = None, dtype: Any = None, keepdims: Any = False
    ) -> Any:
        if dtype is None and x.itemsize < 4 and not mx.issubdtype(x.dtype, mx.inexact):
            dtype = mx.uint32 if mx.issubdtype(x.dtype, mx.unsignedinteger) else mx.int32
        result = reduce(x if dtype is None else x.astype(dtype), axis, keepdims)
        return result if dtype is None else result.astype(dtype)

    return reduction


sum, prod = _reducing(mx.sum), _reducing(mx.prod)


def mean(x: Array, /, *args: Any, **options: Any) -> Array:
    """`mean`, with integers in float32, as MLX's sum in their own dtype would overflow."""
    integer = isinstance(x, mx.array) and mx.issubdtype(x.dtype, mx.integer)
    return mx.mean(x.astype(mx.float32) if integer else x, *args, **options)


def cumulative_sum(x: Array, /, *, axis: int, dtype: Any) -> Array:
    return mx.cumsum(x.astype(dtype), axis).astype(dtype)


def cumulative_prod(x: Array, /, *, axis: int, dtype: Any) -> Array:
    return mx.cumprod(x.astype(dtype), axis).astype(dtype)


def argsort(x: Array, /, axis: Any = -1, *, stable: Any = True) -> Array:
    return mx.argsort(x, axis).astype(mx.int32)


def take(x: Array, indices: Any, /, axis: Any = None, **options: Any) -> Array:
    """`take`, in which a wrong index gives NaN or the largest integer, and reads no memory."""
    length = x.size if axis is None else x.shape[axis]
    if not isinstance(indices, mx.array) or not length:
        return mx.take(x, indices, axis, **options)
    lowest = 0 if mx.issubdtype(indices.dtype, mx.unsignedinteger) else -length
    safe = mx.stop_gradient(mx.clip(indices, lowest, length - 1))
    after = 0 if axis is None else x.ndim - 1 - axis % x.ndim
    valid = (safe == indices).reshape(*indices.shape, *(1,) * after)
    integer = mx.issubdtype(x.dtype, mx.integer)
    wrong = full((), mx.iinfo(x.dtype).max if integer else math.nan, dtype=x.dtype)
    return mx.where(valid, mx.take(x, safe, axis, **options), wrong)


being_compiled = ContextVar("portarr_mlx_compile", default=False)
"""Whether portarr is handing these functions to `mx.compile`."""


def _wrapping(function: Callable[..., Array]) -> Callable[..., Array]:
    """Integer arithmetic that wraps under `mx.compile` too, whose C++ assumes no overflow."""

    @functools.wraps(function)
    def wrapping(*args: Any, **options: Any) -> Array:
        if not being_compiled.get():
            return function(*args, **options)
        dtype = mx.result_type(*(x for x in args if isinstance(x, mx.array)))
        if not mx.issubdtype(dtype, mx.integer):
            return function(*args, **options)
        unsigned = mx.uint64 if dtype.size == 8 else mx.uint32  # a narrower one is promoted to int
        return function(*(mx.array(x).astype(unsigned) for x in args), **options).astype(dtype)

    return wrapping


add, subtract, multiply, negative = map(_wrapping, (mx.add, mx.subtract, mx.multiply, mx.negative))


def abs(x: Array, /, **options: Any) -> Array:
    if being_compiled.get() and mx.issubdtype(x.dtype, mx.signedinteger):
        return mx.where(x < 0, negative(x), x)
    return mx.abs(x, **options)


def compiled(f: Callable[..., Any]) -> Callable[..., Any]:
    """`mx.compile(f)`, for a function that uses this namespace."""

    def traced(*args: Any) -> Any:
        token = being_compiled.set(True)
        try:
            return f(*args)
        finally:
            being_compiled.reset(token)

    return mx.compile(traced)


def sign(x: Array, /) -> Array:
    return mx.where(mx.isnan(x), x, mx.sign(x) + 0)  # MLX's sign of NaN is 0


def _signbit(x: Array) -> Array:
    return mx.stop_gradient(x).view(getattr(mx, f"int{8 * x.itemsize}")) < 0


def _pair(x1: Any, x2: Any) -> tuple[Array, Array]:
    dtype = mx.result_type(*(x for x in (x1, x2) if isinstance(x, mx.array)))
    return asarray(x1, dtype=dtype), asarray(x2, dtype=dtype)


def not_equal(x1: Any, x2: Any, /, **options: Any) -> Array:
    # Under `mx.vmap`, MLX's own misplaces the mapped axis unless `x1` has it.
    return mx.logical_not(mx.equal(x1, x2, **options), **options)


def logical_xor(x1: Any, x2: Any, /, **options: Any) -> Array:
    return not_equal(mx.logical_not(x1), mx.logical_not(x2), **options)


def _mapped_alike(function: Callable[..., Array]) -> Callable[..., Array]:
    """A bitwise function that is right under `mx.vmap`, where MLX's own fail to broadcast an
    operand that is not mapped. Each operand is made to depend on both, so both are mapped.
    """

    @functools.wraps(function)
    def bitwise(x1: Any, x2: Any, /, **options: Any) -> Array:
        if isinstance(x2, mx.array):
            x1, x2 = _pair(x1, x2)
            x1, x2 = mx.where(True, x1, x2), mx.where(True, x2, x1)
        return function(x1, x2, **options)

    return bitwise


bitwise_and, bitwise_or, bitwise_xor, bitwise_left_shift, bitwise_right_shift = map(
    _mapped_alike, (mx.bitwise_and, mx.bitwise_or, mx.bitwise_xor, mx.left_shift, mx.right_shift)
)


def copysign(x1: Any, x2: Any, /) -> Array:
    x1, x2 = _pair(x1, x2)
    return mx.where(_signbit(x1) == _signbit(x2), x1, -x1)


def hypot(x1: Any, x2: Any, /) -> Array:
    a, b = map(mx.abs, _pair(x1, x2))
    large, small = mx.maximum(a, b), mx.minimum(a, b)
    ratio = small / mx.where(large == 0, 1, large)  # squaring the sides could overflow
    infinite = mx.logical_or(mx.isinf(a), mx.isinf(b))
    return mx.where(infinite, math.inf, large * mx.sqrt(1 + ratio * ratio))


def nextafter(x1: Any, x2: Any, /) -> Array:
    x1, x2 = _pair(x1, x2)
    start = mx.where(x1 == 0, copysign(x1, x2), x1)
    bits = start.view(getattr(mx, f"int{8 * x1.itemsize}"))
    stepped = mx.where((x2 > x1) != _signbit(start), bits + 1, bits - 1).view(x1.dtype)
    unordered = mx.logical_or(mx.isnan(x1), mx.isnan(x2))
    return mx.where(unordered, math.nan, mx.where(x1 == x2, x2, stepped))


def matmul(x1: Array, x2: Array, /) -> Array:
    if mx.issubdtype(mx.result_type(x1, x2), mx.inexact):
        return mx.matmul(x1, x2)
    return integer_matmul(x1, x2)  # MLX multiplies only floating matrices


def nonzero(x: Array, /) -> tuple[Array, ...]:
    # The size depends on the values, which MLX's graphs cannot express.
    return tuple(mx.array(index) for index in np.nonzero(np.asarray(x != 0)))


def expm1(x: Array, /, **options: Any) -> Array:
    if x.dtype != mx.complex64:
        return mx.expm1(x, **options)
    a, b = mx.real(x), mx.imag(x)
    small = mx.expm1(a) * mx.cos(b) - 2 * mx.sin(b / 2) ** 2 + 1j * (mx.exp(a) * mx.sin(b))
    return mx.where(mx.abs(x) < 1, small, mx.exp(x) - 1)


def floor_divide(x1: Any, x2: Any, /, **options: Any) -> Array:
    y = mx.floor_divide(x1, x2, **options)
    if not mx.issubdtype(y.dtype, mx.floating):
        return y
    # MLX rounds the quotient before it floors it, so its 1 // 0.1 is 10 beside 1 % 0.1 > 0.
    rest = mx.remainder(abs(x1), abs(x2))
    count = mx.round((abs(x1) - rest) / abs(x2))
    whole = mx.where(not_equal(x1 < 0, x2 < 0), -count - (rest != 0), count)
    y = mx.where(mx.logical_and(mx.isinf(x1), x2 != 0), mx.nan, y)
    return mx.where(whole < y, whole, y)


def remainder(x1: Any, x2: Any, /, **options: Any) -> Array:
    y = mx.remainder(x1, x2, **options)
    if not mx.issubdtype(y.dtype, mx.floating):
        return y
    return mx.where(x2 < 0, -(0 - y), y + 0)  # a zero has the divisor's sign too


def _frequencies(of_numpy: Callable[..., Any]) -> Callable[..., Array]:
    def frequencies(n: int, /, d: float = 1.0, *, dtype: Any = None, device: Any = None) -> Array:
        return mx.array(of_numpy(n, d), mx.float32 if dtype is None else dtype)

    return frequencies


def result_type(*values: Any) -> Any:
    typed = [v for v in values if type(v) not in (builtins.bool, int, float, complex)]
    x = mx.zeros(0, mx.result_type(*typed))
    for kind in {builtins.bool, int, float, complex}.intersection(map(type, values)):
        x = x * kind(1)
    return x.dtype


def _narrowing_aloud(name: str) -> Callable[..., Array]:
    native = getattr(mx.fft, name)

    @functools.wraps(native)
    def transform(x: Array, /, *args: Any, **options: Any) -> Array:
        if x.dtype == mx.float64:
            warn(PrecisionWarning("mlx has no complex128, so complex64 is used"))
        return native(x, *args, **options)

    return transform


_TRANSFORMS = ("fft", "ifft", "fftn", "ifftn", "rfft", "irfft", "rfftn", "irfftn")

fft = amended(
    mx.fft,
    {name: _frequencies(getattr(np.fft, name)) for name in ("fftfreq", "rfftfreq")}
    | {name: _narrowing_aloud(name) for name in _TRANSFORMS},
)

# MLX's `where` multiplies the gradient by the mask, so a NaN reaches the side not chosen.
AT_EDGES = frozenset({"where", "remainder", "acosh"})
"""The functions whose gradient differs from portarr's only at a NaN or an infinity."""

OVERRULED = (
    *("maximum", "minimum", "pow", "copysign", "hypot", "atan2", "nextafter", "sign"),
    *("prod", "cumulative_prod", "floor_divide"),
    *AT_EDGES,
)
"""The functions whose gradient differs from portarr's at a kink, or for complex numbers."""

COMPOSED = (
    *("argmax", "argmin", "argsort", "clip", "cumulative_sum", "diff", "moveaxis", "repeat"),
    *("searchsorted", "sort", "std", "take", "take_along_axis", "var", "vecdot", "linalg.cross"),
    *("tensordot", "linalg.tensordot", "linalg.vecdot", "count_nonzero"),
    *("logaddexp", "arange", "full", "full_like", "linspace"),
    *OVERRULED,
    *FACTORISATIONS,
)
