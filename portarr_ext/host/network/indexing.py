"""`scatter` and `top_k`."""

import math
from typing import Any

import numpy as np

from portarr import ArgumentError
from portarr.plugin import Host
from portarr_ext.host import threads
from portarr_ext.host.network.vectors import as_rows, compiled, grain, narrow, over_rows, wide
from portarr_ext.host.views import packed

_COMBINED = {
    "sum": "a + b",
    "max": "b if (b > a) | (b != b) else a",
    "min": "b if (b < a) | (b != b) else a",
}

# Each thread owns some slices of the result, so that no sum depends on how many there are.
_SCATTER = """
@part()
def combined(a, b):
    return {combined}

@entry(Out(3), In(1, np.int64), In(3), Int, Int)
def run(y, index, values, start, stop):
    widest()
    count, width = y.shape[1:]
    for p in range(start // count, (stop - 1) // count + 1):
        low, high = max(start - p * count, 0), min(stop - p * count, count)
        if width == 1:
            for i in range(len(index)):
                at = index[i]
                if (low <= at) & (at < high):
                    y[p, U(at), 0] = combined(y[p, U(at), 0], values[p, i, 0])
            continue
        for i in range(len(index)):
            if (low <= index[i]) & (index[i] < high):
                row, source = y[p, index[i]], values[p, i]
                for j in range(width):
                    row[j] = combined(row[j], source[j])
"""

# A heap of the best so far, with the worst of them at its root.
_TOP_K = """
@part()
def worse(x, i, j):
    a, b = x[U(i)], x[U(j)]
    return (a < b) | ((b != b) & (a == a)) | (((a == b) | ((a != a) & (b != b))) & (i > j))

@part()
def sink(x, heap, at, size, new):
    while 2 * at + 1 < size:
        child = 2 * at + 1
        if child + 1 < size and worse(x, heap[child + 1], heap[child]):
            child += 1
        if not worse(x, heap[child], new):
            break
        heap[at], at = heap[child], child
    heap[at] = new

@entry(In(2), Out(2, np.int64))
def run(rows, found):
    k = found.shape[1]
    for i in range(len(rows)):
        x, heap = rows[i], found[i]
        for j in range(k - 1, -1, -1):
            sink(x, heap, j, k, j)
        least = x[heap[0]]
        for j in range(k, len(x)):
            if not x[U(j)] <= least and least == least:
                sink(x, heap, 0, k, j)
                least = x[heap[0]]
        for size in range(k - 1, 0, -1):
            last, heap[size] = heap[size], heap[0]
            sink(x, heap, 0, size, last)
"""


def target(x: Host, spare: bool, *read: Host) -> Host:
    """`x` if it may and can take a result while these arrays are read, and otherwise a copy."""
    tidy = spare and (x.flags.carray or x.flags.farray) and x.dtype.isnative
    if tidy and not any(np.may_share_memory(x, other) for other in read):
        return x
    return np.array(x, x.dtype.newbyteorder("="), order="C")


def scatter(x: Host, index: Host, values: Host, axis: int, reduce: str, spare: bool) -> Host:
    y, outer = wide(x), math.prod(x.shape[:axis])
    y = target(y, spare, index, values) if np.may_share_memory(x, y) else y
    cube, new = (a.reshape(outer, a.shape[axis], -1) for a in (y, wide(values)))
    run: Any = compiled(_SCATTER.format(combined=_COMBINED[reduce]), y.dtype)
    places, slices = packed(index, np.int64), outer * x.shape[axis]
    # Each part of one plane reads all the indices, so there are few, and only for wide slices.
    parts = min(slices, max(outer, threads.count() * (cube.shape[2] >= 16)))

    def work(i: int, j: int) -> None:
        run(cube, places, new, slices * i // parts, slices * j // parts)

    threads.split(work, parts, grain(new.size / parts / 4))
    return narrow(y, x)


def top_k(x: Host, k: int) -> Host:
    rows = as_rows(x)
    if not 0 < k <= rows.shape[1]:  # the kernel would read anywhere
        raise ArgumentError(f"k must be from 1 to {rows.shape[1]}")
    found = np.empty((len(rows), k), np.int64)
    over_rows(compiled(_TOP_K, rows.dtype), (rows, found))
    return found.reshape(*x.shape[:-1], k)
