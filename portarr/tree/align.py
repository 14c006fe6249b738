"""Matching a second tree to the leaves of a first."""

from collections.abc import Callable
from typing import Any

from portarr.dispatch.nodes import NodeKind
from portarr.dispatch.registry import find_backend
from portarr.errors import TieError, TreeError
from portarr.tree.classify import action_of
from portarr.tree.flat import Flat
from portarr.tree.kinds import ATOMS, Sealed
from portarr.tree.path import Path, quoted
from portarr.tree.walk import walk

_BARE = (dict, list, tuple)


def align(flat: Flat, other: Any, name: str, is_leaf: Callable[[Any], bool] | None) -> list[Any]:
    """The value that `other` has at each leaf of `flat`.

    Children are matched by key, whatever the containers' types and order, so a plain dict can
    stand for an object. None stands for a whole subtree.
    """
    found: dict[int, tuple[Any, tuple[Any, ...]]] = {}
    done: dict[tuple[int, int], Any] = {}
    stack: list[tuple[int, Any, tuple[Any, ...]]] = [(0, other, ())]

    def mismatch(keys: tuple[Any, ...], ours: str, theirs: str) -> TreeError:
        return TreeError(
            f"the trees differ at {quoted(Path(keys))}: the first has {ours} and {name} has "
            f"{theirs}; give both the same structure"
        )

    while stack:
        slot, value, keys = stack.pop()
        if value is None:
            continue
        ours = flat.objects[slot]
        if slot not in flat.holders:
            if _holds_arrays(value):
                raise mismatch(keys, _describe(ours), _describe(value))
        elif slot not in flat.node_at:
            if find_backend(ours) and _is_subtree(value) and not (is_leaf and is_leaf(value)):
                raise mismatch(keys, _describe(ours), _describe(value))
            first, first_keys = found.setdefault(slot, (value, keys))
            if not _same(first, value):
                raise TieError(
                    f"{quoted(Path(first_keys))} and {quoted(Path(keys))} are one array in the "
                    f"first tree but differ in {name}, so one value would be dropped; tie them "
                    "there too, put None at the later path, or pass ties=False"
                )
        elif (slot, id(value)) not in done:
            done[slot, id(value)] = value
            kind = action_of(value)
            if not isinstance(kind, NodeKind) or isinstance(kind, Sealed):
                raise mismatch(keys, _describe(ours), _describe(value))
            _, _, _, our_keys, refs = flat.node_at[slot]
            _, their_keys, children = kind.split(value)
            theirs = dict(zip(their_keys, children, strict=True))
            if our_keys != their_keys:  # a module numbers its layers with strings
                spelt = {str(key): key for key in our_keys if key not in theirs}
                theirs = {spelt.get(str(key), key): child for key, child in theirs.items()}
            exact = type(ours) in _BARE and type(value) in _BARE
            for key, ref in zip(reversed(our_keys), reversed(refs), strict=True):
                if key in theirs:
                    stack.append((ref, theirs.pop(key), (*keys, key)))
                elif exact or ref in flat.holders:
                    nothing = f"nothing there, in {_describe(value)}"
                    raise mismatch((*keys, key), _describe(flat.objects[ref]), nothing)
            for key, child in theirs.items():
                if exact or _holds_arrays(child):
                    nothing = f"nothing there, in {_describe(ours)},"
                    raise mismatch((*keys, key), nothing, _describe(child))
    return [found[slot][0] if slot in found else None for slot in flat.leaf_slots]


def _holds_arrays(value: Any) -> bool:
    return type(value) not in ATOMS and bool(walk(value).leaf_slots)


def _is_subtree(value: Any) -> bool:
    return not find_backend(value) and (isinstance(value, _BARE) or _holds_arrays(value))


def _same(a: Any, b: Any) -> bool:
    if a is b or type(a) is not type(b):
        return a is b
    return a == b if type(a) in ATOMS else bool(find_backend(a)) and walk([a, b]).shared


def _describe(value: Any) -> str:
    if find_backend(value):
        return f"an array of shape {tuple(value.shape)}"
    if isinstance(value, dict):
        shown = ", ".join(map(repr, list(value)[:6])) + ", ..." * (len(value) > 6)
        return f"a {type(value).__name__} with keys [{shown}]"
    if isinstance(value, list | tuple):
        return f"a {type(value).__name__} of {len(value)}"
    return repr(value)[:40] if type(value) in ATOMS else f"a {type(value).__name__}"
