"""`cross_entropy`. A route's ids are as `embedding`'s, and it never sees the other options."""

import math
import sys
from collections.abc import Sequence
from typing import Any, Literal, TypeAlias, cast

from portarr.dispatch.arrays import common_backend, dtype_of, namespace, scope_of
from portarr.dispatch.backend import A, Array
from portarr.dispatch.batches import leading, spread_over
from portarr.dispatch.dtypes import FLOATING
from portarr.dispatch.escapes import may_have_gradient
from portarr.dispatch.op import Op, checks_for
from portarr.dispatch.registry import backend_of
from portarr.errors import ArgumentError
from portarr.ops.logsumexp import _logsumexp
from portarr.ops.lookup import _embedding, checked_ids, positions_of
from portarr.ops.normalise import _log_softmax
from portarr.ops.operands import (
    REAL,
    checked_dtype,
    integer,
    misfit,
    narrowed,
    one_of,
    promoted,
    real_number,
    reshaped,
    widened,
)
from portarr.ops.products import matmul

Reduction: TypeAlias = Literal["mean", "sum", "none"]
REDUCTIONS = "mean", "sum", "none"
_NAME = "cross_entropy"


def reduced(losses: Array, reduction: str, weights: Array = None) -> Array:
    """The losses, their sum, or that over their number or over the sum of their `weights`."""
    if reduction == "none":
        return losses
    xp = namespace(losses)
    losses = losses if losses.ndim else reshaped(losses, (1,))
    total = xp.sum(losses, keepdims=True)  # NumPy's 0-d results are no arrays
    if reduction == "mean" and weights is None:
        total = total / (math.prod(losses.shape) or math.nan)
    elif reduction == "mean":
        count = namespace(weights).sum(weights, keepdims=True)
        total = total / namespace(count).where(count == 0, count + math.nan, count)
    return reshaped(total, ())


def _counted(logs: Array, target: Array) -> Array:
    """`logs` without the `-inf` of classes whose probability is 0, which cost nothing."""
    xp = namespace(logs, target)
    return xp.where((logs == -math.inf) & (target == 0), xp.zeros_like(logs), logs)


def _chosen(logits: Array, ids: Array) -> Array:
    return ids[..., None] == positions_of(logits.shape[-1], ids)


@Op
def _cross_entropy(logits: Array, target: Array, reduction: str) -> Array:
    """`logits` has at least two axes. `target` is ids, or probabilities if it has as many."""
    xp, logs = namespace(logits), _log_softmax.generic(widened(logits), logits.ndim - 1)
    if target.ndim == logits.ndim:
        losses = -xp.sum(_counted(logs, target) * widened(target), axis=-1)
    else:
        losses = -xp.sum(xp.where(_chosen(logs, target), logs, xp.zeros_like(logs)), axis=-1)
        valid = (target >= 0) & (target < logits.shape[-1])  # a traced id has had no check
        losses = xp.where(valid, losses, xp.full_like(losses, math.nan))
    return narrowed(reduced(losses, reduction), logits)


@Op
def cross_entropy_grad(dy: Array, logits: Array, target: Array) -> Array:
    """The gradient with respect to `logits`, from that of each row's loss."""
    xp = namespace(logits)
    p = xp.exp(_log_softmax.generic(widened(logits), logits.ndim - 1))
    if target.ndim == logits.ndim:
        excess = p * xp.sum(widened(target), axis=-1, keepdims=True) - widened(target)
    else:
        excess = xp.where(_chosen(p, target), p - 1, p)
    return narrowed(excess * dy[..., None], logits)


@_cross_entropy.gradient
def _cross_entropy_rule(
    dy: Array, y: Array, logits: Array, target: Array, reduction: str
) -> tuple[Any, ...]:
    batch = logits.shape[:-1]
    each = namespace(dy).broadcast_to(widened(dy), batch)
    if reduction == "mean":
        each = each / max(math.prod(batch), 1)
    return (
        lambda: cross_entropy_grad(each, logits, target),
        lambda: _counted(_log_softmax(widened(logits), len(batch)), target) * -each[..., None],
    )


def _of_ids(
    logits: Array, ids: Array, weight: Array, smoothing: float, ignored: int | None
) -> tuple[Array, Array]:
    """The loss of each row, and its weight in a mean."""
    xp, classes = namespace(logits, ids, weight), logits.shape[-1]
    limits, kept = namespace(ids).iinfo(ids.dtype), None
    if ignored is not None and limits.min <= ignored <= limits.max:
        kept = ids != ignored
        ids = xp.where(kept, ids, xp.zeros_like(ids))
        if may_have_gradient(logits):  # a gradient of 0 would not hide an ignored row's NaN
            logits = xp.where(kept[..., None], logits, 0.0)
    ids = checked_ids(_NAME, "target", ids, classes)
    losses = _cross_entropy(logits, ids, "none")
    if weight is None:
        shares = xp.ones_like(losses)
        weight = backend_of(logits).full(logits, (classes,), dtype_of(logits), 1)
    else:
        shares = _embedding(weight[:, None], ids)[..., 0]
        losses = losses * shares
    if smoothing:
        # The loss against every class at once, with no other array of the size of logits.
        spread = _logsumexp(logits, logits.ndim - 1)[..., 0] * namespace(weight).sum(weight)
        spread = (spread - matmul(logits, weight)) * (smoothing / classes)
        losses = spread + losses * (1 - smoothing)
    if kept is None:
        return losses, shares
    zeros = xp.zeros_like(losses)
    return xp.where(kept, losses, zeros), xp.where(kept, shares, zeros)


def _loss(
    logits: Array,
    target: Array,
    reduction: str,
    weight: Array,
    smoothing: float,
    ignored: int | None,
) -> Array:
    if target.ndim == logits.ndim:
        wanted = target
        if smoothing:
            wanted = widened(wanted) * (1 - smoothing) + smoothing / logits.shape[-1]
        with scope_of(wanted):
            wanted = wanted if weight is None else widened(wanted) * widened(weight)
        return narrowed(_cross_entropy(narrowed(logits, wanted), wanted, reduction), logits)
    if weight is None and not smoothing and ignored is None:
        ids = checked_ids(_NAME, "target", target, logits.shape[-1])
        return _cross_entropy(logits, ids, reduction)
    weight = None if weight is None else widened(weight)
    losses, shares = _of_ids(widened(logits), target, weight, smoothing, ignored)
    return narrowed(reduced(losses, reduction, shares), logits)


@checks_for(_cross_entropy)
def cross_entropy(
    logits: A,
    target: A,
    *,
    reduction: Reduction = "mean",
    ignore_index: int | None = None,
    label_smoothing: float = 0,
    weight: A | None = None,
) -> A:
    """The loss of `logits`, whose last axis is the classes, against ids or probabilities.

    Rows whose id is `ignore_index` have no loss, and no part in a mean. `label_smoothing` is the
    share of each target that is spread over all classes. `weight` scales each class's loss.

    >>> import numpy as np
    >>> cross_entropy(np.zeros((3, 2)), np.array([0, -100, 1]), ignore_index=-100).round(4)
    np.float64(0.6931)
    """
    checked_dtype(_NAME, "logits", logits, FLOATING)
    soft = checked_dtype(_NAME, "target", target, REAL) in FLOATING
    common_backend(_NAME, (logits, target, weight))
    one_of(_NAME, "reduction", reduction, REDUCTIONS)
    scores, wanted, gains = promoted(
        _NAME, FLOATING, {"logits": logits}, target=target if soft else None, weight=weight
    )
    wanted = wanted if soft else cast(Array, target)
    shape = tuple(scores.shape)
    if not shape or not shape[-1] or tuple(wanted.shape) != (shape if soft else shape[:-1]):
        rule = "logits (..., classes) need integer ids (...) or float probabilities (..., classes)"
        raise misfit(_NAME, rule, logits=logits, target=target)
    if gains is not None and tuple(gains.shape) != shape[-1:]:
        raise misfit(_NAME, "weight must be (classes,)", logits=logits, weight=weight)
    smoothing = real_number(_NAME, "label_smoothing", label_smoothing)
    if not 0 <= smoothing <= 1:
        raise ArgumentError(f"{_NAME}: label_smoothing must be from 0 to 1, not {smoothing}")
    if ignore_index is not None:
        ignore_index = integer(_NAME, logits, "ignore_index", ignore_index, -sys.maxsize - 1)
        if soft:
            raise ArgumentError(f"{_NAME}: ignore_index needs a target of ids, not probabilities")
    if len(shape) > 1:
        return _loss(scores, wanted, reduction, gains, smoothing, ignore_index)
    scores, wanted = reshaped(scores, (1, *shape)), reshaped(wanted, (1, *wanted.shape))
    reduction = "sum" if reduction == "none" else reduction
    return _loss(scores, wanted, reduction, gains, smoothing, ignore_index)


def _cross_entropy_batch(size: int, mapped: Sequence[bool], *args: Any) -> Array:
    logits, target, reduction = spread_over(size, mapped, args)
    losses = _cross_entropy(widened(logits), widened(target), "none")
    if reduction != "none":
        count = math.prod(losses.shape[1:])
        losses = namespace(losses).sum(reshaped(losses, (size, count)), axis=1)
        losses = losses / (count or math.nan) if reduction == "mean" else losses
    return narrowed(losses, logits)


_cross_entropy.batch, cross_entropy_grad.batch = _cross_entropy_batch, leading(cross_entropy_grad)
