"""The one walk over a tree."""

from collections.abc import Callable, Hashable, Iterable
from typing import Any

from portarr.dispatch.backend import Backend
from portarr.errors import TreeError
from portarr.tree.classify import action_of, actions
from portarr.tree.flat import Flat
from portarr.tree.kinds import ATOMS, OPAQUE, DictKind, Sealed, WeakKind
from portarr.tree.structure import PLAIN, Node

MAX_DEPTH = 400
_DICT = DictKind(dict)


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
    labels: dict[tuple[Any, ...], tuple[Any, ...]] = {}  # dict keys known to be plain
    simple, shared = True, False
    # The last array's type, dtype and backend. Most arrays are like the one before.
    array_type: Any = None
    array_dtype: Any = None
    view_key: Any = None
    backend: Any = None
    quick = ties and is_leaf is None

    def same_view(x: Any, key: Hashable, slot: int) -> int:
        """The slot of an earlier array that `x` is the very same view as, else `slot`."""
        first = objects[first_view[key]]
        views.setdefault((key, backend.view_identity(first)), first_view[key])
        return views.setdefault((key, backend.view_identity(x)), slot)

    # The loop below runs once for each value, and is written for speed.
    def visit(children: Iterable[Any], depth: int) -> list[int]:
        nonlocal simple, shared, array_type, array_dtype, view_key, backend
        refs = []
        for x in children:
            slot = len(objects)
            if (known := seen.setdefault(id(x), slot)) != slot:
                refs.append(known)
                shared = True
                continue
            cls = type(x)
            if cls is not array_type or (array_dtype is not None and x.dtype is not array_dtype):
                if cls is dict and quick and (keys := labels.get(tuple(x))) and depth <= MAX_DEPTH:
                    refs.append(slot)
                    objects.append(x)
                    nodes.append((slot, _DICT, PLAIN, keys, visit(x.values(), depth + 1)))
                    continue
                action: Any = actions[cls] if cls in actions else action_of(x)
                picked = is_leaf is not None and is_leaf(x)
                is_array = isinstance(action, Backend) and (
                    not action.is_array or action.is_array(x)
                )
                if is_array and ties:
                    backend, view_key = action, action.view_key
                    if quick:
                        array_type, array_dtype = cls, x.dtype if action.is_array else None
                else:
                    refs.append(slot)
                    objects.append(x)
                    remember = ties and not _interned(x)
                    if picked or is_array:
                        leaf_slots.append(slot)
                    elif isinstance(action, Sealed | Backend):
                        remember = False
                        if action is not OPAQUE and type(action) is Sealed:
                            sealed.append(slot)
                    elif depth > MAX_DEPTH:
                        raise _too_deep(x)
                    elif cls is list:
                        nodes.append((slot, action, None, range(len(x)), visit(x, depth + 1)))
                    else:
                        aux, keys, values = action.split(x)
                        if cls is not dict:
                            simple = False
                        elif aux == PLAIN:
                            aux = PLAIN
                            if {str}.issuperset(map(type, keys)):  # 1 would stand for True
                                labels[keys] = keys
                        nodes.append((slot, action, aux, keys, visit(values, depth + 1)))
                    if not remember:
                        del seen[id(x)]
                    continue
            if view_key and (key := view_key(x)) and first_view.setdefault(key, slot) != slot:
                seen[id(x)] = known = same_view(x, key, slot)
                if known != slot:
                    refs.append(known)
                    merged.append(x)
                    shared = True
                    continue
            refs.append(slot)
            objects.append(x)
            leaf_slots.append(slot)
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
