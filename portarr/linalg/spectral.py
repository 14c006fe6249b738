"""Functions of Hermitian matrices, with two derivatives that hold at equal eigenvalues.

The eigenvectors have no derivative there, so they are kept constant. In their basis the matrix is
its eigenvalues plus a `change`, which is 0 but carries the gradient, and the result is written as
its series in that change: the divided differences of Daleckii and Krein (1965).

Where a divided difference would cancel, it is a derivative of `f`. That is left to whichever
autodiff follows the call, by adding the change to the argument of `f`.
"""

import math
from collections.abc import Callable

import numpy as np

from portarr.dispatch import autodiff
from portarr.dispatch.arrays import constant, dtype_of, scope_of
from portarr.dispatch.backend import A, Array
from portarr.dispatch.calls import lifted
from portarr.dispatch.dtypes import COMPLEX
from portarr.dispatch.interpreter import Traced
from portarr.dispatch.registry import backend_of, find_backend
from portarr.errors import ArgumentError
from portarr.linalg.operands import finite_or_zero, narrowed, working
from portarr.ops.operands import check_functions
from portarr.ops.products import matmul
from portarr.primitives import elementwise as each
from portarr.primitives import linalg
from portarr.standard import statistics
from portarr.standard.elementwise import isfinite, maximum, real
from portarr.standard.linalg import diagonal
from portarr.standard.manipulation import expand_dims, matrix_transpose
from portarr.standard.operands import cast, copy, together

Elementwise = Callable[[Array], Array]

_INNER = (3 - math.sqrt(5)) / 2
"""How far along an interval `f` is tested for straightness: at no point of any symmetry."""


def _eps(w: Array) -> float:
    return float(np.finfo(dtype_of(w)).eps)


def _pairs(w: Array) -> tuple[Array, Array]:
    """For each element of a matrix, the value for its row and that for its column."""
    return expand_dims(w, -1), expand_dims(w, -2)


def _closeness(f: Elementwise, w: Array, values: Array) -> tuple[Array, Array]:
    """The pairs of eigenvalues whose first divided differences would cancel, and the second."""
    eps, (wi, wj), (fi, fj) = _eps(w), _pairs(w), _pairs(each.stop_gradient(values))
    gaps, largest = each.abs(wj - wi), statistics.max(each.abs(wi), -2, keepdims=True)
    rounding = math.sqrt(eps) * maximum(each.abs(wi), each.abs(wj)) + 4 * eps * largest
    equal = each.less_equal(gaps, rounding)
    small = eps ** (1 / 3)
    size = maximum(each.abs(fi), each.abs(fj))
    cancels = each.less_equal(each.abs(fj - fi), small * size)
    inner = each.stop_gradient(f(wi + each.where(cancels, _INNER * (wj - wi), 0)))
    straight = each.less_equal(each.abs(inner - fi - _INNER * (fj - fi)), small**2 / 8 * size)
    flat = each.logical_and(cancels, straight)
    flat = each.logical_or(equal, each.logical_and(flat, matrix_transpose(flat)))
    # Two eigenvalues count as one only if they are near, compared with the others.
    near = each.logical_and(flat, each.less_equal(gaps, small * largest))
    return flat, each.logical_or(near, statistics.all(flat, (-2, -1), keepdims=True))


def _curvature(f: Elementwise, w: Array, values: Array) -> Array:
    """The second derivatives, by the longest of many steps that agrees with all shorter ones.

    They matter only to a second derivative at equal eigenvalues. Autodiff cannot give their values
    here, since torch allows none inside its own `vmap`.
    """
    eps, at, middle = _eps(w), expand_dims(w, -1), expand_dims(each.stop_gradient(values), -1)
    largest = statistics.max(each.abs(at), -2, keepdims=True)
    count = round(-math.log2(eps))
    ladder = constant(2.0 ** np.arange(-count, 0), w, dtype_of(w))
    steps = (at + ladder * maximum(largest, 1)) - at
    above, below = (each.stop_gradient(f(x)) for x in (at + steps, at - steps))
    squares = steps * steps
    far = each.stop_gradient(f(at + 2 * steps) + f(at - 2 * steps))
    found = (16 * (above + below) - far - 30 * middle) / cast(12 * squares, dtype_of(middle))
    noise = each.abs(above) + each.abs(below) + each.abs(at) * each.abs(above - below) / steps
    long, short = _pairs(found)
    agree = each.less_equal(each.abs(long - short), expand_dims(8 * eps * noise / squares, -2))
    is_shorter = each.logical_and(each.greater(*_pairs(ladder)), isfinite(short))
    refuted = statistics.any(each.logical_and(is_shorter, each.logical_not(agree)), -1)
    usable = each.where(each.logical_and(isfinite(found), each.logical_not(refuted)), ladder, -1)
    chosen = each.equal(ladder, statistics.max(usable, -1, keepdims=True))
    return statistics.sum(each.where(chosen, found, 0), -1)


def _series(f: Elementwise, w: Array, values: Array, change: Array) -> Array:
    """`f(diag(w) + change)` to second order, for a `change` whose value is 0."""
    with np.errstate(all="ignore"):  # `f` is tried at points that may be outside its domain
        (flat, equal), curvature = _closeness(f, w, values), _curvature(f, w, values)
    (wi, wj), (fi, fj) = _pairs(w), _pairs(values)
    dtype, middles = dtype_of(change), wi + each.where(flat, (wj - wi) / 2, 0)
    over_gaps = cast(each.where(equal, 0, 1 / each.where(equal, 1, wj - wi)), dtype)
    quotients = (fj - fi) / cast(each.where(flat, 1, wj - wi), dtype)

    def times_slopes(x: Array) -> Array:
        return (f(middles + x) - f(middles - x)) / 2

    def times_differences(x: Array) -> Array:
        close = each.where(flat, x, 0)
        by_slopes = times_slopes(real(close))
        if dtype in COMPLEX:
            by_slopes = by_slopes + 1j * times_slopes(each.imag(close))
        return each.where(flat, by_slopes, quotients * x)

    on_diagonal = each.equal(*_pairs(constant(np.arange(w.shape[-1]), w, "int32")))
    first, turn = times_differences(change), over_gaps * change
    # The second order of a pair that is apart follows as the result commutes with the matrix.
    apart = over_gaps * (matmul(change, first) - matmul(first, change))
    by_far_ones = times_differences(matmul(change, turn)) - matmul(first, turn)
    squares = matmul(change, each.where(equal, change, 0))
    squares = squares - each.where(on_diagonal, change * change, 0)
    within = by_far_ones + expand_dims(curvature, -2) / 2 * squares
    moved = expand_dims(f(w + real(diagonal(change))), -1)
    # This is 0, as are its first two derivatives. It makes the third NaN, where it would be wrong.
    beyond = each.abs(real(statistics.sum(change, (-2, -1), keepdims=True))) ** 2.5
    second = each.where(equal, within, apart) + cast(beyond, dtype)
    return each.where(on_diagonal, moved, first) + second


def _may_be_differentiated(a: Array) -> bool:
    backend = backend_of(a)
    if isinstance(a, Traced) or backend.may_have_gradient(a):
        return True
    backend.load_routes()
    library = autodiff.registered.get(backend.name)
    # A library declines to apply a rule where it knows that no derivative is being taken.
    return bool(library and library.with_rule(lambda x: [x], lambda dys, *rest: dys, [a]))


def eigh_apply(f: Callable[[A], A], a: A) -> A:
    """`v @ diag(f(w)) @ v.conj().mT`, for the eigenvalues and vectors of the Hermitian part of `a`.

    `f` is elementwise, and is given real arrays of several shapes. The first two derivatives are
    right at equal eigenvalues too, and a third is NaN.

    >>> eigh_apply(np.sqrt, np.array([[5.0, 4.0], [4.0, 5.0]])).round(6)
    array([[2., 1.],
           [1., 2.]])
    """
    check_functions("eigh_apply", f=f)
    (matrices,), dtype = working("eigh_apply", square=True, a=a)
    if 0 in matrices.shape:
        return narrowed(copy(matrices), dtype)
    matrices, broken = finite_or_zero(matrices / 2 + linalg.adjoint(matrices) / 2)
    if followed := _may_be_differentiated(matrices):
        matrices = each.materialise(matrices)  # so that its difference from itself is 0
    fixed = each.stop_gradient(matrices)
    w, v = linalg.eigh(fixed)
    values, v = together([_applied(f, w, matrices), v])

    def function(x: Array) -> Array:
        return cast(_applied(f, x, matrices), dtype_of(v))

    with scope_of(v):
        if followed:
            change = matmul(linalg.adjoint(v), matmul(cast(matrices - fixed, dtype_of(v)), v))
            left = matmul(v, _series(function, w, values, change))
        else:
            left = v * expand_dims(values, -2)
    return narrowed(linalg.nan_where(broken, matmul(left, linalg.adjoint(v))), dtype)


def _applied(f: Elementwise, w: Array, a: Array) -> Array:
    """`f(w)`, for a `w` that is a stand-in if `a` is one, and so has the same namespace."""
    y = f(lifted([w, a])[0])
    if not find_backend(y) or tuple(y.shape) != tuple(w.shape):
        found = f"shape {tuple(y.shape)}" if find_backend(y) else f"a {type(y).__name__}"
        raise ArgumentError(
            f"eigh_apply: f must be elementwise, but gave {found} for shape {tuple(w.shape)}"
        )
    return y
