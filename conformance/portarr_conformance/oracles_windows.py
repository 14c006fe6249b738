"""Pools and convolution as plain float64 loops over windows, and random geometries to try."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from portarr.plugin import Host

Taps = list[tuple[list[int], int]]
"""Along one axis, each window's elements, and how many it has with the padding."""


def sliding(
    lengths: Any,
    window: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
) -> list[Taps]:
    def each(value: Any) -> Any:
        return value if isinstance(value, tuple | list) else [value] * len(lengths)

    axes = []
    settings = map(each, (window, window if stride is None else stride, padding, dilation))
    for n, k, s, pad, d in zip(lengths, *settings, strict=True):
        if pad == "same":
            total = max(0, (math.ceil(n / s) - 1) * s + (k - 1) * d + 1 - n)
            pad = total // 2, total - total // 2
        before, after = (0, 0) if pad == "valid" else (pad, pad) if isinstance(pad, int) else pad
        starts = [i for i in range(-before, n + after, s) if i + (k - 1) * d < n + after]
        if ceil_mode and starts[-1] + (k - 1) * d < n + after - 1 and starts[-1] + s < n:
            starts.append(starts[-1] + s)
        taps = [[i + j * d for j in range(k) if i + j * d < n + after] for i in starts]
        axes.append([([i for i in tap if 0 <= i < n], len(tap)) for tap in taps])
    return axes


def adaptive(lengths: Any, size: Any) -> list[Taps]:
    axes = []
    for n, m in zip(lengths, size, strict=True):
        spans = [range(math.floor(o * n / m), math.ceil((o + 1) * n / m)) for o in range(m)]
        axes.append([(list(span), len(span)) for span in spans])
    return axes


def pool(
    kind: str, x: Host, axes: list[Taps], dy: Host, count_include_pad: bool = True, p: float = 2
) -> tuple[Host, Host]:
    """The result and the gradient of a "max", "avg" or "lp" pool, channels first."""
    x = x.astype(np.float64)
    y, dx = np.zeros(dy.shape), np.zeros(x.shape)
    whole = math.prod(axis[0][1] for axis in axes)
    for o in np.ndindex(dy.shape[2:]):
        elements, counts = zip(*(axis[i] for axis, i in zip(axes, o, strict=True)), strict=True)
        places = [(..., *place) for place in itertools.product(*elements)]
        out, g = y[(..., *o)], dy[(..., *o)]
        if not places:
            out[...] = -np.inf if kind == "max" else 0
        elif kind == "max":
            chosen, out[...] = np.zeros(out.shape, int), x[places[0]]
            for j, place in enumerate(places):
                better = (x[place] > out) | np.isnan(x[place])
                chosen[better], out[better] = j, x[place][better]
            for j, place in enumerate(places):
                dx[place] += np.where(chosen == j, g, 0)
        elif kind == "avg":
            divisor = math.prod(counts) if count_include_pad else len(places)
            for place in places:
                out += x[place] / divisor
                dx[place] += g / divisor
        else:
            scale = whole / math.prod(counts)
            out[...] = (scale * sum(x[place] ** p for place in places)) ** (1 / p)
            for place in places:
                dx[place] += g * scale * (x[place] / out) ** (p - 1)
    return y, dx


def conv(
    x: Host, w: Host, dy: Host, stride: Any, padding: Any, dilation: Any, groups: int
) -> tuple[Host, Host, Host]:
    """The result, `dx` and `dw`, channels first. `padding` is a pair for each axis."""
    x, w = x.astype(np.float64), w.astype(np.float64)
    y, dx, dw = np.zeros(dy.shape), np.zeros(x.shape), np.zeros(w.shape)
    outs, ins = w.shape[0] // groups, w.shape[1]
    for o, k in itertools.product(np.ndindex(dy.shape[2:]), np.ndindex(w.shape[2:])):
        i = [o[a] * stride[a] + k[a] * dilation[a] - padding[a][0] for a in range(len(o))]
        if all(0 <= at < n for at, n in zip(i, x.shape[2:], strict=True)):
            for g in range(groups):
                source = (slice(None), slice(g * ins, (g + 1) * ins), *i)
                target = (slice(None), slice(g * outs, (g + 1) * outs), *o)
                tap = (target[1], slice(None), *k)
                y[target] += x[source] @ w[tap].T
                dx[source] += dy[target] @ w[tap]
                dw[tap] += dy[target].T @ x[source]
    return y, dx, dw


def geometries(seed: int, count: int) -> Iterator[tuple[tuple[int, ...], dict[str, Any]]]:
    """Spatial shapes of each rank in turn, with a window, stride, padding and dilation that fit."""
    rng = np.random.default_rng(seed)
    for case in range(count):
        rank = case % 3 + 1

        def draw(low: int, high: int, rank: int = rank) -> tuple[int, ...]:
            return tuple(rng.integers(low, high + 1, rank).tolist())

        window, stride = draw(1, 5 - rank), draw(1, 3)
        dilation = draw(1, 3 if rng.random() < 0.4 else 1)
        before = draw(0, 3) if rng.random() < 0.4 else tuple(k // 2 for k in window)
        after = draw(0, 3) if rng.random() < 0.4 else before
        spans = [(k - 1) * d + 1 for k, d in zip(window, dilation, strict=True)]
        rooms = zip(spans, before, after, draw(0, 12 // rank), strict=True)
        lengths = tuple(max(1, span - b - a) + room for span, b, a, room in rooms)
        padding = tuple(zip(before, after, strict=True))
        yield (
            lengths,
            {"window": window, "stride": stride, "padding": padding, "dilation": dilation},
        )


def laid_out(x: Host, channels_last: bool) -> Host:
    """A channels-first array in the layout under test."""
    return np.ascontiguousarray(np.moveaxis(x, 1, -1)) if channels_last else x
