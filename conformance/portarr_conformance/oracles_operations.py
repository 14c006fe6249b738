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


def logsumexp(x, axis=None, *, keepdims=False):
    axes = range(x.ndim) if axis is None else np.atleast_1d(axis).tolist()
    for one in axes:
        x = np.logaddexp.reduce(x, one, keepdims=True)
    return x if keepdims else x.squeeze(tuple(axes))


def _reduced(losses, reduction, count):
    return np.asarray(
        {"none": losses, "sum": losses.sum(), "mean": losses.sum() / count}[reduction]
    )


def binary_cross_entropy(logits, target, *, reduction="mean"):
    losses = target * softplus(-logits) + (1.0 - target) * softplus(logits)
    return _reduced(losses, reduction, losses.size)


def cross_entropy(
    logits, target, *, reduction="mean", ignore_index=None, label_smoothing=0, weight=1
):
    classes, count = logits.shape[-1], math.prod(logits.shape[:-1])
    kept = np.True_
    if target.ndim < logits.ndim:
        kept, target = (target != ignore_index)[..., None], target[..., None] == np.arange(classes)
        count = (target * kept * weight).sum()
    shares = (target * (1 - label_smoothing) + label_smoothing / classes) * kept * weight
    terms = np.where(shares == 0, 0, -shares * oracles_network.log_softmax(logits))
    return _reduced(terms.sum(-1), reduction, count)


def pad(x, widths, *, mode="constant", value=0):
    return np.pad(x, widths, mode, **({"constant_values": value} if mode == "constant" else {}))


def resize(x, size, *, mode="nearest", align_corners=False, channels_last=False):
    for axis, out in enumerate(np.broadcast_to(size, x.ndim - 2), 1 if channels_last else 2):
        length = x.shape[axis]
        if mode == "nearest":
            x = x.take(np.arange(out) * length // out, axis)
        else:
            centres = (np.arange(out) + 0.5) * length / out - 0.5
            at = np.linspace(0, length - 1, out) if align_corners else centres
            x = np.apply_along_axis(
                lambda line, at: np.interp(at, range(len(line)), line), axis, x, at
            )
    return x


def conv_transpose(
    x,
    w,
    bias=0,
    *,
    stride=1,
    padding=0,
    output_padding=0,
    dilation=1,
    groups=1,
    channels_last=False,
):
    x, (_, out, *window) = _by_channel(x, channels_last), w.shape
    reach = (np.array(x.shape[1:-1]) - 1) * stride + (np.array(window) - 1) * dilation + 1
    y = np.zeros((len(x), *(reach + output_padding), out * groups))
    for *place, channel in np.ndindex(x.shape[1:]):
        first = channel * groups // len(w) * out
        for tap in np.ndindex(*window):
            at = np.multiply(place, stride) + np.multiply(tap, dilation)
            y[:, *at, first : first + out] += np.outer(x[:, *place, channel], w[channel, :, *tap])
    cuts = np.broadcast_to(padding, len(window))
    y = y[:, *(slice(cut, n - cut) for cut, n in zip(cuts, y.shape[1:], strict=False))] + bias
    return y if channels_last else np.moveaxis(y, -1, 1)


def einsum(equation, *arrays):
    return np.asarray(np.einsum(equation, *arrays, optimize=False))
