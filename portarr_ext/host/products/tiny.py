"""Products of many tiny matrices, unrolled: a call to BLAS for each costs more than its work."""

import functools
import math
from typing import Any

import numpy as np

import portarr as pa
from portarr.dispatch.known_routes import by_signature
from portarr.plugin import Array, Host, dtype_of
from portarr_ext.host import threads
from portarr_ext.host.network.vectors import compiled
from portarr_ext.host.views import Views, packed

_LARGEST, _FEWEST = 4, 1024


@functools.cache
def _source(m: int, k: int, n: int) -> str:
    lines = [f"a{i}{j} = a[p, {i}, {j}]" for i, j in np.ndindex(m, k)]
    lines += [f"b{i}{j} = b[p, {i}, {j}]" for i, j in np.ndindex(k, n)]
    for i, j in np.ndindex(m, n):
        terms = " + ".join(f"a{i}{r} * b{r}{j}" for r in range(k))
        lines.append(f"y[p, {i * n + j}] = alpha * ({terms})")
    body = "\n        ".join(lines)
    return f"""
Stack = numba.types.Array(Float, 3, "A", readonly=True)
@entry(Stack, Stack, Float, Out(2))
def run(a, b, alpha, y):
    for p in range(len(y)):
        {body}
"""


def _stack(x: Host, batch: tuple[int, ...]) -> Host:
    x = x if x.flags.aligned and x.dtype.isnative else packed(x)
    x = x if x.shape[:-2] == batch else np.broadcast_to(x, batch + x.shape[-2:])
    return x.reshape(-1, *x.shape[-2:])


def tiny_product(
    a: Host, b: Host, c: Host | None = None, alpha: float = 1, beta: float = 1, out: Any = None
) -> Host:
    (m, k), n = a.shape[-2:], b.shape[-1]
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    left, right = _stack(a, batch), _stack(b, batch)
    flat = np.empty((len(left), m * n), left.dtype)
    kernel = compiled(_source(m, k, n), flat.dtype)
    threads.split(
        lambda i, j: kernel(left[i:j], right[i:j], alpha, flat[i:j]),
        len(flat),
        2**19 // (m * k * n),
    )
    y = flat.reshape(*batch, m, n)
    if c is not None:
        y += c if beta == 1 else c * beta
    return y


@by_signature
def _declines(a: Array, b: Array, *rest: Any) -> str | None:
    first, second = a.shape, b.shape
    sides = first[-2], first[-1], second[-1]
    if max(sides) > _LARGEST or min(sides) == 0:
        return f"it is for matrices of at most {_LARGEST} rows and columns"
    if max(math.prod(first[:-2]), math.prod(second[:-2])) < _FEWEST or 0 in (*first, *second):
        return f"it is for batches of at least {_FEWEST}"
    return None if dtype_of(a) in ("float32", "float64") else "it is for float32 and float64"


def register(views: Views) -> None:
    """Put the kernel ahead of the products that the backend has."""
    for function in (pa.matmul, pa.batched_matmul):
        views.route(function, tiny_product, _declines)
