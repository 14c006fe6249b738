"""Matching a file's plain values to `like`."""

import copy
import enum
from collections.abc import Mapping, MutableMapping, MutableSequence, MutableSet
from typing import Any

from portarr.checkpoint import values
from portarr.checkpoint.lookup import Lookup
from portarr.checkpoint.table import CLASS, Absent, Attribute, Fields, Stored, Text, portarr_class
from portarr.tree.collector import uncollected
from portarr.tree.flat import Flat
from portarr.tree.kinds import ATOMS
from portarr.tree.path import Path, quoted
from portarr.tree.walk import walk

_GROWABLE = MutableMapping, MutableSequence, MutableSet


class Match:
    """The values that the file has for `like`, and each way in which they do not fit."""

    @uncollected
    def __init__(self, like: Flat, lookup: Lookup) -> None:
        self.like, self.file, self._lookup = like, lookup.file, lookup
        self.problems: list[str] = []
        self.values: dict[int, Any] = {}
        """New values, by slot of `like`."""
        self.extras: dict[int, dict[Any, Any]] = {}
        """Plain items and attributes that only the file has, by slot of `like`."""
        self.kept: list[int] = []
        """The slots of `like` that keep their values, since the file could not hold its own."""
        self._needs_like = self.file.above(
            slot
            for slot, x in enumerate(self.file.objects)
            if type(x) in (Stored, Absent, Fields, values.Member)
            or (type(x) is dict and any(type(key) in (Attribute, Text) for key in x))
        )
        self._has_code = like.above(
            slot
            for slot, x in enumerate(like.objects)
            if type(x) not in ATOMS and (callable(x) if slot in like.node_at else _is_code(x))
        )

        done: dict[tuple[int, int], None] = {}
        first: dict[int, int] = {}
        self._stack = [(0, 0)]
        while self._stack:
            slot, ref = pair = self._stack.pop()
            if pair not in done:
                done[pair] = None
                if first.setdefault(slot, ref) == ref or slot in like.holders:
                    self._match(slot, ref)
                else:
                    self._agree(first[slot], ref)
        used = {ref for _, ref in done}
        for slot, ref in done:
            entered = slot in like.node_at and (first[slot] == ref or slot in like.holders)
            if entered and ref in self.file.node_at and slot not in self.values:
                self._add(slot, ref, used)

    def _match(self, slot: int, ref: int) -> None:
        ours, theirs = self.like.objects[slot], self.file.objects[ref]
        if slot in self.like.node_at and ref in self.file.node_at:
            self._descend(slot, ref)
        elif slot in self.like.holders or ref in self.file.holders:
            pass  # arrays are matched by path
        elif type(theirs) is Absent:
            if type(ours) in (int, float):  # in place of a schedule, say
                self._differ(self.like.path(slot), "a number where code was saved")
            elif not values.is_program(ours):
                self.kept.append(slot)
        elif type(theirs) is values.Member:
            try:
                is_enum = isinstance(ours, enum.Enum)
                self.values[slot] = type(ours)(theirs.value) if is_enum else theirs.value
            except ValueError:
                self._differ(self.like.path(slot), f"an enum with no {theirs.value!r}")
        elif ref in self._needs_like:
            self._differ(self.like.path(slot), f"a {type(ours).__name__}")
        elif theirs is None and slot not in self.like.node_at and _is_code(ours):
            pass  # such as a logger that only this run has
        elif not _same(ours, theirs):
            self.values[slot] = theirs

    def _descend(self, slot: int, ref: int) -> None:
        ours, theirs = self.like.objects[slot], self.file.objects[ref]
        is_object = type(theirs) is Fields and not isinstance(ours, Mapping)
        if is_object and theirs.get(CLASS) != portarr_class(ours):
            saved = theirs.get(CLASS) or "another class"
            return self._differ(self.like.path(slot), f"{type(ours).__name__} in place of {saved}")
        _, _, _, keys, slots = self.like.node_at[slot]
        refs = [self._lookup.child(ref, key) for key in keys]
        resized = None in refs or len(refs) != len(theirs)
        plain = ref not in self._needs_like and slot not in self._has_code
        if resized and plain and self._refill(slot, theirs):
            return None
        for child, found in zip(slots, refs, strict=True):
            if found is not None:
                self._stack.append((child, found))
            elif ref in self.file.holders:  # one of the two may spell paths as dotted keys
                for end in self.like.below([child]) - self.like.node_at.keys():
                    if (found := self._lookup.find(self.like.path(end))) is not None:
                        self._stack.append((end, found))
        return None

    def _refill(self, slot: int, theirs: Any) -> bool:
        """Give a container of plain values, such as a history of losses, the file's contents."""
        ours = self.like.objects[slot]
        both_or_neither = isinstance(ours, Mapping) == isinstance(theirs, Mapping)
        if type(ours) in (tuple, frozenset):
            self.values[slot] = theirs
        elif isinstance(ours, _GROWABLE) and both_or_neither:
            new: Any = copy.copy(ours)
            new.clear()
            (new.extend if isinstance(new, MutableSequence) else new.update)(theirs)
            self.values[slot] = new
        return slot in self.values

    def _agree(self, a: int, b: int) -> None:
        """Note a problem if the file has different values at two paths of one object of `like`."""
        if walk(self.file.objects[a]).structure != walk(self.file.objects[b]).structure:
            paths = " and ".join(quoted(self.file.path(ref)) for ref in sorted((a, b)))
            self.problems.append(f"{paths} differ in the file but are one object in like")

    def _add(self, slot: int, ref: int, used: set[int]) -> None:
        """Keep the plain values that only the file's container has."""
        ours, kind = self.like.objects[slot], self.like.node_at[slot][1]
        is_mapping, has_dict = isinstance(ours, MutableMapping), hasattr(ours, "__dict__")
        if is_mapping and type(self.file.objects[ref]) is Fields:
            return  # a dict that stands for an object takes only what it asks for
        for key, child in zip(*self.file.node_at[ref][3:], strict=True):
            theirs = self.file.objects[child]
            skipped = type(theirs) is Absent or type(key) is Attribute or not kind.saves(key)
            if skipped or child in used or child in self.file.holders:
                continue
            free = has_dict and isinstance(key, str) and not hasattr(type(ours), key)
            if (is_mapping or free) and type(key) is not Text and child not in self._needs_like:
                self.extras.setdefault(slot, {})[key] = theirs
            else:
                self._differ(Path((*self.like.path(slot).keys, key)), "nothing")

    def _differ(self, path: Path, ours: str) -> None:
        self.problems.append(f"the value at {quoted(path)} does not fit like, which has {ours}")


def _is_code(x: Any) -> bool:
    """Whether `x` is something that no table holds: code, a logger, an array."""
    try:
        values.encode(x)
    except values.Unstorable:
        return True
    return False


def _same(ours: Any, theirs: Any) -> bool:
    """Whether `like` has the stored value already, perhaps as a subclass that the file forgot."""
    cls = type(theirs)
    if cls in (float, complex, int):  # by text, so that NaN is NaN, and True is not 1
        return type(ours) is cls and repr(ours) == repr(theirs)
    return (cls in ATOMS or cls is tuple) and isinstance(ours, cls) and ours == theirs
