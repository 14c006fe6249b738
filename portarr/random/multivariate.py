"""The multivariate normal distribution."""

import math
from typing import Any

from portarr.dispatch.arrays import astype, dtype_of, namespace
from portarr.dispatch.backend import A, Array
from portarr.dispatch.dtypes import working_dtype
from portarr.dispatch.routes import explainable
from portarr.errors import ArgumentError
from portarr.linalg import cholesky
from portarr.ops.operands import REAL, checked_dtype, reshaped
from portarr.ops.products import matmul
from portarr.primitives.elementwise import add, stop_gradient
from portarr.random.arguments import checked_shape, floating_dtype, parameter, require, words_of
from portarr.random.normals import normal
from portarr.standard.elementwise import where

_ASYMMETRY = 0.01
"""By how much a correlation may differ from its mirror image, as rounding can make it."""


def _factor(cov: Array) -> Array:
    """The lower factor of each matrix, or NaN for one that is no covariance."""
    xp, fixed = namespace(cov), stop_gradient(cov)
    lower = cholesky(cov / 2 + xp.matrix_transpose(cov) / 2, check=False)
    deviations = xp.sqrt(xp.abs(xp.linalg.diagonal(fixed)))
    allowed = _ASYMMETRY * deviations[..., :, None] * deviations[..., None, :]
    symmetric = xp.abs(fixed - xp.matrix_transpose(fixed)) <= allowed
    valid = xp.all(symmetric & xp.isfinite(lower), axis=(-2, -1), keepdims=True)
    require(
        valid,
        "multivariate_normal: cov must be symmetric and positive definite (add a little to the "
        "diagonal of a singular one)",
    )
    return where(valid, lower, math.nan)


@explainable
def multivariate_normal(key: A, shape: Any, *, mean: Any, cov: Any, dtype: Any = "float32") -> A:
    """Normal vectors, of shape `(*shape, k)` for a `mean` of `(..., k)` and `cov` of `(..., k, k)`.

    >>> import numpy as np, portarr as pa
    >>> cov = np.array([[1, 0.9], [0.9, 1]])
    >>> multivariate_normal(pa.random.key(0), (), mean=np.array([0, 10]), cov=cov).round(4)
    array([ 1.6226, 12.3432], dtype=float32)
    """
    name = "multivariate_normal"
    words, batch = words_of(name, key), checked_shape(name, shape)
    dtype = floating_dtype(name, dtype, words[0])
    checked_dtype(name, "mean", mean, REAL)
    checked_dtype(name, "cov", cov, REAL)
    if not mean.shape or tuple(cov.shape[-2:]) != (mean.shape[-1],) * 2:
        raise ArgumentError(
            f"{name}: mean must have shape (..., k) and cov (..., k, k), not {tuple(mean.shape)} "
            f"and {tuple(cov.shape)}"
        )
    wide, size = working_dtype(dtype), mean.shape[-1]
    shape = checked_shape(name, (*batch, size))
    mean = parameter(name, "mean", mean, REAL, words[0], shape)
    cov = parameter(name, "cov", cov, REAL, words[0], (*shape, size))
    # A float64 matrix may be positive definite where its rounding to float32 is not.
    lower = astype(_factor(cov if dtype_of(cov) == "float64" else astype(cov, wide)), wide)
    rows = normal(key, (*batch, 1, size) if cov.ndim > 2 else shape, dtype=wide)
    spread = matmul(rows, namespace(lower).matrix_transpose(lower))
    return astype(add(astype(mean, wide), reshaped(spread, shape)), dtype)
