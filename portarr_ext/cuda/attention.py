"""Softmax as a kernel, and attention as that kernel between two products through cuBLAS."""

import math

import numpy as np

from portarr.ops.attention import attended_grad
from portarr.plugin import Array, dtype_of, wide_dtype
from portarr_ext.cuda.driver import THREADS, Driver
from portarr_ext.cuda.products import INT_LIMIT, element_strides, gemm
from portarr_ext.cuda.source import typed

SCORES = 2**26
"""How many scores to hold at a time, unless one query of each head needs more."""


def _threads(width: int) -> int:
    """The threads for one row: whole warps, with about four elements for each thread."""
    return min(THREADS, -(-width // 128) * 32)


def declines(*args: object) -> str | None:
    """Why these kernels cannot take the arrays among `args`, if they cannot."""
    for shape in (x.shape for x in args if hasattr(x, "shape")):
        if 0 in shape:
            return "an operand is empty"
        if max(math.prod(shape[:-1]), shape[-1]) >= INT_LIMIT:
            return "it has more rows than a launch has blocks"
    return None


def softmax(driver: Driver, x: Array, axis: int, logarithm: bool = False) -> Array:
    rows = driver.packed(x.swapaxes(axis, -1))
    y, width = driver.empty(x, rows.shape, dtype_of(x)), rows.shape[-1]
    source, args = typed(dtype_of(x), "softmax"), (rows, y, width, logarithm)
    driver.launch(x, source, "softmax", y.size // width, *args, threads=_threads(width))
    return y.swapaxes(axis, -1)


def log_softmax(driver: Driver, x: Array, axis: int) -> Array:
    return softmax(driver, x, axis, logarithm=True)


def _mask(driver: Driver, mask: Array, q: Array) -> tuple[Array, Array, list[int]]:
    """The mask as the kernel's `allowed` or `added`, and its strides over the scores' axes."""
    if mask is None:
        return None, None, [0] * 4
    per_example = mask.shape[-3:]
    mask = driver.backend.xp.broadcast_to(mask, (*q.shape[:-3], *per_example)).reshape(
        -1, *per_example
    )
    strides = element_strides(mask)
    return (mask, None, strides) if dtype_of(mask) == "bool" else (None, mask, strides)


def attention(
    driver: Driver, q: Array, k: Array, v: Array, mask: Array, causal: bool, scale: float
) -> Array:
    dtype, (heads, length, dim), keys = dtype_of(q), q.shape[-3:], k.shape[-2]
    allowed, added, strides = _mask(driver, mask, q)
    every_head = math.prod(q.shape[:-2])
    step = max(1, SCORES // (every_head * keys))
    parts = []
    for first in range(0, length, step):
        count = min(step, length - first)
        # The queries of all the heads that share a key head are one matrix.
        queries = q[..., first : first + step, :].reshape(*k.shape[:-2], -1, dim)
        scores = driver.empty(q, (*queries.shape[:-1], keys), wide_dtype(dtype))
        gemm(driver, queries, k.swapaxes(-1, -2), scores, scale)
        weights = scores if dtype == wide_dtype(dtype) else driver.empty(q, scores.shape, dtype)
        layout = np.array([heads, count, keys, first, causal, *strides], np.int64).tobytes()
        source, args = typed(dtype, "softmax"), (layout, scores, weights, allowed, added)
        driver.launch(q, source, "attend", every_head * count, *args, threads=_threads(keys))
        y = gemm(driver, weights, v, driver.empty(q, (*queries.shape[:-1], v.shape[-1]), dtype))
        parts.append(y.reshape(*q.shape[:-2], count, -1))
    return parts[0] if len(parts) == 1 else driver.backend.xp.concat(parts, axis=-2)


def attention_grad(
    driver: Driver, dy: Array, q: Array, k: Array, v: Array, mask: Array, causal: bool, scale: float
) -> tuple[Array, ...]:
    """The generic body, in blocks fit for a GPU. A program would compile kernels for each block."""
    step = max(1, SCORES // (math.prod(q.shape[:-2]) * k.shape[-2]))
    return attended_grad(dy, q, k, v, mask, causal, scale, step)
