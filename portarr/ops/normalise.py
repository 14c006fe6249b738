"""Normalising along an axis. A route's `axis` is not negative, and its arrays have one dtype."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from portarr.dispatch.arrays import dtype_of, namespace
from portarr.dispatch.backend import A, Array
from portarr.dispatch.batches import aligned, along_the_next, spread_over, with_rank
from portarr.dispatch.dtypes import FLOATING, HALF
from portarr.dispatch.interpreter import Type, type_of
from portarr.dispatch.op import Op, checks_for
from portarr.errors import ArgumentError
from portarr.ops.operands import (
    checked_axis,
    checked_dtype,
    misfit,
    narrowed,
    promoted,
    real_number,
    reshaped,
    widened,
)


def _shifted(x: Array, axis: int) -> Array:
    wide = widened(x)
    return wide if 0 in x.shape else wide - namespace(x).max(wide, axis=axis, keepdims=True)


def _along(name: str, operation: Callable[..., Array], x: Array, axis: Any) -> Array:
    checked_dtype(name, "x", x, FLOATING)
    axis = checked_axis(name, x, axis, 1)
    return operation(x, axis) if x.ndim else reshaped(operation(reshaped(x, (1,)), 0), ())


@Op
def _softmax(x: Array, axis: int) -> Array:
    xp = namespace(x)
    powers = xp.exp(_shifted(x, axis))
    return narrowed(powers / xp.sum(powers, axis=axis, keepdims=True), x)


@Op
def softmax_grad(dy: Array, y: Array, axis: int) -> Array:
    """The gradient of `softmax` with respect to its input, from its result `y`."""
    dy, p = widened(dy), widened(y)
    return narrowed(p * (dy - namespace(y).sum(dy * p, axis=axis, keepdims=True)), y)


@_softmax.gradient
def _softmax_rule(dy: Array, y: Array, x: Array, axis: int) -> tuple[Array]:
    return (softmax_grad(dy, y, axis),)


@checks_for(_softmax)
def softmax(x: A, axis: int = -1) -> A:
    """`exp(x)` over its sum along `axis`, without overflow.

    >>> import numpy as np
    >>> softmax(np.array([1000.0, 1000.0, -np.inf]))
    array([0.5, 0.5, 0. ])
    """
    return _along("softmax", _softmax, x, axis)


@Op
def _log_softmax(x: Array, axis: int) -> Array:
    xp, shifted = namespace(x), _shifted(x, axis)
    if x.shape[axis]:
        shifted = shifted - xp.log(xp.sum(xp.exp(shifted), axis=axis, keepdims=True))
    return narrowed(shifted, x)


@Op
def log_softmax_grad(dy: Array, y: Array, axis: int) -> Array:
    """The gradient of `log_softmax` with respect to its input, from its result `y`."""
    xp, dy = namespace(y), widened(dy)
    return narrowed(dy - xp.exp(widened(y)) * xp.sum(dy, axis=axis, keepdims=True), y)


@_log_softmax.gradient
def _log_softmax_rule(dy: Array, y: Array, x: Array, axis: int) -> tuple[Array]:
    if dtype_of(x) in HALF:  # exp would magnify the rounding of y
        dy, y = widened(dy), _log_softmax(widened(x), axis)
    return (narrowed(log_softmax_grad(dy, y, axis), x),)


@checks_for(_log_softmax)
def log_softmax(x: A, axis: int = -1) -> A:
    """The logarithm of `softmax`, accurate where that underflows.

    >>> import numpy as np
    >>> log_softmax(np.array([0.0, -1000.0]))
    array([    0., -1000.])
    """
    return _along("log_softmax", _log_softmax, x, axis)


def _mean(x: Array) -> Array:
    return namespace(x).sum(x, axis=-1, keepdims=True) / max(x.shape[-1], 1)


def nan_if_overflowed(variance: Array) -> Array:
    """`variance` with NaN for infinity, which as a divisor would give plausible zeros."""
    return namespace(variance).where(variance == math.inf, math.nan, variance)


def _root_mean_square(x: Array, eps: float) -> Array:
    return namespace(x).sqrt(nan_if_overflowed(_mean(x * x)) + eps)


def _standardised(x: Array, eps: float) -> tuple[Array, Array]:
    wide = widened(x)
    # Taken from one of its elements, a row far from zero has a mean that loses no digits.
    wide = wide - wide[..., : min(1, x.shape[-1])]
    centred = wide - _mean(wide)
    deviation = _root_mean_square(centred, eps)
    return centred / deviation, deviation


@Op
def _layer_norm(x: Array, weight: Array, bias: Array, eps: float) -> Array:
    y = _standardised(x, eps)[0]
    y = y if weight is None else y * widened(weight)
    return narrowed(y if bias is None else y + widened(bias), x)


@Op
def layer_norm_grad(dy: Array, x: Array, weight: Array, eps: float) -> tuple[Array, Array, Array]:
    """The gradients of `layer_norm` with respect to `x`, a weight and a bias."""
    unit, deviation = _standardised(x, eps)
    dy = widened(dy)
    scaled = dy if weight is None else dy * widened(weight)
    dx = (scaled - _mean(scaled) - unit * _mean(scaled * unit)) / deviation
    xp, batch = namespace(x), tuple(range(x.ndim - 1))
    dweight, dbias = xp.sum(dy * unit, axis=batch), xp.sum(dy, axis=batch)
    return narrowed(dx, x), narrowed(dweight, x), narrowed(dbias, x)


def _gradient_types(x: Array, vectors: int) -> tuple[Type, ...]:
    return type_of(x), *[Type((x.shape[-1],), dtype_of(x))] * vectors


_layer_norm.result_types = lambda x, *_: type_of(x)
layer_norm_grad.result_types = lambda dy, x, *_: _gradient_types(x, 2)


@_layer_norm.gradient
def _layer_norm_rule(
    dy: Array, y: Array, x: Array, weight: Array, bias: Array, eps: float
) -> tuple[Array, ...]:
    return layer_norm_grad(dy, x, weight, eps)


@checks_for(_layer_norm)
def layer_norm(x: A, weight: A | None = None, bias: A | None = None, *, eps: float = 1e-5) -> A:
    """`(x - mean) / sqrt(variance + eps) * weight + bias`, over the last axis.

    >>> import numpy as np
    >>> layer_norm(np.array([[1.0, 3.0]]), eps=0)
    array([[-1.,  1.]])
    """
    rows, gain, shift = _rows("layer_norm", x, weight=weight, bias=bias)
    return _layer_norm(rows, gain, shift, checked_eps("layer_norm", eps))


def _rows(name: str, x: Array, **vectors: Any) -> list[Array]:
    arrays = promoted(name, FLOATING, {"x": x}, **vectors)
    width = tuple(x.shape[-1:])
    if not width or any(p is not None and tuple(p.shape) != width for p in arrays[1:]):
        rule = f"need x (..., n), {' and '.join(f'{label} (n,)' for label in vectors)}"
        raise misfit(name, rule, x=x, **vectors)
    return arrays


def checked_eps(name: str, eps: Any) -> float:
    if not (number := real_number(name, "eps", eps)) >= 0:
        raise ArgumentError(f"{name}: eps must be 0 or more, not {number}")
    return number


@Op
def _rms_norm(x: Array, weight: Array, eps: float) -> Array:
    wide = widened(x)
    y = wide / _root_mean_square(wide, eps)
    return narrowed(y if weight is None else y * widened(weight), x)


@Op
def rms_norm_grad(dy: Array, x: Array, weight: Array, eps: float) -> tuple[Array, Array]:
    """The gradients of `rms_norm` with respect to `x` and a weight."""
    dy, wide = widened(dy), widened(x)
    size = _root_mean_square(wide, eps)
    unit, scaled = wide / size, dy if weight is None else dy * widened(weight)
    dweight = namespace(x).sum(dy * unit, axis=tuple(range(x.ndim - 1)))
    return narrowed((scaled - unit * _mean(scaled * unit)) / size, x), narrowed(dweight, x)


_rms_norm.result_types = lambda x, *_: type_of(x)
rms_norm_grad.result_types = lambda dy, x, *_: _gradient_types(x, 1)
_rms_norm.gradient(lambda dy, y, x, weight, eps: rms_norm_grad(dy, x, weight, eps))


@checks_for(_rms_norm)
def rms_norm(x: A, weight: A | None = None, *, eps: float = 1e-6) -> A:
    """`x / sqrt(mean(x ** 2) + eps) * weight`, over the last axis.

    >>> import numpy as np
    >>> rms_norm(np.array([[1.0, -7.0]]), eps=0)
    array([[ 0.2, -1.4]])
    """
    rows, gain = _rows("rms_norm", x, weight=weight)
    return _rms_norm(rows, gain, checked_eps("rms_norm", eps))


def _batch_rules(norm: Op[..., Array], grad: Op[..., Any], vectors: int) -> None:
    """Give batching rules to a norm that takes a weight and, with two `vectors`, a bias."""

    def unit(x: Array, eps: float) -> Array:
        return norm(widened(x), *[None] * vectors, eps)

    def forward(size: int, mapped: Sequence[bool], x: Array, *rest: Any) -> Array:
        if not any(mapped[1:]):
            return norm(x, *rest)
        y, *affine = aligned(mapped[:-1], [unit(x, rest[-1]), *rest[:-1]])
        for apply, vector in zip((operator.mul, operator.add), affine, strict=False):
            y = y if vector is None else apply(y, widened(vector))
        return narrowed(y, x)

    def backward(size: int, mapped: Sequence[bool], *args: Any) -> tuple[Array, ...]:
        dy, x, weight, eps = spread_over(size, mapped, args)
        xp, rows, dy = namespace(x), tuple(range(1, x.ndim - 1)), widened(dy)
        scaled = dy if weight is None else dy * widened(with_rank(weight, x.ndim - 1))
        terms = (dy * unit(x, eps), dy)[:vectors]
        sums = (xp.sum(term, axis=rows) if rows else term for term in terms)
        return tuple(narrowed(y, x) for y in (grad(scaled, widened(x), None, eps)[0], *sums))

    norm.batch, grad.batch = forward, backward


for _operation in (_softmax, softmax_grad, _log_softmax, log_softmax_grad):
    _operation.batch = along_the_next(_operation)
_batch_rules(_layer_norm, layer_norm_grad, 2)
_batch_rules(_rms_norm, rms_norm_grad, 1)
