"""Matching a file's tree to `like`, before any array is read."""

import copy
import enum
from collections import deque
from collections.abc import MutableMapping, MutableSequence, MutableSet
from typing import Any

from portarr.checkpoint.table import Absent, Fields, Stored
from portarr.checkpoint.values import Member
from portarr.dispatch.registry import backend_of
from portarr.tree.flat import Flat
from portarr.tree.kinds import ATOMS
from portarr.tree.path import Path, quoted

_GROWABLE = MutableMapping | MutableSequence | MutableSet


class Match:
    """What the file has for each part of `like`, and each way in which the two differ."""

    def __init__(self, like: Flat, file: Flat) -> None:
        self.like, self.file = like, file
        self.problems: list[str] = []
        self.arrays: list[list[Stored]] = [[] for _ in like.leaf_slots]
        """For each leaf of `like`, the distinct arrays that the file has at its paths."""
        self.values: dict[int, Any] = {}
        """New values, by slot of `like`."""
        self.extras: dict[int, dict[Any, Any]] = {}
        """Plain items and attributes that only the file has, by slot of `like`."""
        self._children: dict[int, dict[Any, int]] = {}
        self._needs_like = file.above(
            slot
            for slot, x in enumerate(file.objects)
            if type(x) in (Stored, Absent, Fields, Member)
        )
        self._match_arrays()
        self._match_values()
        used = {id(stored) for found in self.arrays for stored in found}
        self.unused = [
            quoted(file.path(s)) for s in file.leaf_slots if id(file.objects[s]) not in used
        ]

    def _child(self, slot: int, key: Any) -> int | None:
        """A child in the file, by its key or else by its key's text."""
        if slot not in self._children:
            _, _, _, keys, refs = self.file.node_at.get(slot, (0, 0, 0, (), ()))
            pairs = list(zip(keys, refs, strict=True))
            self._children[slot] = {str(k): ref for k, ref in pairs} | dict(pairs)
        children = self._children[slot]
        return children.get(key, children.get(str(key)))

    def _find(self, path: Path) -> Stored | None:
        """The array at `path`, where either tree may spell several levels as one dotted key."""
        slot: int | None = 0
        for key in path.keys:
            slot = None if slot is None else self._child(slot, key)
        if slot is not None and type(self.file.objects[slot]) is Stored:
            return self.file.objects[slot]
        parts = path.split(".")
        reached: list[set[int | None]] = [{0}]
        for stop in range(1, len(parts) + 1):
            reached.append(
                {
                    self._child(start_slot, ".".join(parts[start:stop]))
                    for start in range(stop)
                    for start_slot in reached[start]
                    if start_slot is not None
                }
            )
        found = (self.file.objects[end] for end in reached[-1] if end is not None)
        return next((x for x in found if type(x) is Stored), None)

    def _match_arrays(self) -> None:
        for path, i in self.like.occurrences():
            stored = self._find(path)
            if stored is not None and stored not in self.arrays[i]:
                self.arrays[i].append(stored)
        derived = self.like.marked("derived") - self.like.marked("parameter")
        for i, (x, found) in enumerate(zip(self.like.leaves, self.arrays, strict=True)):
            if not found and i not in derived:
                self.problems.append(f"{quoted(self.like.paths[i])} is not in the file")
            for stored in found:
                encoded = backend_of(x).encode(x) if stored.encoding else None
                shape = tuple((encoded[1] if encoded else x).shape)
                if stored.shape != shape:
                    self.problems.append(
                        f"{quoted(self.like.paths[i])} has shape {stored.shape} in the file and "
                        f"{shape} in like"
                    )

    def _match_values(self) -> None:
        done, stack = set(self.like.leaf_slots), [(0, 0)]
        while stack:
            slot, ref = stack.pop()
            ours, theirs = self.like.objects[slot], self.file.objects[ref]
            if type(theirs) is Absent and type(ours) in (int, float):  # a schedule, say
                self._differ(self.like.path(slot), "a number where code was saved")
            if slot in done or type(theirs) in (Stored, Absent):
                continue
            done.add(slot)
            if slot in self.like.node_at and ref in self.file.node_at:
                _, _, _, keys, slots = self.like.node_at[slot]
                refs = [self._child(ref, key) for key in keys]
                matched = set(refs)
                their_keys, their_refs = self.file.node_at[ref][3:]
                extra = {
                    k: r for k, r in zip(their_keys, their_refs, strict=True) if r not in matched
                }
                resized = (extra or None in matched) and slot not in self.like.holders
                if not (resized and ref not in self._needs_like and self._refill(slot, theirs)):
                    stack.extend((s, r) for s, r in zip(slots, refs, strict=True) if r is not None)
                    self._add(slot, extra)
            elif type(theirs) is Member:
                self._member(slot, theirs.value)
            elif ref in self._needs_like or slot in self.like.holders:
                if ref not in self.file.holders and slot not in self.like.holders:
                    self._differ(self.like.path(slot), f"a {type(ours).__name__}")
            elif not _same(ours, theirs):
                self.values[slot] = theirs

    def _refill(self, slot: int, theirs: Any) -> bool:
        """Give a container of plain values, such as a history of losses, the file's contents."""
        ours = self.like.objects[slot]
        if type(ours) in (tuple, frozenset):
            self.values[slot] = theirs
        elif isinstance(ours, _GROWABLE) and isinstance(ours, MutableMapping) == isinstance(
            theirs, dict
        ):
            new: Any = copy.copy(ours)
            new.clear()
            (new.extend if isinstance(new, MutableSequence | deque) else new.update)(theirs)
            self.values[slot] = new
        return slot in self.values

    def _add(self, slot: int, extra: dict[Any, int]) -> None:
        ours = self.like.objects[slot]
        for key, ref in extra.items():
            theirs = self.file.objects[ref]
            if ref in self.file.holders or type(theirs) is Absent:
                continue  # arrays are accounted for by path, and code is never loaded
            has_room = isinstance(ours, MutableMapping) or (
                isinstance(key, str) and hasattr(ours, "__dict__") and not hasattr(type(ours), key)
            )
            if has_room and ref not in self._needs_like:
                self.extras.setdefault(slot, {})[key] = theirs
            else:
                self._differ(Path((*self.like.path(slot).keys, key)), "nothing")

    def _member(self, slot: int, value: Any) -> None:
        ours = self.like.objects[slot]
        try:
            self.values[slot] = type(ours)(value) if isinstance(ours, enum.Enum) else value
        except ValueError:
            self._differ(self.like.path(slot), f"a {type(ours).__name__}, with no {value!r}")

    def _differ(self, path: Path, ours: str) -> None:
        self.problems.append(
            f"the file's value at {quoted(path)} does not fit like, which has {ours}"
        )


def _same(ours: Any, theirs: Any) -> bool:
    """Whether `like` has the stored value already, perhaps as a subclass that the file forgot."""
    cls = type(theirs)
    if cls in (float, complex, int):  # by text, so that NaN is NaN, and True is not 1
        return type(ours) is cls and repr(ours) == repr(theirs)
    return (cls in ATOMS or cls is tuple) and isinstance(ours, cls) and ours == theirs
