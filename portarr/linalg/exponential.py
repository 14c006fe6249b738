"""The matrix exponential, by scaling and squaring a Padé approximant.

It follows Higham (2005), with the norms of powers that Al-Mohy and Higham (2009) scale by.
"""

import math

import numpy as np

from portarr.compiler.compile import compile
from portarr.dispatch.arrays import dtype_of
from portarr.dispatch.backend import A, Array
from portarr.dispatch.interpreter import Traced
from portarr.dispatch.registry import backend_of
from portarr.flow.control import while_loop
from portarr.linalg.operands import finite_or_zero, narrowed, working
from portarr.ops.products import matmul
from portarr.primitives import elementwise as each
from portarr.primitives import linalg
from portarr.standard import elementwise, statistics
from portarr.standard.linalg import diagonal
from portarr.standard.manipulation import expand_dims, matrix_transpose, squeeze
from portarr.standard.operands import cast, copy

_PADE = [math.comb(13, k) / math.perm(26, k) for k in range(14)]
"""The coefficients of the approximant's numerator, from the constant up."""
_RADIUS = 4.25
"""The norm up to which the approximant is exact in float64."""
_MOST_SQUARINGS = 48
"""A compiled gradient needs a bound on its loop."""


def _squarings(a: Array) -> Array:
    """For each matrix, with its two axes kept, how often it must be halved.

    The measure is the fifth and sixth roots of the 1-norms of those powers of `abs(a)`. That may be
    far below the norm of `a`, and each needless squaring would cost a bit.
    """
    sizes = each.abs(each.stop_gradient(a))
    sums, logarithms = statistics.sum(sizes, -2, keepdims=True), [0]
    tiny = float(np.finfo(dtype_of(sizes)).tiny)
    for power in range(1, 7):
        norm = elementwise.clip(statistics.max(sums, -1, keepdims=True), tiny, 1 / tiny)
        logarithms.append(logarithms[-1] + each.log2(norm))
        sums = matmul(sums / norm, sizes) if power < 6 else sums
    measure = elementwise.maximum(logarithms[5] / 5, logarithms[6] / 6)
    return elementwise.maximum(each.ceil(measure - math.log2(_RADIUS)), 0)


def _approximant_less_one(a: Array) -> Array:
    second = matmul(a, a)
    fourth = matmul(second, second)
    sixth = matmul(fourth, second)

    def series(c: list[float]) -> Array:
        high = matmul(sixth, c[4] * second + c[5] * fourth + c[6] * sixth)
        return high + c[3] * sixth + c[2] * fourth + c[1] * second + c[0] * linalg.identity(a)

    even, odd = series(_PADE[::2]), matmul(a, series(_PADE[1::2]))
    return linalg.solve(even - odd, 2 * odd)


def _squared(x: Array, squarings: Array) -> Array:
    """`1 + x`, squared so many times.

    A diagonal element that is near 1 is held without that 1, whose rounding would otherwise double
    at each step, and swamp the slow parts of a stiff matrix.
    """

    def square(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        x, ones, left = carry
        values = expand_dims(diagonal(each.stop_gradient(x)), -2)
        dropped = each.where(each.less(each.abs(values + 1), 0.5), ones, 0)
        x, ones = x + linalg.identity(x) * dropped, ones - dropped
        product = matmul(x, x) + x * (ones + matrix_transpose(ones))
        return each.where(each.greater(left, 0), product, x), ones, left - 1

    def is_unfinished(carry: tuple[Array, Array, Array]) -> Array:
        return statistics.any(each.greater(carry[2], 0))

    start = x, expand_dims(each.zeros(diagonal(x)) + 1, -2), squarings
    x, ones, _ = while_loop(is_unfinished, square, start, max_steps=_MOST_SQUARINGS)
    return x + linalg.identity(x) * ones


_compiled_squared = compile(_squared)


def _is_hidden(x: Array) -> bool:
    """Whether the library hides the values, so that a loop on them must be its runner's."""
    while isinstance(x, Traced) and x.interpreter.lenient:
        x = x.held
    backend = backend_of(x)
    return not isinstance(x, Traced) and (not backend.concrete(x) or bool(backend.recorder([x])))


def expm(a: A) -> A:
    """The exponential of each square matrix.

    >>> expm(np.array([[0.0, 2.0], [0.0, 0.0]]))
    array([[1., 2.],
           [0., 1.]])
    """
    (matrices,), dtype = working("expm", square=True, a=a)
    if 0 in matrices.shape:
        return narrowed(copy(matrices), dtype)
    matrices, broken = finite_or_zero(matrices)
    squarings = _squarings(matrices)
    message = f"expm: a matrix has a norm above {_RADIUS * 2**_MOST_SQUARINGS:.1e}; scale it down"
    too_large = linalg.refuse(each.greater(squarings, _MOST_SQUARINGS), message)
    squarings = each.where(too_large, 0, squarings)
    scale = each.where(too_large, 0, each.pow(0.5, squarings))
    x = _approximant_less_one(matrices * cast(scale, dtype_of(matrices)))
    y = (_compiled_squared if _is_hidden(squarings) else _squared)(x, squarings)
    failed = each.logical_or(broken, squeeze(too_large, (-2, -1)))
    return narrowed(linalg.nan_where(failed, y), dtype)
