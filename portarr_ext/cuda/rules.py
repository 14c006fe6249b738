"""What is lowered for a CUDA device, and how where that differs from other targets.

An operation with little work is lowered, since the library's call would cost more than it does.
One with much keeps its route, between two runs of kernels.
"""

import math

import numpy as np

from portarr import namespace
from portarr.ops.operands import narrowed, widened
from portarr.ops.scatter import COMBINE, along
from portarr.plugin import Array, Program, Scan, Type, Window
from portarr_ext.lowering.lower import Lowering
from portarr_ext.lowering.rules import SHARED, basic
from portarr_ext.lowering.table import Rules
from portarr_ext.lowering.views import View

RULES = Rules(SHARED)

MOST_PRODUCTS = {"float32": 1 << 32}
"""The most multiplications to lower. Other dtypes have fewer, as the library uses tensor cores."""
_MOST_OTHERS = 1 << 28
_MOST_ELEMENTS = 1 << 24
"""The most scores of an attention, or elements of a pool's input, to hold between kernels."""
_MOST_COMPARISONS = 1 << 28
_MOST_NODES = 1 << 13
"""The most nodes of a loop that is unrolled."""


def _few_products(count: int, dtype: str) -> bool:
    return count <= MOST_PRODUCTS.get(dtype, _MOST_OTHERS)


def _small_product(a: Type, b: Type, *_: object) -> bool:
    batch = math.prod(np.broadcast_shapes(a.shape[:-2], b.shape[:-2]))
    return _few_products(batch * a.shape[-2] * math.prod(b.shape[-2:]), a.dtype)


def _small_linear(x: Type, w: Type, bias: Type | None) -> bool:
    return _few_products(math.prod(x.shape[:-1]) * math.prod(w.shape), x.dtype)


def _small_conv(x: Type, w: Type, window: Window) -> bool:
    return _few_products(x.shape[0] * math.prod(window.out) * math.prod(w.shape), x.dtype)


def _small_attention(q: Type, k: Type, *_: object) -> bool:
    scores = math.prod(q.shape[:-1]) * k.shape[-2]
    return scores <= _MOST_ELEMENTS and _few_products(2 * scores * q.shape[-1], q.dtype)


def _small_pool(x: Type, window: Window, *_: object) -> bool:
    return math.prod(x.shape) <= _MOST_ELEMENTS and max(window.size) <= 8


def _nodes(program: Program) -> int:
    """How many nodes the program has once each loop is unrolled."""
    turns = (x.primitive.length if isinstance(x.primitive, Scan) else 1 for x in program.nodes)
    pairs = zip(turns, program.nodes, strict=True)
    return sum(1 + count * sum(map(_nodes, node.programs)) for count, node in pairs)


def _small_scatter(size: int, count: int, indices: int, reduce: str) -> bool:
    comparisons = count * indices if reduce == "set" else size * indices
    return indices == 1 or (size <= _MOST_ELEMENTS and 0 < comparisons <= _MOST_COMPARISONS)


RULES.limits.update(
    matmul=_small_product,
    batched_matmul=_small_product,
    linear=_small_linear,
    conv=lambda x, w, bias, window, groups: _small_conv(x, w, window),
    conv_grad=lambda dy, x, w, window, *_: _small_conv(x, w, window),
    attention=_small_attention,
    attention_grad=lambda dy, *rest: _small_attention(*rest),
    scan=lambda scan, *_: 0 < scan.length * _nodes(scan.bodies[0]) <= _MOST_NODES,
    scatter=lambda x, index, values, axis, reduce, spare: _small_scatter(
        math.prod(x.shape), x.shape[axis], index.shape[0], reduce
    ),
    embedding_grad=lambda dy, ids, count: (
        count > 0 and _small_scatter(count * dy.shape[-1], count, math.prod(ids.shape), "sum")
    ),
)
for _name in ("max_pool", "avg_pool", "lp_pool", "adaptive_max_pool", "adaptive_avg_pool"):
    RULES.limits[_name] = _small_pool
    RULES.limits[f"{_name}_grad"] = lambda dy, *rest: _small_pool(*rest)


def _compared(x: Array, index: Array, values: Array, axis: int, reduce: str) -> Array:
    """A scatter in which each slice looks for its own values, so no two threads meet."""
    xp, count = namespace(x), index.shape[0]
    hits = xp.arange(x.shape[axis], dtype=index.dtype)[:, None] == index
    if reduce == "set":
        last = xp.max(xp.where(hits, xp.arange(count, dtype=index.dtype), -1), axis=1)
        return xp.where(
            along(last >= 0, x, axis), xp.take(values, xp.maximum(last, 0), axis=axis), x
        )
    hits = xp.reshape(hits, (*hits.shape, *(1,) * (x.ndim - 1 - axis)))
    old, values = (
        xp.expand_dims(widened(x), axis=axis + 1),
        xp.expand_dims(widened(values), axis=axis),
    )
    terms = xp.where(hits, values, xp.zeros_like(old) if reduce == "sum" else old)
    options = {"dtype": terms.dtype} if reduce == "sum" else {}
    found = getattr(xp, reduce)(terms, axis=axis + 1, **options)
    return narrowed(getattr(xp, COMBINE[reduce])(widened(x), found), x)


@RULES.add("scatter")
def _scatter(
    lowering: Lowering, x: View, index: View, values: View, axis: int, reduce: str, spare: bool
) -> View:
    if index.size == 1:
        return basic.scatter(lowering, x, index, values, axis, reduce, spare)
    return lowering.traced(_compared, x, index, values, axis, reduce)
