"""The array API standard on Dask: array-api-compat's, with gaps filled."""

from typing import Any

import array_api_compat.dask.array as compat
import dask.array as da
import numpy as np

from portarr.plugin import Array
from portarr_ext.dask.blocks import meta

broadcast_shapes = np.broadcast_shapes


def __getattr__(name: str) -> Any:
    if name.startswith("__") and not name.startswith("__array_"):
        raise AttributeError(name)
    return getattr(compat, name)


def take_along_axis(x: Array, indices: Array, /, *, axis: int = -1) -> Array:
    axes = tuple(range(x.ndim))
    source = tuple(x.ndim if i == axes[axis] else i for i in axes)
    return da.blockwise(
        np.take_along_axis,
        axes,
        *(x, source, indices, axes),
        concatenate=True,
        axis=axis,
        meta=meta(x.ndim, x.dtype),
    )
