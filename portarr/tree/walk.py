"""The one walk over a tree."""

from collections.abc import Callable, Hashable, Iterable
from typing import Any

from portarr.dispatch.backend import Backend
from portarr.errors import TreeError
from portarr.tree.classify import action_of, actions
from portarr.tree.flat import Flat
from portarr.tree.kinds import ATOMS, OPAQUE, Sealed, WeakKind
from portarr.tree.structure import PLAIN, Node

MAX_DEPTH = 400


def walk(tree: Any, is_leaf: Callable[[Any], bool] | None = None, ties: bool = True) -> Flat:
    """Give each value in `tree` a slot, depth first. An object met again keeps its first slot."""
    objects: list[Any] = []
    leaf_slots: list[int] = []
    nodes: list[Node] = []
    sealed: list[int] = []
    seen: dict[int, int] = {}
    first_view: dict[Hashable, int] = {}
    views: dict[Hashable, int] = {}
    merged: list[Any] = []  # kept alive, as all in `objects` are, so that no id is used twice
    plain_keys: set[tuple[Any, ...]] = set()
    simple, shared = True, False

    def same_view(backend: Backend, x: Any, key: Hashable, slot: int) -> int:
        """The slot of an earlier array that `x` is the very same view as, else `slot`."""
        first = objects[first_view[key]]
        views.setdefault((key, backend.view_identity(first)), first_view[key])
        return views.setdefault((key, backend.view_identity(x)), slot)

    # The loop below runs once for each value, and is written for speed.
    def visit(children: Iterable[Any], depth: int) -> list[int]:
        nonlocal simple, shared
        refs = []
        for x in children:
            identity = id(x)
            if identity in seen:
                refs.append(seen[identity])
                shared = True
                continue
            slot, cls = len(objects), type(x)
            action: Any = actions[cls] if cls in actions else action_of(x)
            if is_leaf is not None and is_leaf(x):
                leaf_slots.append(slot)
                if ties and not _interned(x):
                    seen[identity] = slot
            elif cls is dict or cls is list:
                if depth > MAX_DEPTH:
                    raise _too_deep(x)
                refs.append(slot)
                objects.append(x)
                seen[identity] = slot
                if cls is list:
                    nodes.append((slot, action, None, range(len(x)), visit(x, depth + 1)))
                elif (keys := tuple(x)) in plain_keys or ATOMS.issuperset(map(type, keys)):
                    plain_keys.add(keys)
                    nodes.append((slot, action, PLAIN, keys, visit(x.values(), depth + 1)))
                else:
                    aux, keys, values = action.split(x)
                    nodes.append((slot, action, aux, keys, visit(values, depth + 1)))
                if not ties:
                    del seen[identity]
                continue
            elif action is OPAQUE:
                pass
            elif isinstance(action, Backend):
                if action.is_array is None or action.is_array(x):
                    if ties:
                        key = action.view_key and action.view_key(x)
                        if key and first_view.setdefault(key, slot) != slot:
                            earlier = same_view(action, x, key, slot)
                            if earlier != slot:
                                refs.append(seen.setdefault(identity, earlier))
                                merged.append(x)
                                shared = True
                                continue
                        seen[identity] = slot
                    leaf_slots.append(slot)
            elif type(action) is Sealed:
                sealed.append(slot)
            else:
                if depth > MAX_DEPTH:
                    raise _too_deep(x)
                simple = False
                refs.append(slot)
                objects.append(x)
                seen[identity] = slot
                aux, keys, values = action.split(x)
                nodes.append((slot, action, aux, keys, visit(values, depth + 1)))
                if not ties or (cls is tuple and _interned(x)):
                    del seen[identity]
                continue
            refs.append(slot)
            objects.append(x)
        return refs

    try:
        visit((tree,), 1)
    finally:
        # It refers to itself, and would keep the arrays alive until the next collection.
        visit = None  # type: ignore[assignment]

    if not simple:
        for i, (slot, kind, *_) in enumerate(nodes):
            if type(kind) is WeakKind and id(objects[slot]()) in seen:
                nodes[i] = slot, kind, None, ("target",), [seen[id(objects[slot]())]]
                shared = True
    return Flat(objects, leaf_slots, nodes, sealed, seen, merged, simple, shared)


def _interned(x: Any) -> bool:
    """Whether `x` may be the same object as an equal value by the interpreter's choice alone."""
    return type(x) in ATOMS or (type(x) is tuple and ATOMS.issuperset(map(type, x)))


def _too_deep(x: Any) -> TreeError:
    return TreeError(
        f"the tree is nested more than {MAX_DEPTH} deep, at a {type(x).__name__}; make it "
        "shallower, or use register_leaf on a class that need not be entered"
    )
