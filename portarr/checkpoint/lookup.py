"""Finding, in a file's tree, what stands at a path of `like`."""

from typing import Any

from portarr.checkpoint.table import Stored
from portarr.dispatch.registry import backend_of
from portarr.tree.flat import Flat
from portarr.tree.path import Path, quoted


class Lookup:
    """A file's tree, by key and by path."""

    def __init__(self, file: Flat) -> None:
        self.file = file
        self._children: dict[int, dict[Any, int]] = {}

    def child(self, slot: int | None, key: Any) -> int | None:
        """The slot of a child, by its key or else by its key's text."""
        if slot is None or slot not in self.file.node_at:
            return None
        if slot not in self._children:
            pairs = list(zip(*self.file.node_at[slot][3:], strict=True))
            self._children[slot] = {str(k): ref for k, ref in pairs} | dict(pairs)
        children = self._children[slot]
        return children.get(key, children.get(str(key)))

    def find(self, path: Path) -> int | None:
        """The slot at `path`, where either tree may spell several levels as one dotted key."""
        slot: int | None = 0
        for key in path.keys:
            slot = self.child(slot, key)
        if slot is not None:
            return slot
        parts = path.split(".")
        reached: list[set[int | None]] = [{0}]
        for stop in range(1, len(parts) + 1):
            steps = ((s, ".".join(parts[i:stop])) for i in range(stop) for s in reached[i])
            reached.append({self.child(*step) for step in steps})
        return next((end for end in reached[-1] if end is not None), None)


def match_arrays(like: Flat, lookup: Lookup) -> tuple[list[list[Stored]], list[str], list[str]]:
    """The distinct arrays at each leaf's paths; how they fail to fit; the paths of those unused."""
    file, problems = lookup.file, []
    slots: list[dict[int, None]] = [{} for _ in like.leaf_slots]
    for path, i in like.occurrences():
        if (slot := lookup.find(path)) is not None and type(file.objects[slot]) is Stored:
            slots[i][slot] = None
    arrays = [[file.objects[slot] for slot in own] for own in slots]
    derived = like.marked("derived") - like.marked("parameter")
    for i, (x, found) in enumerate(zip(like.leaves, arrays, strict=True)):
        where = quoted(like.paths[i])
        if not found and i not in derived:
            problems.append(f"{where} is an array in like but not in the file")
        for stored in found:
            encoded = backend_of(x).encode(x) if stored.encoding else None
            if stored.shape != (shape := tuple((encoded[1] if encoded else x).shape)):
                problems.append(f"{where} has shape {stored.shape} in the file and {shape} in like")
    used = {slot for own in slots for slot in own}
    return arrays, problems, [quoted(file.path(s)) for s in file.leaf_slots if s not in used]
