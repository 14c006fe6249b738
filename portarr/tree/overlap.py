"""Finding distinct arrays that share memory, such as `w` and `w.T`."""

import weakref
from collections.abc import Hashable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from portarr.dispatch.backend import Array, Backend
from portarr.dispatch.registry import backend_of
from portarr.tree.classify import by_class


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


class Footprint:
    """A key that two lists of arrays share only if they overlap alike. It keeps no array alive.

    It is far quicker to take than `overlaps` is to run.
    """

    def __init__(self, arrays: list[Array]) -> None:
        self._references: list[Any] = []
        self._keys = [self._of(backend, run) for backend, _, run in by_class(arrays, arrays)]

    def _of(self, backend: Backend, arrays: list[Array]) -> list[Hashable]:
        if backend.view_key is not None:  # such an array can be pointed at other memory
            keys = [*map(backend.view_key, arrays)]
            return keys if all(keys) else [k or id(x) for k, x in zip(keys, arrays, strict=True)]
        if backend.memory(arrays[0]) is None:
            return [*map(id, arrays)]
        if not type(arrays[0]).__weakrefoffset__:
            return [*map(backend.memory, arrays)]
        # A new view may get a dead array's `id`, but never its one weak reference.
        self._references.append([*map(weakref.ref, arrays)])
        return [*map(id, self._references[-1])]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Footprint) and self._keys == other._keys
