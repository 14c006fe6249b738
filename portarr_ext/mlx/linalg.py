"""The factorisations that portarr's table needs, on MLX.

MLX has them only on the CPU, for few complex types, and without a check that they succeeded. So
NumPy computes them, reading MLX's memory where it is, unless the values cannot be had.
"""

import functools
from collections.abc import Callable
from typing import Any

import array_api_compat.numpy as host
import mlx.core as mx
import numpy as np

from portarr.dispatch.namespace import amended
from portarr.plugin import Array
from portarr_ext.mlx.evaluation import evaluate


def by_numpy(of_values: Callable[..., Any], traced: Callable[..., Any], *args: Any) -> Any:
    """`of_values(*args)` with NumPy's arrays for MLX's; `traced(*args)` if those cannot be read."""
    try:
        evaluate([x for x in args if isinstance(x, mx.array)])
    except ValueError:  # inside `mx.compile` or `mx.vmap`
        with mx.stream(mx.cpu):
            return traced(*args)
    with np.errstate(all="ignore"):
        result = of_values(*(np.asarray(x) if isinstance(x, mx.array) else x for x in args))
    return tuple(map(_adopted, result)) if isinstance(result, tuple) else _adopted(result)


def _factorisation(name: str, traced: Callable[..., Any] | None = None) -> Callable[..., Any]:
    def function(*args: Any, **options: Any) -> Any:
        of_mlx = functools.partial(traced or getattr(mx.linalg, name), **options)
        if {*map(type, args)} != {mx.array} or options.keys() - {"mode", "full_matrices"}:
            with mx.stream(mx.cpu):
                return of_mlx(*args)
        return by_numpy(functools.partial(getattr(host.linalg, name), **options), of_mlx, *args)

    return function


def _adopted(y: Any) -> Array:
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
