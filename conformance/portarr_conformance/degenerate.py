"""Seeded random calls at the edges of what is valid, where libraries' own kernels go wrong.

Axes are mostly of one or two elements, and many windows see nothing but padding.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

import portarr as pa
from portarr.plugin import Host, operation_of
from portarr_conformance import assert_close, each_route
from portarr_conformance import oracles_network as network
from portarr_conformance import oracles_windows as windows


class Call(NamedTuple):
    function: Callable[..., Any]
    expected: Any
    args: tuple[Host, ...]
    options: dict[str, Any]


class Draw:
    def __init__(self, seed: int) -> None:
        self.rng = np.random.default_rng(seed)

    def one(self, *choices: Any) -> Any:
        return choices[self.rng.integers(len(choices))]

    def some(self, count: int, *choices: Any) -> tuple[Any, ...]:
        return tuple(self.one(*choices) for _ in range(count))

    def array(self, *shape: int) -> Host:
        """Eighths, whose sums and products are exact."""
        return np.asarray(self.rng.integers(-9, 10, shape) / 8, np.float32)

    def geometry(self) -> tuple[tuple[int, ...], dict[str, Any]]:
        rank = self.one(1, 2, 2, 3)
        window, stride, dilation = (self.some(rank, 1, 1, 2, 3) for _ in range(3))
        before = self.some(rank, 0, 0, 1, 1, 2, 3)
        after = self.one(before, before, self.some(rank, 0, 1, 2, 4))
        lengths = tuple(
            max(1, (k - 1) * d + 1 - b - a) + self.one(0, 0, 0, 1, 2, 5)
            for k, d, b, a in zip(window, dilation, before, after, strict=True)
        )
        sliding = {"window": window, "stride": stride, "dilation": dilation}
        return lengths, sliding | {"padding": tuple(zip(before, after, strict=True))}


def convolution(
    draw: Draw, x: Host, w: Host, groups: int = 1, channels_last: bool = False, **options: Any
) -> Iterator[Call]:
    """`conv` and its gradient, for an `x` whose channels are first."""
    out = map(len, windows.sliding(x.shape[2:], w.shape[2:], **options))
    dy, bias = draw.array(len(x), len(w), *out), draw.array(len(w))
    y, dx, dw = windows.conv(x, w, dy, groups=groups, **options)
    y += bias.reshape(-1, *[1] * (x.ndim - 2))
    x, dy, y, dx = (windows.laid_out(a, channels_last) for a in (x, dy, y, dx))
    options |= {"groups": groups, "channels_last": channels_last}
    yield Call(pa.conv, y, (x, w, bias), options)
    yield Call(pa.conv_grad, (dx, dw), (dy, x, w), options)


def convolutions(draw: Draw) -> Iterator[Call]:
    lengths, options = draw.geometry()
    groups, (ins, outs) = draw.one(1, 1, 2, 8), draw.some(2, 1, 1, 2, 5, 17)
    x = draw.array(draw.one(1, 2, 3), groups * ins, *lengths)
    w = draw.array(groups * outs, ins, *options.pop("window"))
    return convolution(draw, x, w, groups, draw.one(False, True), **options)


def pools(draw: Draw) -> Iterator[Call]:
    lengths, options = draw.geometry()
    kind, last = draw.one("max", "avg"), draw.one(False, True)
    name, settings = f"{kind}_pool", {}
    if draw.one(False, False, False, True):
        name, options = f"adaptive_{name}", {"size": draw.some(len(lengths), 1, 2, 3, 5)}
        axes = windows.adaptive(lengths, **options)
    else:
        options["ceil_mode"] = draw.one(False, True)
        axes = windows.sliding(lengths, **options)
        settings = {"count_include_pad": draw.one(False, True)} if kind == "avg" else {}
    x = draw.array(draw.one(1, 2), draw.one(1, 3, 17), *lengths)
    dy = draw.array(*x.shape[:2], *map(len, axes))
    arrays = x, dy, *windows.pool(kind, x, axes, dy, **settings)
    x, dy, y, dx = (windows.laid_out(a, last) for a in arrays)
    options |= settings | {"channels_last": last}
    yield Call(getattr(pa, name), y, (x,), options)
    yield Call(getattr(pa, f"{name}_grad"), dx, (dy, x), options)


def products(draw: Draw) -> Iterator[Call]:
    (m, k, n), batch = draw.some(3, 0, 1, 1, 1, 2, 17), draw.some(draw.one(0, 1, 2), 0, 1, 2, 3)
    a, b = draw.array(*batch, m, k), draw.array(*(draw.one(1, size) for size in batch), k, n)
    c, w, bias = draw.array(draw.one(1, m), n), draw.array(n, k), draw.array(n)
    yield Call(pa.matmul, a @ b, (a, b), {})
    yield Call(pa.batched_matmul, 2 * a @ b - c, (a, b, c), {"alpha": 2, "beta": -1})
    yield Call(pa.linear, a @ w.T + bias, (a, w, bias), {})


def rows(draw: Draw) -> Iterator[Call]:
    x = draw.array(*draw.some(draw.one(0, 1, 2), 0, 1, 1, 3), draw.one(1, 1, 2, 17))
    width = x.shape[-1]
    ids = draw.rng.integers(width, size=x.shape[:-1], dtype=np.int32)
    weight, table = draw.array(width), draw.array(width, 1)
    logs = network.log_softmax(x)
    losses = -np.take_along_axis(logs, ids[..., None], -1)[..., 0]
    yield Call(pa.relu, np.maximum(x, 0), (x,), {})
    yield Call(pa.gelu, network.gelu(x), (x,), {})
    yield Call(pa.softmax, np.exp(logs).T, (x.T,), {"axis": 0})
    yield Call(pa.log_softmax, logs, (x,), {})
    yield Call(pa.layer_norm, network.layer_norm(x, weight, eps=0.5), (x, weight), {"eps": 0.5})
    yield Call(pa.embedding, table[ids], (table, ids), {})
    yield Call(pa.cross_entropy, losses[None], (x[None], ids[None]), {"reduction": "none"})


def attentions(draw: Draw) -> Iterator[Call]:
    batch, (heads, sharing) = draw.some(draw.one(0, 1, 1, 2), 1, 2), draw.some(2, 1, 1, 2)
    (queries, keys), depth = draw.some(2, 0, 1, 1, 1, 2, 3, 17), draw.one(1, 2, 8)
    q = draw.array(*batch, heads * sharing, queries, depth)
    k = draw.array(*batch, heads, keys, depth)
    v = draw.array(*k.shape[:-1], draw.one(1, depth))
    seen = draw.array(*(draw.one(1, size) for size in (*q.shape[:-1], keys))) > 0
    mask = draw.one({}, {"mask": seen}, {"mask": np.where(seen, np.float32(0.5), -np.inf)})
    options = {"causal": draw.one(False, True), **mask}
    yield Call(pa.attention, network.attention(q, k, v, **options), (q, k, v), options)


FAMILIES = convolutions, pools, products, rows, attentions


def check(device: pa.Device, calls: Iterator[Call], note: str = "") -> None:
    """Hold each of the device's own routes to the answers, or else the generic one."""
    for function, expected, args, options in calls:
        moved, keywords = pa.to_device((args, options), device)
        own = len(operation_of(function).candidates.get(device.backend, ()))
        for route in itertools.islice(each_route(function, device), max(1, own)):
            said = f"{note} {function.__name__}, {route}, {[*map(np.shape, args)]}, {options}"
            assert_close(function(*moved, **keywords), expected, note=said)
