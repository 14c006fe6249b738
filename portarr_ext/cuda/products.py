"""Matrix products through cuBLAS, which reads transposed and broadcast operands where they lie."""

import itertools
import math
from typing import Any

import numpy as np

from portarr.plugin import INEXACT, Array, dtype_of, overlaps, wide_dtype
from portarr_ext.cuda.driver import Driver

# cudaDataType_t, then cublasComputeType_t and cublasGemmAlgo_t.
DATA_TYPES = {
    "float32": 0,
    "float64": 1,
    "float16": 2,
    "complex64": 4,
    "complex128": 5,
    "bfloat16": 14,
}
_COMPUTE_32F, _COMPUTE_64F, _GEMM_DEFAULT = 68, 70, -1
INT_LIMIT = 2**31


def element_strides(x: Array) -> list[int]:
    """The strides of `x` in elements; 0 along an axis of one, whose own stride means nothing."""
    return [step // x.itemsize * (n > 1) for n, step in zip(x.shape, x.strides, strict=True)]


def _layout(x: Array) -> tuple[int, int, int] | None:
    """How cuBLAS can read a stack of matrices: transposed or not, and two strides in elements."""
    *steps, down, across = strides = element_strides(x)
    if min(strides) < 0:
        return None
    batch = [(n, step) for n, step in zip(x.shape, steps, strict=False) if n > 1]
    if any(step != n * inner for (_, step), (n, inner) in itertools.pairwise(batch)):
        return None
    rows, columns = x.shape[-2:]
    readings = (rows, columns, down, across), (columns, rows, across, down)
    for transposed, (lines, length, between, along) in enumerate(readings):
        leading = between if lines > 1 else length
        if (along == 1 or length == 1) and length <= leading < INT_LIMIT:
            return transposed, leading, batch[-1][1] if batch else 0
    return None


def _operand(driver: Driver, x: Array, batch: tuple[int, ...]) -> tuple[Array, int, int, int]:
    """`x` broadcast to `batch`, and its layout; copied before broadcasting if that is enough."""
    spread, shape = driver.backend.xp.broadcast_to, (*batch, *x.shape[-2:])
    view = x if x.shape == shape else spread(x, shape)
    layout = (
        _layout(view)
        or _layout(view := spread(driver.packed(x), shape))
        or _layout(view := driver.packed(view))
    )
    assert layout is not None
    return view, *layout


def gemm(driver: Driver, a: Array, b: Array, y: Array, alpha: Any = 1, beta: Any = 0) -> Array:
    """`y = alpha * a @ b + beta * y`. No array is empty.

    `y` is C-contiguous, and of the operands' dtype or, for half precision, float32.
    """
    dtype, out = dtype_of(a), y
    if math.prod(b.shape[:-2]) == 1 and a.flags.c_contiguous:  # one tall product, not many
        a, b, out = a.reshape(-1, a.shape[-1]), b.reshape(b.shape[-2:]), y.reshape(-1, y.shape[-1])
    batch, (m, n), k = out.shape[:-2], out.shape[-2:], a.shape[-1]
    a, transpose_a, lda, step_a = _operand(driver, a, batch)
    b, transpose_b, ldb, step_b = _operand(driver, b, batch)
    factors = np.array([alpha, beta], wide_dtype(dtype))
    # cuBLAS is column-major, so it is asked for the transpose: b.T @ a.T.
    driver.gemm(
        *(transpose_b, transpose_a, n, m, k, factors.ctypes.data),
        *(driver.address(b), DATA_TYPES[dtype], ldb, step_b),
        *(driver.address(a), DATA_TYPES[dtype], lda, step_a),
        factors.ctypes.data + factors.itemsize,
        *(driver.address(y), DATA_TYPES[dtype_of(y)], n, m * n),
        math.prod(batch),
        _COMPUTE_64F if dtype in ("float64", "complex128") else _COMPUTE_32F,
        _GEMM_DEFAULT,
    )
    return y


def _shape(a: Array, b: Array) -> tuple[int, ...]:
    first, second = a.shape[:-2], b.shape[:-2]
    batch = first if first == second or not second else np.broadcast_shapes(first, second)
    return (*batch, a.shape[-2], b.shape[-1])


def declines(a: Array, b: Array, c: Array = None, alpha: Any = 1, *_: Any) -> str | None:
    """Why cuBLAS cannot take this product, if it cannot."""
    if dtype_of(a) not in INEXACT:
        return "cuBLAS has no integer product"
    if not (a.size and b.size):
        return "an operand is empty"
    if alpha == 0:
        return "with alpha=0, cuBLAS would drop a NaN in a or b"
    if max(math.prod(_shape(a, b)[:-1]), *b.shape[-2:]) >= INT_LIMIT:
        return "cuBLAS takes 32-bit sizes"
    return None


def batched_matmul(
    driver: Driver, a: Array, b: Array, c: Array, alpha: Any, beta: Any, out: Array
) -> Array:
    direct = out is not None and out.flags.c_contiguous
    arrays = [x for x in (out, a, b, c) if x is not None]
    if not direct or any(0 in pair for pair in overlaps(arrays)):
        out = driver.empty(a, _shape(a, b), dtype_of(a))
    if c is None:
        return gemm(driver, a, b, out, alpha)
    out[...] = c
    return gemm(driver, a, b, out, alpha, beta)


def matmul(driver: Driver, a: Array, b: Array) -> Array:
    return batched_matmul(driver, a, b, None, 1, 0, None)


def linear(driver: Driver, x: Array, w: Array, bias: Array) -> Array:
    return batched_matmul(driver, x, w.T, bias, 1, 1, None)
