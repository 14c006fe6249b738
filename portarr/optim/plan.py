"""What is worked out once for a signature: the matching of the trees, and the groups."""

from typing import Any, NamedTuple

from portarr.optim.groups import Cohort, Group, cohorts_of
from portarr.optim.match import Match, Matching, matching_of
from portarr.optim.state import Entry, State
from portarr.tree.flat import Flat
from portarr.tree.walk import walk


class Signature(NamedTuple):
    """All that a matching depends on. The arrays' traits choose among the plans that share it."""

    entries: list[Entry]
    params: Any
    grads: Any
    grad_types: list[type]

    def __hash__(self) -> int:
        return len(self.entries)


class Plan(NamedTuple):
    """How two trees match a state, and which arrays step together. It keeps no array alive."""

    matching: Matching
    cohorts: list[Cohort]


def _outline(flat: Flat) -> Any:
    """Equal for trees that have their leaves, and all else, at the same paths and slots."""
    return flat.leaf_slots, [node[3:] for node in flat.nodes]


def planned(
    state: State, steps: Any, params: Any, grads: Any, tied_grads: str | None
) -> tuple[Match, list[Group]]:
    """The trees as they match the state, and the groups that take a step. All are checked."""
    layout, flat, given = state._layout, walk(params), walk(grads, ties=False)
    types = [*map(type, given.objects)]
    signature = Signature(layout.numbered.entries, _outline(flat), _outline(given), types)
    plans = [plan for plan in layout.plans.get(signature) if plan.matching.holds(flat)]
    matching = plans[0].matching if plans else matching_of(layout, flat, given)
    match = Match(layout, matching, flat, given, tied_grads)
    for plan in plans:
        columns = [cohort.columns(match, state) for cohort in plan.cohorts]
        if all(map(Cohort.fits, plan.cohorts, columns)):
            break
    else:
        plan = layout.plans.add(signature, Plan(matching, cohorts_of(match, state)))
        columns = [cohort.columns(match, state) for cohort in plan.cohorts]
    pairs = zip(plan.cohorts, columns, strict=True)
    return match, [group for cohort, own in pairs for group in cohort.groups(layout, own, steps)]
