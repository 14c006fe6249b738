"""`matmul`, `batched_matmul` and `linear`."""

import math
from typing import Any

import numpy as np

from portarr.plugin import FLOATING
from portarr_ext.host.llvm.jit import cpu
from portarr_ext.host.rules.contract import contract, grouped
from portarr_ext.host.target import HOST
from portarr_ext.lowering.lower import Lowering
from portarr_ext.lowering.views import View

_LARGE = 1 << 24
"""From so many products, a library may do better off x86: Apple's has a matrix unit."""


def is_quickest(a: tuple[int, ...], b: tuple[int, ...]) -> bool:
    """Whether a kernel should take the product of floating arrays of these shapes."""
    rows = math.prod(a[:-1])
    return cpu().x86 or rows == 1 or rows * math.prod(b[-2:]) < _LARGE


def _suits(a: Any, b: Any, *rest: Any) -> bool:
    return a.dtype in FLOATING and is_quickest(a.shape, b.shape)


def _product(lowering: Lowering, a: View, b: View) -> View:
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    a, b = (lowering.stored(x).broadcast((*batch, *x.shape[-2:])) for x in (a, b))
    # Matrices that meet the same one of `b` are more rows of one product.
    rank = len(batch)
    shared = [i for i in range(rank) if not any(stride for _, stride in b.axes[i])]
    own = [i for i in range(rank) if i not in shared]
    left, right = grouped(a, own, [*shared, rank], [rank + 1]), grouped(b, own, [rank], [rank + 1])
    shape = *(batch[i] for i in (*own, *shared)), a.shape[-2], b.shape[-1]
    y = lowering.reshaped(contract(lowering, left, right), shape)
    return y.permuted(np.argsort([*own, *shared, rank, rank + 1]).tolist())


@HOST.rule("batched_matmul", _suits)
def batched_matmul(
    lowering: Lowering, a: View, b: View, c: View | None, alpha: float, beta: float, out: Any
) -> View:
    y = _product(lowering, a, b)

    def scaled(x: View, factor: float) -> View:
        x, number = lowering.astype(x, y.dtype), View.number(factor, y.dtype)
        return x if factor == 1 else lowering.apply("multiply", y.dtype, x, number)

    y = scaled(y, alpha)
    y = y if c is None else lowering.apply("add", y.dtype, y, scaled(c, beta))
    return lowering.astype(y, a.dtype)


@HOST.rule("matmul", _suits)
def matmul(lowering: Lowering, a: View, b: View) -> View:
    return batched_matmul(lowering, a, b, None, 1, 0, None)


@HOST.rule("linear", _suits)
def linear(lowering: Lowering, x: View, w: View, bias: View | None) -> View:
    rows = x._replace(axes=((), *x.axes))
    y = batched_matmul(lowering, rows, w.permuted((1, 0)), bias, 1, 1, None)
    return y._replace(axes=y.axes[1:])
