"""Corrections that several libraries' namespaces share."""

import functools
import math
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np

from portarr.dispatch.backend import ACCUMULATING
from portarr.dispatch.dtypes import spell
from portarr.dispatch.registry import find_backend
from portarr.ops.lookup import in_range
from portarr.plugin import FLOATING, INTEGER, Array, backend_of, dtype_of, host_dtype, promote

_PRODUCTS = tuple(
    prefix + name for prefix in ("", "linalg.") for name in ("matmul", "vecdot", "tensordot")
)
FACTORISATIONS = tuple(
    f"linalg.{name}"
    for name in (
        *("cholesky", "det", "eig", "eigh", "eigvals", "eigvalsh", "inv", "matrix_power"),
        *("matrix_rank", "pinv", "qr", "slogdet", "solve", "svd", "svdvals"),
    )
)
FACTORISED_BY_RULE = ("cholesky", "lu", "pinv")
"""The primitives whose gradient a library would make NaN at a pivot of 0, or not see at all."""
WITH_NUMPYS_HALVES = (*ACCUMULATING, *_PRODUCTS, *FACTORISATIONS, "clip")
"""What a library gets wrong in half precision if its dtypes are NumPy's."""


def _is_bfloat16(x: Any) -> bool:
    dtype = x if isinstance(x, type) else getattr(x, "dtype", x)
    return isinstance(dtype, np.dtype | type) and dtype == ml_dtypes.bfloat16


def knowing_bfloat16(xp: Any) -> dict[str, Callable[..., Any]]:
    """The questions about dtypes, for a library to which bfloat16 is a stranger."""

    def isdtype(dtype: Any, kind: Any) -> bool:
        if isinstance(kind, tuple):
            return any(isdtype(dtype, one) for one in kind)
        if _is_bfloat16(dtype) or _is_bfloat16(kind):
            return xp.isdtype(xp.float32, kind) if isinstance(kind, str) else dtype == kind
        return xp.isdtype(dtype, kind)

    def finfo(type: Any, /) -> Any:
        return ml_dtypes.finfo(ml_dtypes.bfloat16) if _is_bfloat16(type) else xp.finfo(type)

    def result_type(*values: Any) -> Any:
        if not any(map(_is_bfloat16, values)):
            return xp.result_type(*values)
        typed = (v for v in values if type(v) not in (bool, int, float))
        names = ("complex64" if type(v) is complex else spell(xp.result_type(v)) for v in typed)
        return host_dtype(promote(*names))

    return {"isdtype": isdtype, "finfo": finfo, "result_type": result_type}


def _holds_numpy_scalar(value: Any) -> bool:
    if type(value) in (list, tuple):
        return any(map(_holds_numpy_scalar, value))
    return isinstance(value, np.generic)


def _with_python_numbers(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_with_python_numbers, value))
    return value.item() if isinstance(value, np.generic) else value


def taking_numpy_scalars(function: Callable[..., Array]) -> Callable[..., Array]:
    """A function that needs Python's numbers, made to take NumPy's too, such as `np.prod(shape)`.

    The arguments are searched only once the library has refused them, so other calls stay quick.
    """

    @functools.wraps(function)
    def lenient(*args: Any, **options: Any) -> Array:
        try:
            return function(*args, **options)
        except (TypeError, ValueError, RuntimeError):
            if not _holds_numpy_scalar([*args, *options.values()]):
                raise
        options = {name: _with_python_numbers(value) for name, value in options.items()}
        return function(*_with_python_numbers(args), **options)

    return lenient


def checking(take: Callable[..., Array], default_axis: int | None) -> Callable[..., Array]:
    """`take` or `take_along_axis`, which raises for a wrong index if the indices can be read."""

    @functools.wraps(take)
    def checked(*args: Any, **options: Any) -> Array:
        if len(args) in (2, 3) and options.keys() <= {"axis"} and all(map(find_backend, args[:2])):
            (x, indices), axis = args[:2], (*args[2:], options.get("axis", default_axis))[0]
            if dtype_of(indices) in INTEGER:
                length = math.prod(x.shape) if axis is None else x.shape[axis]
                in_range(indices, range(-length, length), "an array holds the index")
        return take(*args, **options)

    return checked


def integer_matmul(x1: Array, x2: Array) -> Array:
    """An exact `matmul` for a device that has none for integers, summed a slice at a time."""
    a, b = x1[None] if x1.ndim == 1 else x1, x2[:, None] if x2.ndim == 1 else x2
    if a.shape[-1] != b.shape[-2]:
        raise ValueError(f"matmul: shapes {tuple(x1.shape)} and {tuple(x2.shape)} do not fit")
    xp = backend_of(x1).xp

    def summed(start: int, stop: int) -> Array:
        terms = a[..., start:stop, None] * b[..., None, start:stop, :]
        return xp.sum(terms, axis=-2, dtype=terms.dtype)

    total = summed(0, 0)
    step = max(1, 2**24 // max(1, math.prod(total.shape)))  # bounds each temporary
    for start in range(0, a.shape[-1], step):
        total = total + summed(start, start + step)
    return total[..., 0 if x1.ndim == 1 else slice(None), 0 if x2.ndim == 1 else slice(None)]


def with_positive_nans(x: Array) -> Array:
    """`x`, fit for a sort on CUDA, which goes by bits and so puts a negative NaN first."""
    xp = backend_of(x).xp
    return xp.where(xp.isnan(x), math.nan, x) if dtype_of(x) in FLOATING else x
