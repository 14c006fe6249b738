"""Checking the matrices of `portarr.linalg`, and bringing them to the dtype in which it works."""

import math
from collections.abc import Callable

from portarr.dispatch.arrays import common_backend, dtype_of
from portarr.dispatch.backend import Array
from portarr.dispatch.dtypes import COMPLEX, HALF
from portarr.ops.operands import NUMERIC, broadcast, checked_dtype, misfit
from portarr.ops.products import matmul
from portarr.primitives import elementwise as each
from portarr.primitives.linalg import adjoint
from portarr.primitives.shapes import broadcast_to, inverse, permute_dims, reshape
from portarr.standard import elementwise, statistics
from portarr.standard.operands import FLOAT_KIND, cast, together, widened


def working(op: str, square: bool, **arrays: Array) -> tuple[list[Array], str]:
    """The arrays in one dtype of float32 or wider, and their common one. The first is matrices."""
    for name, x in arrays.items():
        checked_dtype(op, name, x, NUMERIC | {"bool"})
    name, a = next(iter(arrays.items()))
    if a.ndim < 2 or (square and a.shape[-2] != a.shape[-1]):
        raise misfit(op, f"{name} must have shape (..., {'n' if square else 'm'}, n)", **arrays)
    common_backend(op, [*arrays.values()])
    promoted = together([*arrays.values()], FLOAT_KIND)
    return [*map(widened, promoted)], dtype_of(promoted[0])


def narrowed(y: Array, dtype: str) -> Array:
    """A result for arguments of that dtype."""
    return cast(y, dtype) if dtype in HALF and dtype_of(y) not in COMPLEX else y


def finite_or_zero(a: Array) -> tuple[Array, Array]:
    """The matrices with zeros in place of each that holds NaN or infinity, and which those are.

    Given such a matrix, LAPACK's iterations fail, or may never end.
    """
    broken = each.logical_not(statistics.all(elementwise.isfinite(a), (-2, -1)))
    return each.where(reshape(broken, (*broken.shape, 1, 1)), 0, a), broken


def solved(op: str, solve: Callable[[Array, Array], Array], square: bool, **given: Array) -> Array:
    """`solve(a, b)` for matrices and their right-hand sides, which it gets with the same batch.

    Where several right-hand sides share a matrix they become its columns, so it is never repeated.
    """
    (a, b), dtype = working(op, square, **given)
    is_vector, (rows, unknowns) = b.ndim == 1, a.shape[-2:]
    b = reshape(b, (*b.shape, 1)) if is_vector else b
    batch = broadcast(a.shape[:-2], b.shape[:-2])
    if batch is None or b.ndim < 2 or b.shape[-2] != rows:
        rule = f"b must have shape ({rows},), or (..., {rows}, k) with batch axes that broadcast"
        raise misfit(op, rule, **given)
    rank, columns = len(batch), b.shape[-1]
    if 0 in (*batch, rows, unknowns, columns):
        x = matmul(adjoint(a), b)  # which is empty or zero, and has a gradient
    elif tuple(a.shape[:-2]) == batch:
        x = solve(a, b if b.shape[:-2] == batch else broadcast_to(b, (*batch, rows, columns)))
    else:
        lengths = (1,) * (rank + 2 - a.ndim) + tuple(a.shape[:-2])
        kept = [i for i in range(rank) if lengths[i] != 1]
        shared = [i for i in range(rank) if lengths[i] == 1]
        order, leading = (*kept, rank, *shared, rank + 1), [batch[i] for i in kept]
        trailing = [*(batch[i] for i in shared), columns]
        b = permute_dims(broadcast_to(b, (*batch, rows, columns)), order)
        wide = reshape(b, (*leading, rows, math.prod(trailing)))
        x = solve(reshape(a, (*leading, rows, unknowns)), wide)
        x = permute_dims(reshape(x, (*leading, unknowns, *trailing)), inverse(order))
    return narrowed(reshape(x, tuple(x.shape[:-1])) if is_vector else x, dtype)
