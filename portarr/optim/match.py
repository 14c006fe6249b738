"""Matching parameters and gradients to a state's entries, by path."""

import itertools
from dataclasses import dataclass, field
from typing import Any

from portarr.dispatch.backend import Array
from portarr.dispatch.registry import backend_of, find_backend
from portarr.errors import TieError, TreeError
from portarr.optim.memory import Footprint, check_no_overlap
from portarr.optim.outline import Outline
from portarr.optim.state import Layout
from portarr.optim.ties import check_still_tied, total_gradient
from portarr.optim.where import names
from portarr.tree.flat import Flat, pick
from portarr.tree.path import listed, quoted
from portarr.tree.walk import walk

_ABSENT = -1


@dataclass(slots=True)
class _Plan:
    """Where each entry's values are. It holds for as long as the trees keep their structure."""

    outlines: tuple[Outline, Outline]
    """Of the parameters and of the gradients."""
    unties: bool
    """Whether one array stands at the paths of several entries, and must be taken apart."""
    leaves: list[int]
    slots: list[int]
    tied: dict[int, tuple[list[int], list[int]]]
    """For an entry with several paths, the leaf and the gradient's slot at each."""
    self_frozen: list[int]
    """The leaves that have no state or no gradient, and say of themselves that they are frozen."""
    surveys: dict[int, Any] = field(default_factory=dict)
    """What the checks of the last step found."""
    footprints: list[Footprint] = field(default_factory=list)
    """Of the arrays that the last step took and gave, which are known to be apart."""

    def holds(self, flat: Flat, given: Flat) -> bool:
        if not (self.outlines[0].fits(flat) and self.outlines[1].fits(given)):
            return False
        self_frozen = (flat.objects[flat.leaf_slots[leaf]] for leaf in self.self_frozen)
        return not any(backend_of(x).trains(x) for x in self_frozen)


class Match:
    """Each entry's parameter and total gradient."""

    def __init__(self, layout: Layout, params: Any, grads: Any, tied_grads: str | None) -> None:
        plan = layout.plan
        refilled = plan and plan.outlines[0].refill(params)
        flat = refilled or walk(params)
        footprint = Footprint(found := flat.leaves)
        known = plan is not None and footprint in plan.footprints
        if refilled and not known:
            flat = walk(params)  # which finds any new tie
        given = (plan and plan.outlines[1].refill(grads)) or walk(grads, ties=False)
        if plan is None or not plan.holds(flat, given):
            plan, known = _plan(layout, flat, given), False
        if not known:
            check_no_overlap(flat)
        layout.plan, plan.footprints = plan, [footprint]
        self.plan: _Plan = plan
        self.flat = walk(params, ties=False) if plan.unties else flat
        self.leaves = found if self.flat is refilled else self.flat.leaves
        values = [*given.objects, None]
        self.xs, self.dxs = pick(self.leaves, plan.leaves), pick(values, plan.slots)
        for i, (leaves, slots) in plan.tied.items():
            entry = layout.entries[i]
            check_still_tied(entry, [self.leaves[leaf] for leaf in leaves])
            if not entry.frozen:
                self.dxs[i] = total_gradient(
                    entry, self.xs[i], [values[s] for s in slots], tied_grads
                )

    def stepped(self, xs: list[Array]) -> list[Array]:
        """The parameters' leaves, with these values for the entries."""
        leaves = self.leaves.copy()
        for leaf, x in zip(self.plan.leaves, xs, strict=True):
            leaves[leaf] = x
        for i, (tied, _) in self.plan.tied.items():
            for leaf in tied:
                leaves[leaf] = xs[i]
        self.plan.footprints.append(Footprint(leaves))
        return leaves


def _leaves_by_path(flat: Flat) -> dict[str, int]:
    places = list(flat.occurrences())
    return dict(zip(names(path for path, _ in places), (i for _, i in places), strict=True))


def _slots_by_path(flat: Flat) -> dict[str, int]:
    """The slot of everything that is not a container."""
    ends = list(flat.ends(flat.node_at))
    return dict(zip(names(path for path, _ in ends), (slot for _, slot in ends), strict=True))


def _plan(layout: Layout, flat: Flat, given: Flat) -> _Plan:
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

    slots = [[*map(slot_of, own)] for own in paths]
    idle = {leaf for path, leaf in leaf_at.items() if path not in known}
    for entry, own in zip(layout.entries, slots, strict=True):
        if max(own) == _ABSENT and not entry.frozen:
            if trains[entry.path]:
                raise TreeError(
                    f"grads has nothing at {quoted(entry.path)}; give it the structure of params, "
                    "with None for an array that should be skipped"
                )
            idle.add(leaf_at[entry.path])
    leaves = flat.leaves
    self_frozen = [leaf for leaf in idle if not backend_of(leaves[leaf]).trains(leaves[leaf])]
    if unties := _shared(layout, paths, leaf_at, flat):
        leaf_at = _leaves_by_path(walk(flat.objects[0], ties=False))
    tied = {i: ([leaf_at[p] for p in own], slots[i]) for i, own in enumerate(paths) if own[1:]}
    outlines = Outline(flat), Outline(given)
    return _Plan(
        outlines,
        unties,
        [leaf_at[own[0]] for own in paths],
        [s[0] for s in slots],
        tied,
        self_frozen,
    )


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
