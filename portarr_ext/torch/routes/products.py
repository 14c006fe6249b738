"""Matrix products on torch."""

import math
from collections.abc import Callable
from typing import Any

import torch

import portarr as pa
from portarr.dispatch.known_routes import by_signature, planned
from portarr.plugin import Array, overlaps, route
from portarr_ext.torch import namespace
from portarr_ext.torch.host import host
from portarr_ext.torch.opaque import opaque
from portarr_ext.torch.operands import SIGNED, inexact


def _composed(a: Array, b: Array, c: Array = None, alpha: Any = 1, beta: Any = 1) -> Array:
    dtype = SIGNED.get(a.dtype)
    if dtype is not None:
        half = 2 ** (8 * a.itemsize - 1)
        alpha, beta = ((factor + half) % (2 * half) - half for factor in (alpha, beta))
        c = None if c is None else c.view(dtype)
        return _composed(a.view(dtype), b.view(dtype), c, alpha, beta).view(a.dtype)
    y = namespace.matmul(a, b)
    y = y if alpha == 1 else y * alpha
    return y if c is None else y + c * beta


@route(pa.matmul, "torch")
@planned
def matmul(a: Array, b: Array) -> Callable[[Array, Array], Array]:
    if not inexact(a):
        return _composed
    return torch.mm if a.ndim == 2 == b.ndim else torch.matmul


def _fills_directly(out: Array, *inputs: Array) -> bool:
    """Whether torch's own `out=` is safe: it allows neither autograd nor overlap."""
    arrays = [x for x in (out, *inputs) if x is not None]
    if out is None or opaque(*arrays):
        return False
    return out.is_contiguous() and not any(0 in pair for pair in overlaps(arrays))


@by_signature
def _unscaled(a: Array, b: Array, c: Array, alpha: Any, beta: Any, out: Array) -> str | None:
    return "torch skips the product, and its NaN, at alpha=0" if not alpha and inexact(a) else None


@route(pa.batched_matmul, "torch", declines=_unscaled)
def batched_matmul(a: Array, b: Array, c: Array, alpha: Any, beta: Any, out: Array) -> Array:
    if not inexact(a) or (c is None and alpha == 1 and out is None):
        return _composed(a, b, c, alpha, beta)
    batch = a.shape[:-2]
    batch = batch if batch == b.shape[:-2] else torch.broadcast_shapes(batch, b.shape[:-2])
    m, k, n = a.shape[-2], a.shape[-1], b.shape[-1]

    def stacked(x: Array, rows: int, columns: int) -> Array:
        if len(batch) == 1 and x.shape == (*batch, rows, columns):
            return x
        return x.expand(*batch, rows, columns).reshape(math.prod(batch), rows, columns)

    term, beta = (a.new_zeros(()), 0) if c is None else (stacked(c, m, n), beta)
    operands = term, stacked(a, m, k), stacked(b, k, n)
    if _fills_directly(out, a, b, c):
        torch.baddbmm(*operands, alpha=alpha, beta=beta, out=stacked(out, m, n))
        return out
    return torch.baddbmm(*operands, alpha=alpha, beta=beta).reshape(*batch, m, n)


@route(pa.linear, "torch")
def linear(x: Array, w: Array, bias: Array) -> Array:
    return torch.nn.functional.linear(x, w, bias) if inexact(x) else _composed(x, w.mT, bias)


host.route_tiny_products()
