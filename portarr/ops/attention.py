"""Scaled dot-product attention.

A route gets `q (*batch, heads, length, dim)`, `k (*batch, groups, keys, dim)` and
`v (*batch, groups, keys, width)` of one dtype, with the same batch axes, at least one. `groups`
divides `heads`. `mask` is None or has their rank, and is bool or of their dtype.
"""

import math
import operator
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from portarr.dispatch.arrays import as_array, astype, common_backend, dtype_of, namespace, scope_of
from portarr.dispatch.backend import A, Array
from portarr.dispatch.batches import folding, merged
from portarr.dispatch.dtypes import FLOATING, INTEGER
from portarr.dispatch.escapes import may_have_gradient
from portarr.dispatch.interpreter import Type, type_of
from portarr.dispatch.op import Op, checks_for
from portarr.dispatch.registry import backend_of, find_backend
from portarr.errors import ArgumentError
from portarr.ops.operands import (
    broadcast,
    checked_dtype,
    flag,
    integer,
    misfit,
    narrowed,
    promoted,
    real_number,
    reshaped,
    widened,
)

SCORES = 2**23
"""How many scores a route may hold at a time in host memory."""
_MASKS = FLOATING | {"bool"}


def _blocks(q: Array, k: Array, causal: bool, step: int | None) -> Iterator[tuple[slice, slice]]:
    """Runs of queries, each with the keys that it may see, so that few scores are held at once."""
    length, count = q.shape[-2], k.shape[-2]
    step = step or max(32, SCORES // max(1, math.prod(q.shape[:-2]) * count))
    for start in range(0, max(length, 1), step):
        stop = min(start + step, length)
        yield slice(start, stop), slice(0, min(stop, count) if causal and step < length else count)


def _by_group(x: Array, k: Array) -> Array:
    """The rows of all the heads that share a key head, as one matrix."""
    rows = x.shape[-3] // max(k.shape[-3], 1) * x.shape[-2]
    return reshaped(x, (*k.shape[:-2], rows, x.shape[-1]))


def _by_head(x: Array, q: Array) -> Array:
    return reshaped(x, (*q.shape[:-1], x.shape[-1]))


def _additive(q: Array, k: Array, mask: Array, causal: bool, first: int) -> Array:
    """`mask` and `causal` as one term to add, for queries that start at position `first`."""
    xp, device = namespace(q), backend_of(q).device_argument(q)
    term = xp.zeros((), dtype=q.dtype, device=device)
    hidden = xp.full((), -math.inf, dtype=q.dtype, device=device)
    if mask is not None:
        term = xp.where(mask, term, hidden) if dtype_of(mask) == "bool" else narrowed(mask, q)
    if causal:
        queries = xp.arange(first, first + q.shape[-2], dtype=xp.int32, device=device)
        keys = xp.arange(k.shape[-2], dtype=xp.int32, device=device)
        term = xp.where(keys <= queries[:, None], term, hidden)
    return term


def with_one_mask(
    native: Callable[[Array], Array], q: Array, k: Array, mask: Array, causal: bool
) -> Array:
    """`native(term)`, for an attention that takes one additive mask and needs a key in each row."""
    xp, term = namespace(q), _additive(q, k, mask, causal, 0)
    empty = xp.all(term == -math.inf, axis=-1, keepdims=True)
    y = native(xp.where(empty, xp.zeros_like(term), term))
    return xp.where(empty, xp.zeros_like(y), y)


def _weights(q: Array, k: Array, mask: Array, causal: bool, first: int) -> Array:
    """The softmax of the scores of scaled queries, of which the first is at position `first`."""
    xp = namespace(q)
    scores = _by_head(xp.matmul(_by_group(q, k), xp.matrix_transpose(k)), q)
    if 0 in scores.shape:
        return scores
    term = _additive(q, k, mask, causal, first) if mask is not None or causal else None
    scores = scores if term is None else scores + term
    top = xp.max(scores, axis=-1, keepdims=True)
    if mask is None:
        powers = xp.exp(scores - top)
        return powers / xp.sum(powers, axis=-1, keepdims=True)
    # Not `top == -inf`, which would also give zeros for scores that overflowed.
    empty = xp.max(term, axis=-1, keepdims=True) == -math.inf
    powers = xp.exp(scores - xp.where(empty, xp.zeros_like(top), top))
    return powers / xp.where(empty, xp.ones_like(top), xp.sum(powers, axis=-1, keepdims=True))


def _joined(parts: list[Array]) -> Array:
    return parts[0] if len(parts) == 1 else namespace(parts[0]).concat(parts, axis=-2)


def _block(mask: Array, rows: slice, seen: slice, q: Array, k: Array) -> Array:
    """The part of a mask for these queries and keys. An axis that broadcasts stays whole."""
    if mask is None:
        return None
    mask = mask[..., rows, :] if mask.shape[-2] == q.shape[-2] else mask
    return mask[..., seen] if mask.shape[-1] == k.shape[-2] else mask


def attended(
    q: Array, k: Array, v: Array, mask: Array, causal: bool, scale: float, step: int | None = None
) -> Array:
    """The generic body of `attention`, by runs of `step` queries."""
    xp, keys, values = namespace(q), widened(k), widened(v)
    parts = []
    for rows, seen in _blocks(q, k, causal, step):
        queries, term = widened(q[..., rows, :]) * scale, _block(mask, rows, seen, q, k)
        weights = _weights(queries, keys[..., seen, :], term, causal, rows.start)
        parts.append(_by_head(xp.matmul(_by_group(weights, k), values[..., seen, :]), queries))
    return narrowed(_joined(parts), q)


@Op
def _attention(q: Array, k: Array, v: Array, mask: Array, causal: bool, scale: float) -> Array:
    return attended(q, k, v, mask, causal, scale)


def _backward(
    dy: Array,
    q: Array,
    k: Array,
    v: Array,
    mask: Array,
    causal: bool,
    scale: float,
    step: int | None = None,
) -> Iterator[tuple[Array, Array, Array, Array]]:
    """For each block: its scaled queries, `dy`, weights, and the gradient of its scores."""
    xp = namespace(q)
    for rows, seen in _blocks(q, k, causal, step):
        queries, dout = widened(q[..., rows, :]) * scale, widened(dy[..., rows, :])
        keys, values = (widened(x[..., seen, :]) for x in (k, v))
        weights = _weights(queries, keys, _block(mask, rows, seen, q, k), causal, rows.start)
        pull = _by_head(xp.matmul(_by_group(dout, k), xp.matrix_transpose(values)), queries)
        dscores = weights * (pull - xp.sum(weights * pull, axis=-1, keepdims=True))
        yield queries, dout, weights, dscores


def _for_all_keys(x: Array, axis: int, k: Array) -> Array:
    """`x`, extended along `axis` with zeros for the keys that its block does not see."""
    if not (unseen := k.shape[-2] - x.shape[axis]):
        return x
    shape = [*x.shape]
    shape[axis] = unseen
    return namespace(x).concat([x, backend_of(x).full(x, (*shape,), dtype_of(x), 0)], axis=axis)


def attended_grad(
    dy: Array,
    q: Array,
    k: Array,
    v: Array,
    mask: Array,
    causal: bool,
    scale: float,
    step: int | None = None,
) -> tuple[Array, ...]:
    """The generic body of `attention_grad`, by runs of `step` queries."""
    xp, dq, sums = namespace(q), [], None
    for queries, dout, weights, dscores in _backward(dy, q, k, v, mask, causal, scale, step):
        grouped = _by_group(dscores, k)
        keys = widened(k[..., : grouped.shape[-1], :])
        dq.append(_by_head(xp.matmul(grouped, keys), queries) * scale)
        shares = [
            _for_all_keys(xp.matmul(xp.matrix_transpose(a), _by_group(b, k)), -2, k)
            for a, b in ((grouped, queries), (_by_group(weights, k), dout))
        ]
        sums = shares if sums is None else [*map(operator.add, sums, shares)]
    return narrowed(_joined(dq), q), *map(narrowed, sums or (), (k, v))


@Op
def attention_grad(
    dy: Array, q: Array, k: Array, v: Array, mask: Array, causal: bool, scale: float
) -> tuple[Array, ...]:
    """The gradients of `attention` with respect to `q`, `k` and `v`."""
    return attended_grad(dy, q, k, v, mask, causal, scale)


_attention.result_types = lambda q, k, v, *_: Type((*q.shape[:-1], v.shape[-1]), dtype_of(q))
attention_grad.result_types = lambda dy, q, k, v, *_: (type_of(q), type_of(k), type_of(v))


@Op
def _attention_mask_grad(
    dy: Array, q: Array, k: Array, v: Array, mask: Array, causal: bool, scale: float
) -> Array:
    blocks = _backward(dy, q, k, v, mask, causal, scale)
    return _joined([_for_all_keys(dscores, -1, k) for *_, dscores in blocks])


@_attention.gradient
def _attention_rule(dy: Array, y: Array, *args: Any) -> tuple[Any, ...]:
    return *attention_grad(dy, *args), lambda: _attention_mask_grad(dy, *args)


def _with_batch(x: Array, batch: tuple[int, ...]) -> Array:
    shape = (*batch, *(1, *x.shape)[-3:])
    if math.prod(batch) == math.prod(x.shape[:-3]):
        return reshaped(x, shape)
    return namespace(x).broadcast_to(x, shape)


def _batch(q: Array, k: Array, v: Array) -> tuple[int, ...] | None:
    """The batch axes that the three share, if their shapes fit."""
    if min(q.ndim, k.ndim, v.ndim) < 2:
        return None
    (heads, _, dim), (groups, keys, key_dim) = (1, *q.shape)[-3:], (1, *k.shape)[-3:]
    shared = heads == groups or (groups > 0 and heads % groups == 0)
    batch = broadcast(q.shape[:-3], k.shape[:-3])
    if batch is None or not shared or dim != key_dim or (1, *v.shape)[-3:-1] != (groups, keys):
        return None
    return broadcast(batch, v.shape[:-3])


def _checked_offset(offset: Any, q: Array, k: Array) -> Any:
    """An int or a 0-d int32 array, no further out than makes a difference; None for 0."""
    low, high = -q.shape[-2], k.shape[-2]
    if not find_backend(offset):
        number = integer("attention", q, "offset", offset, -sys.maxsize)
        return max(low, min(number, high)) if number else None
    dtype = checked_dtype("attention", "offset", offset, INTEGER)
    common_backend("attention", (q, offset))
    if offset.ndim:
        raise misfit("attention", "offset must be an int or 0-d; use vmap or a mask", offset=offset)
    if dtype in ("uint32", "uint64"):  # one that wraps to below 0 lies beyond all keys
        xp, offset = namespace(offset), astype(offset, dtype.removeprefix("u"))
        offset = xp.where(offset < 0, xp.full_like(offset, high), offset)
    if dtype_of(offset) == "int64":
        offset = as_array(namespace(offset).clip(offset, low, high))
    return astype(offset, "int32")


def _from_offset(q: Array, k: Array, v: Array, mask: Array, scale: float, offset: Any) -> Array:
    """Causal attention as a mask, which routes know; by blocks of queries, to keep that small."""
    xp, device = namespace(q), backend_of(q).device_argument(q)
    length, count, parts = q.shape[-2], k.shape[-2], []
    step = max(32, SCORES // max(1, count * (1 if mask is None else math.prod(mask.shape[:-2]))))
    for rows, _ in _blocks(q, k, False, step):
        reach = max(0, min(count, rows.stop + offset)) if type(offset) is int else count
        queries = q if length <= step else q[..., rows, :]
        keys, values = (x if reach == count else x[..., :reach, :] for x in (k, v))
        term = _block(mask, rows, slice(reach), q, k)
        if type(offset) is not int or rows.start + offset + 1 < reach:
            places = xp.arange(rows.start, rows.stop, dtype=xp.int32, device=device)
            seen = xp.arange(reach, dtype=xp.int32, device=device) - places[:, None] <= offset
            seen = reshaped(seen, (1,) * (q.ndim - 2) + tuple(seen.shape))
            if term is None or dtype_of(term) == "bool":
                term = seen if term is None else seen & term
            else:
                hidden = backend_of(term).full(term, (), dtype_of(term), -math.inf)
                term = namespace(seen, term).where(seen, term, hidden)
        parts.append(_attention(queries, keys, values, term, False, scale))
    return _joined(parts)


def _without_hidden(q: Array, k: Array, v: Array, mask: Array) -> tuple[Array, Array, Array]:
    """`q`, `k` and `v`, with zeros for the keys that no query sees and the queries that see none.

    A NaN there would reach the gradients, since 0 × NaN is NaN.
    """
    xp = namespace(q, k, v, mask)
    seen = mask if dtype_of(mask) == "bool" else mask != -math.inf
    keys = xp.any(seen, axis=-2)
    if keys.shape[-2] > 1:  # of any head in each group
        groups = k.shape[-3], keys.shape[-2] // k.shape[-3]
        keys = xp.any(reshaped(keys, (*keys.shape[:-2], *groups, keys.shape[-1])), axis=-2)
    shown = (q, xp.any(seen, axis=-1)), (k, keys), (v, keys)
    q, k, v = (xp.where(visible[..., None], x, 0.0) for x, visible in shown)
    return q, k, v


def _within(k: Array, v: Array, reach: Any) -> tuple[Array, Array]:
    """`k` and `v`, with zeros for the keys from `reach` on, which no query sees."""
    xp, device = namespace(k, v), backend_of(k).device_argument(k)
    seen = xp.arange(k.shape[-2], dtype=xp.int32, device=device)[:, None] < reach
    return xp.where(seen, k, 0.0), xp.where(seen, v, 0.0)


@checks_for(_attention)
def attention(
    q: A,
    k: A,
    v: A,
    *,
    mask: A | None = None,
    causal: bool = False,
    scale: float | None = None,
    offset: int | A = 0,
) -> A:
    """`softmax(q @ k.mT * scale + mask) @ v`, on arrays of shape `(..., heads, length, dim)`.

    In a boolean mask, True attends. `causal` lets query `i` see keys 0 to `i + offset`, so over
    a cache `offset` is the number of earlier tokens: an int or a 0-d array. A query that sees no
    key gives zeros. `k` and `v` may have fewer heads, each serving a run of those of `q`. `scale`
    defaults to `1 / sqrt(dim)`.

    >>> import numpy as np
    >>> q, v = np.ones((1, 2, 4)), np.array([[[1.0], [3.0]]])
    >>> attention(q, q, v, causal=True).ravel()
    array([1., 2.])
    >>> attention(q[:, 1:], q, v, causal=True, offset=1).ravel()
    array([2.])
    """
    name = "attention"
    added = mask is not None and checked_dtype(name, "mask", mask, _MASKS) != "bool"
    queries, keys, values, bias = promoted(
        name, FLOATING, {"q": q, "k": k, "v": v}, mask=mask if added else None
    )
    batch = _batch(queries, keys, values)
    if batch is None:
        rule = (
            "need q (..., heads, length, dim), k (..., groups, keys, dim) and "
            "v (..., groups, keys, width), where groups divides heads"
        )
        raise misfit(name, rule, q=q, k=k, v=v)
    rank = max(queries.ndim, keys.ndim, values.ndim)
    queries, keys, values = (_with_batch(x, batch or (1,)) for x in (queries, keys, values))
    term: Array = bias if added else mask
    if term is not None:
        scores = (*queries.shape[:-1], keys.shape[-2])
        if term.ndim > rank or broadcast(scores, term.shape) != scores:
            raise misfit(name, f"mask must broadcast to {scores[-rank:]}", q=q, k=k, mask=mask)
        term = reshaped(term, (1,) * (len(scores) - term.ndim) + tuple(term.shape))
    dim = queries.shape[-1]
    scale = max(dim, 1) ** -0.5 if scale is None else real_number(name, "scale", scale)
    causal, shift = flag(name, "causal", causal), _checked_offset(offset, queries, keys)
    if may_have_gradient(queries, keys, values, term):
        if term is not None:
            queries, keys, values = _without_hidden(queries, keys, values, term)
        if causal and (shift is not None or keys.shape[-2] > queries.shape[-2]):
            keys, values = _within(
                keys, values, queries.shape[-2] + (0 if shift is None else shift)
            )
    if shift is None:
        y = _attention(queries, keys, values, term, causal, scale)
    elif causal:
        with scope_of(q):
            y = _from_offset(queries, keys, values, term, scale, shift)
    else:
        raise ArgumentError(f"{name}: offset moves the causal mask, so it needs causal=True")
    return reshaped(y, y.shape[-rank:])


def _folding(operation: Callable[..., Any]) -> Callable[..., Any]:
    def rule(size: int, mapped: Sequence[bool], *args: Any) -> Any:
        *arrays, mask, causal, scale = args
        count = arrays[0].shape[mapped[0]]
        if mask is not None and (mapped[-3] or mask.shape[0] > 1):
            rest = mask.shape[1 + mapped[-3] :]
            mask = merged(namespace(mask).broadcast_to(mask, (size, count, *rest)))
        fold = folding(lambda *arrays: operation(*arrays, mask, causal, scale))
        return fold(size, mapped[:-3], *arrays)

    return rule


for _operation in (_attention, attention_grad, _attention_mask_grad):
    _operation.batch = _folding(_operation)
