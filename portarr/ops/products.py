"""Matrix products. A route's arrays have one dtype, and its matrices at least two axes."""

import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from portarr.dispatch.arrays import common_backend, dtype_of, namespace, scope_of
from portarr.dispatch.backend import A, Array, Wrapper
from portarr.dispatch.batches import aligned
from portarr.dispatch.dtypes import number_for
from portarr.dispatch.interpreter import Traced, Type
from portarr.dispatch.known_routes import KnownRoutes
from portarr.dispatch.op import Op, checks_for
from portarr.errors import ArgumentError, ArgumentTypeError
from portarr.ops.folding import with_fewest_matrices
from portarr.ops.operands import (
    NUMERIC,
    broadcast,
    checked_dtype,
    flag,
    misfit,
    narrowed,
    promoted,
    reshaped,
    widened,
)

_RULE = "need shapes (..., m, k) and (..., k, n) whose batch axes broadcast"


def _product_shape(a: Array, b: Array) -> tuple[int, ...] | None:
    first, second = a.shape, b.shape
    batch = broadcast(first[:-2], second[:-2])
    return None if batch is None or first[-1] != second[-2] else (*batch, first[-2], second[-1])


def _transposed(x: Array) -> Array:
    return x.mT if isinstance(x, Traced) else namespace(x).matrix_transpose(x)  # type: ignore[attr-defined]


def _rows(x: Array) -> Array:
    return reshaped(x, (math.prod(x.shape[:-1]), x.shape[-1]))


@Op
def _matmul(a: Array, b: Array) -> Array:
    return narrowed(namespace(a).matmul(widened(a), widened(b)), a)


def _of_factors(product: Callable[..., Array], dy: Array, a: Array, b: Array) -> tuple[Any, ...]:
    """Functions that give the gradients of `product(a, b)` with respect to `a` and to `b`."""

    def of_b() -> Array:
        if b.ndim == 2:  # one product sums over the batch too
            return product(_transposed(_rows(a)), _rows(dy))
        return product(_transposed(a), dy)

    return lambda: product(dy, _transposed(b)), of_b


_matmul.gradient(lambda dy, y, a, b: _of_factors(_matmul, dy, a, b))
# On stand-ins the generic body is this operation again, so it has every rule of its own.
_matmul.infer = lambda a, b: Type(_product_shape(a, b) or (), dtype_of(a))
_matmul.batch = lambda size, mapped, a, b: with_fewest_matrices(_matmul, *aligned(mapped, (a, b)))
_known = KnownRoutes(_matmul)


@checks_for(_matmul, bare=True)
def matmul(a: A, b: A) -> A:
    """`a @ b`. Integers are exact, and half precision accumulates in float32.

    >>> matmul(np.array([[1, 2], [3, 4]]), np.array([1, 1]))
    array([3, 7])
    """
    if (y := _known.again(a, b)) is not None:
        return y
    left, right = promoted("matmul", NUMERIC, {"a": a, "b": b})
    if left.ndim == 0 or right.ndim == 0:
        raise misfit("matmul", "a and b need at least one axis", a=a, b=b)
    row, column = left.ndim == 1, right.ndim == 1
    left = reshaped(left, (1, *left.shape)) if row else left
    right = reshaped(right, (*right.shape, 1)) if column else right
    shape = _product_shape(left, right)
    if shape is None:
        raise misfit("matmul", _RULE, a=a, b=b)
    y = _known.first(a, b) if left is a and right is b else _matmul(left, right)
    if row or column:
        y = reshaped(y, shape[:-2] + (() if row else shape[-2:-1]) + (() if column else shape[-1:]))
    return y


@Op
def _batched_matmul(a: Array, b: Array, c: Array, alpha: Any, beta: Any, out: Array) -> Array:
    """`c` is None if `beta` is 0. A route may fill and return `out`, or leave it to the caller."""
    y = namespace(a).matmul(widened(a), widened(b))
    if alpha != 1:
        y = y * alpha
    if c is not None:
        y = y + (widened(c) if beta == 1 else widened(c) * beta)
    return narrowed(y, a)


@_batched_matmul.gradient
def _batched_matmul_rule(
    dy: Array, y: Array, a: Array, b: Array, c: Array, alpha: Any, beta: Any, out: None
) -> tuple[Any, ...]:
    def product(left: Array, right: Array) -> Array:
        return _batched_matmul(left, right, None, alpha, 0, None)

    return *_of_factors(product, dy, a, b), lambda: widened(dy) * beta


def _check_out(out: Array, shape: tuple[int, ...], dtype: str, *inputs: Array) -> None:
    found = checked_dtype("batched_matmul", "out", out, NUMERIC)
    backend = common_backend("batched_matmul", (*inputs, out))
    if isinstance(backend, Wrapper) or not backend.mutable:
        raise ArgumentTypeError(
            f"batched_matmul: {backend.name} arrays cannot be written; drop out and use the result"
        )
    if found != dtype:
        raise ArgumentTypeError(f"batched_matmul: out is {found} but the result is {dtype}")
    if tuple(out.shape) != shape:
        raise misfit("batched_matmul", f"out must have the result's shape {shape}", out=out)
    if isinstance(out, np.ndarray) and not out.flags.writeable:
        raise ArgumentError("batched_matmul: out is read-only; pass a copy, or drop it")


_known_batched = KnownRoutes(_batched_matmul, None, 1, 1, None)


@checks_for(_batched_matmul, bare=True)
def batched_matmul(
    a: A,
    b: A,
    c: A | None = None,
    *,
    transpose_a: bool = False,
    transpose_b: bool = False,
    alpha: complex = 1,
    beta: complex = 1,
    out: A | None = None,
) -> A:
    """`alpha * a @ b + beta * c`, with batch axes broadcast.

    `beta=0` never reads `c`. `out` is never read, and may overlap the inputs.

    >>> q, c = np.ones((2, 1, 4)), np.full((2, 1, 1), np.nan)
    >>> batched_matmul(q, q, c, transpose_b=True, alpha=0.5, beta=0).ravel()
    array([2., 2.])
    """
    ones = type(alpha) is int is type(beta) and alpha == 1 == beta
    bare = ones and c is None and out is None and transpose_a is False and transpose_b is False
    if bare and (y := _known_batched.again(a, b)) is not None:
        return y
    name = "batched_matmul"
    reads_c = c is not None and not (isinstance(beta, numbers.Number) and beta == 0)
    left, right, term = promoted(name, NUMERIC, {"a": a, "b": b}, c=c if reads_c else None)
    if left.ndim < 2 or right.ndim < 2:
        raise misfit(name, _RULE, a=a, b=b)
    left = _transposed(left) if flag(name, "transpose_a", transpose_a) else left
    right = _transposed(right) if flag(name, "transpose_b", transpose_b) else right
    shape = _product_shape(left, right)
    if shape is None:
        raise misfit(name, f"{_RULE}, after any transposes", a=a, b=b)
    if c is not None:
        checked_dtype(name, "c", c, NUMERIC)
        common_backend(name, (a, b, c))
        unread: Array = c
        whole = broadcast(shape, unread.shape)
        if whole is None or whole[-2:] != shape[-2:]:
            raise misfit(name, f"c must broadcast with the product {shape}", a=a, b=b, c=c)
        if whole != shape:
            left, shape = namespace(left).broadcast_to(left, (*whole[:-1], left.shape[-1])), whole
    if bare and left is a and right is b:
        return _known_batched.first(a, b)
    dtype = dtype_of(left)
    alpha = number_for("batched_matmul: alpha", alpha, dtype)
    beta = number_for("batched_matmul: beta", beta, dtype)
    if out is None:
        return _batched_matmul(left, right, term, alpha, beta, None)
    target: Array = out
    _check_out(target, shape, dtype, left, right, term)
    y = _batched_matmul(left, right, term, alpha, beta, target)
    if y is not target:
        with scope_of(target):
            target[...] = y
    return out


@Op
def _linear(x: Array, w: Array, bias: Array) -> Array:
    xp = namespace(x)
    y = xp.matmul(widened(x), xp.matrix_transpose(widened(w)))
    return narrowed(y if bias is None else y + widened(bias), x)


@_linear.gradient
def _linear_rule(dy: Array, y: Array, x: Array, w: Array, bias: Array) -> tuple[Any, ...]:
    rows = _rows(dy)
    return (
        lambda: reshaped(_linear(rows, _transposed(w), None), x.shape),
        lambda: _linear(_transposed(rows), _transposed(_rows(x)), None),
        lambda: rows,
    )


_linear.result_types = lambda x, w, bias: Type((*x.shape[:-1], w.shape[0]), dtype_of(x))
_matmul.holomorphic = _batched_matmul.holomorphic = _linear.holomorphic = True


@checks_for(_linear)
def linear(x: A, w: A, bias: A | None = None) -> A:
    """`x @ w.T + bias`, for `x` of shape `(..., in)` and `w` of shape `(out, in)`.

    >>> linear(np.ones((1, 3)), np.ones((2, 3)), np.array([0.0, 1.0]))
    array([[3., 4.]])
    """
    rows, weight, term = promoted("linear", NUMERIC, {"x": x, "w": w}, bias=bias)
    fits = rows.ndim >= 1 and weight.ndim == 2 and rows.shape[-1] == weight.shape[1]
    if not fits or (term is not None and tuple(term.shape) != (weight.shape[0],)):
        raise misfit("linear", "need x (..., in), w (out, in) and bias (out,)", x=x, w=w, bias=bias)
    if rows.ndim == 1:
        return reshaped(_linear(_rows(rows), weight, term), weight.shape[:1])
    return _linear(rows, weight, term)


def _batched_matmul_batch(size: int, mapped: Sequence[bool], *args: Any) -> Array:
    (a, b, c), (alpha, beta) = aligned(mapped[:3], args[:3]), args[3:5]
    if not any(mapped[:2]):
        y = _batched_matmul(widened(a), widened(b), None, alpha, 0, None)
        with scope_of(c):
            return narrowed(y + widened(c) * beta, a)

    def product(a: Array, b: Array, c: Array | None = None) -> Array:
        return _batched_matmul(a, b, c, alpha, beta, None)

    return with_fewest_matrices(product, a, b, *[c] * (c is not None))


def _linear_batch(size: int, mapped: Sequence[bool], x: Array, w: Array, bias: Array) -> Array:
    if not any(mapped[1:]):
        return _linear(x, w, bias)
    return _batched_matmul_batch(size, mapped, x, _transposed(w), bias, 1, 1, None)


_batched_matmul.batch, _linear.batch = _batched_matmul_batch, _linear_batch
