"""Matching parameters and gradients to a state's entries, by path."""

import itertools
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from portarr.dispatch.backend import Array
from portarr.dispatch.device import whereabouts
from portarr.dispatch.registry import backend_of, find_backend
from portarr.errors import TieError, TreeError
from portarr.optim.gradient import as_gradient
from portarr.optim.memory import Footprint, check_no_overlap
from portarr.optim.state import Entry, Layout
from portarr.optim.ties import check_still_tied, total_gradient
from portarr.optim.where import names
from portarr.tree.flat import Flat, pick
from portarr.tree.overlap import overlaps
from portarr.tree.path import listed, quoted
from portarr.tree.walk import walk

_ABSENT = -1
_FIRST_PARTS, _RECURRING, _MOST_COUNTED = 8, 32, 4096
"""A part gets a program of its own if it is among the first few, or has come so many times."""


@dataclass(slots=True)
class Matching:
    """Where each entry's values are. It holds for as long as the trees keep their structure."""

    leaves: list[int]
    """The position of each entry's array among the leaves of the parameters."""
    slots: list[int]
    """The slot of each entry's gradient, or `_ABSENT`."""
    tied: dict[int, tuple[list[int], list[int]]]
    """For an entry with several paths, the leaf and the gradient's slot at each."""
    numbers: list[int]
    """The entries with one path whose gradient is neither None nor an array."""
    unties: bool
    """Whether one array stands at the paths of several entries, and must become several."""
    self_frozen: list[int]
    """The slots of arrays that have no state or no gradient, and say that they are frozen."""
    devices: list[list[int]] = field(default_factory=list)
    """The entries on each device."""
    footprints: list[Footprint] = field(default_factory=list)
    """The footprints of what the last step took and gave, which are known not to overlap."""
    last_apart: Footprint | None = None

    def holds(self, flat: Flat) -> bool:
        """Whether the arrays that were left out for being frozen still are."""
        return not any(backend_of(x).trains(x) for x in pick(flat.objects, self.self_frozen))


class Match:
    """Each entry's parameter, and its total gradient: an array, or None if it takes no step."""

    def __init__(
        self, layout: Layout, matching: Matching, flat: Flat, given: Flat, tied_grads: str | None
    ) -> None:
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
            matching.devices = _grouped(range(len(self.xs)), [*map(whereabouts, self.xs)])
        matching.footprints = [footprint]
        for i in matching.numbers:
            self.dxs[i] = as_gradient(layout.entries[i].path, self.xs[i], self.dxs[i])
        for i, (leaves, slots) in matching.tied.items():
            entry = layout.entries[i]
            check_still_tied(entry, pick(self.leaves, leaves))
            self.dxs[i] = total_gradient(entry, self.xs[i], pick(values, slots), tied_grads)

    def parts(self, steps: Sequence[int] | None) -> list[list[int]]:
        """The entries that have a gradient, by device, and by their step counts if those are given.

        Parameters with one count have mostly been skipped together, so these parts recur. If they
        do not, each is cut into parts of one shape, which need few programs between them.
        """
        parts = [[i for i in part if self.dxs[i] is not None] for part in self.matching.devices]
        if not steps or (len(parts[0]) == len(steps) == steps.count(steps[0])):
            return [*filter(None, parts)]
        seen, found = self._layout.history.parts, []
        if len(seen) > _MOST_COUNTED:
            seen.clear()
        for part in (same for local in parts for same in _grouped(local, pick(steps, local))):
            seen[key := (*part,)] += 1
            if seen[key] > _RECURRING or key in itertools.islice(seen, _FIRST_PARTS):
                found.append(part)
            else:
                found += _grouped(part, [self._layout.entries[i].shape for i in part])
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


def _grouped(indices: Iterable[int], keys: Sequence[Hashable]) -> list[list[int]]:
    """The indices whose keys are equal, together."""
    found: dict[Hashable, list[int]] = {}
    for i, key in zip(indices, keys, strict=True):
        found.setdefault(key, []).append(i)
    return [*found.values()]


class _Signature(NamedTuple):
    """All that a matching depends on."""

    entries: list[Entry]
    params: object
    grads: object
    grad_types: list[type]

    def __hash__(self) -> int:
        return len(self.entries)


def _outline(flat: Flat) -> object:
    """Equal for trees that have their leaves, and all else, at the same paths and slots."""
    return flat.leaf_slots, [node[3:] for node in flat.nodes]


def matched(layout: Layout, params: Any, grads: Any, tied_grads: str | None) -> Match:
    """How two trees match a state's entries. It raises if they do not."""
    flat, given = walk(params), walk(grads, ties=False)
    types = [*map(type, given.objects)]
    signature = _Signature(layout.numbered.entries, _outline(flat), _outline(given), types)
    matchings = layout.history.matchings
    matching = next((known for known in matchings.get(signature) if known.holds(flat)), None)
    matching = matching or matchings.add(signature, _matching_of(layout, flat, given))
    return Match(layout, matching, flat, given, tied_grads)


def _leaves_by_path(flat: Flat) -> dict[str, int]:
    places = list(flat.occurrences())
    return dict(zip(names(path for path, _ in places), (i for _, i in places), strict=True))


def _slots_by_path(flat: Flat) -> dict[str, int]:
    """The slot of everything that is not a container."""
    ends = list(flat.ends(flat.node_at))
    return dict(zip(names(path for path, _ in ends), (slot for _, slot in ends), strict=True))


def _matching_of(layout: Layout, flat: Flat, given: Flat) -> Matching:
    """How the walked parameters and gradients match the entries. It raises if they do not."""
    leaf_at, slot_at = _leaves_by_path(flat), _slots_by_path(given)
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
    slots = [[_ABSENT if entry.frozen else slot_of(path) for path in own] for entry, own in pairs]
    idle = {leaf for path, leaf in leaf_at.items() if path not in known}
    for entry, own in zip(layout.entries, slots, strict=True):
        if max(own) == _ABSENT and not entry.frozen:
            if trains[entry.path]:
                raise TreeError(
                    f"grads has nothing at {quoted(entry.path)}; give it the structure of params, "
                    "with None for an array that should be skipped"
                )
            idle.add(leaf_at[entry.path])
    unused = (flat.leaf_slots[leaf] for leaf in idle)
    self_frozen = [slot for slot in unused if not backend_of(x := flat.objects[slot]).trains(x)]
    if unties := _shared(layout, paths, leaf_at, flat):
        leaf_at = _leaves_by_path(flat := walk(flat.objects[0], ties=False))
    tied = {i: ([leaf_at[p] for p in own], slots[i]) for i, own in enumerate(paths) if own[1:]}
    firsts = [own[0] for own in slots]
    dxs = enumerate(pick([*given.objects, None], firsts))
    numbers = [i for i, dx in dxs if not (dx is None or i in tied or find_backend(dx))]
    leaves = [leaf_at[first] for first, *_ in paths]
    return Matching(leaves, firsts, tied, numbers, unties, self_frozen)


def _shared(layout: Layout, paths: list[Any], leaf_at: dict[str, int], flat: Flat) -> bool:
    """Whether two entries have one array."""
    owner: dict[int, int] = {}
    for i, own in enumerate(paths):
        for path in own:
            if (first := owner.setdefault(leaf_at[path], i)) != i:
                # Equal immutable arrays may be one object by their library's choice alone.
                if layout.ties and backend_of(flat.leaves[leaf_at[path]]).mutable:
                    raise TieError(
                        f"{quoted(paths[first][0])} and {quoted(path)} are one array now but were "
                        "two at setup; tie them before setup"
                    )
                return True
    return False
