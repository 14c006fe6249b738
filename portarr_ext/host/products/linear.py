"""`linear` on portarr's own threads, each of which calls a serial BLAS.

BLAS's threads spin long after a product, on the cores that the next kernel in a network needs.
"""

import math

import numpy as np

from portarr.plugin import Host
from portarr_ext.host import threads

_FEWEST_ROWS = 64  # for each thread, which packs the whole of w for itself
_LEAST_WORK = 2**23  # multiplications for each thread


def declines(x: Host, w: Host, bias: Host | None) -> str | None:
    if x.dtype not in (np.float32, np.float64):
        return "it is for float32 and float64"
    rows, count = math.prod(x.shape[:-1]), threads.count()
    if rows < _FEWEST_ROWS * count or rows * w.size < _LEAST_WORK * count:
        return "the product is too small to share out by rows"
    return None


def linear(x: Host, w: Host, bias: Host | None) -> Host:
    rows = x.reshape(-1, x.shape[-1])
    y = np.empty((len(rows), len(w)), x.dtype)

    def work(start: int, stop: int) -> None:
        part = np.matmul(rows[start:stop], w.T, out=y[start:stop])
        if bias is not None:
            part += bias

    threads.split(work, len(y), len(y) // threads.count(), blas=True)
    return y.reshape(*x.shape[:-1], len(w))
