"""The shape of a tree without its arrays, and rebuilding a tree from it."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, TypeAlias

from portarr.errors import TreeError
from portarr.tree.kinds import DictKind, NodeKind

Node: TypeAlias = tuple[int, NodeKind, Any, Sequence[Any], list[int]]
"""A container: its slot, kind, `aux`, its children's keys and their slots."""

PLAIN = (None, ())
"""The `aux` of a dict with no factory, whose keys are all labels."""


def rebuild(values: list[Any], nodes: Sequence[Node], cyclic: bool) -> Any:
    """Build `nodes`, children first, into their slots of `values`, and return the root."""
    if cyclic:
        return _rebuild_cycles(values, nodes)
    value = values.__getitem__
    for slot, kind, aux, keys, refs in nodes:
        if aux is PLAIN and kind.cls is dict:
            node = values[slot] = {}
            for i, key in enumerate(keys):
                node[key] = values[refs[i]]
        elif kind.cls is list:
            values[slot] = [*map(value, refs)]
        else:
            values[slot] = kind.build(aux, keys, [*map(value, refs)])
    return values[0]


def _rebuild_cycles(values: list[Any], nodes: Sequence[Node]) -> Any:
    """Every mutable node starts as an empty shell, which others can refer to before it is full."""
    unbuilt = set()
    for slot, kind, aux, _, _ in nodes:
        if kind.mutable:
            values[slot] = kind.shell(aux)
        else:
            unbuilt.add(slot)
    while nodes:
        waiting = []
        for node in nodes:
            slot, kind, aux, keys, refs = node
            if not unbuilt.isdisjoint(refs):
                waiting.append(node)
            elif kind.mutable:
                kind.fill(values[slot], aux, keys, [values[ref] for ref in refs])
            else:
                values[slot] = kind.build(aux, keys, [values[ref] for ref in refs])
                unbuilt.remove(slot)
        if len(waiting) == len(nodes):
            names = sorted({kind.cls.__name__ for slot, kind, *_ in waiting if slot in unbuilt})
            raise TreeError(
                f"a cycle through {' and '.join(names)} cannot be rebuilt, as each is made from "
                "its children; put a list, a dict or an unregistered object on the cycle"
            )
        nodes = waiting
    return values[0]


def _token(value: Any) -> object:
    """Equal for values that mean the same. 1 is not True, and 0.0 is not -0.0."""
    cls = type(value)
    if cls is float:
        return cls, value.hex()
    if cls in (tuple, list):
        return cls, *map(_token, value)
    if cls is dict:
        return cls, _token(list(value.items()))
    try:
        hash(value)
    except TypeError:
        return cls, id(value)
    return cls, value


class Structure:
    """All of a tree but its arrays. It is hashable, and so can be a static argument to a jit."""

    def __init__(
        self,
        template: list[Any],
        leaf_slots: list[int],
        nodes: list[Node],
        rebuilt: list[Node],
        cyclic: bool,
    ) -> None:
        self._template, self._leaf_slots = template, leaf_slots
        self._nodes, self._rebuilt, self._cyclic = nodes, rebuilt, cyclic

    def __repr__(self) -> str:
        return f"<structure of {len(self._leaf_slots)} leaves in {len(self._nodes)} containers>"

    @cached_property
    def _key(self) -> object:
        entered = {node[0] for node in self._nodes}.union(self._leaf_slots)
        values = [_token(x) for slot, x in enumerate(self._template) if slot not in entered]
        nodes = [
            (slot, kind.cls, aux if isinstance(kind, DictKind) else _token(aux), keys, tuple(refs))
            for slot, kind, aux, keys, refs in self._nodes
        ]
        return tuple(self._leaf_slots), tuple(nodes), tuple(values)

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Structure) and self._key == other._key)

    def fill(self, leaves: Sequence[Any]) -> Any:
        """The tree that has these leaves."""
        if len(leaves) != len(self._leaf_slots):
            raise TreeError(
                f"this structure has {len(self._leaf_slots)} leaves but {len(leaves)} were given; "
                "a tied array counts once"
            )
        values = self._template.copy()
        for slot, leaf in zip(self._leaf_slots, leaves, strict=True):
            values[slot] = leaf
        return rebuild(values, self._rebuilt, self._cyclic)
