"""A tree that has been walked, and the questions that can be asked of it."""

from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from portarr.dispatch.backend import Array, Backend
from portarr.dispatch.dtypes import INEXACT
from portarr.dispatch.registry import backend_of, find_backend
from portarr.dispatch.routes import left_behind
from portarr.tree.classify import action_of
from portarr.tree.kinds import Mark, NodeKind, Sealed
from portarr.tree.path import Path, listed, quoted
from portarr.tree.structure import Node, Structure, rebuild


@dataclass(eq=False, repr=False)
class Flat:
    """Every value of a tree in a numbered slot, the root in slot 0."""

    objects: list[Any]
    leaf_slots: list[int]
    nodes: list[Node]
    """The containers, children before their parents."""
    sealed: list[int]
    """The slots of objects that could not be entered."""
    slot_of: dict[int, int]
    """Slots by `id`, for arrays and containers."""
    merged: list[Any]
    """Arrays that share the slot of an earlier one, being the very same view."""
    simple: bool
    """Whether every container is a plain dict or list."""
    shared: bool
    """Whether anything is at two paths."""

    @property
    def leaves(self) -> list[Any]:
        """Each leaf once, in the order of first meeting."""
        return [*map(self.objects.__getitem__, self.leaf_slots)]

    @cached_property
    def node_at(self) -> dict[int, Node]:
        return {node[0]: node for node in self.nodes}

    # Paths

    @cached_property
    def parents(self) -> dict[int, tuple[int, Any]]:
        """The parent and key through which each slot was first met."""
        parents: dict[int, tuple[int, Any]] = {}
        stack = [(0, 0, None)]
        while stack:
            slot, parent, key = stack.pop()
            if slot not in parents:
                parents[slot] = parent, key
                if slot in self.node_at:
                    _, _, _, keys, refs = self.node_at[slot]
                    stack.extend((refs[i], slot, keys[i]) for i in reversed(range(len(refs))))
        return parents

    def path(self, slot: int) -> Path:
        """The first path to a slot."""
        keys = []
        while slot:
            slot, key = self.parents[slot]
            keys.append(key)
        return Path(tuple(reversed(keys)))

    @cached_property
    def paths(self) -> list[Path]:
        """The first path to each leaf."""
        return [self.path(slot) for slot in self.leaf_slots]

    def ends(self, through: Container[int]) -> Iterator[tuple[Path, int]]:
        """Each path that enters only these nodes and goes round no cycle, with its last slot."""
        stack: list[tuple[int, tuple[Any, ...], tuple[int, ...]]] = [(0, (), ())]
        while stack:
            slot, keys, above = stack.pop()
            if slot not in self.node_at:
                yield Path(keys), slot
            elif slot in through and slot not in above:
                _, _, _, own, refs = self.node_at[slot]
                above = (*above, slot)
                stack.extend((refs[i], (*keys, own[i]), above) for i in reversed(range(len(refs))))

    def occurrences(self) -> Iterator[tuple[Path, int]]:
        """Each path to a leaf, with the leaf's index."""
        index = {slot: i for i, slot in enumerate(self.leaf_slots)}
        return ((path, index[slot]) for path, slot in self.ends(self.holders) if slot in index)

    # What holds what

    def above(self, slots: Iterable[int], through: Callable[[NodeKind], bool] = bool) -> set[int]:
        """`slots`, and the nodes that lead to them by way of kinds that pass `through`."""
        parents: dict[int, list[int]] = {}
        for slot, kind, _, _, refs in self.nodes:
            if through(kind):
                for ref in refs:
                    parents.setdefault(ref, []).append(slot)
        return _reach(slots, lambda slot: parents.get(slot, ()))

    def below(self, slots: Iterable[int]) -> set[int]:
        """`slots` and all that they hold."""
        return _reach(slots, lambda slot: self.node_at[slot][4] if slot in self.node_at else ())

    @cached_property
    def holders(self) -> set[int]:
        """The slots of the leaves and of everything that leads to one."""
        return self.above(self.leaf_slots)

    def marked(self, mark: Mark) -> set[int]:
        """The indices of the leaves that some node gives this mark."""
        if self.simple:
            return set()
        slots = self.below(
            self.slot_of[id(value)]
            for slot, kind, *_ in self.nodes
            for value, given in kind.marks(self.objects[slot])
            if given == mark and id(value) in self.slot_of
        )
        return {i for i, slot in enumerate(self.leaf_slots) if slot in slots}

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
            where = [f"{quoted(self.path(s))} ({type(self.objects[s]).__name__})" for s in slots]
            left_behind(
                f"an array inside {listed(where)} cannot be replaced and is left as it is; "
                "hold it in an attribute or a functools.partial, or use register_node or "
                "register_leaf"
            )

    # Rebuilding

    @cached_property
    def rebuilt(self) -> list[Node]:
        if self.simple:
            return self.nodes
        always = [slot for slot, kind, *_ in self.nodes if kind.rebuilds == "always"]
        slots = self.above([*always, *self.holders], lambda kind: kind.rebuilds != "with_arrays")
        return [node for node in self.nodes if node[0] in slots]

    def cyclic(self, nodes: list[Node]) -> bool:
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
        values = self.objects.copy()
        for slot, leaf in zip(self.leaf_slots, leaves, strict=True):
            values[slot] = leaf
        made: dict[int, Any] = {}
        for i in self.marked("parameter"):
            slot, new = self.leaf_slots[i], leaves[i]
            if backend := find_backend(old := self.objects[slot]):
                values[slot] = made.setdefault(id(new), backend.as_parameter(old, new))
        return values

    def replace(self, leaves: Sequence[Any]) -> Any:
        """The same tree with these leaves."""
        return rebuild(self.filled(leaves), self.rebuilt, self.cyclic(self.rebuilt))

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
        template = self.objects.copy()
        for slot in (*self.leaf_slots, *(node[0] for node in self.rebuilt)):
            template[slot] = None
        cyclic = self.cyclic(self.rebuilt)
        return Structure(template, self.leaf_slots, self.nodes, self.rebuilt, cyclic)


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
