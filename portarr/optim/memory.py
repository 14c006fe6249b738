"""Parameters that share memory, whose steps would collide."""

import weakref
from collections.abc import Hashable
from typing import Any

from portarr.dispatch.backend import Array, Backend
from portarr.errors import TieError
from portarr.tree.classify import by_class
from portarr.tree.flat import Flat
from portarr.tree.overlap import overlaps
from portarr.tree.path import quoted


def check_no_overlap(flat: Flat) -> None:
    """Raise if an array that trains overlaps another."""
    trains: list[bool] = []
    for i, j in overlaps(flat.leaves):
        trains = trains or flat.trainable()
        if trains[i] or trains[j]:
            raise TieError(
                f"{quoted(flat.paths[i])} and {quoted(flat.paths[j])} overlap in memory without "
                "being the same array, so their steps would collide; hold one array and take the "
                "view where it is used, or copy one of them"
            )


class Footprint:
    """Equal for two lists of arrays only if they share memory alike. It keeps no array alive.

    It is far quicker to take than `check_no_overlap` is to run.
    """

    def __init__(self, arrays: list[Array]) -> None:
        self._references: list[Any] = []
        self._keys = [self._of(backend, own) for backend, _, own in by_class(arrays, arrays)]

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
