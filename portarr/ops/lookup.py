"""Operations on ids. A route's ids are int32 or int64, and in range if they could be read."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeVar

from portarr.dispatch.arrays import astype, common_backend, dtype_of, namespace
from portarr.dispatch.backend import Array
from portarr.dispatch.batches import leading, merged, parted, spread_over
from portarr.dispatch.dtypes import DTYPES, FLOATING, INTEGER
from portarr.dispatch.interpreter import type_of
from portarr.dispatch.op import checks_for, op
from portarr.dispatch.primitive import Primitive, entry
from portarr.dispatch.registry import backend_of
from portarr.errors import ArgumentError
from portarr.ops.normalise import _log_softmax
from portarr.ops.operands import (
    REAL,
    checked_dtype,
    misfit,
    narrowed,
    promoted,
    reshaped,
    widened,
)

A = TypeVar("A")


class OutOfRange(ArgumentError, IndexError):
    """An index lies outside its axis."""


def _check_range(xp: Any, ids: Array, allowed: range, what: str) -> Array:
    backend = backend_of(ids)
    if not backend.concrete(ids):
        return ids
    try:
        host = backend.to_host(ids)
    except ValueError:  # a lazy backend finds that an array is traced only by trying to read it
        return ids
    for found in (int(host.min()), int(host.max())) if host.size else ():
        if found not in allowed:
            noun = what.rpartition(" ")[2]
            raise OutOfRange(f"{what} {found}, outside {allowed.start} <= {noun} < {allowed.stop}")
    return ids


in_range: Primitive = entry(
    Primitive(
        "in_range",
        run=_check_range,
        infer=lambda ids, allowed, what: type_of(ids),
        batch=lambda size, mapped, *args: in_range(*args),
    )
)
"""`in_range(ids, allowed, what)` is `ids`. If they can be read, it raises for a wrong one."""
in_range.raises = True


def into_one_table(ids: Array, count: int) -> Array:
    """A batch of ids, each for a table of its own, as ids for all the tables end to end."""
    xp, size = namespace(ids), ids.shape[0]
    starts = reshaped(_positions(size, ids) * count, (size, *(1,) * (ids.ndim - 1)))
    return xp.where((ids >= 0) & (ids < count), ids + starts, xp.full_like(ids, size * count))


def checked_ids(name: str, what: str, ids: Array, count: int) -> Array:
    """`ids` as routes get them."""
    ids = in_range(ids, range(count), f"{name}: {what} holds the id")
    dtype = dtype_of(ids)
    if dtype in ("int32", "int64"):
        return ids
    return astype(ids, "int64" if dtype == "uint64" else "int32")


def _positions(count: int, like: Array) -> Array:
    backend = backend_of(like)
    return backend.xp.arange(count, dtype=like.dtype, device=backend.device_argument(like))


@op
def _embedding(table: Array, ids: Array) -> Array:
    rows = namespace(table).take(table, reshaped(ids, (math.prod(ids.shape),)), axis=0)
    return reshaped(rows, (*ids.shape, table.shape[1]))


def _order(ids: Array, count: int) -> Array:
    """`argsort`, in the dtype of `ids`: some libraries give int64 on a device that has none.

    Each id is sorted with its position attached, a digit at a time if the two would overflow.
    """
    xp, size = namespace(ids), ids.shape[0]
    order = positions = _positions(size, ids)
    base, unit = int(xp.iinfo(ids.dtype).max) // size, 1
    while unit < count:
        digits = xp.take(ids, order) // unit % base
        order, unit = xp.take(order, xp.sort(digits * size + positions) % size), unit * base
    return order


def _last_up_to(ids: Array, wanted: Array) -> Array:
    """For each of `wanted`, the last place in sorted `ids` that is no larger, or else 0."""
    xp, size = namespace(ids), ids.shape[0]
    at = xp.zeros_like(wanted)
    while size > 1:
        middle, size = at + size // 2, size - size // 2
        at = xp.where(xp.take(ids, middle) <= wanted, middle, at)
    return at


def by_id(
    rows: Array, ids: Array, count: int, combine: Callable[[Array, Array], Array] | None
) -> tuple[Array, Array]:
    """For each id below `count`, its rows combined, or else its last; and whether it has any.

    The array API cannot scatter. So: sort, combine each run of one id by doubling, take the ends.
    """
    xp, size = namespace(rows), rows.shape[0]
    ids = ids if size < 2**30 else astype(ids, "int64")
    order = _order(ids, count)
    ids, rows = xp.take(ids, order), xp.take(rows, order, axis=0)
    step = 1
    while combine is not None and step < size:
        same = (ids[step:] == ids[:-step])[:, None]
        later = xp.where(same, combine(rows[step:, :], rows[:-step, :]), rows[step:, :])
        rows, step = xp.concat([rows[:step, :], later]), 2 * step
    wanted = _positions(count, ids)
    ends = _last_up_to(ids, wanted)
    return xp.take(rows, ends, axis=0), (xp.take(ids, ends) == wanted)[:, None]


@op
def embedding_grad(dy: Array, ids: Array, count: int) -> Array:
    """A table of `count` rows, each the sum of the rows of `dy` that have its id."""
    xp, size, width = namespace(dy), math.prod(ids.shape), dy.shape[-1]
    if size == 0:
        return backend_of(dy).full(dy, (count, width), dtype_of(dy), 0)
    table, found = by_id(
        widened(reshaped(dy, (size, width))), reshaped(ids, (size,)), count, xp.add
    )
    return narrowed(xp.where(found, table, xp.zeros_like(table)), dy)


embedding_grad.gradient(lambda g, table, dy, ids, count: (_embedding(g, ids),))


@_embedding.gradient
def _embedding_rule(dy: Array, y: Array, table: Array, ids: Array) -> tuple[Array]:
    return (embedding_grad(dy, ids, table.shape[0]),)


@checks_for(_embedding)
def embedding(table: A, ids: A) -> A:
    """The rows of `table` that `ids` name. An id out of range raises, a negative one included.

    >>> import numpy as np
    >>> embedding(np.array([[0.0, 1.0], [2.0, 3.0]]), np.array([1, 1]))
    array([[2., 3.],
           [2., 3.]])
    """
    rows: Array = table
    checked_dtype("embedding", "table", table, DTYPES)
    checked_dtype("embedding", "ids", ids, INTEGER)
    common_backend("embedding", (table, ids))
    if rows.ndim != 2:
        raise misfit("embedding", "table must be (rows, width)", table=table, ids=ids)
    return _embedding(rows, checked_ids("embedding", "ids", ids, rows.shape[0]))


def _chosen(logits: Array, ids: Array) -> Array:
    return ids[..., None] == _positions(logits.shape[-1], ids)


@op
def _cross_entropy(logits: Array, target: Array, reduction: str) -> Array:
    """`logits` has at least two axes. `target` is ids, or probabilities if it has as many."""
    xp, logs = namespace(logits), _log_softmax.generic(widened(logits), logits.ndim - 1)
    if target.ndim == logits.ndim:
        losses = -xp.sum(logs * widened(target), axis=-1)
    else:
        losses = -xp.sum(xp.where(_chosen(logs, target), logs, xp.zeros_like(logs)), axis=-1)
        valid = (target >= 0) & (target < logits.shape[-1])  # a traced id has had no check
        losses = xp.where(valid, losses, xp.full_like(losses, math.nan))
    if reduction == "none":
        return narrowed(losses, logits)
    total = xp.sum(losses, keepdims=True)
    if reduction == "mean":
        total = total / (math.prod(losses.shape) or math.nan)
    return reshaped(narrowed(total, logits), ())


@op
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
        lambda: _log_softmax(widened(logits), len(batch)) * -each[..., None],
    )


@checks_for(_cross_entropy)
def cross_entropy(logits: A, target: A, *, reduction: Literal["mean", "sum", "none"] = "mean") -> A:
    """The loss of `logits`, whose last axis is the classes, against ids or probabilities.

    >>> import numpy as np
    >>> cross_entropy(np.zeros((3, 2)), np.array([0, 1, 1])).round(4)
    np.float64(0.6931)
    """
    name = "cross_entropy"
    scores: Array = logits
    wanted: Array = target
    checked_dtype(name, "logits", logits, FLOATING)
    soft = checked_dtype(name, "target", target, REAL) in FLOATING
    common_backend(name, (logits, target))
    if not isinstance(reduction, str) or reduction not in ("mean", "sum", "none"):
        raise ArgumentError(f"{name}: reduction must be 'mean', 'sum' or 'none', not {reduction!r}")
    shape = tuple(scores.shape)
    if not shape or not shape[-1] or tuple(wanted.shape) != (shape if soft else shape[:-1]):
        rule = "logits (..., classes) need integer ids (...) or float probabilities (..., classes)"
        raise misfit(name, rule, logits=logits, target=target)
    if soft:
        scores, wanted = promoted(name, FLOATING, {"logits": logits, "target": target})
    else:
        wanted = checked_ids(name, "target", target, shape[-1])
    if len(shape) > 1:
        return _cross_entropy(scores, wanted, reduction)
    return _cross_entropy(
        reshaped(scores, (1, *shape)), reshaped(wanted, (1, *wanted.shape)), "sum"
    )


def _embedding_batch(size: int, mapped: Sequence[bool], *args: Array) -> Array:
    if not mapped[0]:
        return _embedding(*args)
    table, ids = spread_over(size, mapped, args)
    return _embedding(merged(table), into_one_table(ids, table.shape[1]))


def _embedding_grad_batch(size: int, mapped: Sequence[bool], *args: Any) -> Array:
    dy, ids, count = spread_over(size, mapped, args)
    return parted(embedding_grad(dy, into_one_table(ids, count), size * count), size, count)


def _cross_entropy_batch(size: int, mapped: Sequence[bool], *args: Any) -> Array:
    logits, target, reduction = spread_over(size, mapped, args)
    losses = _cross_entropy(widened(logits), widened(target), "none")
    if reduction != "none":
        count = math.prod(losses.shape[1:])
        losses = namespace(losses).sum(reshaped(losses, (size, count)), axis=1)
        losses = losses / (count or math.nan) if reduction == "mean" else losses
    return narrowed(losses, logits)


_embedding.batch, embedding_grad.batch = _embedding_batch, _embedding_grad_batch
_cross_entropy.batch, cross_entropy_grad.batch = _cross_entropy_batch, leading(cross_entropy_grad)
