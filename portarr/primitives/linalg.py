"""Factorisations and the Fourier transform, over any leading axes.

The gradients follow Giles (2008), Townsend (2016) for the SVD, Liao et al. (2019) for QR, and
Golub and Pereyra (1973) for the pseudo-inverse.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from portarr.dispatch.arrays import dtype_of
from portarr.dispatch.backend import Array
from portarr.dispatch.batches import leading, merged, parted
from portarr.dispatch.dtypes import COMPLEX, complex_of, real_part
from portarr.dispatch.interpreter import Type, site_of, type_of
from portarr.dispatch.primitive import Primitive, Pullbacks, entry
from portarr.dispatch.registry import backend_of
from portarr.errors import ArgumentError, GradientError
from portarr.ops.products import matmul
from portarr.primitives import elementwise as each
from portarr.primitives import elimination, reductions
from portarr.primitives.shapes import (
    along,
    arange,
    broadcast_to,
    concat,
    full_on_device_of,
    part,
    permute_dims,
    reshape,
)


class LinAlgError(ArgumentError, np.linalg.LinAlgError):
    """A matrix is singular or not positive definite, or is otherwise beyond an algorithm."""


def _refuse(xp: Any, failed: Array, message: str) -> Array:
    backend = backend_of(failed)
    if backend.concrete(failed) and not backend.recorder([failed]) and bool(xp.any(failed)):
        raise LinAlgError(message)
    return failed


refuse: Primitive = entry(
    Primitive(
        "refuse",
        run=_refuse,
        infer=lambda failed, message: type_of(failed),
        batch=lambda size, mapped, *args: refuse(*args),
    )
)
"""`refuse(failed, message)` is `failed`. If that can be read, it raises for any true element."""
refuse.raises = refuse.may_pass_on = True


def nan_where(failed: Array, x: Array) -> Array:
    """`x`, with NaN for the matrices that `failed`, and for their gradients."""
    one = full_on_device_of(x, Type((), dtype_of(x)), 1)
    return x * _scalar(each.where(failed, np.nan, one))


def _entry(name: str, infer: Any, pullbacks: Any, run: Any = None) -> Primitive:
    def by_name(xp: Any, *args: Any) -> Any:
        result = getattr(xp.linalg, name)(*args)
        return tuple(result) if isinstance(result, tuple | list) else result

    primitive = Primitive(name, run=run or by_name, infer=infer, pullbacks=pullbacks)
    primitive.batch = leading(primitive)
    primitive.raises = name != "fft"
    return entry(primitive)


def _sized(a: Array, *sizes: int, dtype: Callable[[str], str] = str) -> Type:
    """The type of a result that has these axes in place of a matrix's."""
    return Type((*a.shape[:-2], *sizes), dtype(dtype_of(a)))


def adjoint(a: Array) -> Array:
    """The conjugate transpose of each matrix."""
    return each.conjugate(permute_dims(a, (*range(a.ndim - 2), a.ndim - 1, a.ndim - 2)))


def _product(*factors: Array) -> Array:
    return factors[0] if len(factors) == 1 else matmul(factors[0], _product(*factors[1:]))


def _row(v: Array) -> Array:
    return reshape(v, (*v.shape[:-1], 1, v.shape[-1]))


def _column(v: Array) -> Array:
    return reshape(v, (*v.shape, 1))


def _scalar(v: Array) -> Array:
    return reshape(v, (*v.shape, 1, 1))


def _as(x: Array, like: Array) -> Array:
    return x if type_of(x).dtype == dtype_of(like) else each.astype(x, dtype_of(like))


def _compared(test: Primitive, a: Array) -> Array:
    """For each element of a square matrix, `test(row, column)`."""
    positions = arange(site_of(a), a.shape[-1], "int32")
    return test(_column(positions), positions)


def identity(a: Array) -> Array:
    """Identity matrices with the shape, dtype and device of the square matrices `a`."""
    return broadcast_to(_as(_compared(each.equal, a), a), tuple(a.shape))


def _hermitian(a: Array) -> Array:
    """The Hermitian matrix that has the lower triangle of `a`."""
    mirrored = each.where(_compared(each.equal, a), (a + adjoint(a)) / 2, adjoint(a))
    return each.where(_compared(each.greater, a), a, mirrored)


def _triangle(a: Array, lower: bool, strict: bool) -> Array:
    """One triangle of square matrices, without the diagonal if `strict`."""
    if strict:
        return each.where(_compared(each.greater if lower else each.less, a), a, 0)
    return each.where(_compared(each.less if lower else each.greater, a), 0, a)


def _diagonal(a: Array) -> Array:
    size = a.shape[-1]
    line = reshape(a, (*a.shape[:-2], size * size))
    return part(line, along(tuple(line.shape), line.ndim - 1, range(0, size * size, size + 1)))


def has_zero_pivot(a: Array) -> Array:
    """For each triangular matrix, whether it is singular."""
    return reductions.any(each.equal(_diagonal(a), 0), (a.ndim - 2,))


def has_failed(factor: Array) -> Array:
    """For each result of `cholesky`, whether it is no factor."""
    finite = each.less(each.abs(_diagonal(each.stop_gradient(factor))), np.inf)
    return reductions.any(each.logical_not(finite), (factor.ndim - 2,))


def _from_the_right(b: Array, a: Array, lower: bool) -> Array:
    """`b` times the inverse of the triangular `a`."""
    return adjoint(solve_triangular(adjoint(a), adjoint(b), not lower, False))


def _or_zeros(g: Array | None, y: Array) -> Array:
    return full_on_device_of(y, type_of(y), 0) if g is None else g


def _over(numerator: Array, gaps: Array, g: Array) -> Array:
    """`numerator / gaps`, with a zero diagonal. Equal values do no harm where `g` is all zero."""
    used = reductions.any(each.not_equal(g, 0), (g.ndim - 2, g.ndim - 1))
    divides = each.logical_and(_compared(each.not_equal, gaps), _scalar(used))
    return each.where(_compared(each.equal, gaps), 0, numerator / each.where(divides, gaps, 1))


def _solve(x: Array, a: Array, b: Array) -> Pullbacks:
    def of_b(g: Array) -> Array:
        return solve(adjoint(a), g)

    return (lambda g: -matmul(of_b(g), adjoint(x))), of_b


solve: Primitive = _entry("solve", lambda a, b: type_of(b), _solve)
"""`solve(a, b)`, for matrices with the same leading axes."""


def _solve_triangular(x: Array, a: Array, b: Array, lower: bool, unit: bool) -> Pullbacks:
    def of_b(g: Array) -> Array:
        return solve_triangular(adjoint(a), g, not lower, unit)

    return (lambda g: _triangle(matmul(-of_b(g), adjoint(x)), lower, strict=unit)), of_b


solve_triangular: Primitive = _entry(
    "solve_triangular", lambda a, b, *how: type_of(b), _solve_triangular, elimination.substituted
)
"""`solve_triangular(a, b, lower, unit)`, for matrices with the same leading axes. It reads one
triangle, and no diagonal if `unit`. For a singular one it raises, or is not finite."""


def _solve_triangular_batch(size: int, mapped: Sequence[bool], *args: Any) -> Array:
    a, b, *how = args
    if mapped[0]:
        return leading(solve_triangular)(size, mapped, *args)
    last = a.ndim - 1  # a batch of right-hand sides alone is one with more columns
    return parted(solve_triangular(a, merged(b, last), *how), size, b.shape[-1], last)


solve_triangular.batch = _solve_triangular_batch


def _cholesky(y: Array, a: Array) -> Pullbacks:
    def pull(g: Array) -> Array:
        # So that a failure which the caller has discarded puts no NaN in the gradient.
        lower = each.where(_scalar(has_failed(y)), identity(y), y)
        inner = _hermitian(matmul(adjoint(lower), g)) / 2
        return _from_the_right(solve_triangular(adjoint(lower), inner, False, False), lower, True)

    return (pull,)


cholesky = _entry("cholesky", type_of, _cholesky, elimination.cholesky_or_nan)
"""The lower factor, from the lower triangle. A failure leaves NaN or infinity on its diagonal."""


def _slogdet(y: tuple[Array, Array], a: Array) -> Pullbacks:
    def pull(gs: Any) -> Array:
        g = _as(_or_zeros(gs[1], y[1]), a)
        if gs[0] is not None and dtype_of(a) in COMPLEX:
            g = g + _as(each.imag(each.conj(y[0]) * gs[0]), a) * 1j
        return _scalar(g) * solve(adjoint(a), identity(a))

    return (pull,)


slogdet = _entry("slogdet", lambda a: (_sized(a), _sized(a, dtype=real_part)), _slogdet)


def _small_cofactors(a: Array) -> Array:
    """Of matrices of two or three rows, for which they are short polynomials."""
    size = a.shape[-1]

    def rolled(*steps: int) -> Array:
        x = a
        for axis, step in enumerate(steps, a.ndim - 2):
            spans = (along(tuple(a.shape), axis, span) for span in (range(step, size), range(step)))
            x = concat(axis, *(part(x, span) for span in spans))
        return x

    if size == 2:
        return each.where(_compared(each.equal, a), rolled(1, 1), -rolled(1, 1))
    return rolled(1, 1) * rolled(2, 2) - rolled(1, 2) * rolled(2, 1)


def _det(y: Array, a: Array) -> Pullbacks:
    def pull(g: Array) -> Array:
        if a.shape[-1] in (2, 3):
            return _scalar(g) * each.conjugate(_small_cofactors(a))
        singular, one = _scalar(each.equal(y, 0)), identity(a)
        regular = each.conjugate(_scalar(y)) * solve(adjoint(each.where(singular, one, a)), one)
        # A singular matrix has no inverse, and its cofactors come from its singular values.
        u, s, vh = svd(each.where(singular, a, one), False)
        others = reductions.prod(each.where(_compared(each.equal, a), 1, _row(s)), (s.ndim,))
        phase = each.conjugate(_scalar(slogdet(u)[0] * slogdet(vh)[0]))
        cofactors = phase * matmul(u * _row(_as(others, a)), vh)
        return _scalar(g) * each.where(singular, cofactors, regular)

    return (pull,)


det = _entry("det", _sized, _det)


def _eigh(y: tuple[Array, Array], a: Array) -> Pullbacks:
    values, vectors = y

    def pull(gs: Any) -> Array:
        inner = identity(a) * _row(_as(_or_zeros(gs[0], values), a))
        if gs[1] is not None:
            turned, gaps = matmul(adjoint(vectors), gs[1]), _row(values) - _column(values)
            inner = inner + _over((turned - adjoint(turned)) / 2, _as(gaps, a), gs[1])
        return _product(vectors, inner, adjoint(vectors))

    return (pull,)


def _eigvalsh(y: Array, a: Array) -> Pullbacks:
    def pull(g: Array) -> Array:
        vectors = eigh(a)[1]
        return matmul(vectors * _row(_as(g, a)), adjoint(vectors))

    return (pull,)


eigh = _entry("eigh", lambda a: (_sized(a, a.shape[-1], dtype=real_part), type_of(a)), _eigh)
eigvalsh = _entry("eigvalsh", lambda a: _sized(a, a.shape[-1], dtype=real_part), _eigvalsh)


def _eig(y: tuple[Array, Array], a: Array) -> Pullbacks:
    values, vectors = y

    def pull(gs: Any) -> Array:
        one, back = identity(vectors), adjoint(vectors)
        inner = one * _row(_or_zeros(gs[0], values))
        if gs[1] is not None:
            turned = matmul(back, gs[1])
            # Each vector keeps its length.
            turned = turned - _product(back, vectors, one * _as(each.real(turned), one))
            inner = inner + _over(turned, each.conj(_row(values) - _column(values)), gs[1])
        return solve(back, matmul(inner, back))

    return (pull,)


def _run_eig(xp: Any, a: Array) -> tuple[Array, ...]:
    # NumPy's results are real where they happen to be.
    return tuple(each.astype(y, complex_of(dtype_of(a))) for y in xp.linalg.eig(a))


eig = _entry(
    "eig",
    lambda a: tuple(_sized(a, *a.shape[-n:], dtype=complex_of) for n in (1, 2)),
    _eig,
    _run_eig,
)


def _leading(x: Array, axis: int, count: int) -> Array:
    return part(x, along(tuple(x.shape), x.ndim + axis, range(count)))


def _cancelling(turn: Array, values: Array, g: Array) -> Array:
    """The pairs of close singular values whose `turn` is only the rounding of products with `g`."""
    eps = float(np.finfo(dtype_of(values)).eps)
    sizes = reductions.sum(each.abs(g), (g.ndim - 2,))
    gaps, totals = each.abs(_row(values) - _column(values)), _row(values) + _column(values)
    rounding = (_row(sizes) + _column(sizes)) * (8 * eps)
    return each.logical_and(each.less(gaps, totals * eps**0.5), each.less(each.abs(turn), rounding))


def _svd(y: tuple[Array, Array, Array], a: Array, whole: bool) -> Pullbacks:
    whole_u, values, whole_vh = y

    def pull(gs: Any) -> Array:
        # The columns that only complete a basis are arbitrary, and have no gradient.
        k = values.shape[-1]
        u, v = _leading(whole_u, -1, k), adjoint(_leading(whole_vh, -2, k))
        s = _as(values, a)
        diagonal = _row(_as(_or_zeros(gs[1], values), a))
        if gs[0] is None and gs[2] is None:
            return matmul(u * diagonal, adjoint(v))
        gu = _leading(_or_zeros(gs[0], whole_u), -1, k)
        gv = adjoint(_leading(_or_zeros(gs[2], whole_vh), -2, k))
        left, right = matmul(adjoint(u), gu), matmul(adjoint(v), gv)
        turn_u, turn_v = left - adjoint(left), right - adjoint(right)
        both = concat(gu.ndim - 2, gu, gv)
        gaps = _row(s * s) - _column(s * s)
        turns = turn_u * _row(s) + _column(s) * turn_v
        if gs[1] is None:
            # For a function such as u @ vh, the two turns cancel and so does the gap. Between
            # close values, that must not be left to rounding.
            cancels = _cancelling(turn_u + turn_v, values, both)
            turns = each.where(cancels, (turn_u - turn_v) / 2, turns)
            gaps = each.where(cancels, _row(s) + _column(s), gaps)
        inner = _over(turns, gaps, both)
        used = reductions.any(each.not_equal(both, 0), (both.ndim - 2,))
        divisor = _row(each.where(used, s, 1))
        if dtype_of(a) in COMPLEX:
            diagonal = diagonal + turn_u / (2 * divisor)
        total = _product(u, inner + identity(inner) * diagonal, adjoint(v))
        if a.shape[-2] > k:
            total = total + matmul((gu - matmul(u, left)) / divisor, adjoint(v))
        if a.shape[-1] > k:
            total = total + matmul(u, adjoint((gv - matmul(v, right)) / divisor))
        return total

    return (pull,)


def _svd_types(a: Array, whole: bool) -> tuple[Type, Type, Type]:
    rows, columns = a.shape[-2:]
    k = min(rows, columns)
    left, right = (rows, columns) if whole else (k, k)
    return _sized(a, rows, left), _sized(a, k, dtype=real_part), _sized(a, right, columns)


def _svdvals(y: Array, a: Array) -> Pullbacks:
    def pull(g: Array) -> Array:
        u, _, vh = svd(a, False)
        return matmul(u * _row(_as(g, a)), vh)

    return (pull,)


svd: Primitive = _entry(
    "svd", _svd_types, _svd, lambda xp, a, whole: tuple(xp.linalg.svd(a, full_matrices=whole))
)
svdvals = _entry("svdvals", lambda a: _svd_types(a, False)[1], _svdvals)


def _qr(y: tuple[Array, Array], a: Array, mode: str) -> Pullbacks:
    q, r = y
    rows, columns = a.shape[-2:]

    def of_tall(gq: Array, gr: Array, r: Array) -> Array:
        inner = matmul(r, adjoint(gr)) - matmul(adjoint(gq), q)
        singular = refuse(has_zero_pivot(r), "qr has no gradient for a matrix of deficient rank")
        pulled = nan_where(singular, gq + matmul(q, _hermitian(inner)))
        return _from_the_right(pulled, adjoint(r), True)

    def pull(gs: Any) -> Array:
        if mode == "complete" and rows > columns:
            raise GradientError(
                "qr of a tall matrix has no gradient with mode='complete', since the columns that "
                "complete Q are arbitrary; use mode='reduced'"
            )
        gq, gr = map(_or_zeros, gs, y)
        if rows >= columns:
            return of_tall(gq, gr, r)
        rest = along(tuple(a.shape), a.ndim - 1, range(rows, columns))
        gq = gq + matmul(part(a, rest), adjoint(part(gr, rest)))
        square = of_tall(gq, _leading(gr, -1, rows), _leading(r, -1, rows))
        return concat(a.ndim - 1, square, matmul(q, part(gr, rest)))

    return (pull,)


def _qr_types(a: Array, mode: str) -> tuple[Type, Type]:
    rows, columns = a.shape[-2:]
    k = rows if mode == "complete" else min(rows, columns)
    return _sized(a, rows, k), _sized(a, k, columns)


qr = _entry("qr", _qr_types, _qr, lambda xp, a, mode: tuple(xp.linalg.qr(a, mode=mode)))


def _lu(y: tuple[Array, Array, Array], a: Array) -> Pullbacks:
    p, lower, upper = y
    rows, columns = a.shape[-2:]
    size = min(rows, columns)

    def pull(gs: Any) -> Array:
        gl, gu = map(_or_zeros, gs[1:], y[1:])
        back, u = adjoint(_leading(lower, -2, size)), _leading(upper, -1, size)
        if rows <= columns:  # nothing is divided by the last pivot, which may then be 0
            last = each.equal(arange(site_of(a), size, "int32"), size - 1)
            u = each.where(each.logical_and(last, _column(last)), 1, u)
        # What lies beyond the square is a triangular solve by one of the square's factors.
        if rows < columns:
            rest = along(tuple(upper.shape), a.ndim - 1, range(size, columns))
            beyond = solve_triangular(back, part(gu, rest), False, True)
            gl, gu = gl - matmul(beyond, adjoint(part(upper, rest))), _leading(gu, -1, size)
        elif rows > columns:
            rest = along(tuple(lower.shape), a.ndim - 2, range(size, rows))
            beyond = _from_the_right(part(gl, rest), adjoint(u), True)
            gl, gu = _leading(gl, -2, size), gu - matmul(adjoint(part(lower, rest)), beyond)
        inner = each.where(_compared(each.greater, u), matmul(back, gl), matmul(gu, adjoint(u)))
        total = _from_the_right(solve_triangular(back, inner, False, True), adjoint(u), True)
        if rows != columns:
            total = concat(a.ndim - 1 - (rows > columns), total, beyond)
        return matmul(each.stop_gradient(p), total)

    return (pull,)


def _lu_types(a: Array) -> tuple[Type, Type, Type]:
    return _sized(a, a.shape[-2], a.shape[-2]), *_qr_types(a, "reduced")


lu = _entry("lu", _lu_types, _lu, elimination.pivoted_lu)
"""`p`, `l` and `u`, of matrices that are not empty."""


def pinv_factors(a: Array, rtol: Any) -> tuple[Array, Array]:
    """Two constants whose product is the pseudo-inverse. `rtol` is a number, or columns."""
    u, s, vh = svd(each.stop_gradient(a), False)
    kept = each.greater(s, rtol * _leading(s, -1, 1))
    inverted = each.where(kept, 1 / each.where(kept, s, 1), 0)
    return adjoint(vh) * _row(_as(inverted, a)), adjoint(u)


def _pinv(p: Array, a: Array, *factors: Array) -> Pullbacks:
    def of_tall(a: Array, p: Array, g: Array) -> Array:
        back = adjoint(p)
        left, right = _product(adjoint(g), p, back), _product(back, p, adjoint(g))
        beyond = left - _product(a, p, left) + right - _product(right, p, a)
        return beyond - _product(back, g, back)

    def pull(g: Array) -> Array:
        if a.shape[-2] >= a.shape[-1]:
            return of_tall(a, p, g)
        return adjoint(of_tall(*map(adjoint, (a, p, g))))  # which makes no square of the long side

    return pull, *(lambda g, x=x: each.zeros(x) for x in factors)


pinv = _entry(
    "pinv",
    lambda a, *factors: _sized(a, a.shape[-1], a.shape[-2]),
    _pinv,
    lambda xp, a, left, right: matmul(left, right),
)
"""`pinv(a, *pinv_factors(a, rtol))` is their product, with its gradient at a constant rank."""

fft: Primitive = _entry(
    "fft",
    lambda z, backwards: type_of(z),
    lambda y, z, backwards: (lambda g: fft(g, not backwards),),
    lambda xp, z, backwards: xp.fft.ifft(z, norm="forward") if backwards else xp.fft.fft(z),
)
"""`fft(z, backwards)`, of a complex array along its last axis, and unscaled both ways."""
