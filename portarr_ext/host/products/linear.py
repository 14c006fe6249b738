"""`linear` on portarr's own threads.

BLAS's threads spin long after a product, on the cores that the next kernel in a network needs.
With AVX-512 each thread runs `contract`, which is then the quicker; elsewhere, a serial BLAS.
"""

import functools
import math
from typing import Any

import numpy as np

from portarr.plugin import Host
from portarr_ext.host import jit, threads
from portarr_ext.host.contract import Product, contract, plan
from portarr_ext.host.views import packed

_FEWEST_ROWS = 64  # for each thread, which packs the whole of w for itself
_FEWEST_COLUMNS = 64  # that fill the widest tile
_LEAST_WORK = 2**23  # multiplications for each thread

Steps = tuple[int, int]


def declines(x: Host, w: Host, bias: Host | None) -> str | None:
    if x.dtype not in (np.float32, np.float64):
        return "it is for float32 and float64"
    rows, count = math.prod(x.shape[:-1]), threads.count()
    if rows < _FEWEST_ROWS * count or rows * w.size < _LEAST_WORK * count:
        return "the product is too small to share out by rows"
    return None


def _in_memory_order(x: Host) -> tuple[Host, Steps]:
    """A packed array with a matrix's elements, and its steps there. A transpose is not copied."""
    if x.flags.f_contiguous:
        return packed(x.T), (1, len(x))
    return packed(x), (x.shape[1], 1)


@functools.lru_cache(256)
def _plan(dtype: np.dtype[Any], m: int, n: int, k: int, x: Steps, w: Steps) -> Product:
    return plan(dtype, [(m, x[0], n)], (n, w[0], 1), [(k, x[1], w[1])], (1, 0, 0, 0))


def linear(x: Host, w: Host, bias: Host | None) -> Host:
    rows = x.reshape(-1, x.shape[-1])
    y = np.empty((len(rows), len(w)), x.dtype)

    def work(start: int, stop: int) -> None:
        part = np.matmul(rows[start:stop], w.T, out=y[start:stop])
        if bias is not None:
            part += bias

    if jit.has_avx512() and len(w) >= _FEWEST_COLUMNS:
        (a, a_steps), (b, b_steps) = _in_memory_order(rows), _in_memory_order(w)
        product = _plan(y.dtype, len(rows), *w.shape, a_steps, b_steps)
        contract(product, a, b, y, None if bias is None else packed(bias))
    else:
        threads.split(work, len(y), len(y) // threads.count(), blas=True)
    return y.reshape(*x.shape[:-1], len(w))
