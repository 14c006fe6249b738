"""What the standard's `linalg` lacks, on real arrays of a library that has only the standard.

The recursions halve a matrix, so that most of their work is in matrix products.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from portarr.dispatch.arrays import astype, dtype_of
from portarr.dispatch.backend import Array
from portarr.dispatch.dtypes import COMPLEX
from portarr.dispatch.registry import backend_of


@dataclass(frozen=True)
class Leaves:
    """Where the recursions end. A method gives None for a matrix that is to be halved."""

    block: int = 32
    """The most rows of a triangle that are left to the library's `solve`."""

    def solution(self, xp: Any, a: Array, b: Array, lower: bool, unit: bool) -> Array | None:
        return _by_solve(xp, a, b, lower, unit) if a.shape[-1] <= self.block else None

    def factors(self, a: Array) -> tuple[Array, Array] | None:
        """Both in one matrix, and a column that names the row of `a` behind each of theirs."""
        return None


_USUAL = Leaves()


def _positions(xp: Any, count: int, like: Array) -> Array:
    return xp.arange(count, device=backend_of(like).device_argument(like))


def substituted(
    xp: Any, a: Array, b: Array, lower: bool, unit: bool, leaves: Leaves = _USUAL
) -> Array:
    """The solution for one triangle of `a`."""
    size = a.shape[-1]
    if size <= 1 or 0 in b.shape:
        return xp.astype(b, b.dtype, copy=True) if unit or 0 in b.shape else b / a
    if (x := leaves.solution(xp, a, b, lower, unit)) is not None:
        return x
    halves = slice(0, size // 2), slice(size // 2, size)
    first, second = halves if lower else halves[::-1]
    known = substituted(xp, a[..., first, first], b[..., first, :], lower, unit, leaves)
    rest = b[..., second, :] - xp.matmul(a[..., second, first], known)
    other = substituted(xp, a[..., second, second], rest, lower, unit, leaves)
    return xp.concat([known, other] if lower else [other, known], axis=-2)


def _by_solve(xp: Any, a: Array, b: Array, lower: bool, unit: bool) -> Array:
    # Elimination finds nothing to exchange in an upper triangle, so this is back substitution.
    if lower:
        a, b = xp.flip(a, axis=(-2, -1)), xp.flip(b, axis=-2)
        x = xp.flip(_by_solve(xp, a, b, False, unit), axis=-2)
        return xp.astype(x, x.dtype, copy=True)  # since few libraries take negative strides
    if not unit:
        return xp.linalg.solve(xp.triu(a), b)
    positions = _positions(xp, a.shape[-1], a)
    identity = astype(positions[:, None] == positions, dtype_of(a))
    return xp.linalg.solve(xp.triu(a, k=1) + identity, b)


def cholesky_or_nan(xp: Any, a: Array) -> Array:
    """The lower factors. A library raises for a whole batch, so failures are found by halves."""
    try:
        return xp.linalg.cholesky(a)
    except np.linalg.LinAlgError:
        count = math.prod(a.shape[:-2])
    if count == 1:
        return xp.full_like(a, math.nan)
    stack = xp.reshape(a, (count, *a.shape[-2:]))
    halves = stack[: count // 2, ...], stack[count // 2 :, ...]
    return xp.reshape(xp.concat([cholesky_or_nan(xp, half) for half in halves]), a.shape)


def pivoted_lu(xp: Any, a: Array, leaves: Leaves = _USUAL) -> tuple[Array, Array, Array]:
    """`p`, `l` and `u`, by partial pivoting as in Toledo (1997). `a` is not empty."""
    return unpacked(xp, *_eliminated(xp, a, _positions(xp, a.shape[-2], a)[:, None], leaves))


def unpacked(xp: Any, packed: Array, order: Array) -> tuple[Array, Array, Array]:
    """`p`, `l` and `u`, from what `Leaves.factors` gives."""
    rows, columns = packed.shape[-2:]
    size, dtype, positions = min(rows, columns), dtype_of(packed), _positions(xp, rows, packed)
    identity = astype(positions[:, None] == positions[:size], dtype)
    p = astype(positions[:, None] == xp.matrix_transpose(order), dtype)
    return p, xp.tril(packed[..., :size], k=-1) + identity, xp.triu(packed[..., :size, :])


def _eliminated(xp: Any, a: Array, positions: Array, leaves: Leaves) -> tuple[Array, Array]:
    """`Leaves.factors`, of any matrix."""
    if found := leaves.factors(a):
        return found
    rows, columns = a.shape[-2:]
    if rows == 1:
        return a, xp.broadcast_to(positions[:1, :], (*a.shape[:-1], 1))
    if columns == 1:
        return _eliminated_column(xp, a, positions[:rows, :])
    half = min(rows, columns) // 2
    left, order = _eliminated(xp, a[..., :half], positions, leaves)
    right = _reordered(xp, a[..., half:], order)
    upper = substituted(xp, left[..., :half, :], right[..., :half, :], True, True, leaves)
    below = left[..., half:, :]
    remaining = right[..., half:, :] - xp.matmul(below, upper)
    corner, later = _eliminated(xp, remaining, positions, leaves)
    top = xp.concat([left[..., :half, :], upper], axis=-1)
    bottom = xp.concat([_reordered(xp, below, later), corner], axis=-1)
    order = xp.concat([order[..., :half, :], _reordered(xp, order[..., half:, :], later)], axis=-2)
    return xp.concat([top, bottom], axis=-2), order


def _eliminated_column(xp: Any, a: Array, positions: Array) -> tuple[Array, Array]:
    # LAPACK's measure of a complex number, so that the pivots are the same as its own.
    sizes = xp.abs(xp.real(a)) + xp.abs(xp.imag(a)) if dtype_of(a) in COMPLEX else xp.abs(a)
    best = xp.astype(xp.argmax(sizes, axis=-2, keepdims=True), positions.dtype)
    others = xp.where(positions[1:, :] == best, positions[:1, :], positions[1:, :])
    order = xp.concat([best, others], axis=-2)
    column = _reordered(xp, a, order)
    pivot = column[..., :1, :]
    divisor = xp.where(pivot == 0, xp.ones_like(pivot), pivot)
    return xp.concat([pivot, column[..., 1:, :] / divisor], axis=-2), order


def _reordered(xp: Any, a: Array, order: Array) -> Array:
    if a.ndim == 2:  # which copies whole rows
        return xp.take(a, order[:, 0], axis=0)
    return xp.take_along_axis(a, xp.broadcast_to(order, a.shape), axis=-2)
