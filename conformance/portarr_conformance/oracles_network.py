"""The network operations in plain float64 NumPy."""

import math
from typing import Any

import numpy as np

from portarr.plugin import Host


def gelu(x: Host, approximate: bool = False) -> Host:
    x = x.astype(np.float64)
    if approximate:
        return x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2
    return np.asarray(x * np.vectorize(math.erfc, otypes="d")(-x / math.sqrt(2)) / 2)


def log_softmax(x: Host, axis: int = -1) -> Host:
    x = x.astype(np.float64)
    with np.errstate(invalid="ignore"):
        x = x - x.max(axis, keepdims=True)
        return x - np.logaddexp.reduce(x, axis, keepdims=True)


def layer_norm(x: Host, weight: Any = 1, bias: Any = 0, eps: float = 1e-5) -> Host:
    x, weight, bias = (np.asarray(a).astype(np.float64) for a in (x, weight, bias))
    unit = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + eps)
    return unit * weight + bias


def attention(
    q: Host, k: Host, v: Host, mask: Any = True, causal: bool = False, scale: float | None = None
) -> Host:
    """One query at a time, over the keys that it sees."""
    batch = np.broadcast_shapes(q.shape[:-3], k.shape[:-3])
    q, k, v = (np.broadcast_to(x.astype(np.float64), batch + x.shape[-3:]) for x in (q, k, v))
    terms = np.where(mask, 0, -np.inf) if np.asarray(mask).dtype == bool else mask
    terms = np.broadcast_to(terms.astype(np.float64), (*q.shape[:-1], k.shape[-2]))
    y = np.zeros((*q.shape[:-1], v.shape[-1]))
    for index in np.ndindex(q.shape[:-1]):
        *outer, head, row = index
        group = (*outer, head * k.shape[-3] // q.shape[-3])
        seen = terms[index] > -np.inf
        seen[row + 1 :] &= not causal
        scores = k[group][seen] @ q[index] * (q.shape[-1] ** -0.5 if scale is None else scale)
        if seen.any():
            y[index] = np.exp(log_softmax(scores + terms[index][seen])) @ v[group][seen]
    return y
