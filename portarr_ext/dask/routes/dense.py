"""Products, activations and lookups: NumPy's routes, run on each chunk."""

import functools
from collections.abc import Callable
from typing import Any

import dask.array as da
import numpy as np

import portarr as pa
from portarr.ops.operands import widened
from portarr.plugin import Array, Host, embedding_grad, gelu_grad, operation_of, relu_grad, route
from portarr_ext.dask.blocks import meta, solid


def _partial_product(a: Host, b: Host) -> Host:
    return pa.matmul(a, b)[..., None]


def _product(a: Array, b: Array) -> Array:
    """`a @ b`, not yet rounded to half precision."""
    a, b = widened(solid(a)), widened(solid(b))
    batch = range(max(a.ndim, b.ndim) - 2)
    left, right = (batch[len(batch) + 2 - x.ndim :] for x in (a, b))
    i, j, k = range(len(batch), len(batch) + 3)
    parts = da.blockwise(
        _partial_product,
        (*batch, i, j, k),
        *(a, (*left, i, k)),
        *(b, (*right, k, j)),
        adjust_chunks={k: 1},
        token="matmul",
        meta=meta(len(batch) + 3, a.dtype),
    )
    return parts[..., 0] if parts.shape[-1] == 1 else parts.sum(axis=-1, dtype=a.dtype)


@route(pa.matmul, "dask", kind="kernel")
def matmul_in_chunks(a: Array, b: Array) -> Array:
    return _product(a, b).astype(a.dtype)


@route(pa.batched_matmul, "dask", kind="kernel")
def batched_in_chunks(a: Array, b: Array, c: Array, alpha: Any, beta: Any, out: None) -> Array:
    y = _product(a, b) if alpha == 1 else _product(a, b) * alpha
    if c is not None:
        c = widened(solid(c))
        y = y + (c if beta == 1 else c * beta)
    return y.astype(a.dtype)


@route(pa.linear, "dask", kind="kernel")
def linear_in_chunks(x: Array, w: Array, bias: Array) -> Array:
    return batched_in_chunks(x, w.T, bias, 1, 1, None)


def _register_elementwise(function: Callable[..., Any]) -> None:
    operation = operation_of(function)

    @route(function, "dask", kind="kernel")
    def in_chunks(*args: Any) -> Array:
        x = [arg for arg in args if isinstance(arg, da.Array)][-1]
        axes = tuple(range(x.ndim))
        pairs = ((arg, axes if isinstance(arg, da.Array) else None) for arg in args)
        indexed = (item for pair in pairs for item in pair)
        return da.blockwise(
            operation, axes, *indexed, token=operation.name, meta=meta(x.ndim, x.dtype)
        )


for _function in (pa.relu, pa.gelu, relu_grad, gelu_grad):
    _register_elementwise(_function)


@route(pa.embedding, "dask", kind="kernel")
def embedding_in_chunks(table: Array, ids: Array) -> Array:
    """The public function runs in each chunk, and so checks the ids once they are known."""
    *axes, row, column = range(ids.ndim + 2)
    return da.blockwise(
        _rows,
        (*axes, column),
        *(table.rechunk({0: -1}), (row, column)),
        *(ids, tuple(axes)),
        concatenate=True,
        token="embedding",
        meta=meta(ids.ndim + 1, table.dtype),
    )


def _rows(table: Host, ids: Host) -> Host:
    return pa.embedding(table, np.asarray(ids))  # a 0-d chunk may be a scalar


def _partial_table(count: int, dy: Host, ids: Host) -> Host:
    return np.expand_dims(embedding_grad(dy, np.asarray(ids), count), tuple(range(ids.ndim)))


@route(embedding_grad, "dask", kind="kernel")
def embedding_grad_in_chunks(dy: Array, ids: Array, count: int) -> Array:
    *axes, row, column = range(ids.ndim + 2)
    wide = widened(dy)
    parts = da.blockwise(
        functools.partial(_partial_table, count),
        (*axes, row, column),
        *(wide, (*axes, column)),
        *(ids, tuple(axes)),
        new_axes={row: count},
        adjust_chunks=dict.fromkeys(axes, 1),
        token="embedding_grad",
        meta=meta(ids.ndim + 2, wide.dtype),
    )
    return parts.sum(axis=tuple(axes)).astype(dy.dtype)
