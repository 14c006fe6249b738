"""Linear systems, and the factorisations that solve them."""

import math

import numpy as np

from portarr.dispatch.arrays import dtype_of
from portarr.dispatch.backend import A, Array
from portarr.dispatch.interpreter import Type
from portarr.linalg.operands import finite_or_zero, narrowed, solved, working
from portarr.ops.operands import flag
from portarr.ops.products import matmul
from portarr.primitives import elementwise as each
from portarr.primitives import linalg, shapes
from portarr.standard.linalg import cholesky_factor
from portarr.standard.manipulation import matrix_transpose, span
from portarr.standard.operands import copy


def _unless_singular(op: str, a: Array, b: Array) -> Array:
    """`b`, for triangular matrices `a` that have solutions."""
    message = (
        f"{op}: a matrix is singular, as its diagonal holds 0; portarr.linalg.lstsq takes such"
    )
    return linalg.nan_where(linalg.refuse(linalg.has_zero_pivot(a), message), b)


def solve_triangular(
    a: A, b: A, *, lower: bool = False, transpose: bool = False, unit_diagonal: bool = False
) -> A:
    """Solve `a @ x = b`, or `a.mT @ x = b`, reading only one triangle of `a`.

    `b` is one vector, or matrices. With `unit_diagonal`, the diagonal counts as ones.

    >>> solve_triangular(np.array([[2.0, 1.0], [0.0, 4.0]]), np.array([4.0, 8.0]))
    array([1., 2.])
    """
    op = "solve_triangular"
    lower, transpose = flag(op, "lower", lower), flag(op, "transpose", transpose)
    unit = flag(op, "unit_diagonal", unit_diagonal)

    def solve(a: Array, b: Array) -> Array:
        b = b if unit else _unless_singular(op, a, b)
        a = matrix_transpose(a) if transpose else a
        return linalg.solve_triangular(a, b, lower != transpose, unit)

    return solved(op, solve, square=True, a=a, b=b)


def cho_solve(factor: A, b: A) -> A:
    """Solve `a @ x = b`, given the lower Cholesky factor of `a`.

    >>> cho_solve(cholesky(np.array([[4.0, 2.0], [2.0, 2.0]])), np.array([8.0, 6.0]))
    array([1., 2.])
    """

    def solve(factor: Array, b: Array) -> Array:
        half = linalg.solve_triangular(
            factor, _unless_singular("cho_solve", factor, b), True, False
        )
        return linalg.solve_triangular(linalg.adjoint(factor), half, False, False)

    return solved("cho_solve", solve, square=True, factor=factor, b=b)


def cholesky(a: A, *, upper: bool = False, check: bool = True) -> A:
    """The lower factor of positive definite matrices, from their lower triangles; or the upper.

    With `check=False`, each matrix that has no factor gives NaN, and the others their factors.

    >>> cholesky(np.array([[[4.0]], [[-1.0]]]), check=False).ravel()
    array([ 2., nan])
    """
    op = "cholesky"
    (matrices,), dtype = working(op, square=True, a=a)
    factor = cholesky_factor(matrices, flag(op, "upper", upper), flag(op, "check", check))
    return narrowed(factor, dtype)


def lu(a: A) -> tuple[A, A, A]:
    """A permutation matrix, a unit lower triangle and an upper one, with `a = p @ l @ u`.

    >>> lu(np.array([[1.0, 3.0], [2.0, 4.0]]))[2]
    array([[2., 4.],
           [0., 1.]])
    """
    (matrices,), dtype = working("lu", square=False, a=a)
    p, lower, upper = _empty_lu(matrices) if 0 in matrices.shape else linalg.lu(matrices)
    return narrowed(each.stop_gradient(p), dtype), narrowed(lower, dtype), narrowed(upper, dtype)


def _empty_lu(a: Array) -> tuple[Array, Array, Array]:
    size, square = min(a.shape[-2:]), Type((*a.shape[:-1], a.shape[-2]), dtype_of(a))
    p = linalg.identity(shapes.full_on_device_of(a, square, 0))
    return copy(p), copy(span(a, a.ndim - 1, size)), copy(span(a, a.ndim - 2, size))


def _least_squares(a: Array, b: Array) -> Array:
    a, broken = finite_or_zero(a)
    # Rounding leaves less than this of a zero singular value. The default of `pinv` grows as the
    # rows do, and in float32 would be above 0.1 for a million of them.
    cutoff = 2 * math.sqrt(sum(a.shape[-2:])) * float(np.finfo(dtype_of(a)).eps)
    left, right = linalg.pinv_factors(a, cutoff)
    # A factor at a time leaves a small residual, as their product does not. That has the gradient.
    x = matmul(left, matmul(right, each.stop_gradient(b)))
    followed = matmul(linalg.pinv(a, left, right), b)
    return linalg.nan_where(broken, x + (followed - each.stop_gradient(followed)))


def lstsq(a: A, b: A) -> A:
    """Of the `x` that bring `a @ x` nearest to `b`, the one of least norm.

    A singular value counts as 0 below `2 * sqrt(m + n) * eps` of the largest.

    >>> lstsq(np.array([[1.0, 1.0]]), np.array([2.0])).round(6)
    array([1., 1.])
    """
    return solved("lstsq", _least_squares, square=False, a=a, b=b)
