"""A small call of each of portarr's operations, to be run for its gradients and its batches."""

from collections.abc import Callable
from typing import Any

import portarr as pa
from portarr.plugin import Array, constant
from portarr_conformance.cases_standard import ids
from portarr_conformance.gradients import Case

IMAGE, HEADS = (1, 2, 4, 3), (1, 2, 3, 2)
_SEEN = [[True, False, True], [False, False, False], [True, True, False]]


def _on(function: Callable[..., Array], *args: Any, **options: Any) -> Callable[..., Array]:
    return lambda xp, *arrays: function(*arrays, *args, **options)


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
    "conv": (_on(pa.conv, stride=(2, 1), padding=1), [IMAGE, (2, 2, 2, 2), (2,)]),
    "max_pool": (_on(pa.max_pool, 2, stride=1), [IMAGE]),
    "avg_pool": (_on(pa.avg_pool, 2, stride=1), [IMAGE]),
    "lp_pool": (_on(pa.lp_pool, 2, stride=1, p=3), [IMAGE]),
    "adaptive_max_pool": (_on(pa.adaptive_max_pool, (2, 2)), [IMAGE]),
    "adaptive_avg_pool": (_on(pa.adaptive_avg_pool, (2, 2)), [IMAGE]),
}
