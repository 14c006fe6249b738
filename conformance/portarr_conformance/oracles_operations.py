"""Activations, norms, losses and the operations that move elements, in plain float64 NumPy.

Each function has the name and the arguments of portarr's.
"""

import math

import numpy as np

from portarr_conformance import oracles_network


def log_sigmoid(x):
    return -np.logaddexp(0, -x)


def sigmoid(x):
    return np.exp(log_sigmoid(x))


def silu(x):
    return x * sigmoid(x)


def softplus(x):
    return np.logaddexp(0, x)


def mish(x):
    return x * np.tanh(softplus(x))


def hardswish(x):
    return x * np.clip(x + 3, 0, 6) / 6


def leaky_relu(x, slope=0.01):
    return np.where(x > 0, x, slope * x)


def elu(x, alpha=1):
    return np.where(x > 0, x, alpha * np.expm1(x))


def erf(x):
    return np.vectorize(math.erf, otypes="d")(x)


def rms_norm(x, weight=1, *, eps=1e-6):
    return x / np.sqrt((x * x).sum(-1, keepdims=True) / x.shape[-1] + eps) * weight


def _by_channel(x, channels_last):
    return x if channels_last else np.moveaxis(x, 1, -1)


def batch_norm(x, mean, var, weight=1, bias=0, *, eps=1e-5, channels_last=False):
    y = (_by_channel(x, channels_last) - mean) / np.sqrt(var + eps) * weight + bias
    return y if channels_last else np.moveaxis(y, -1, 1)


def batch_norm_train(x, mean, var, weight=1, bias=0, *, momentum=0.1, **options):
    rows = _by_channel(x, options.get("channels_last")).reshape(-1, len(mean))
    return (
        batch_norm(x, rows.mean(0), rows.var(0), weight, bias, **options),
        mean + momentum * (rows.mean(0) - mean),
        var + momentum * (rows.var(0, ddof=1) - var),
    )


def group_norm(x, groups, weight=1, bias=0, *, eps=1e-5, channels_last=False):
    y = _by_channel(x, channels_last).copy()
    for example in y:
        for group in np.split(example, groups, axis=-1):
            group[...] = (group - group.mean()) / np.sqrt(group.var() + eps)
    return y * weight + bias if channels_last else np.moveaxis(y * weight + bias, -1, 1)


def scatter(x, index, values, *, axis=0, reduce="set", inplace=False):
    combine = {"set": lambda a, b: b, "sum": np.add, "max": np.maximum, "min": np.minimum}[reduce]
    values = np.moveaxis(np.broadcast_to(values, x.take(index, axis).shape), axis, 0)
    y = np.moveaxis(x, axis, 0).copy()
    for at, new in zip(index, values, strict=True):
        y[at] = combine(y[at], new)
    return np.moveaxis(y, 0, axis)


def top_k(x, k, *, axis=-1):
    rows = np.moveaxis(x, axis, -1)
    found = np.empty((*rows.shape[:-1], k), int)
    for at in np.ndindex(rows.shape[:-1]):
        keys = [(0, 0, i) if v != v else (1, -v, i) for i, v in enumerate(rows[at].tolist())]
        found[at] = [i for *_, i in sorted(keys)[:k]]
    found = np.moveaxis(found, -1, axis)
    return np.take_along_axis(x, found, axis), found


def attention(q, k, v, *, causal, offset, mask=np.True_):
    seen = np.tri(q.shape[-2], k.shape[-2], int(offset), bool) | (not causal)
    mask = seen & mask if mask.dtype == bool else np.where(seen, mask, -np.inf)
    return oracles_network.attention(q, k, v, mask)
