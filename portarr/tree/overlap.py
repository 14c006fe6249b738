"""Finding distinct arrays that share memory, such as `w` and `w.T`."""

from collections.abc import Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from portarr.dispatch.backend import Array
from portarr.dispatch.registry import backend_of


def overlaps(arrays: Sequence[Array]) -> Iterator[tuple[int, int]]:
    """The indices of each pair of arrays that have an element in common."""
    spans = []
    for i, x in enumerate(arrays):
        memory = backend_of(x).memory(x)
        if memory is not None and 0 not in x.shape:
            address, strides = memory
            reaches = [(n - 1) * step for n, step in zip(x.shape, strides, strict=True)]
            low = address + sum(reach for reach in reaches if reach < 0)
            high = address + sum(reach for reach in reaches if reach > 0) + x.dtype.itemsize
            spans.append((low, high, i, memory))
    spans.sort()
    open_spans: list[Any] = []
    for span in spans:
        low, _, i, memory = span
        open_spans = [earlier for earlier in open_spans if earlier[1] > low]
        for origin, _, j, other in open_spans:
            outlines = _outline(arrays[i], origin, *memory), _outline(arrays[j], origin, *other)
            if np.shares_memory(*outlines):
                yield min(i, j), max(i, j)
        open_spans.append(span)


def _outline(x: Array, origin: int, address: int, strides: tuple[int, ...]) -> Any:
    """A NumPy array laid out like `x`, for NumPy's exact overlap test. It is never read."""
    interface = {
        "version": 3,
        "data": (address - origin + 1, True),  # within 64 bits, and not null
        "shape": tuple(x.shape),
        "strides": strides,
        "typestr": f"|V{x.dtype.itemsize}",
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))
