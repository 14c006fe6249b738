"""`matmul`, `batched_matmul` and `linear`."""

from typing import Any

import numpy as np

from portarr.plugin import wide_dtype
from portarr_ext.lowering.expressions import Expression
from portarr_ext.lowering.lower import Lowering
from portarr_ext.lowering.outer import is_outer
from portarr_ext.lowering.rules import fed
from portarr_ext.lowering.table import SHARED
from portarr_ext.lowering.views import View

_FEW = 4
"""Of the vectors on one side of an outer array. A tile is quicker with more."""
_MANY = 512
"""Of the rows and of the columns of a product that is not stored. A smaller one stays in cache."""


def _product(lowering: Lowering, a: View, b: View) -> View:
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    is_fed = Expression in (type(a.source), type(b.source))
    a, b = (x if type(x.source) is Expression else lowering.stored(x) for x in (a, b))
    a, b = (x.broadcast((*batch, *x.shape[-2:])) for x in (a, b))
    # Matrices that meet the same one of `b` are more rows of one product.
    rank = len(batch)
    shared = [i for i in range(rank) if not any(stride for _, stride in b.axes[i])]
    own = [i for i in range(rank) if i not in shared]
    left, right = a.grouped(own, [*shared, rank], [rank + 1]), b.grouped(own, [rank], [rank + 1])
    shape = *(batch[i] for i in (*own, *shared)), a.shape[-2], b.shape[-1]
    y = fed.contract(lowering, left, right) if is_fed else lowering.contract(left, right)
    y = lowering.reshaped(y, shape)
    return y.permuted(np.argsort([*own, *shared, rank, rank + 1]).tolist())


def _as_outer(lowering: Lowering, a: View, b: View) -> View | None:
    """Write out a product that reduces an outer array to few vectors, or makes one from few."""
    (rows, depth), columns = a.shape[-2:], b.shape[-1]
    left = a._replace(axes=(*a.axes[:-1], (), a.axes[-1]))
    right = b._replace(axes=(*b.axes[:-2], (), b.axes[-1], b.axes[-2]))
    reduces = (is_outer(a) and columns <= _FEW) or (is_outer(b) and rows <= _FEW)
    makes = depth <= _FEW and min(rows, columns) >= _MANY
    if not (reduces or makes) or Expression in (type(a.source), type(b.source)):
        return None
    left, right = (lowering.astype(x, wide_dtype(x.dtype)) for x in (left, right))
    terms = lowering.apply("multiply", left.dtype, left, right)
    return lowering.reduce("sum", terms, [len(terms.axes) - 1])


@SHARED.add("batched_matmul")
def batched_matmul(
    lowering: Lowering, a: View, b: View, c: View | None, alpha: float, beta: float, out: Any
) -> View:
    y = _as_outer(lowering, a, b) or _product(lowering, a, b)

    def scaled(x: View, factor: float) -> View:
        x, number = lowering.astype(x, y.dtype), View.number(factor, y.dtype)
        return x if factor == 1 else lowering.apply("multiply", y.dtype, x, number)

    y = scaled(y, alpha)
    y = y if c is None else lowering.apply("add", y.dtype, y, scaled(c, beta))
    return lowering.astype(y, a.dtype)


@SHARED.add("matmul")
def matmul(lowering: Lowering, a: View, b: View) -> View:
    return batched_matmul(lowering, a, b, None, 1, 0, None)


@SHARED.add("linear")
def linear(lowering: Lowering, x: View, w: View, bias: View | None) -> View:
    rows = x._replace(axes=((), *x.axes))
    y = batched_matmul(lowering, rows, w.mT, bias, 1, 1, None)
    return y._replace(axes=y.axes[1:])
