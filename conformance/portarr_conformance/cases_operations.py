"""Small calls of portarr's operations.

`OPERATIONS` are run for their gradients and batches, and `CALLS` against the oracles.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import portarr as pa
from portarr.plugin import Array, constant, dtype_of
from portarr_conformance.cases_standard import ids
from portarr_conformance.checks import normal
from portarr_conformance.gradients import Case

IMAGE, HEADS = (1, 2, 4, 3), (1, 2, 3, 2)
_SEEN = [[True, False, True], [False, False, False], [True, True, False]]


def _on(function: Callable[..., Array], *args: Any, **options: Any) -> Callable[..., Array]:
    return lambda xp, *arrays: function(*arrays, *args, **options)


ACTIVATIONS = "sigmoid,log_sigmoid,silu,softplus,mish,hardswish,erf,leaky_relu,elu"


def _activations(xp: Any, x: Array) -> Array:
    x = 9 * x - 4
    return xp.stack([getattr(pa, name)(x) for name in ACTIVATIONS.split(",")])


def _batch_norms(xp: Any, x: Array, weight: Array, bias: Array) -> list[Array]:
    running = [constant(values, x, dtype_of(x)) for values in ([0.5, -1], [2, 0.25])]
    return [norm(x, *running, weight, bias) for norm in (pa.batch_norm, _trained)]


def _trained(*arrays: Array) -> Array:
    return pa.batch_norm_train(*arrays)[0]


def _scatters(xp: Any, x: Array, values: Array) -> Array:
    index = ids(x, [2, 0, 2])
    return xp.stack([pa.scatter(x, index, values, axis=1, reduce=r) for r in ("set", "sum", "max")])


def _over_a_cache(xp: Any, q: Array, k: Array) -> Array:
    return pa.attention(q, k, k, causal=True, offset=ids(q, -1))


def _padded_loss(xp: Any, x: Array, weight: Array) -> Array:
    target = ids(x, [[2, -100], [2, 1]])
    return pa.cross_entropy(x, target, ignore_index=-100, label_smoothing=0.25, weight=weight)


def _by_order(xp: Any, x: Array, q: Array) -> list[Array]:
    knots = xp.cumulative_sum(x[0, :]) / 2
    return [pa.quantile(x, q, 1), pa.interp(q, knots, x[1, :])]


def _running(xp: Any, x: Array) -> Array:
    functions = pa.cumulative_max, pa.cumulative_min, pa.cumulative_logsumexp
    return xp.stack([f(x, axis=1) for f in functions])


def _by_place(xp: Any, x: Array, values: Array) -> list[Array]:
    moved = pa.dynamic_slice(pa.dynamic_update_slice(x, values, ids(x, 1)), ids(x, -3), 3)
    return [pa.bincount(ids(x, [2, 0, 2]), moved, length=3)]


OPERATIONS: dict[str, Case] = {
    "matmul": (_on(pa.matmul), [(2, 2, 3), (3, 2)]),
    "batched_matmul": (
        _on(pa.batched_matmul, transpose_b=True, alpha=0.5, beta=2),
        [(2, 2, 3), (1, 2, 3), (2,)],
    ),
    "linear": (_on(pa.linear), [(2, 2, 3), (2, 3), (2,)]),
    "relu": (lambda xp, x: pa.relu(x - 0.5), [IMAGE]),
    "gelu": (lambda xp, x: pa.gelu(x - 0.5) + pa.gelu(x, approximate=True), [IMAGE]),
    "softmax": (_on(pa.softmax, 1), [IMAGE]),
    "log_softmax": (_on(pa.log_softmax, 1), [IMAGE]),
    "layer_norm": (_on(pa.layer_norm), [IMAGE, (3,), (3,)]),
    "embedding": (lambda xp, table: pa.embedding(table, ids(table, [[2, 0], [2, 2]])), [(4, 3)]),
    "cross_entropy": (lambda xp, x: pa.cross_entropy(x, ids(x, [2, 0, 2, 1])), [(4, 3)]),
    "cross_entropy of probabilities": (_on(pa.cross_entropy, reduction="none"), [(4, 3), (4, 3)]),
    "attention": (
        lambda xp, q, k, v: pa.attention(q, k, v, mask=constant(_SEEN, q, "bool")),
        [HEADS, HEADS, HEADS],
    ),
    "attention with an added mask": (
        lambda xp, q, k, v, mask: pa.attention(q, k, v, mask=mask, causal=True),
        [HEADS, (1, 1, 3, 2), (1, 1, 3, 2), (3, 3)],
    ),
    "attention with an offset": (_over_a_cache, [HEADS, HEADS]),
    ACTIVATIONS: (_activations, [(6,)]),
    "rms_norm": (_on(pa.rms_norm), [(4, 3), (3,)]),
    "group_norm": (
        lambda xp, x, *affine: pa.group_norm(x, 2, *affine, channels_last=True),
        [(2, 2, 4), (4,), (4,)],
    ),
    "batch_norm,batch_norm_train": (_batch_norms, [(2, 2, 3), (2,), (2,)]),
    "scatter": (_scatters, [(4, 3), (4, 3)]),
    "top_k": (_on(pa.top_k, 2, axis=0), [(4, 3)]),
    "logsumexp": (_on(pa.logsumexp, 0), [(4, 3)]),
    "quantile,interp": (_by_order, [(2, 3), (2,)]),
    "cumulative_max,cumulative_min,cumulative_logsumexp": (_running, [(2, 3)]),
    "dynamic_slice,dynamic_update_slice,bincount": (_by_place, [(4,), (2,)]),
    "grid_sample": (lambda xp, x, at: pa.grid_sample(x, 2 * at - 0.9), [(1, 2, 3), (1, 3, 1)]),
    "binary_cross_entropy": (lambda xp, x, p: pa.binary_cross_entropy(x - 0.5, p), [(6,), (6,)]),
    "cross_entropy with its options": (_padded_loss, [(2, 2, 3), (3,)]),
    "einsum": (
        lambda xp, *arrays: pa.einsum("ii,bij,bkj->bk", *arrays),
        [(3, 3), (2, 3, 2), (2, 3, 2)],
    ),
    "pad": (lambda xp, x: pa.pad(pa.pad(x, (2, 1), mode="reflect"), (0, 1), value=2), [(2, 3)]),
    "resize": (_on(pa.resize, (3, 5), mode="linear"), [IMAGE]),
    "conv_transpose": (_on(pa.conv_transpose, stride=2, padding=1), [(1, 2, 3), (2, 2, 3), (2,)]),
    "conv": (_on(pa.conv, stride=(2, 1), padding=1), [IMAGE, (2, 2, 2, 2), (2,)]),
    "max_pool": (_on(pa.max_pool, 2, stride=1), [IMAGE]),
    "avg_pool": (_on(pa.avg_pool, 2, stride=1), [IMAGE]),
    "lp_pool": (_on(pa.lp_pool, 2, stride=1, p=3), [IMAGE]),
    "adaptive_max_pool": (_on(pa.adaptive_max_pool, (2, 2)), [IMAGE]),
    "adaptive_avg_pool": (_on(pa.adaptive_avg_pool, (2, 2)), [IMAGE]),
}


class Call(NamedTuple):
    """The arguments of the function of that name, as host arrays and plain values."""

    name: str
    args: tuple[Any, ...]
    options: dict[str, Any]
    atol: float
    """The absolute tolerance in float32. The relative one is the default."""


def _call(name: str, *args: Any, atol: float = 1e-5, **options: Any) -> Call:
    return Call(name, args, options, atol)


INF, NAN = np.inf, np.nan
_LINE = np.float32([*np.linspace(-8, 8, 65), 1e-20, -1e-3, -30, 30, -100, 100, -1e30, 1e30, NAN])
_PLANES, _VECTOR, _SIZES = normal(3, 4, 2, 5), normal(4), np.abs(normal(4, seed=1)) + 0.1
_AFFINE = normal(4, seed=2), normal(4, seed=3)
_LAST = np.moveaxis(_PLANES, 1, -1)
_TABLE, _INDEX = normal(4, 3), np.int32([2, 0, 2, 2])
_TIED = np.float32([[1, 7, 3, 7, -INF, 7], [NAN, INF, 0, -NAN, -0.0, 0], [-0.0, 0, -1, -1, 0, -1]])
_QKV = normal(1, 2, 3, 4), normal(1, 1, 6, 4), normal(1, 1, 6, 4, seed=1)
_SCORES = np.float32([[1000, 1000, -INF], [-INF, -INF, -INF], [INF, 0, -INF], [-NAN, INF, 0]])
_IDS, _SHARES = np.int32([1, -100, 2, 0]), np.abs(normal(4, 3, seed=1))

CALLS = [
    *(_call(name, _LINE, atol=1e-12) for name in ACTIVATIONS.split(",")),
    _call("leaky_relu", _LINE, 2.0),
    _call("elu", _LINE, 0.5),
    _call("silu", np.array(1, np.float32)),
    _call("silu", normal(0, 2)),
    _call("rms_norm", normal(4, 37), normal(37), eps=0.1),
    _call("rms_norm", np.float32([[0, 0], [1, NAN], [300, 400]])),
    _call("rms_norm", normal(0, 3)),
    _call("group_norm", _PLANES, 2, *_AFFINE, eps=0.1),
    _call("group_norm", _LAST + 1000, 1, channels_last=True, atol=5e-4),
    _call("group_norm", _PLANES[:, :, 0, 0], 2, _VECTOR, eps=0),
    _call("group_norm", _PLANES[:0], 4),
    _call("batch_norm", _PLANES, _VECTOR, _SIZES, *_AFFINE, eps=0.1),
    _call("batch_norm", _LAST, _VECTOR, _SIZES, channels_last=True),
    _call("batch_norm_train", _PLANES, _VECTOR, _SIZES, *_AFFINE, momentum=0.25, eps=0.1),
    _call("batch_norm_train", _PLANES + 1000, _VECTOR, _SIZES, atol=5e-4),
    _call("batch_norm_train", _LAST, _VECTOR, _SIZES, _AFFINE[0], channels_last=True),
    _call("batch_norm_train", _PLANES[:, :, 0, 0], _VECTOR, _SIZES),
    *(
        _call("scatter", _TABLE, _INDEX, normal(4, 3, seed=1), reduce=r)
        for r in ("set", "sum", "min")
    ),
    _call("scatter", _TIED.T[:4], _INDEX, _TIED.T[2:].copy(), reduce="max"),
    _call("scatter", _PLANES, np.uint8([1]), normal(1, 5), axis=-2),
    _call("scatter", _PLANES, _INDEX, _PLANES, axis=1, reduce="sum"),
    _call("scatter", _INDEX + 2**24, _INDEX, np.array(1, np.int32), reduce="sum"),
    _call("scatter", _INDEX > 1, _INDEX, _VECTOR > 9),
    _call("scatter", _TABLE, _INDEX[:0], normal(0, 3)),
    _call("top_k", _TIED, 5),
    _call("top_k", _TIED, 1, axis=0),
    _call("top_k", _TIED, 0),
    _call("top_k", normal(2, 300), 20),
    _call("top_k", np.int32([2**24, -(2**31), 2**24 + 1, 2**24]), 4),
    _call("attention", *_QKV, causal=True, offset=np.array(2, np.int32)),
    _call("attention", *_QKV, causal=True, offset=2, mask=normal(3, 6) > -1),
    _call("attention", *_QKV, causal=True, offset=-1, mask=normal(2, 1, 6)),
    _call("attention", *_QKV, causal=True, offset=2**40),
    _call("attention", *_QKV, causal=True, offset=-3),
    _call("logsumexp", _SCORES, 1),
    _call("logsumexp", _PLANES, [-1, 1], keepdims=True),
    _call("logsumexp", _PLANES, 1),
    _call("logsumexp", _TABLE),
    _call("logsumexp", normal(2, 0), -1),
    _call("binary_cross_entropy", _LINE, _LINE > 1, reduction="none", atol=1e-6),
    _call("binary_cross_entropy", _TABLE, _SHARES),
    _call("binary_cross_entropy", _TABLE[0, 0, ...], np.array(1, np.int32), reduction="sum"),
    _call("cross_entropy", np.float32([[0, -INF, 0]]), np.float32([[1, 0, 0]])),
    _call("cross_entropy", _TABLE, _IDS, ignore_index=-100),
    _call("cross_entropy", _TABLE, _IDS, ignore_index=-100, label_smoothing=0.2, weight=_SIZES[1:]),
    _call("cross_entropy", _TABLE, np.uint8([1, 1, 2, 0]), ignore_index=-255, reduction="sum"),
    _call("cross_entropy", _TABLE, np.int32([1, 1, 2, 0]), ignore_index=1, reduction="none"),
    _call("cross_entropy", _TABLE, np.int32([3, 3, 3, 3]), ignore_index=3),
    _call("cross_entropy", _TABLE[0], np.array(1, np.int32), weight=_SIZES[1:]),
    _call("cross_entropy", _TABLE, _SHARES, label_smoothing=0.2, weight=_SIZES[1:]),
    _call("pad", _TABLE, ((1, 0), (2, 3)), value=-INF),
    *(_call("pad", _TABLE, [(1, 0), (2, 7)], mode=mode) for mode in ("reflect", "edge", "wrap")),
    _call("pad", _INDEX, 1, value=2**24 + 1),
    _call("pad", _TABLE > 0, (0, 1), value=True),
    _call("pad", normal(0, 1), 1),
    _call("pad", _TABLE, 0),
    _call("resize", _PLANES, (5, 3), mode="linear"),
    _call("resize", _LAST, 4, mode="linear", align_corners=True, channels_last=True),
    _call("resize", _PLANES[None], (1, 4, 5), mode="linear", align_corners=True),
    _call("resize", _PLANES, [5, 3]),
    _call("resize", _INDEX[None, None], 6),
    _call(
        "conv_transpose",
        _PLANES,
        normal(4, 2, 3, 2),
        _VECTOR,
        stride=(2, 3),
        padding=(1, 0),
        output_padding=1,
        groups=2,
    ),
    _call("conv_transpose", _LAST, normal(4, 4, 1, 3), _VECTOR, stride=2, channels_last=True),
    _call(
        "conv_transpose", _PLANES[:, :, 0], normal(4, 1, 2), padding=4, output_padding=2, dilation=3
    ),
    _call("conv_transpose", normal(1, 2, 2, 1, 3), normal(2, 2, 2, 3, 1), stride=(1, 2, 2)),
    _call("einsum", "bhqd,bhkd->bhqk", _PLANES, normal(3, 1, 6, 5)),
    _call("einsum", "...ij, ...kj", _PLANES, normal(4, 3, 5)),
    _call("einsum", "ij,jk,kl,l->i", _TABLE, normal(3, 5), normal(5, 4), _VECTOR),
    _call("einsum", "iji,k,->kj", normal(3, 2, 3), _VECTOR, np.array(2, np.float32)),
    _call("einsum", "ij,kj", normal(2, 0), normal(3, 0)),
    _call("einsum", "i,i,j", _INDEX, _INDEX + 2**22, _INDEX[:2].copy()),
    _call("einsum", "ii", normal(3, 3)),
]
