"""A tree that has been walked, and the questions that can be asked of it."""

import bisect
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any

import numpy as np

from portarr.dispatch.arrays import dtype_of
from portarr.dispatch.backend import Array, Backend
from portarr.dispatch.cache import cached_property
from portarr.dispatch.dtypes import INEXACT
from portarr.dispatch.nodes import Mark, NodeKind
from portarr.dispatch.registry import backend_of, find_backend
from portarr.dispatch.routes import left_behind
from portarr.errors import TreeError
from portarr.tree.classify import action_of
from portarr.tree.kinds import Sealed
from portarr.tree.path import Path, listed, quoted
from portarr.tree.structure import Node, Structure, rebuild

MAX_PATHS = 1_000_000


@dataclass(eq=False, repr=False)
class Flat:
    """Every value of a tree in a numbered slot, the root in slot 0.

    Siblings have consecutive slots. One that repeats another's object is left as None, and unused.
    """

    objects: list[Any]
    leaf_slots: list[int]
    nodes: list[Node]
    """The containers, children before their parents."""
    bare: list[int] = field(default_factory=list)
    """The positions in `nodes` of those that may hold no leaf. Every other leads to one."""
    sealed: list[int] = field(default_factory=list)
    """The slots of objects that could not be entered."""
    merged: dict[int, tuple[Any, int]] = field(default_factory=dict)
    """By `id`, each array that is the very same view as an earlier one, and that one's slot."""
    redirected: dict[int, Node] = field(default_factory=dict)
    """The nodes that refer to an earlier slot, each by the first of its own slots."""
    shared: bool = False
    """Whether anything is at two paths."""

    @property
    def leaves(self) -> list[Any]:
        """Each leaf once, in the order of first meeting."""
        return pick(self.objects, self.leaf_slots)

    @cached_property
    def node_at(self) -> dict[int, Node]:
        return {node[0]: node for node in self.nodes}

    @cached_property
    def kinds(self) -> set[NodeKind]:
        return set(map(itemgetter(1), self.nodes))

    def defining(self, method: str) -> dict[int, NodeKind]:
        """Map the slot of each node whose kind overrides that method to its kind."""
        kinds = {k for k in self.kinds if getattr(type(k), method) is not getattr(NodeKind, method)}
        return {node[0]: node[1] for node in self.nodes if node[1] in kinds} if kinds else {}

    @cached_property
    def slot_of(self) -> dict[int, int]:
        """Slots by `id`, for leaves and containers."""
        slots = (*self.leaf_slots, *map(itemgetter(0), self.nodes))
        twins = {identity: slot for identity, (_, slot) in self.merged.items()}
        return {id(self.objects[slot]): slot for slot in slots} | twins

    # Paths

    @cached_property
    def _families(self) -> tuple[list[int], list[Node]]:
        """The first slot of each run of siblings, in order, and their parents."""
        runs = {n[4].start: n for n in self.nodes if type(n[4]) is range and n[4]}
        runs |= self.redirected
        starts = sorted(runs)
        return starts, [runs[start] for start in starts]

    def parent(self, slot: int) -> tuple[int, Any]:
        """The parent and key through which a slot was first met."""
        starts, nodes = self._families
        i = bisect.bisect(starts, slot) - 1
        return nodes[i][0], nodes[i][3][slot - starts[i]]

    def path(self, slot: int) -> Path:
        """The first path to a slot."""
        keys = []
        while slot:
            slot, key = self.parent(slot)
            keys.append(key)
        return Path(tuple(reversed(keys)))

    @cached_property
    def paths(self) -> list[Path]:
        """The first path to each leaf."""
        return [self.path(slot) for slot in self.leaf_slots]

    def described(self, slots: Iterable[int]) -> str:
        """The paths and types of some slots, as a message lists them."""
        return listed([f"{quoted(self.path(s))} ({type(self.objects[s]).__name__})" for s in slots])

    def check_paths(self, through: Container[int]) -> None:
        """Refuse a tree whose shared containers multiply its paths beyond what can be listed."""
        left = MAX_PATHS + 10 * len(self.objects)
        above: set[int] = set()
        stack = [0] if self.shared else []
        while stack:
            if (slot := stack.pop()) < 0:
                above.remove(~slot)
            elif slot in self.node_at and slot in through and slot not in above:
                above.add(slot)
                stack.append(~slot)
                stack += (refs := self.node_at[slot][4])
                if (left := left - len(refs)) < 0:
                    raise TreeError(
                        f"the tree has more than {MAX_PATHS:,} paths, as containers such as "
                        f"{quoted(self.path(slot))} are shared again and again, and this call "
                        "needs each path; hold them in fewer places, or pass pa.leaves(tree)"
                    )

    def ends(self, through: Container[int]) -> Iterator[tuple[Path, int]]:
        """Each path that enters only these nodes and goes round no cycle, with its last slot."""
        self.check_paths(through)
        stack: list[tuple[int, tuple[Any, ...], tuple[int, ...]]] = [(0, (), ())]
        while stack:
            slot, keys, above = stack.pop()
            if slot not in self.node_at:
                yield Path(keys), slot
            elif slot in through and slot not in above:
                _, _, _, names, refs = self.node_at[slot]
                above = (*above, slot)
                stack.extend(
                    (refs[i], (*keys, names[i]), above) for i in reversed(range(len(refs)))
                )

    def occurrences(self) -> Iterator[tuple[Path, int]]:
        """Each path to a leaf, with the leaf's index."""
        index = {slot: i for i, slot in enumerate(self.leaf_slots)}
        return ((path, index[slot]) for path, slot in self.ends(self.holders) if slot in index)

    # What holds what

    def above(self, slots: Iterable[int], nodes: Iterable[Node] | None = None) -> set[int]:
        """`slots`, and the nodes that lead to them, by way of `nodes` alone if they are given."""
        parents: dict[int, list[int]] = {}
        for slot, _, _, _, refs in self.nodes if nodes is None else nodes:
            for ref in refs:
                parents.setdefault(ref, []).append(slot)
        return _reach(slots, lambda slot: parents.get(slot, ()))

    def below(self, slots: Iterable[int]) -> set[int]:
        """`slots` and all that they hold."""
        return _reach(slots, lambda slot: self.node_at[slot][4] if slot in self.node_at else ())

    @cached_property
    def holders(self) -> set[int]:
        """The slots of the leaves and of everything that leads to one."""
        bare = pick(self.nodes, self.bare)
        known = set(map(itemgetter(0), self.nodes)).difference(map(itemgetter(0), bare))
        known.update(self.leaf_slots)
        return known | self.above([n[0] for n in bare if not known.isdisjoint(n[4])], bare)

    @cached_property
    def _marks(self) -> dict[Mark, set[int]]:
        """The `id` of each value that is given each mark."""
        found: dict[Mark, set[int]] = {}
        for slot, kind in self.defining("marks").items():
            for value, mark in kind.marks(self.objects[slot]):
                found.setdefault(mark, set()).add(id(value))
        return found

    def under(self, mark: Mark) -> set[int]:
        """The slots of the values that some node gives this mark, and of all that they hold."""
        if not (given := self._marks.get(mark)):
            return set()
        slots = [slot for slot, x in enumerate(self.objects) if id(x) in given]
        return self.below(slots + [self.merged[twin][1] for twin in given & self.merged.keys()])

    def marked(self, mark: Mark) -> set[int]:
        """The indices of the leaves that some node gives this mark."""
        slots = self.under(mark)
        return {i for i, slot in enumerate(self.leaf_slots) if slot in slots} if slots else slots

    def trainable(self) -> list[bool]:
        """For each leaf, whether it is floating or complex, and neither a buffer nor frozen."""
        frozen = self.marked("frozen") - self.marked("parameter")
        return [
            i not in frozen and (b := backend_of(x)).dtype_name(x) in INEXACT and b.trains(x)
            for i, x in enumerate(self.leaves)
        ]

    def report_hidden(self, matters: Callable[[Array], bool] = lambda _: True) -> None:
        """Warn of arrays that can be seen inside objects that cannot be rebuilt."""
        seen: dict[int, Any] = {}
        slots = [s for s in self.sealed if any(map(matters, _inside(self.objects[s], seen)))]
        if slots:
            left_behind(
                f"an array inside {self.described(slots)} cannot be replaced and is left as it is; "
                "hold it in an attribute or a functools.partial, or use register_node or "
                "register_leaf"
            )

    def report_untrained(self) -> None:
        """Warn of what looks like a parameter, and is no leaf."""
        self.report_hidden(lambda x: dtype_of(x) in INEXACT)
        classes = {cls for cls in set(map(type, self.objects)) if is_floating_scalar(cls)}
        if classes:
            slots = {slot for slot, x in enumerate(self.objects) if type(x) in classes}
            if where := [quoted(self.path(s)) for s in sorted(slots - self.under("frozen"))]:
                left_behind(
                    f"the NumPy scalar at {listed(where)} is not an array and does not train; "
                    "use np.asarray to make it a parameter, or float to make it a constant"
                )

    # Rebuilding

    @cached_property
    def rebuilt(self) -> list[Node]:
        """The nodes that a copy of the tree makes anew. It shares the others."""
        idle = [node for node in pick(self.nodes, self.bare) if node[1].rebuilds != "always"]
        if not idle:
            return self.nodes
        kept = {node[0] for node in idle} - self.holders
        tuples = [n for n in idle if n[0] in kept and n[1].rebuilds == "with_children"]
        made = set(map(itemgetter(0), self.nodes)) - kept
        kept -= self.above([node[0] for node in tuples if not made.isdisjoint(node[4])], tuples)
        return [node for node in self.nodes if node[0] not in kept]

    def cyclic(self, nodes: list[Node]) -> bool:
        """Whether one of `nodes` holds itself or a later one, so they cannot be built in turn."""
        if not self.shared:
            return False
        unfinished = {node[0] for node in nodes}
        for slot, _, _, _, refs in nodes:
            if not unfinished.isdisjoint(refs):
                return True
            unfinished.remove(slot)
        return False

    def filled(self, leaves: Sequence[Any]) -> list[Any]:
        """The slots' values with these leaves; those of a module stay fit to be its parameters."""
        values = replaced_at(self.objects, self.leaf_slots, leaves)
        made: dict[int, Any] = {}
        for i in self.marked("parameter"):
            slot, new = self.leaf_slots[i], leaves[i]
            if backend := find_backend(old := self.objects[slot]):
                values[slot] = made.setdefault(id(new), backend.as_parameter(old, new))
        return values

    def replace(self, leaves: Sequence[Any]) -> Any:
        """The same tree with these leaves."""
        return rebuild(self.filled(leaves), self.rebuilt, self.cyclic(self.rebuilt))

    def overwrite(self, leaves: Sequence[Any]) -> bool:
        """Put these leaves in the tree itself. False if its root would have to be a new one."""
        values = self.filled(leaves)
        new = {slot for slot in self.leaf_slots if values[slot] is not self.objects[slot]}
        for slot, kind, aux, keys, refs in self.nodes:
            if not new.isdisjoint(refs):
                children = [values[ref] for ref in refs]
                if kind.mutable:
                    kind.fill(values[slot], aux, keys, children)
                else:
                    values[slot] = kind.build(aux, keys, children)
                    new.add(slot)
        return 0 not in new

    def rebuild(self, values: list[Any], changed: dict[int, Any], fresh: Iterable[int]) -> None:
        """Build the tree in `values`, with other values in some slots and new nodes in `fresh`."""
        slots = self.above([*changed, *fresh]).union(node[0] for node in self.rebuilt)
        nodes = [node for node in self.nodes if node[0] in slots and node[0] not in changed]
        for slot, value in changed.items():
            values[slot] = value
        rebuild(values, nodes, self.cyclic(nodes))

    @cached_property
    def structure(self) -> Structure:
        """The tree without its leaves. It keeps no array alive."""
        return self.without(())

    def without(self, slots: Sequence[int]) -> Structure:
        """`structure`, in which these other slots count as leaves too, after the true ones."""
        rebuilt, template = self.rebuilt, self.objects.copy()
        if slots:
            made = self.above(slots).union(map(itemgetter(0), rebuilt))
            rebuilt = [node for node in self.nodes if node[0] in made]
        for slot in (*self.leaf_slots, *slots, *map(itemgetter(0), rebuilt)):
            template[slot] = None
        holes = [*self.leaf_slots, *slots] if slots else self.leaf_slots
        return Structure(template, holes, self.nodes, rebuilt, self.cyclic(rebuilt))


def outline(flat: Flat, numbers: Sequence[int] = ()) -> Structure:
    """What is equal for trees that differ only in their leaves and in these numbers.

    It keeps no container of the tree, so a later change to one cannot reach it.
    """
    template = flat.objects.copy()
    for slot in flat.leaf_slots:
        template[slot] = None
    for node in flat.nodes:
        template[node[0]] = None
    for slot in numbers:
        template[slot] = float
    return Structure(template, flat.leaf_slots, flat.nodes, flat.nodes, False)


def pick(values: Sequence[Any], indices: Sequence[int]) -> list[Any]:
    """The values at these indices."""
    return [*itemgetter(*indices)(values)] if len(indices) > 1 else [values[i] for i in indices]


def picker(indices: Sequence[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """`pick`, for indices that serve many times."""
    if len(indices) > 1:
        return itemgetter(*indices)
    return itemgetter(slice(indices[0], indices[0] + 1) if indices else slice(0))


def replaced_at(values: Sequence[Any], indices: Iterable[int], new: Iterable[Any]) -> list[Any]:
    """`values`, with new ones at these indices."""
    result = list(values)
    for i, value in zip(indices, new, strict=True):
        result[i] = value
    return result


def is_floating_scalar(cls: type) -> bool:
    """Whether `cls` is what NumPy's arithmetic makes of a 0-d array that could train."""
    return issubclass(cls, np.generic) and np.dtype(cls).name in INEXACT


def _reach(start: Iterable[int], neighbours: Callable[[int], Iterable[int]]) -> set[int]:
    found = set(start)
    stack = list(found)
    while stack:
        for slot in neighbours(stack.pop()):
            if slot not in found:
                found.add(slot)
                stack.append(slot)
    return found


def _inside(sealed: Any, seen: dict[int, Any]) -> Iterator[Array]:
    """The arrays that can be reached from an object, passing over what is in `seen`."""
    stack = [sealed]
    while stack:
        x = stack.pop()
        if id(x) in seen:
            continue
        seen[id(x)] = x
        action = action_of(x)
        if isinstance(action, Backend):
            if find_backend(x):
                yield x
        else:
            stack.extend(action.peek(x) if isinstance(action, Sealed) else action.split(x)[2])
