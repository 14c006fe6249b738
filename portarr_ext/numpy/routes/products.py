"""Matrix products on NumPy, arranged so that each reaches BLAS in as few calls as it can."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

import portarr as pa
from portarr.dispatch.known_routes import planned
from portarr.plugin import HALF, Host, dtype_of, route
from portarr_ext.host.llvm import jit
from portarr_ext.host.target import is_quickest
from portarr_ext.numpy.host import host, not_floating

_LEAST_WORK = 1 << 18
_BLAS = frozenset(map(np.dtype, ("float32", "float64", "complex64", "complex128")))


def _folded(a: Host, b: Host, out: Host | None = None) -> Host:
    """`a @ b`. NumPy itself would multiply each matrix of a batch by a shared `b` alone."""
    shared = b.ndim == 2 or all(n == 1 for n in b.shape[:-2])
    if a.ndim == 2 or not shared or not (out is None or out.flags.c_contiguous):
        return np.matmul(a, b, out=out)
    rows, (k, n) = math.prod(a.shape[:-1]), b.shape[-2:]
    into = None if out is None else out.reshape(rows, n)
    y = np.matmul(a.reshape(rows, k), b.reshape(k, n), out=into)
    return y.reshape((1,) * (b.ndim - a.ndim) + (*a.shape[:-1], n)) if out is None else out


def _magnitude(x: Host) -> int:
    return max(int(x.max()), -int(x.min()))


def _integer_product(a: Host, b: Host) -> Host:
    """`a @ b` by BLAS if floats hold every partial sum exactly, since NumPy's own loop is slow."""
    if a.size * b.shape[-1] > 2**14 and b.size:
        bound = a.shape[-1] * _magnitude(a) * _magnitude(b)
        if bound <= 2**53:
            exact = np.float32 if bound <= 2**24 else np.float64
            y = _folded(a.astype(exact), b.astype(exact))
            return y.astype(np.int64).astype(dtype_of(a), copy=False)  # wraps as integers do
    return np.matmul(a, b)


@route(pa.batched_matmul, "numpy")
def batched_matmul(a: Host, b: Host, c: Any, alpha: Any, beta: Any, out: Any) -> Host:
    a, b, dtype = np.asarray(a), np.asarray(b), dtype_of(a)
    if dtype in HALF:  # NumPy's own loop is a hundred times slower
        c = None if c is None else c.astype(np.float32)
        wide = a.astype(np.float32), b.astype(np.float32)
        return batched_matmul(*wide, c, alpha, beta, None).astype(dtype)
    if a.dtype.kind in "iu":
        y = _integer_product(a, b)
    else:
        direct = type(out) is np.ndarray and (c is None or not np.may_share_memory(c, out))
        y = _folded(a, b, out if direct else None)
    if alpha != 1:
        y *= alpha
    if c is not None:
        y += c if beta == 1 else c * beta
    return y


@route(pa.matmul, "numpy")
@planned
def matmul(a: Host, b: Host) -> Callable[[Host, Host], Host]:
    if type(a) is np.ndarray is type(b) and a.dtype in _BLAS and a.ndim == 2 == b.ndim:
        # dot starts sooner. It takes a 1×1 matrix for a scalar, and then 0 * NaN is 0.
        return np.ndarray.dot if a.size <= 256 and len(b) > 1 else np.matmul
    return lambda a, b: batched_matmul(a, b, None, 1, 0, None)


@route(pa.linear, "numpy")
def linear(x: Host, w: Host, bias: Host | None) -> Host:
    return batched_matmul(x, w.T, bias, 1, 1, None)


def _left_to_blas(x: Host, w: Host, bias: Host | None) -> str | None:
    """Why BLAS should take a product. A kernel is preferred, as BLAS's threads go on spinning."""
    if reason := not_floating(x):
        return reason
    if math.prod(x.shape[:-1]) * w.size < _LEAST_WORK:
        return "the product is too small for BLAS to use threads"
    if jit.missing() or is_quickest(x.shape, w.shape):
        return None
    return "the system's BLAS may have a matrix unit"


host.route(pa.linear, _left_to_blas)
host.route_tiny_products()
