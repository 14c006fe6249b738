"""Finding, in a file's tree, what stands at a path of `like`."""

import functools
import itertools
from collections.abc import Container, Iterator
from typing import Any, TypeAlias

from portarr.checkpoint.table import Stored
from portarr.dispatch.nodes import Blank
from portarr.dispatch.registry import backend_of
from portarr.tree.collector import uncollected
from portarr.tree.flat import Flat
from portarr.tree.path import Path, quoted

Readings: TypeAlias = tuple[tuple[int, str], ...]
"""Each place to which a path may have led, the most literal first: a slot of the file, and the
start of one of its dotted keys."""

_ROOT: Readings = ((0, ""),)


class Lookup:
    """A file's tree, by key and by path. Either tree may spell several levels as one dotted key."""

    def __init__(self, file: Flat) -> None:
        self.file = file
        self._children: dict[int, dict[Any, int]] = {}
        self._starts: dict[int, set[str]] = {}

    def child(self, slot: int, key: Any) -> int | None:
        """The slot of a child, by its key or else by its key's text."""
        if (children := self._children.get(slot)) is None:
            if slot not in self.file.node_at:
                return None
            _, _, _, keys, refs = self.file.node_at[slot]
            children = self._children[slot] = dict(zip(map(str, keys), refs, strict=True))
            children.update(zip(keys, refs, strict=True))
        return children[key] if key in children else children.get(str(key))

    def _begins_key(self, slot: int, start: str) -> bool:
        if slot not in self._starts:
            texts = map(str, self.file.node_at[slot][3]) if slot in self.file.node_at else ()
            levels = ([f"{p}." for p in text.split(".")[:-1]] for text in texts if "." in text)
            self._starts[slot] = {s for parts in levels for s in itertools.accumulate(parts)}
        return start in self._starts[slot]

    def _step(self, readings: Readings, key: Any) -> Readings:
        found: dict[tuple[int, str], None] = {}
        text = str(key)
        for slot, start in readings:
            if (child := self.child(slot, start + text if start else key)) is not None:
                found[child, ""] = None
            if self._begins_key(slot, f"{start}{text}."):
                found[slot, f"{start}{text}."] = None
        if "." in text:
            found |= dict.fromkeys(functools.reduce(self._step, text.split("."), readings))
        return tuple(found)

    def find(self, path: Path) -> int | None:
        """The slot at `path`."""
        return _slot(functools.reduce(self._step, path.keys, _ROOT))

    def pairs(self, like: Flat, wanted: Container[int]) -> Iterator[tuple[int, int | None]]:
        """Each of `like`'s wanted slots, with what the file has at each of its paths.

        Paths that lead to the same places in both trees are followed only once.
        """
        stack, seen = [(0, _ROOT)], set()
        while stack:
            if (pair := stack.pop()) in seen or pair[0] not in wanted:
                continue
            seen.add(pair)
            slot, readings = pair
            yield slot, _slot(readings)
            if slot in like.node_at:
                _, _, _, keys, refs = like.node_at[slot]
                for i in reversed(range(len(refs))):
                    if refs[i] in wanted:
                        stack.append((refs[i], self._step(readings, keys[i])))


def _slot(readings: Readings) -> int | None:
    return next((slot for slot, start in readings if not start), None)


@uncollected
def match_arrays(like: Flat, lookup: Lookup) -> tuple[list[list[Stored]], list[str], list[str]]:
    """Match the file's arrays to the leaves of `like`.

    Returns the distinct arrays at each leaf's paths, each misfit, and the paths of unused arrays.
    """
    file, problems = lookup.file, []
    slots: dict[int, dict[int, None]] = {slot: {} for slot in like.leaf_slots}
    for slot, ref in lookup.pairs(like, like.holders):
        if slot in slots and ref is not None and type(file.objects[ref]) is Stored:
            slots[slot][ref] = None
    arrays = [[file.objects[ref] for ref in refs] for refs in slots.values()]
    derived = like.marked("derived") - like.marked("parameter")
    for i, (slot, x, found) in enumerate(zip(slots, like.leaves, arrays, strict=True)):
        if not found and i not in derived:
            problems.append(f"{quoted(like.path(slot))} is an array in like but not in the file")
        for stored in found:
            encoded = stored.encoding and type(x) is not Blank and backend_of(x).encode(x)
            if stored.shape != (shape := tuple((encoded[1] if encoded else x).shape)):
                where = quoted(like.path(slot))
                problems.append(f"{where} has shape {stored.shape} in the file and {shape} in like")
    used = {ref for refs in slots.values() for ref in refs}
    return arrays, problems, [quoted(file.path(s)) for s in file.leaf_slots if s not in used]
