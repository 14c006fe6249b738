"""Matching parameters and gradients to a state's entries, by path."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from portarr.dispatch.backend import Array
from portarr.dispatch.device import whereabouts
from portarr.dispatch.registry import backend_of, find_backend
from portarr.errors import TieError, TreeError
from portarr.optim.groups import grouped
from portarr.optim.start import check_no_overlap
from portarr.optim.state import Layout
from portarr.optim.ties import check_still_tied, total_gradient
from portarr.optim.where import by_name
from portarr.tree.flat import Flat, pick
from portarr.tree.overlap import Footprint, overlaps
from portarr.tree.path import listed, quoted
from portarr.tree.walk import walk

_ABSENT = -1
_FIRST_PARTS, _RECURRING, _MOST_COUNTED = 8, 32, 4096
"""A part gets a program of its own if it is among the first few, or has come so many times."""


@dataclass(slots=True)
class Matching:
    """Where each entry's values are. It holds for as long as the trees keep their structure."""

    signature: object
    """The entries and the trees' structures. The matching holds for these, and `self_frozen`."""
    leaves: list[int]
    """The position of each entry's array among the leaves of the parameters."""
    slots: list[int]
    """The slot of each entry's gradient, or `_ABSENT`."""
    tied: dict[int, tuple[list[int], list[int]]]
    """For an entry with several paths, or whose gradient is no array: each path's leaf and slot."""
    unties: bool
    """Whether one array stands at the paths of several entries, and must become several."""
    self_frozen: list[int]
    """The slots of arrays that have no state or no gradient, and say that they are frozen."""
    devices: list[list[int]] = field(default_factory=list)
    """The entries on each device."""
    footprints: list[Footprint] = field(default_factory=list)
    """The footprints of what the last step took and gave, which are known not to overlap."""
    last_apart: Footprint | None = None


class Match:
    """Each entry's parameter, and its total gradient: an array, or None if it takes no step."""

    def __init__(self, layout: Layout, params: Any, grads: Any, tied_grads: str | None) -> None:
        """Raise if the trees do not match the entries."""
        flat, given = walk(params), walk(grads, ties=False)
        matching = _matching(layout, flat, given)
        self.matching, self.flat, self.leaves = matching, flat, flat.leaves
        self._layout, footprint = layout, Footprint(self.leaves)
        if unfamiliar := footprint not in matching.footprints:
            check_no_overlap(flat)
        if matching.unties:
            self.flat = walk(flat.objects[0], ties=False)
            self.leaves = self.flat.leaves
        values = [*given.objects, None]
        self.xs, self.dxs = pick(self.leaves, matching.leaves), pick(values, matching.slots)
        if unfamiliar:
            matching.devices = grouped(range(len(self.xs)), [*map(whereabouts, self.xs)])
        matching.footprints = [footprint]
        self.has_copies = False
        """Whether a tied parameter is equal arrays, and not one."""
        for i, (leaves, slots) in matching.tied.items():
            entry, xs = layout.entries[i], pick(self.leaves, leaves)
            check_still_tied(entry, xs)
            self.has_copies |= any(x is not xs[0] for x in xs)
            self.dxs[i] = total_gradient(entry, xs[0], pick(values, slots), tied_grads)

    def parts(self, steps: Sequence[int] | None) -> list[list[int]]:
        """The entries that have a gradient, by device, and by their step counts if those are given.

        Parameters with one count have mostly been skipped together, so these parts recur. If they
        do not, each is cut into parts of one shape, which need few programs between them.
        """
        parts = [[i for i in part if self.dxs[i] is not None] for part in self.matching.devices]
        if not steps or (len(parts[0]) == len(steps) == steps.count(steps[0])):
            return [*filter(None, parts)]
        seen, found = self._layout.times_apart, []
        if len(seen) > _MOST_COUNTED:
            seen.clear()
        for part in (same for local in parts for same in grouped(local, pick(steps, local))):
            seen[key := (*part,)] += 1
            if seen[key] > _RECURRING or key in itertools.islice(seen, _FIRST_PARTS):
                found.append(part)
            else:
                found += grouped(part, [self._layout.entries[i].shape for i in part])
        return found

    def are_apart(self, arrays: list[Array]) -> bool:
        """Whether no two of a step's arrays are one, or share memory."""
        if (footprint := Footprint(arrays)) != self.matching.last_apart:
            if len({*map(id, arrays)}) < len(arrays) or any(overlaps(arrays)):
                return False
            self.matching.last_apart = footprint
        return True

    def stepped(self, xs: list[Array]) -> list[Array]:
        """The parameters' leaves, with these values for the entries."""
        leaves = self.leaves.copy()
        for leaf, x in zip(self.matching.leaves, xs, strict=True):
            leaves[leaf] = x
        for i, (tied, _) in self.matching.tied.items():
            for leaf in tied:
                leaves[leaf] = xs[i]
        self.matching.footprints.append(Footprint(leaves))
        return leaves


def _outline(flat: Flat) -> object:
    """A key that is equal for trees that have all of their values at the same paths and slots."""
    return flat.leaf_slots, [node[3:] for node in flat.nodes]


def _matching(layout: Layout, flat: Flat, given: Flat) -> Matching:
    """The kept matching of the walked parameters and gradients, or else a new one."""
    signature = layout.entries, _outline(flat), _outline(given), [*map(type, given.objects)]
    for known in layout.matchings.get(None):
        if known.signature == signature:
            frozen = pick(flat.objects, known.self_frozen)
            if not any(backend_of(x).trains(x) for x in frozen):
                return known
    return layout.matchings.add(None, _new_matching(layout, flat, given, signature))


def _new_matching(layout: Layout, flat: Flat, given: Flat, signature: object) -> Matching:
    """How the walked parameters and gradients match the entries. It raises if they do not."""
    leaf_at, slot_at = by_name(flat.occurrences()), by_name(given.ends(given.node_at))
    trainable = flat.trainable()
    trains = {path: trainable[leaf] for path, leaf in leaf_at.items()}
    paths = [(entry.path, *entry.tied) for entry in layout.entries]
    known = set(itertools.chain(*paths))
    if missing := sorted(known - leaf_at.keys()):
        raise TreeError(
            f"the state has {listed([*map(quoted, missing)], most=4)} but params has no array "
            "there; call update(state, params, grads) with the tree that was given to setup"
        )
    for path, slot in slot_at.items():
        if path not in known and find_backend(given.objects[slot]):
            if path not in leaf_at:
                raise TreeError(f"grads has an array at {quoted(path)} but params has none there")
            if trains[path]:
                raise TreeError(
                    f"{quoted(path)} has a gradient but no optimiser state, as it was absent or "
                    "frozen at setup; call setup again, or use optim.freeze and optim.thaw"
                )

    def slot_of(path: str) -> int:
        if path in slot_at:
            return slot_at[path]
        while path:  # None stands for a whole subtree
            path = path.rpartition(".")[0]
            if path in slot_at and given.objects[slot_at[path]] is None:
                return slot_at[path]
        return _ABSENT

    pairs = zip(layout.entries, paths, strict=True)
    slots = [[_ABSENT if entry.frozen else slot_of(path) for path in at] for entry, at in pairs]
    idle = {leaf for path, leaf in leaf_at.items() if path not in known}
    for entry, found in zip(layout.entries, slots, strict=True):
        if max(found) == _ABSENT and not entry.frozen:
            if trains[entry.path]:
                raise TreeError(
                    f"grads has nothing at {quoted(entry.path)}; give it the structure of params, "
                    "with None for an array that should be skipped"
                )
            idle.add(leaf_at[entry.path])
    unused = (flat.leaf_slots[leaf] for leaf in idle)
    self_frozen = [slot for slot in unused if not backend_of(x := flat.objects[slot]).trains(x)]
    if unties := _shared(layout, paths, leaf_at, flat):
        leaf_at = by_name((flat := walk(flat.objects[0], ties=False)).occurrences())
    firsts = [first for first, *_ in slots]
    tied = {
        i: ([leaf_at[path] for path in paths[i]], slots[i])
        for i, dx in enumerate(pick([*given.objects, None], firsts))
        if paths[i][1:] or not (dx is None or find_backend(dx))
    }
    leaves = [leaf_at[first] for first, *_ in paths]
    return Matching(signature, leaves, firsts, tied, unties, self_frozen)


def _shared(layout: Layout, paths: list[Any], leaf_at: dict[str, int], flat: Flat) -> bool:
    """Whether two entries have one array."""
    owner: dict[int, int] = {}
    for i, spellings in enumerate(paths):
        for path in spellings:
            if (first := owner.setdefault(leaf_at[path], i)) != i:
                # Equal immutable arrays may be one object by their library's choice alone.
                if layout.ties and backend_of(flat.leaves[leaf_at[path]]).mutable:
                    raise TieError(
                        f"{quoted(paths[first][0])} and {quoted(path)} are one array now but were "
                        "two at setup; tie them before setup"
                    )
                return True
    return False
