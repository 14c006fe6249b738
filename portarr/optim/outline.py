"""Recognising the trees of the last step, which is much quicker than walking them again."""

from typing import Any

from portarr.tree.flat import Flat
from portarr.tree.kinds import PLAIN


def _links(flat: Flat) -> list[Any]:
    return [node[3:] for node in flat.nodes]


class Outline:
    """A walked tree's keys and types. It keeps no array alive."""

    def __init__(self, flat: Flat) -> None:
        self.leaf_slots, self.links = flat.leaf_slots, _links(flat)
        self.bare = flat.bare
        self.types = [*map(type, flat.objects)]
        labelled = all(aux is None or aux is PLAIN for _, _, aux, _, _ in flat.nodes)
        builtin = {kind.cls for kind in flat.kinds} <= {dict, list}
        plain = builtin and labelled and not flat.shared and not flat.sealed
        self.nodes = flat.nodes if plain else None

    def fits(self, flat: Flat) -> bool:
        """Whether `flat` has its leaves, and all else, at the same paths and in the same slots."""
        if flat.nodes is self.nodes:
            return True
        return flat.leaf_slots == self.leaf_slots and _links(flat) == self.links

    def refill(self, tree: Any) -> Flat | None:
        """What `walk` would give but for ties, if `tree` is dicts and lists as this one was."""
        if self.nodes is None:
            return None
        objects = [tree] * len(self.types)
        for slot, kind, _, keys, refs in reversed(self.nodes):
            node = objects[slot]
            if type(node) is not kind.cls or len(node) != len(refs):
                return None
            if kind.cls is dict:
                if tuple(node) != keys:
                    return None
                node = node.values()
            if refs and refs[-1] - refs[0] == len(refs) - 1:
                objects[refs[0] : refs[-1] + 1] = node
            else:
                for ref, child in zip(refs, node, strict=True):
                    objects[ref] = child
        if [*map(type, objects)] != self.types:
            return None
        return Flat(objects, self.leaf_slots, self.nodes, self.bare)
