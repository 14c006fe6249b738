"""The shape of a tree without its arrays, and rebuilding a tree from it."""

from collections.abc import Sequence
from operator import attrgetter
from typing import Any, TypeAlias

from portarr.dispatch.cache import cached_property
from portarr.dispatch.nodes import NodeKind
from portarr.dispatch.source import Source, listed
from portarr.errors import TreeError
from portarr.tree.collector import uncollected
from portarr.tree.kinds import PLAIN, CollectionKind, DictKind, TupleKind
from portarr.tree.objects import RecordKind

Node: TypeAlias = tuple[int, NodeKind, Any, Sequence[Any], Sequence[int]]
"""A container: its slot, kind, `aux`, its children's keys and their slots."""

EXACT = DictKind, CollectionKind, TupleKind, RecordKind
"""The kinds whose `aux` is equal only where it means the same."""
_UNEQUAL = frozenset({int, range, str, type(None)})
"""Classes whose values never equal one another's, so that a shape needs no token for each size."""


@uncollected
def rebuild(values: list[Any], nodes: Sequence[Node], cyclic: bool) -> Any:
    """Build `nodes`, children first, into their slots of `values`, and return the root."""
    if cyclic:
        return _rebuild_cycles(values, nodes)
    for slot, kind, aux, keys, refs in nodes:
        if type(refs) is range:
            values[slot] = kind.build(aux, keys, values[refs.start : refs.stop])
        else:
            values[slot] = kind.build(aux, keys, [*map(values.__getitem__, refs)])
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


def token(value: Any) -> object:
    """A key that is equal for values that mean the same. 1 is not True, and 0.0 is not -0.0."""
    cls = type(value)
    if cls is float:
        return cls, value.hex()
    if cls is complex:
        return cls, value.real.hex(), value.imag.hex()
    if cls in _UNEQUAL:
        return cls, value
    if cls is tuple and _UNEQUAL.issuperset(map(type, value)):
        return cls, value, None
    if cls is complex:
        return cls, value.real.hex(), value.imag.hex()
    if cls in (tuple, list):
        return cls, *map(token, value)
    if cls is dict:
        return cls, token(list(value.items()))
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
    def _values(self) -> tuple[object, ...]:
        """Each value that is neither a leaf nor a container nor None, with its slot."""
        kept = {node[0] for node in self._nodes} if self._rebuilt is not self._nodes else ()
        pairs = enumerate(self._template)
        return tuple([(slot, token(x)) for slot, x in pairs if x is not None and slot not in kept])

    @cached_property
    def _key(self) -> object:
        columns: list[Any] = [*zip(*self._nodes, strict=True)] or [()] * 5
        kinds, auxes = columns[1:3]
        # Another kind's `aux` may be anything, such as a 1 that is not True.
        if loose := {kind for kind in set(kinds) if not isinstance(kind, EXACT)}:
            columns[2] = [token(a) if k in loose else a for k, a in zip(kinds, auxes, strict=True)]
        columns[1] = [*map(attrgetter("cls"), kinds)]
        return self._values, self._leaf_slots, columns

    def __hash__(self) -> int:
        return hash((len(self._template), len(self._leaf_slots), self._values))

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

    def write_fill(self, source: Source, leaves: Sequence[str]) -> str:
        """`fill` as generated code, for leaves that are expressions. It returns the root's."""
        if self._cyclic:
            return f"{source.constant(self.fill)}({listed(leaves)})"
        names = dict(zip(self._leaf_slots, leaves, strict=True))

        def name_of(slot: int) -> str:
            return names.get(slot) or source.constant(self._template[slot])

        for slot, kind, aux, keys, refs in self._rebuilt:
            children = [*map(name_of, refs)]
            if kind.cls is dict and aux is PLAIN:
                pairs = zip(map(source.constant, keys), children, strict=True)
                built = f"{{{', '.join(f'{key}: {child}' for key, child in pairs)}}}"
            elif kind.cls in (list, tuple):
                built = listed(children) if kind.cls is list else f"({listed(children)[1:-1]},)"
            else:
                parts = f"{source.constant(aux)}, {source.constant(keys)}, {listed(children)}"
                built = f"{source.constant(kind.build)}({parts})"
            names[slot] = f"node{slot}"
            source.add(f"node{slot} = {built}")
        return name_of(0)
