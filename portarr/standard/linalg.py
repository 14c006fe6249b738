"""The standard's linear algebra. Half precision is factorised in float32."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from portarr.dispatch.backend import Array
from portarr.dispatch.dtypes import HALF, real_part
from portarr.dispatch.interpreter import each_array, type_of
from portarr.dispatch.protocol import QR, SVD, Eigen, Slogdet
from portarr.errors import ArgumentError
from portarr.primitives import elementwise as each
from portarr.primitives import linalg, shapes
from portarr.standard import elementwise, statistics
from portarr.standard.manipulation import (
    broadcast_shapes,
    broadcast_to,
    expand_dims,
    flat,
    matrix_transpose,
    span,
    squeeze,
    stack,
    unstack,
)
from portarr.standard.operands import (
    FLOAT_KIND,
    FUNCTIONS,
    cast,
    copy,
    fresh,
    inexact,
    standard,
    together,
    widened,
)
from portarr.standard.products import matmul, tensordot, vecdot

for _function in (matmul, matrix_transpose, tensordot, vecdot):
    FUNCTIONS[f"linalg.{_function.__name__}"] = _function


def _matrices(name: str, x: Array, square: bool = False) -> Array:
    if x.ndim < 2 or (square and x.shape[-1] != x.shape[-2]):
        raise ArgumentError(
            f"{name} needs {'square ' * square}matrices, not shape {tuple(x.shape)}"
        )
    return x


def _factorised(name: str, f: Callable[[Array], Any], x: Array, square: bool = True) -> Any:
    x = inexact(_matrices(name, x, square))
    dtype, result = type_of(x).dtype, f(widened(x))
    if dtype not in HALF:
        return result
    return each_array(lambda y: cast(y, dtype) if type_of(y).dtype == "float32" else y, result)


def cholesky_factor(x: Array, upper: bool, check: bool) -> Array:
    """`cholesky`. Without the `check`, a failure is a constant NaN."""

    def factorise(a: Array) -> Array:
        if 0 in a.shape:
            return copy(a)
        factor = linalg.cholesky(linalg.adjoint(a) if upper else a)
        failed, factor = linalg.has_failed(factor), linalg.adjoint(factor) if upper else factor
        if not check:
            return each.where(expand_dims(failed, (-2, -1)), math.nan, factor)
        message = (
            "cholesky: a matrix is not positive definite; add to its diagonal, or get NaN for it "
            "from portarr.linalg.cholesky(a, check=False)"
        )
        return linalg.nan_where(linalg.refuse(failed, message), factor)

    return _factorised("cholesky", factorise, x)


@standard
def cholesky(x: Array, /, *, upper: bool = False) -> Array:
    return cholesky_factor(x, upper, check=True)


@standard
def det(x: Array, /) -> Array:
    return _factorised("det", linalg.det, x)


@standard
def slogdet(x: Array, /) -> Slogdet[Array]:
    return Slogdet(*_factorised("slogdet", linalg.slogdet, x))


@standard
def eigh(x: Array, /) -> Eigen[Array]:
    return Eigen(*_factorised("eigh", linalg.eigh, x))


@standard
def eigvalsh(x: Array, /) -> Array:
    return _factorised("eigvalsh", linalg.eigvalsh, x)


@standard
def eig(x: Array, /) -> Eigen[Array]:
    return Eigen(*_factorised("eig", linalg.eig, x))


@standard
def eigvals(x: Array, /) -> Array:
    return eig(x).eigenvalues


@standard
def qr(x: Array, /, *, mode: str = "reduced") -> QR[Array]:
    if mode not in ("reduced", "complete"):
        raise ArgumentError(f"qr: mode must be 'reduced' or 'complete', not {mode!r}")
    return QR(*_factorised("qr", lambda a: linalg.qr(a, mode), x, square=False))


@standard
def svd(x: Array, /, *, full_matrices: bool = True) -> SVD[Array]:
    return SVD(*_factorised("svd", lambda a: linalg.svd(a, bool(full_matrices)), x, square=False))


@standard
def svdvals(x: Array, /) -> Array:
    return _factorised("svdvals", linalg.svdvals, x, square=False)


@standard
def inv(x: Array, /) -> Array:
    return _factorised("inv", lambda a: linalg.solve(a, linalg.identity(a)), x)


@standard
def solve(x1: Array, x2: Array, /) -> Array:
    a, b = together([_matrices("solve", x1, square=True), x2], kind=FLOAT_KIND)
    columns = expand_dims(b, -1) if b.ndim == 1 else _matrices("solve", b)
    if columns.shape[-2] != a.shape[-1]:
        raise ArgumentError(f"solve: x2 {tuple(b.shape)} does not fit x1 {tuple(a.shape)}")
    batch = broadcast_shapes(a.shape[:-2], columns.shape[:-2])
    a, columns = (broadcast_to(x, (*batch, *x.shape[-2:])) for x in (a, columns))
    y = _factorised("solve", lambda a: linalg.solve(a, widened(columns)), a)
    return squeeze(y, -1) if b.ndim == 1 else y


def _tolerance(x: Array, rtol: Any) -> Array:
    """For each matrix, the share of its largest singular value that counts as 0."""
    dtype = real_part(type_of(x).dtype)
    rtol = max(x.shape[-2:]) * float(np.finfo(dtype).eps) if rtol is None else rtol
    like = shapes.full_on_device_of(x, type_of(x)._replace(shape=(), dtype=dtype), 0)
    return broadcast_to(cast(together([like, rtol])[1], dtype), x.shape[:-2])


@standard
def pinv(x: Array, /, *, rtol: Any = None) -> Array:
    if 0 in x.shape:
        return copy(matrix_transpose(inexact(x)))

    def invert(a: Array) -> Array:
        return linalg.pinv(a, *linalg.pinv_factors(a, expand_dims(_tolerance(a, rtol), -1)))

    return _factorised("pinv", invert, x, square=False)


@standard
def matrix_rank(x: Array, /, *, rtol: Any = None) -> Array:
    x = widened(inexact(_matrices("matrix_rank", x)))
    values = linalg.svdvals(each.stop_gradient(x))
    largest = span(values, values.ndim - 1, min(1, values.shape[-1]))
    least = each.multiply(expand_dims(_tolerance(x, rtol), -1), largest)
    return statistics.count_nonzero(each.greater(values, least), -1)


@standard
def matrix_power(x: Array, n: int, /) -> Array:
    n = operator.index(n)
    base = inv(x) if n < 0 else _matrices("matrix_power", x, square=True)
    factors = []
    for i, bit in enumerate(reversed(f"{abs(n):b}")):
        base = matmul(base, base) if i else base
        factors += [base] * (bit == "1")
    return fresh(functools.reduce(matmul, factors), x) if n else copy(linalg.identity(x))


@standard
def diagonal(x: Array, /, *, offset: int = 0) -> Array:
    rows, columns = _matrices("diagonal", x).shape[-2:]
    first_row, first_column = max(-offset, 0), max(offset, 0)
    count = max(0, min(rows - first_row, columns - first_column))
    start = first_row * columns + first_column if count else 0
    line = shapes.reshape(x, (*x.shape[:-2], rows * columns))
    return span(line, line.ndim - 1, start, start + count * (columns + 1), columns + 1)


@standard
def trace(x: Array, /, *, offset: int = 0, dtype: Any = None) -> Array:
    return statistics.sum(diagonal(x, offset=offset), -1, dtype)


@standard
def outer(x1: Array, x2: Array, /) -> Array:
    return elementwise.multiply(expand_dims(flat(x1), 1), flat(x2))


@standard
def cross(x1: Array, x2: Array, /, *, axis: int = -1) -> Array:
    a, b = (unstack(x, axis=axis) for x in together([x1, x2]))
    if len(a) != 3 or len(b) != 3:
        raise ArgumentError(f"cross needs 3 elements along axis {axis}, not {len(a)} and {len(b)}")
    terms = [
        each.subtract(each.multiply(a[i], b[j]), each.multiply(a[j], b[i]))
        for i, j in ((1, 2), (2, 0), (0, 1))
    ]
    return stack(terms, axis)


@standard
def vector_norm(x: Array, /, *, axis: Any = None, keepdims: bool = False, ord: Any = 2) -> Array:
    x = inexact(x)
    wide, order = widened(x), float(ord)
    dtype = real_part(type_of(x).dtype)
    total = functools.partial(statistics.sum, axis=axis, keepdims=keepdims)
    if order == 2:
        return cast(statistics.root(total(statistics.squared(wide))), dtype)
    size = each.abs(wide)
    if order == 1 or (order == math.inf and 0 in type_of(x).shape):
        y = total(size)
    elif math.isinf(order):
        y = (statistics.max if order > 0 else statistics.min)(size, axis, keepdims=keepdims)
    elif order == 0:
        y = total(each.where(elementwise.isnan(size), 1.0, each.sign(size)))  # NaN is nonzero
    else:
        y = statistics.root(total(statistics.root(size, order)), 1 / order)
    return cast(y, dtype)


@standard
def matrix_norm(x: Array, /, *, keepdims: bool = False, ord: Any = "fro") -> Array:
    x = inexact(_matrices("matrix_norm", x))
    if ord == "fro":
        y = vector_norm(x, axis=(-2, -1))
    elif ord == "nuc":
        y = statistics.sum(svdvals(x), -1)
    elif ord in (2, -2, 1, -1, math.inf, -math.inf):
        lines = svdvals(x) if abs(ord) == 2 else vector_norm(x, axis=-1 - (abs(ord) == 1), ord=1)
        y = vector_norm(lines, axis=-1, ord=math.copysign(math.inf, ord))
    else:
        raise ArgumentError(f"matrix_norm: ord must be 'fro', 'nuc', ±1, ±2 or ±inf, not {ord!r}")
    return expand_dims(y, (-2, -1)) if keepdims else y
