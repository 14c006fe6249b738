"""Attention in tiles that stay in cache: BLAS for the products, and a kernel between them."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from portarr.plugin import Host
from portarr_ext.host import threads
from portarr_ext.host.network import attention_lanes
from portarr_ext.host.network.normalise import SOFTMAX_BACKWARD
from portarr_ext.host.network.vectors import compiled, narrow
from portarr_ext.host.views import packed

# Scores become weights, in place. Each of the mask's first three axes may have length 1.
_WEIGHTS = """
@entry(Out(4), In(4), Float, Int)
def run(scores, mask, scale, seen):
    batch, heads, rows, keys = scores.shape
    step = max(1, 2048 // keys)
    for b in range(batch):
        for h in range(heads):
            tile = scores[b, h]
            terms = mask[min(b, mask.shape[0] - 1), min(h, mask.shape[1] - 1)]
            for first in range(0, rows, step):
                last = min(first + step, rows)
                for i in range(first, last):
                    row, term, visible = tile[i], terms[min(i, len(terms) - 1)], seen + i
                    for j in range(keys):
                        score = row[j] * scale + term[j]
                        row[j] = score if j < visible else -INF
                    top = largest(row)
                    top = ZERO if top == -INF else top
                    for j in range(keys):
                        row[j] -= top
                exponentiate(tile[first:last])
                for i in range(first, last):
                    row = tile[i]
                    mass = total(row)
                    share = ZERO if mass == 0 else F(1 / mass)
                    for j in range(keys):
                        row[j] *= share
"""

_TILE = 2**17  # scores
_FEWEST_ROWS = 128  # below this, BLAS spends its time packing the keys

Index = tuple[Any, ...]


def _for_blas(x: Host) -> Host:
    dtype = np.float64 if x.itemsize == 8 else np.float32
    ready = x.dtype == dtype and x.flags.aligned and x.strides[-1] == x.itemsize <= x.strides[-2]
    return x if ready else packed(x, dtype)


def _terms(mask: Host, keys: int, dtype: np.dtype[Any]) -> Host:
    """What a mask adds to scores, for every key."""
    terms = np.empty((*mask.shape[:-1], keys), dtype)
    terms[...] = np.where(mask, *np.array([0, -np.inf], dtype)) if mask.dtype == bool else mask
    return terms


class _Tiles:
    """The work, cut into tasks that share no key head, and each task into tiles of scores."""

    def __init__(self, q: Host, k: Host, mask: Host | None, causal: bool, scale: float) -> None:
        self.q, self.k, self.causal, self.scale = q, k, causal, scale
        self.mask = np.zeros((1,) * q.ndim, q.dtype) if mask is None else mask
        self.weigh = compiled(_WEIGHTS, q.dtype)
        *outer, batch, groups, keys, _ = k.shape
        self.rows = min(q.shape[-2], max(_FEWEST_ROWS, _TILE // keys))
        # Several tasks for each thread, unless they would be too small to be worth their calls.
        share = max(2**14 // (self.rows * keys), batch * groups // (2 * threads.count()))
        matrices = max(1, min(_TILE // (self.rows * keys), share))
        self.tasks = list(
            itertools.product(
                *map(range, outer),
                _runs(batch, max(1, matrices // groups)),
                _runs(groups, matrices),
            )
        )

    def each(self, work: Callable[[Index, Index, Host], None]) -> None:
        """Call `work(index into q, index into k, weights)` on every tile."""

        def part(start: int, stop: int) -> None:
            with np.errstate(all="ignore"):
                for task in self.tasks[start:stop]:
                    for queries, keys in self._tiles(task):
                        work(queries, keys, self._weights(queries, keys))

        threads.split(part, len(self.tasks), blas=True)

    def _tiles(self, task: Index) -> Iterator[tuple[Index, Index]]:
        *batch, groups = task
        sharing, keys = self.q.shape[-3] // self.k.shape[-3], self.k.shape[-2]
        for member in range(sharing):
            heads = slice(groups.start * sharing + member, groups.stop * sharing, sharing)
            for rows in _runs(self.q.shape[-2], self.rows):
                seen = min(rows.stop, keys) if self.causal else keys
                yield (*batch, heads, rows), (*task, slice(seen))

    def _weights(self, queries: Index, keys: Index) -> Host:
        left, right = self.q[queries], self.k[keys]
        scores = np.empty((*left.shape[:-1], right.shape[-2]), left.dtype)
        np.matmul(left, right.mT, out=scores)
        index = [
            i if n > 1 else 0 if isinstance(i, int) else slice(None)
            for i, n in zip((*queries, keys[-1]), self.mask.shape, strict=True)
        ]
        term = _terms(self.mask[tuple(index)], scores.shape[-1], scores.dtype)
        self.weigh(
            scores, term, self.scale, queries[-1].start + 1 if self.causal else term.shape[-1]
        )
        return scores


def _runs(size: int, step: int) -> list[slice]:
    return [slice(start, min(start + step, size)) for start in range(0, size, step)]


def declines(*args: Any) -> str | None:
    empty = any(isinstance(x, np.ndarray) and x.size == 0 for x in args)
    return "it needs arrays that are not empty" if empty else None


def attention(q: Host, k: Host, v: Host, mask: Host | None, causal: bool, scale: float) -> Host:
    queries, keys, values = map(_for_blas, (q, k, v))
    # Laid out as q is, so that heads that were split by a view can be joined by one.
    y = np.empty_like(queries, shape=(*q.shape[:-1], v.shape[-1]))

    def work(i: Index, j: Index, weights: Host) -> None:
        np.matmul(weights, values[j], out=y[i])

    if attention_lanes.suits(q, mask) and y.strides[-1] == y.itemsize:
        terms = _terms(np.zeros(1) if mask is None else mask, k.shape[-2], y.dtype)
        terms = np.broadcast_to(terms, (*q.shape[:-2], 1, k.shape[-2]))
        for i in np.ndindex(q.shape[:-4]):
            attention_lanes.attend(queries[i], keys[i], values[i], terms[i], y[i], causal, scale)
    else:
        _Tiles(queries, keys, mask, causal, scale).each(work)
    return narrow(y, q)


def attention_grad(
    dy: Host, q: Host, k: Host, v: Host, mask: Host | None, causal: bool, scale: float
) -> tuple[Host, Host, Host]:
    dout, queries, keys, values = map(_for_blas, (dy, q, k, v))
    dq, dk, dv = np.empty_like(queries), np.zeros_like(keys), np.zeros_like(values)
    backward = compiled(SOFTMAX_BACKWARD, dq.dtype)

    def work(i: Index, j: Index, weights: Host) -> None:
        pull, dscores = np.empty((2, *weights.shape), weights.dtype)
        np.matmul(dout[i], values[j].mT, out=pull)
        backward(*(x.reshape(-1, x.shape[-1]) for x in (pull, weights, dscores)), False)
        dscores *= scale
        np.matmul(dscores, keys[j], out=dq[i])
        dk[j] += dscores.mT @ queries[i]
        dv[j] += weights.mT @ dout[i]

    _Tiles(queries, keys, mask, causal, scale).each(work)
    return narrow(dq, q), narrow(dk, k), narrow(dv, v)
