"""Factorisations and the Fourier transform, over any leading axes.

The gradients follow Giles (2008), Townsend (2016) for the SVD, and Liao et al. (2019) for QR.
"""

from collections.abc import Callable
from typing import Any

from portarr.dispatch.arrays import dtype_of
from portarr.dispatch.backend import Array
from portarr.dispatch.batches import leading
from portarr.dispatch.dtypes import COMPLEX, complex_of, real_part
from portarr.dispatch.interpreter import Type, site_of, type_of
from portarr.dispatch.primitive import Primitive, Pullbacks, entry
from portarr.errors import GradientError
from portarr.ops.products import matmul
from portarr.primitives import elementwise as each
from portarr.primitives import reductions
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


def _adjoint(a: Array) -> Array:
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
    mirrored = each.where(_compared(each.equal, a), (a + _adjoint(a)) / 2, _adjoint(a))
    return each.where(_compared(each.greater, a), a, mirrored)


def _from_the_right(b: Array, a: Array) -> Array:
    """`b` times the inverse of `a`."""
    return _adjoint(solve(_adjoint(a), _adjoint(b)))


def _or_zeros(g: Array | None, y: Array) -> Array:
    return full_on_device_of(y, type_of(y), 0) if g is None else g


def _over(numerator: Array, gaps: Array, g: Array) -> Array:
    """`numerator / gaps`, with a zero diagonal. Equal values do no harm where `g` is all zero."""
    used = reductions.any(each.not_equal(g, 0), (g.ndim - 2, g.ndim - 1))
    divides = each.logical_and(_compared(each.not_equal, gaps), _scalar(used))
    return each.where(_compared(each.equal, gaps), 0, numerator / each.where(divides, gaps, 1))


def _solve(x: Array, a: Array, b: Array) -> Pullbacks:
    def of_b(g: Array) -> Array:
        return solve(_adjoint(a), g)

    return (lambda g: -matmul(of_b(g), _adjoint(x))), of_b


solve: Primitive = _entry("solve", lambda a, b: type_of(b), _solve)
"""`solve(a, b)`, for matrices with the same leading axes."""


def _cholesky(lower: Array, a: Array) -> Pullbacks:
    def pull(g: Array) -> Array:
        inner = _hermitian(matmul(_adjoint(lower), g)) / 2
        return _from_the_right(solve(_adjoint(lower), inner), lower)

    return (pull,)


cholesky = _entry("cholesky", type_of, _cholesky)


def _slogdet(y: tuple[Array, Array], a: Array) -> Pullbacks:
    def pull(gs: Any) -> Array:
        g = _as(_or_zeros(gs[1], y[1]), a)
        if gs[0] is not None and dtype_of(a) in COMPLEX:
            g = g + _as(each.imag(each.conj(y[0]) * gs[0]), a) * 1j
        return _scalar(g) * solve(_adjoint(a), identity(a))

    return (pull,)


slogdet = _entry("slogdet", lambda a: (_sized(a), _sized(a, dtype=real_part)), _slogdet)


def _det(y: Array, a: Array) -> Pullbacks:
    def pull(g: Array) -> Array:
        singular, one = _scalar(each.equal(y, 0)), identity(a)
        regular = each.conjugate(_scalar(y)) * solve(_adjoint(each.where(singular, one, a)), one)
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
            turned, gaps = matmul(_adjoint(vectors), gs[1]), _row(values) - _column(values)
            inner = inner + _over((turned - _adjoint(turned)) / 2, _as(gaps, a), gs[1])
        return _product(vectors, inner, _adjoint(vectors))

    return (pull,)


def _eigvalsh(y: Array, a: Array) -> Pullbacks:
    def pull(g: Array) -> Array:
        vectors = eigh(a)[1]
        return matmul(vectors * _row(_as(g, a)), _adjoint(vectors))

    return (pull,)


eigh = _entry("eigh", lambda a: (_sized(a, a.shape[-1], dtype=real_part), type_of(a)), _eigh)
eigvalsh = _entry("eigvalsh", lambda a: _sized(a, a.shape[-1], dtype=real_part), _eigvalsh)


def _eig(y: tuple[Array, Array], a: Array) -> Pullbacks:
    values, vectors = y

    def pull(gs: Any) -> Array:
        one, back = identity(vectors), _adjoint(vectors)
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


def _svd(y: tuple[Array, Array, Array], a: Array, whole: bool) -> Pullbacks:
    whole_u, values, whole_vh = y

    def pull(gs: Any) -> Array:
        # The columns that only complete a basis are arbitrary, and have no gradient.
        k = values.shape[-1]
        u, v = _leading(whole_u, -1, k), _adjoint(_leading(whole_vh, -2, k))
        s = _as(values, a)
        diagonal = _row(_as(_or_zeros(gs[1], values), a))
        if gs[0] is None and gs[2] is None:
            return matmul(u * diagonal, _adjoint(v))
        gu = _leading(_or_zeros(gs[0], whole_u), -1, k)
        gv = _adjoint(_leading(_or_zeros(gs[2], whole_vh), -2, k))
        left, right = matmul(_adjoint(u), gu), matmul(_adjoint(v), gv)
        turn_u, turn_v = left - _adjoint(left), right - _adjoint(right)
        both = concat(gu.ndim - 2, gu, gv)
        gaps = _row(s * s) - _column(s * s)
        inner = _over(turn_u * _row(s) + _column(s) * turn_v, gaps, both)
        used = reductions.any(each.not_equal(both, 0), (both.ndim - 2,))
        divisor = _row(each.where(used, s, 1))
        if dtype_of(a) in COMPLEX:
            diagonal = diagonal + turn_u / (2 * divisor)
        total = _product(u, inner + identity(inner) * diagonal, _adjoint(v))
        if a.shape[-2] > k:
            total = total + matmul((gu - matmul(u, left)) / divisor, _adjoint(v))
        if a.shape[-1] > k:
            total = total + matmul(u, _adjoint((gv - matmul(v, right)) / divisor))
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
        inner = matmul(r, _adjoint(gr)) - matmul(_adjoint(gq), q)
        return _from_the_right(gq + matmul(q, _hermitian(inner)), _adjoint(r))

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
        gq = gq + matmul(part(a, rest), _adjoint(part(gr, rest)))
        square = of_tall(gq, _leading(gr, -1, rows), _leading(r, -1, rows))
        return concat(a.ndim - 1, square, matmul(q, part(gr, rest)))

    return (pull,)


def _qr_types(a: Array, mode: str) -> tuple[Type, Type]:
    rows, columns = a.shape[-2:]
    k = rows if mode == "complete" else min(rows, columns)
    return _sized(a, rows, k), _sized(a, k, columns)


qr = _entry("qr", _qr_types, _qr, lambda xp, a, mode: tuple(xp.linalg.qr(a, mode=mode)))


def _run_pinv(xp: Any, a: Array, rtol: Array) -> Array:
    u, s, vh = svd(a, False)
    kept = each.greater(s, _column(rtol) * _leading(s, -1, 1))
    inverted = each.where(kept, 1 / each.where(kept, s, 1), 0)
    return matmul(_adjoint(vh) * _row(_as(inverted, a)), _adjoint(u))


def _pinv(p: Array, a: Array, rtol: Array) -> Pullbacks:
    def pull(g: Array) -> Array:
        back = _adjoint(p)
        left, right = _product(_adjoint(g), p, back), _product(back, p, _adjoint(g))
        beyond = left - _product(a, p, left) + right - _product(right, p, a)
        return beyond - _product(back, g, back)

    return pull, lambda g: full_on_device_of(rtol, type_of(rtol), 0)


pinv = _entry("pinv", lambda a, rtol: _sized(a, a.shape[-1], a.shape[-2]), _pinv, _run_pinv)
"""`pinv(a, rtol)`, with a tolerance for each matrix."""

fft: Primitive = _entry(
    "fft",
    lambda z, backwards: type_of(z),
    lambda y, z, backwards: (lambda g: fft(g, not backwards),),
    lambda xp, z, backwards: xp.fft.ifft(z, norm="forward") if backwards else xp.fft.fft(z),
)
"""`fft(z, backwards)`, of a complex array along its last axis, and unscaled both ways."""
