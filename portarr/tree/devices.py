"""Where a tree's arrays are."""

from typing import Any, TypeVar

from portarr.dispatch.backend import Array, Backend
from portarr.dispatch.device import Device, device_at, whereabouts
from portarr.dispatch.registry import backend_of
from portarr.errors import DeviceError
from portarr.tree.flat import Flat
from portarr.tree.path import quoted
from portarr.tree.walk import walk

T = TypeVar("T")


def tree_device(flat: Flat, name: str = "the tree") -> Device:
    """The one device of a walked tree."""
    first: dict[tuple[Backend, str | None], int] = {}
    leaves = flat.leaves
    everything = range(len(leaves))
    # What stays on the host wherever its owner goes counts only when alone.
    for i in sorted(set(everything) - flat.marked("host")) or everything:
        first.setdefault(whereabouts(leaves[i]), i)
    placed = {backend for backend, place in first if place is not None}
    found = [
        (device_at(b, p), i) for (b, p), i in first.items() if p is not None or b not in placed
    ]
    if not found:
        raise DeviceError(f"{name} holds no array, and so has no device")
    if len(found) > 1:
        where = " and ".join(f"{quoted(flat.paths[i])} is on {device}" for device, i in found)
        raise DeviceError(f"{name} is on several devices: {where}; move it with to_device")
    return found[0][0]


def device_of(tree: Any) -> Device:
    """The device of an array, or the one device of all the arrays in a tree.

    >>> import numpy as np
    >>> device_of({"w": np.ones(2)})
    Device('numpy')
    """
    return tree_device(walk(tree))


def synchronize(tree: T) -> T:
    """Wait until the arrays in `tree` are computed, and return it.

    >>> import numpy as np
    >>> synchronize([np.ones(2)])
    [array([1., 1.])]
    """
    groups: dict[Backend, list[Array]] = {}
    for x in walk(tree).leaves:
        groups.setdefault(backend_of(x), []).append(x)
    for backend, arrays in groups.items():
        backend.synchronize(arrays)
    return tree
