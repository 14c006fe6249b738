"""The array API standard on Dask: array-api-compat's, with gaps filled."""

from typing import Any

import array_api_compat.dask.array as compat
import dask.array as da
import numpy as np

from portarr.plugin import Array
from portarr_ext.dask.blocks import meta, solid
from portarr_ext.dask.linalg import fft, linalg  # noqa: F401
from portarr_ext.standard import knowing_bfloat16

broadcast_shapes = np.broadcast_shapes
globals().update(knowing_bfloat16(compat))

COMPOSED = (
    *("linalg.matrix_norm", "linalg.matrix_power", "linalg.matrix_rank", "linalg.pinv"),
    *("repeat", "unique_all", "unique_counts", "unique_inverse", "unique_values"),
)


def __getattr__(name: str) -> Any:
    if name.startswith("__") and not name.startswith("__array_"):
        raise AttributeError(name)
    return getattr(compat, name)


def max(x: Array, /, **options: Any) -> Array:
    return da.max(solid(x) if x.size > 0 else x, **options)  # an unknown size is NaN


def eye(
    n_rows: int, n_cols: Any = None, /, *, k: int = 0, dtype: Any = None, device: Any = None
) -> Array:
    # Dask's own loses chunks unless it is square.
    columns = da.arange(n_rows if n_cols is None else n_cols)
    return (columns - da.arange(n_rows)[:, None] == k).astype(dtype or np.float64)


def nonzero(x: Array, /) -> tuple[Array, ...]:
    """The standard needs the results' shapes, so the elements of `x` are counted now."""
    return tuple(solid(index.compute_chunk_sizes()) for index in compat.nonzero(x))


def reshape(x: Array, /, shape: tuple[int, ...], *, copy: bool | None = None) -> Array:
    try:
        return da.reshape(x.copy() if copy else x, shape)
    except NotImplementedError:  # Dask merges axes or splits them, but not both at once
        return x.ravel().reshape(shape)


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
