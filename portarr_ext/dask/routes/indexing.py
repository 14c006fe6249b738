"""`scatter` and `top_k`: NumPy's routes, run on chunks that are whole along the axis."""

import itertools

import dask.array as da
import numpy as np

import portarr as pa
from portarr.ops.operands import widened
from portarr.plugin import Array, operation_of, route
from portarr_ext.dask.blocks import meta, solid


@route(pa.scatter, "dask", kind="kernel")
def scatter_in_chunks(
    x: Array, index: Array, values: Array, axis: int, reduce: str, spare: bool
) -> Array:
    """Scatter one chunk of `values` after another, so that they are never all in memory."""
    y, values = widened(solid(x)).rechunk({axis: -1}), widened(solid(values))
    axes, along = tuple(range(x.ndim)), x.ndim
    for start, stop in itertools.pairwise(np.cumsum((0, *values.chunks[axis])).tolist()):
        part = values[(*(slice(None),) * axis, slice(start, stop))]
        y = da.blockwise(
            operation_of(pa.scatter),
            axes,
            *(y, axes, index[start:stop].rechunk(-1), (along,)),
            *(part, tuple(along if i == axis else i for i in axes)),
            *(axis, None, reduce, None, False, None),
            concatenate=True,
            token="scatter",
            meta=meta(x.ndim, y.dtype),
        )
    return y.astype(x.dtype).rechunk(x.chunks)


@route(pa.top_k, "dask", kind="kernel")
def top_k_in_chunks(x: Array, k: int) -> Array:
    rows = solid(x).rechunk({-1: -1})
    chunks = (*rows.chunks[:-1], (k,))
    return rows.map_blocks(
        operation_of(pa.top_k), k, chunks=chunks, token="top_k", meta=meta(x.ndim, np.int64)
    )
