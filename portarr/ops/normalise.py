"""Normalising along an axis. A route's `axis` is not negative, and its arrays have one dtype."""

import numbers
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from portarr.dispatch.arrays import dtype_of, namespace
from portarr.dispatch.backend import Array
from portarr.dispatch.batches import aligned, leading, spread_over, with_rank
from portarr.dispatch.dtypes import FLOATING, HALF
from portarr.dispatch.op import checks_for, op
from portarr.errors import ArgumentError, ArgumentTypeError
from portarr.ops.operands import (
    checked_dtype,
    misfit,
    narrowed,
    promoted,
    real_number,
    reshaped,
    widened,
)

A = TypeVar("A")


def _shifted(x: Array, axis: int) -> Array:
    wide = widened(x)
    return wide if 0 in x.shape else wide - namespace(x).max(wide, axis=axis, keepdims=True)


def _along(name: str, operation: Callable[..., Array], x: Array, axis: Any) -> Array:
    checked_dtype(name, "x", x, FLOATING)
    if not isinstance(axis, (int, numbers.Integral)) or isinstance(axis, (bool, np.bool_)):
        raise ArgumentTypeError(f"{name}: axis must be an int, not {axis!r}")
    rank = max(x.ndim, 1)
    if not -rank <= int(axis) < rank:
        raise misfit(name, f"x has no axis {axis}", x=x)
    if x.ndim == 0:
        return reshaped(operation(reshaped(x, (1,)), 0), ())
    return operation(x, int(axis) % rank)


@op
def _softmax(x: Array, axis: int) -> Array:
    xp = namespace(x)
    powers = xp.exp(_shifted(x, axis))
    return narrowed(powers / xp.sum(powers, axis=axis, keepdims=True), x)


@op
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

    >>> softmax(np.array([1000.0, 1000.0, -np.inf]))
    array([0.5, 0.5, 0. ])
    """
    return _along("softmax", _softmax, x, axis)


@op
def _log_softmax(x: Array, axis: int) -> Array:
    xp, shifted = namespace(x), _shifted(x, axis)
    if x.shape[axis]:
        shifted = shifted - xp.log(xp.sum(xp.exp(shifted), axis=axis, keepdims=True))
    return narrowed(shifted, x)


@op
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

    >>> log_softmax(np.array([0.0, -1000.0]))
    array([    0., -1000.])
    """
    return _along("log_softmax", _log_softmax, x, axis)


def _mean(x: Array) -> Array:
    return namespace(x).sum(x, axis=-1, keepdims=True) / max(x.shape[-1], 1)


def _standardised(x: Array, eps: float) -> tuple[Array, Array]:
    wide = widened(x)
    centred = wide - _mean(wide)
    deviation = namespace(x).sqrt(_mean(centred * centred) + eps)
    return centred / deviation, deviation


@op
def _layer_norm(x: Array, weight: Array, bias: Array, eps: float) -> Array:
    y = _standardised(x, eps)[0]
    y = y if weight is None else y * widened(weight)
    return narrowed(y if bias is None else y + widened(bias), x)


@op
def layer_norm_grad(dy: Array, x: Array, weight: Array, eps: float) -> tuple[Array, Array, Array]:
    """The gradients of `layer_norm` with respect to `x`, a weight and a bias."""
    unit, deviation = _standardised(x, eps)
    dy = widened(dy)
    scaled = dy if weight is None else dy * widened(weight)
    dx = (scaled - _mean(scaled) - unit * _mean(scaled * unit)) / deviation
    xp, batch = namespace(x), tuple(range(x.ndim - 1))
    dweight, dbias = xp.sum(dy * unit, axis=batch), xp.sum(dy, axis=batch)
    return narrowed(dx, x), narrowed(dweight, x), narrowed(dbias, x)


@_layer_norm.gradient
def _layer_norm_rule(
    dy: Array, y: Array, x: Array, weight: Array, bias: Array, eps: float
) -> tuple[Array, ...]:
    return layer_norm_grad(dy, x, weight, eps)


@checks_for(_layer_norm)
def layer_norm(x: A, weight: A | None = None, bias: A | None = None, *, eps: float = 1e-5) -> A:
    """`(x - mean) / sqrt(variance + eps) * weight + bias`, over the last axis.

    >>> layer_norm(np.array([[1.0, 3.0]]), eps=0)
    array([[-1.,  1.]])
    """
    rows, gain, shift = promoted("layer_norm", FLOATING, {"x": x}, weight=weight, bias=bias)
    width = tuple(rows.shape[-1:])
    if not width or any(p is not None and tuple(p.shape) != width for p in (gain, shift)):
        rule = "need x (..., n), weight (n,) and bias (n,)"
        raise misfit("layer_norm", rule, x=x, weight=weight, bias=bias)
    eps = real_number("layer_norm", "eps", eps)
    if not eps >= 0:
        raise ArgumentError(f"layer_norm: eps must be 0 or more, not {eps}")
    return _layer_norm(rows, gain, shift, eps)


def _along_the_next(operation: Callable[..., Array]) -> Callable[..., Array]:
    return lambda size, mapped, *args: leading(operation)(size, mapped, *args[:-1], args[-1] + 1)


def _layer_norm_batch(
    size: int, mapped: Sequence[bool], x: Array, weight: Array, bias: Array, eps: float
) -> Array:
    if not any(mapped[1:]):
        return _layer_norm(x, weight, bias, eps)
    y, weight, bias = aligned(mapped[:3], [_layer_norm(widened(x), None, None, eps), weight, bias])
    y = y if weight is None else y * widened(weight)
    return narrowed(y if bias is None else y + widened(bias), x)


def _layer_norm_grad_batch(size: int, mapped: Sequence[bool], *args: Any) -> tuple[Array, ...]:
    dy, x, weight, eps = spread_over(size, mapped, args)
    xp, rows, dy, wide = namespace(x), tuple(range(1, x.ndim - 1)), widened(dy), widened(x)
    scaled = dy if weight is None else dy * widened(with_rank(weight, x.ndim - 1))
    terms = dy * _layer_norm(wide, None, None, eps), dy
    sums = (xp.sum(term, axis=rows) if rows else term for term in terms)
    return tuple(narrowed(y, x) for y in (layer_norm_grad(scaled, wide, None, eps)[0], *sums))


for _operation in (_softmax, softmax_grad, _log_softmax, log_softmax_grad):
    _operation.batch = _along_the_next(_operation)
_layer_norm.batch, layer_norm_grad.batch = _layer_norm_batch, _layer_norm_grad_batch
