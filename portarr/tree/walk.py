"""The one walk over a tree."""

import itertools
from collections.abc import Callable
from operator import attrgetter
from typing import Any, TypeAlias

from portarr.dispatch.backend import Backend
from portarr.errors import TreeError
from portarr.tree.classify import action_of, actions, array_types, by_class, containers, reclassify
from portarr.tree.collector import uncollected
from portarr.tree.flat import Flat, outline
from portarr.tree.kinds import OPAQUE
from portarr.tree.ties import interned, link_weak_references, redirect, same_objects, same_views

MAX_DEPTH = 400
IsLeaf: TypeAlias = Callable[[Any], bool] | None


@uncollected
def walk(tree: Any, is_leaf: IsLeaf = None, ties: bool = True, brief: bool = False) -> Flat:
    """Give each value in `tree` a slot, depth first. An object met again keeps its first slot.

    With `brief`, a node is taken apart by its kind's `NodeKind.brief`, where it has one.
    """
    flat = _visit(tree, is_leaf, ties, brief, unfold=False)
    if reclassify():
        flat = _visit(tree, is_leaf, ties, brief, unfold=False)
    if ties:
        link_weak_references(flat)
    elif flat.shared:
        flat.check_paths(flat.node_at)
        flat = _visit(tree, is_leaf, ties, brief, unfold=True)
    return flat


def _visit(tree: Any, is_leaf: IsLeaf, ties: bool, brief: bool, unfold: bool) -> Flat:
    """Walk once. With `unfold`, a repeated container is entered again, unless it is on a cycle."""
    flat = Flat([tree], [], [])
    objects, leaf_slots, nodes = flat.objects, flat.leaf_slots, flat.nodes
    seen: dict[int, int] = {}
    repeats: dict[int, int] = {}  # for a slot whose object an earlier one has, that one

    # This runs once for each value. Whatever can be asked of all leaves at once is asked later.
    def visit(slots: range, depth: int) -> None:
        for slot in slots:
            x = objects[slot]
            cls = type(x)
            if cls in array_types or (is_leaf is not None and is_leaf(x)):
                leaf_slots.append(slot)
                continue
            if cls not in containers:
                if (action := actions.get(cls) or action_of(x)) is OPAQUE:
                    continue
                if cls not in containers:  # now that it is classified
                    (leaf_slots if isinstance(action, Backend) else flat.sealed).append(slot)
                    continue
            if (first := seen.setdefault(id(x), slot)) != slot and not interned(x):
                repeats[slot] = first
            elif depth > MAX_DEPTH:
                raise TreeError(
                    f"the tree is nested more than {MAX_DEPTH} deep, at a {cls.__name__}; make it "
                    "shallower, or use register_leaf on a class that need not be entered"
                )
            else:
                kind = containers[cls]
                if brief and kind.brief:
                    kind = kind.brief
                aux, keys, children = kind.split(x)
                start, found = len(objects), len(leaf_slots)
                objects.extend(children)
                refs = range(start, len(objects))
                visit(refs, depth + 1)
                nodes.append((slot, kind, aux, keys, refs))
                if len(leaf_slots) == found:
                    flat.bare.append(len(nodes) - 1)
                if unfold:
                    del seen[id(x)]

    try:
        visit(range(1), 1)
    finally:
        # It refers to itself, and would keep the arrays alive until the next collection.
        visit = None  # type: ignore[assignment]
    leaves = flat.leaves
    if ties:
        repeats |= same_objects(leaf_slots, leaves)
    for backend, slots, arrays in by_class(leaf_slots, leaves):
        if backend.is_array and (plain := _not_numbers(backend.is_array, slots, arrays)):
            plain = {slot for slot in plain if not (is_leaf and is_leaf(objects[slot]))}
            flat.leaf_slots = [slot for slot in flat.leaf_slots if slot not in plain]
            flat.bare = [*range(len(nodes))]
            repeats = {slot: first for slot, first in repeats.items() if slot not in plain}
        if ties:
            repeats |= same_views(backend, slots, arrays)
    redirect(flat, repeats)
    return flat


def _not_numbers(is_array: Callable[[Any], bool], slots: list[int], arrays: list[Any]) -> set[int]:
    """The slots of arrays of strings, dates or objects. One of each run of a dtype is asked."""
    if all(is_array(next(run)) for _, run in itertools.groupby(arrays, attrgetter("dtype"))):
        return set()
    return {slot for slot, x in zip(slots, arrays, strict=True) if not is_array(x)}


def contents_of(tree: Any) -> object:
    """A key that stays equal for as long as nothing in the tree is replaced."""
    flat = walk(tree, brief=True)
    return outline(flat), [*map(id, flat.leaves)]
