"""`logsumexp`. A route reduces one `axis`, which is neither negative nor empty, and keeps it."""

import math
from typing import Any

from portarr.dispatch.arrays import dtype_of, namespace
from portarr.dispatch.backend import A, Array
from portarr.dispatch.batches import along_the_next
from portarr.dispatch.dtypes import FLOATING
from portarr.dispatch.op import Op, checks_for
from portarr.dispatch.registry import backend_of
from portarr.ops.operands import checked_axes, checked_dtype, flag, narrowed, reshaped, widened


def _powers(x: Array, axis: int) -> tuple[Array, Array, Array, Array]:
    """`exp(x - shift)`, its sum, the shift, and which rows are all `-inf`: their sum is 1."""
    xp, wide = namespace(x), widened(x)
    top = xp.max(wide, axis=axis, keepdims=True)
    empty, shift = top == -math.inf, xp.where(xp.isfinite(top), top, xp.zeros_like(top))
    powers = xp.exp(wide - shift)
    total = xp.where(empty, xp.ones_like(top), xp.sum(powers, axis=axis, keepdims=True))
    return powers, total, shift, empty


@Op
def _logsumexp(x: Array, axis: int) -> Array:
    xp, (_, total, shift, empty) = namespace(x), _powers(x, axis)
    return narrowed(xp.where(empty, xp.full_like(total, -math.inf), xp.log(total) + shift), x)


@Op
def logsumexp_grad(dy: Array, x: Array, axis: int) -> Array:
    """The gradient of `logsumexp` with respect to `x`."""
    powers, total, *_ = _powers(x, axis)
    return narrowed(powers * (widened(dy) / total), x)


_logsumexp.gradient(lambda dy, y, x, axis: (logsumexp_grad(dy, x, axis),))
_logsumexp.batch, logsumexp_grad.batch = along_the_next(_logsumexp), along_the_next(logsumexp_grad)


@checks_for(_logsumexp)
def logsumexp(x: A, axis: Any = None, *, keepdims: bool = False) -> A:
    """`log(sum(exp(x)))` over an axis, several, or all, without overflow.

    A row of nothing but `-inf` gives `-inf`, and has a gradient of 0.

    >>> import numpy as np
    >>> logsumexp(np.array([[1000.0, 1000.0], [-np.inf, -np.inf]]), 1).round(4)
    array([1000.6931,      -inf])
    """
    name = "logsumexp"
    scores: Array = x
    checked_dtype(name, "x", x, FLOATING)
    shape, keepdims = tuple(scores.shape), flag(name, "keepdims", keepdims)
    axes = checked_axes(name, x, axis)
    result = [1 if i in axes else n for i, n in enumerate(shape) if keepdims or i not in axes]
    if 0 in shape:
        return backend_of(x).full(x, tuple(result), dtype_of(x), -math.inf)
    if len(axes) == 1:
        return reshaped(_logsumexp(x, axes[0]), result)
    order = (*(i for i in range(len(shape)) if i not in axes), *axes)
    turned = namespace(x).permute_dims(x, order) if shape else x
    rows = reshaped(turned, (math.prod(result), math.prod(shape[i] for i in axes)))
    return reshaped(_logsumexp(rows, 1), result)
