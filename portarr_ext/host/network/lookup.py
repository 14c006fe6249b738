"""Cross-entropy, `logsumexp`, and the gradient of an embedding."""

import math

import numpy as np

from portarr import ArgumentError
from portarr.plugin import Host
from portarr_ext.host.network.vectors import as_rows, compiled, narrow, over_rows, wide
from portarr_ext.host.views import packed

_SCATTER = """
@entry(In(2), In(1, np.int64), Out(2))
def run(dy, ids, table):
    for i in range(len(ids)):
        source, row = dy[i], table[ids[i]]
        for j in range(len(row)):
            row[j] += source[j]
"""

_SPREAD = """
@part("reassoc")
def sum_of_exp(x, top):
    s = 0.0
    for j in range(len(x)):
        s += exp(x[j] - top)
    return s

@entry(In(2), Out(1), Out(1))
def run(x, top, spread):
    for i in range(len(x)):
        top[i] = largest(x[i])
        spread[i] = math.log(sum_of_exp(x[i], top[i]))
"""

_SURPRISE = """
@part()
def cost(x, p, top, spread):
    surprise = top - x + spread
    return ZERO if (p == ZERO) & (surprise == INF) else p * surprise

@part("reassoc")
def costs(x, p, top, spread):
    s = 0.0
    for j in range(len(x)):
        s += cost(x[j], p[j], top, spread)
    return s

@entry(In(2), In(2), In(1), In(1), Out(1))
def run(x, target, top, spread, losses):
    for i in range(len(x)):
        losses[i] = costs(x[i], target[i], top[i], spread[i])
"""

_SCALED_SOFTMAX = """
@entry(In(2), In(1), Out(2))
def run(x, factor, y):
    for i in range(len(x)):
        source, row = x[i], y[i]
        top = largest(source)
        for j in range(len(row)):
            row[j] = exp(source[j] - top)
        share = F(factor[i] / total(row))
        for j in range(len(row)):
            row[j] *= share
"""


def embedding_grad(dy: Host, ids: Host, count: int) -> Host:
    rows, flat = as_rows(dy), packed(ids, np.int64).reshape(-1)
    if flat.size and not 0 <= flat.min() <= flat.max() < count:  # the kernel would write anywhere
        raise ArgumentError(f"ids must be from 0 to {count - 1}, and must not change after use")
    table = np.zeros((count, rows.shape[1]), rows.dtype)
    compiled(_SCATTER, rows.dtype)(rows, flat, table)
    return narrow(table, dy)


def _spread(rows: Host) -> tuple[Host, Host]:
    """The largest of each row, and how far its `logsumexp` lies above that."""
    top, spread = np.empty((2, len(rows)), rows.dtype)
    over_rows(compiled(_SPREAD, rows.dtype), (rows, top, spread))
    return top, spread


def logsumexp(x: Host, axis: int) -> Host:
    turned = x.swapaxes(axis, -1)
    top, spread = _spread(rows := as_rows(turned))
    y, odd = top + spread, ~np.isfinite(top)
    y[odd] = rows[odd].max(axis=1)
    return narrow(y.reshape(*turned.shape[:-1], 1), x).swapaxes(axis, -1)


def logsumexp_grad(dy: Host, x: Host, axis: int) -> Host:
    turned = x.swapaxes(axis, -1)
    dx = np.empty_like(rows := as_rows(turned))
    over_rows(compiled(_SCALED_SOFTMAX, dx.dtype), (rows, wide(dy.swapaxes(axis, -1)).ravel(), dx))
    odd = np.flatnonzero(np.isnan(dx[:, 0]))
    dx[odd[rows[odd].max(axis=1) == -np.inf]] = 0
    return narrow(dx.reshape(turned.shape), x).swapaxes(axis, -1)


def cross_entropy(logits: Host, target: Host, reduction: str) -> Host:
    top, spread = _spread(rows := as_rows(logits))
    with np.errstate(invalid="ignore"):
        if target.ndim == logits.ndim:
            losses = np.empty_like(top)
            over_rows(compiled(_SURPRISE, top.dtype), (rows, as_rows(target), top, spread, losses))
        else:
            losses = top - rows[np.arange(len(rows)), target.reshape(-1)] + spread
    if reduction == "none":
        return narrow(losses.reshape(logits.shape[:-1]), logits)
    count = (len(rows) or math.nan) if reduction == "mean" else 1
    return narrow(np.asarray(losses.sum() / count), logits)


def cross_entropy_grad(dy: Host, logits: Host, target: Host) -> Host:
    rows, each = as_rows(logits), wide(dy).reshape(-1)
    dx, run = np.empty_like(rows), compiled(_SCALED_SOFTMAX, rows.dtype)
    if target.ndim == logits.ndim:
        wanted = as_rows(target)
        over_rows(run, (rows, each * wanted.sum(axis=1), dx))
        dx -= each[:, None] * wanted
    else:
        over_rows(run, (rows, each, dx))
        dx[np.arange(len(rows)), target.reshape(-1)] -= each
    return narrow(dx.reshape(logits.shape), logits)
