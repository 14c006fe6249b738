"""Making room in `like` for arrays that it only describes, or has not made yet."""

from typing import Any

from portarr.checkpoint.lookup import Lookup
from portarr.checkpoint.table import Absent, Fields, plain
from portarr.dispatch.nodes import Blank
from portarr.tree.classify import register_leaf
from portarr.tree.flat import Flat
from portarr.tree.structure import rebuild
from portarr.tree.walk import walk

register_leaf(Blank)


def with_blanks(tree: Any, lookup: Lookup) -> Flat:
    """The walked tree, with a `Blank` leaf for each such array. The tree is not changed."""
    like, file = walk(tree), lookup.file
    kinds = like.defining("expecting")
    slots = kinds.keys() | {n[0] for n in like.nodes if n[1].cls is dict and not n[4]}
    saved: list[Any] = []
    changed: dict[int, Any] = {}
    for slot, ref in lookup.pairs(like, like.above(slots) if slots else ()):
        if slot not in slots or slot in changed:
            continue
        if slot in kinds or _is_dict_of_arrays(file, ref):
            saved = saved or plain(file, [Blank(x.shape) for x in file.leaves])
            ours, theirs = like.objects[slot], None if ref is None else saved[ref]
            new = kinds[slot].expecting(ours, theirs) if slot in kinds else theirs
            if new is not ours:
                changed[slot] = new
    if not changed:
        return like
    values = [changed.get(slot, x) for slot, x in enumerate(like.objects)]
    above = like.above(changed) - changed.keys()
    nodes = [node for node in like.nodes if node[0] in above]
    return walk(rebuild(values, nodes, like.cyclic(nodes)), lambda x: type(x) is Blank)


def _is_dict_of_arrays(file: Flat, ref: int | None) -> bool:
    """Whether an empty dict can take what the file has there: it needs no class and no code."""
    if ref is None or ref not in file.holders or type(file.objects[ref]) is not dict:
        return False
    return not any(type(file.objects[slot]) in (Fields, Absent) for slot in file.below([ref]))
