"""Operations on ids. A route's ids are int32 or int64, and in range if they could be read."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from portarr.dispatch.arrays import astype, common_backend, dtype_of, namespace
from portarr.dispatch.backend import LONG_SUM, A, Array
from portarr.dispatch.batches import merged, parted, spread_over
from portarr.dispatch.dtypes import DTYPES, HALF, INTEGER
from portarr.dispatch.interpreter import Type, type_of
from portarr.dispatch.op import Op, checks_for
from portarr.dispatch.primitive import Primitive, entry
from portarr.dispatch.registry import backend_of
from portarr.errors import ArgumentError
from portarr.ops.operands import (
    checked_dtype,
    misfit,
    narrowed,
    readable,
    reshaped,
    widened,
)

_DRIFTING = HALF | {"float32", "complex64"}


class OutOfRange(ArgumentError, IndexError):
    """An index lies outside its axis."""


def _check_range(xp: Any, ids: Array, allowed: range, what: str) -> Array:
    if (host := readable(ids)) is None:
        return ids
    for found in (int(host.min()), int(host.max())) if host.size else ():
        if found not in allowed:
            if what.endswith("."):
                raise OutOfRange(what[:-1])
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
"""`in_range(ids, allowed, what)` is `ids`. If they can be read, it raises for a wrong one.

The message is `what` and the wrong id, or `what` alone if that is a sentence with a full stop.
"""
in_range.raises = in_range.effect = in_range.may_pass_on = True


def into_one_table(ids: Array, count: int) -> Array:
    """A batch of ids, each for a table of its own, as ids for all the tables end to end."""
    xp, size = namespace(ids), ids.shape[0]
    starts = reshaped(positions_of(size, ids) * count, (size, *(1,) * (ids.ndim - 1)))
    return xp.where((ids >= 0) & (ids < count), ids + starts, xp.full_like(ids, size * count))


def checked_ids(name: str, what: str, ids: Array, count: int) -> Array:
    """`ids` as int32 or int64. If they can be read, one that is not below `count` raises."""
    return as_index(in_range(ids, range(count), f"{name}: {what} holds the id"))


def as_index(ids: Array) -> Array:
    """Integers of any dtype as int32 or int64."""
    dtype = dtype_of(ids)
    if dtype in ("int32", "int64"):
        return ids
    return astype(ids, "int64" if dtype == "uint64" else "int32")


def positions_of(count: int, like: Array) -> Array:
    """The integers below `count`, in the dtype and on the device of `like`."""
    backend = backend_of(like)
    return backend.xp.arange(count, dtype=like.dtype, device=backend.device_argument(like))


@Op
def _embedding(table: Array, ids: Array) -> Array:
    rows = namespace(table).take(table, reshaped(ids, (math.prod(ids.shape),)), axis=0)
    return reshaped(rows, (*ids.shape, table.shape[1]))


def _order(ids: Array, count: int) -> Array:
    """`argsort`, in the dtype of `ids`: some libraries give int64 on a device that has none.

    Each id is sorted with its position attached, a digit at a time if the two would overflow.
    """
    xp, size = namespace(ids), ids.shape[0]
    order = positions = positions_of(size, ids)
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
    wanted = positions_of(count, ids)
    ends = _last_up_to(ids, wanted)
    return xp.take(rows, ends, axis=0), (xp.take(ids, ends) == wanted)[:, None]


@Op
def embedding_grad(dy: Array, ids: Array, count: int) -> Array:
    """A table of `count` rows, each the sum of the rows of `dy` that have its id."""
    xp, size, width = namespace(dy), math.prod(ids.shape), dy.shape[-1]
    if size == 0:
        return backend_of(dy).full(dy, (count, width), dtype_of(dy), 0)
    table, found = by_id(
        widened(reshaped(dy, (size, width))), reshaped(ids, (size,)), count, xp.add
    )
    return narrowed(xp.where(found, table, xp.zeros_like(table)), dy)


embedding_grad.result_types = lambda dy, ids, count: Type((count, dy.shape[-1]), dtype_of(dy))


def parts_for_sum(values: Array, count: int, rows: int) -> int:
    """Into how many tables so many values should be scattered, and the tables then added up.

    A scatter keeps one running total for each row, which would drift in float32. The tables
    together stay smaller than the values.
    """
    parts = min(count // LONG_SUM, count // (4 * max(rows, 1)))
    return parts if parts >= 16 and dtype_of(values) in _DRIFTING else 1


def by_part(ids: Array, rows: int, parts: int) -> Array:
    """Renumber ids for `parts` tables that lie end to end, so each table takes a run of them."""
    xp, count = namespace(ids), ids.shape[0]
    starts = positions_of(count, ids) // -(-count // parts) * rows
    return xp.where((ids >= 0) & (ids < rows), ids + starts, xp.full_like(ids, parts * rows))


def summed_by_id(dy: Array, ids: Array, count: int) -> Array:
    """`embedding_grad`, which keeps its digits however often an id is repeated."""
    size, width = math.prod(ids.shape), dy.shape[-1]
    if (parts := parts_for_sum(dy, size, count)) == 1:
        return embedding_grad(dy, ids, count)
    places = by_part(reshaped(ids, (size,)), count, parts)
    tables = embedding_grad(widened(reshaped(dy, (size, width))), places, parts * count)
    return narrowed(namespace(dy).sum(reshaped(tables, (parts, count, width)), axis=0), dy)


embedding_grad.gradient(lambda g, table, dy, ids, count: (_embedding(g, ids),))


@_embedding.gradient
def _embedding_rule(dy: Array, y: Array, table: Array, ids: Array) -> tuple[Array]:
    return (summed_by_id(dy, ids, table.shape[0]),)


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


def _embedding_batch(size: int, mapped: Sequence[bool], *args: Array) -> Array:
    if not mapped[0]:
        return _embedding(*args)
    table, ids = spread_over(size, mapped, args)
    return _embedding(merged(table), into_one_table(ids, table.shape[1]))


def _embedding_grad_batch(size: int, mapped: Sequence[bool], *args: Any) -> Array:
    dy, ids, count = spread_over(size, mapped, args)
    return parted(embedding_grad(dy, into_one_table(ids, count), size * count), size, count)


_embedding.batch, embedding_grad.batch = _embedding_batch, _embedding_grad_batch
