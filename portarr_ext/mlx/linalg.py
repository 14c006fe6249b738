"""The factorisations that portarr's table needs, on MLX.

MLX has them only on the CPU, for few complex types, and without a check that they succeeded. So
NumPy computes them, reading MLX's memory where it is, unless the values cannot be had.
"""

from collections.abc import Callable
from typing import Any

import array_api_compat.numpy as host
import mlx.core as mx
import numpy as np

from portarr.dispatch.namespace import amended
from portarr.plugin import Array
from portarr_ext.mlx.evaluation import evaluate


def values_of(arrays: list[Array]) -> list[Any] | None:
    """The arrays as NumPy's, unless they cannot be read."""
    try:
        evaluate(arrays)
    except ValueError:  # inside `mx.compile` or `mx.vmap`
        return None
    return [np.asarray(x) for x in arrays]


def _factorisation(name: str, traced: Callable[..., Any] | None = None) -> Callable[..., Any]:
    def function(*args: Any, **options: Any) -> Any:
        values = values_of([x for x in args if isinstance(x, mx.array)])
        if values is None or len(values) < len(args) or options.keys() - {"mode", "full_matrices"}:
            with mx.stream(mx.cpu):
                return (traced or getattr(mx.linalg, name))(*args, **options)
        result = getattr(host.linalg, name)(*values, **options)
        return tuple(map(adopted, result)) if isinstance(result, tuple) else adopted(result)

    return function


def adopted(y: Any) -> Array:
    """A result of NumPy's as an array of MLX's."""
    dtype = "complex64" if y.dtype.kind == "c" else y.dtype.name
    return mx.array(np.asarray(y, dtype), getattr(mx, dtype))


def _cholesky(a: Array, *args: Any, **options: Any) -> Array:
    factor = mx.linalg.cholesky(a, *args, **options)
    succeeded = mx.all(mx.diagonal(factor, 0, -2, -1) > 0, axis=-1)
    return mx.where(succeeded[..., None, None], factor, mx.nan)


def _svd(a: Array, *args: Any, full_matrices: bool = True, **options: Any) -> Any:
    result, least = mx.linalg.svd(a, *args, **options), min(a.shape[-2:])
    if full_matrices:
        return result
    return result[0][..., :least], result[1], result[2][..., :least, :]


def _qr(a: Array, *, mode: str = "reduced", **options: Any) -> Any:
    if mode == "reduced" or a.shape[-2] <= a.shape[-1]:
        return mx.linalg.qr(a, **options)
    rest = mx.zeros((*a.shape[:-1], a.shape[-2] - a.shape[-1]), a.dtype)
    q, r = mx.linalg.qr(mx.concatenate([a, rest], -1), **options)
    return q, r[..., : a.shape[-1]]


_TRACED = {
    **dict.fromkeys(("det", "eig", "eigh", "eigvalsh", "slogdet", "solve")),
    "cholesky": _cholesky,
    "qr": _qr,
    "svd": _svd,
    "svdvals": lambda a: mx.linalg.svd(a, compute_uv=False),
}
PRIMITIVES = (*_TRACED, "lu", "pinv", "solve_triangular")

linalg = amended(mx.linalg, {name: _factorisation(name, way) for name, way in _TRACED.items()})
