"""Finding the slots of a walked tree that hold one thing, and pointing all references to one."""

from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from portarr.dispatch.backend import Backend
from portarr.tree.flat import Flat
from portarr.tree.kinds import ATOMS, WeakKind


def interned(x: Any) -> bool:
    """Whether `x` may be the same object as an equal value by the interpreter's choice alone."""
    return type(x) in ATOMS or (type(x) is tuple and ATOMS.issuperset(map(type, x)))


def _repeats(slots: Sequence[int], keys: Sequence[Hashable]) -> dict[int, int]:
    """For each slot whose key an earlier one has, that earlier one."""
    first: dict[Hashable, int] = {}
    pairs = zip(slots, map(first.setdefault, keys, slots), strict=True)
    return {slot: earlier for slot, earlier in pairs if slot != earlier}


def same_objects(slots: list[int], leaves: list[Any]) -> dict[int, int]:
    """For each leaf that is an earlier one again, that one's slot."""
    if len(leaves) < 1000 and len({*map(id, leaves)}) == len(leaves):
        return {}
    # Sorted, since a set of many addresses outgrows the CPU's caches.
    addresses = np.fromiter(map(id, leaves), np.intp, len(leaves))
    addresses.sort()
    if not np.count_nonzero(addresses[1:] == addresses[:-1]):
        return {}
    leaf_at = dict(zip(slots, leaves, strict=True))
    again = _repeats(slots, [*map(id, leaves)])
    return {slot: first for slot, first in again.items() if not interned(leaf_at[slot])}


def same_views(backend: Backend, slots: list[int], arrays: list[Any]) -> dict[int, int]:
    """For each array that is the very same view as an earlier one, that one's slot."""
    keys = [*map(backend.view_key, arrays)] if backend.view_key else []
    if len(set(keys)) == len(keys):
        return {}
    counts = Counter(keys)
    rows = [i for i, key in enumerate(keys) if key and counts[key] > 1]
    views = [(keys[i], backend.view_identity(arrays[i])) for i in rows]
    return _repeats([slots[i] for i in rows], views)


def redirect(flat: Flat, repeats: dict[int, int]) -> None:
    """Point each reference to a repeat at the first slot, and leave the repeat's slot empty."""
    if not repeats:
        return
    flat.shared = True
    flat.leaf_slots = [slot for slot in flat.leaf_slots if slot not in repeats]
    for slot, first in repeats.items():
        if flat.objects[slot] is not flat.objects[first]:
            flat.merged[id(flat.objects[slot])] = flat.objects[slot], first
        flat.objects[slot] = None
    stale = set(repeats)
    for i, (slot, kind, aux, keys, refs) in enumerate(flat.nodes):
        if not stale.isdisjoint(refs):
            flat.redirected[refs[0]] = flat.nodes[i]
            flat.nodes[i] = slot, kind, aux, keys, tuple(map(repeats.get, refs, refs))


def link_weak_references(flat: Flat) -> None:
    """Give each weak reference its target as a child, if the tree holds that too."""
    for i in flat.bare:
        slot, kind, *_ = flat.nodes[i]
        if type(kind) is WeakKind and (target := id(flat.objects[slot]())) in flat.slot_of:
            flat.nodes[i] = slot, kind, None, ("target",), (flat.slot_of[target],)
            flat.shared = True
