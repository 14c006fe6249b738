"""A tree's structure as a table of JSON entries, which refer to each other by position."""

import datetime
import enum
import json
import pathlib
from collections import deque
from collections.abc import Mapping, MutableSequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from portarr.checkpoint import values
from portarr.checkpoint.file import Reader, Tensor
from portarr.checkpoint.shards import Shards
from portarr.dispatch.nodes import NodeKind
from portarr.errors import PortarrError
from portarr.tree.classify import register_leaf
from portarr.tree.collector import uncollected
from portarr.tree.flat import Flat
from portarr.tree.kinds import ATOMS, PLAIN, CollectionKind, DictKind, TupleKind
from portarr.tree.structure import Node, rebuild
from portarr.tree.walk import walk


class Fields(dict[Any, Any]):
    """The stored attributes of an object, whose class only `like` can supply."""

    __slots__ = ()


@dataclass
class Stored:
    """An array in the file. `encoding` is the backend and tag of a special one."""

    tensor: Tensor
    paired: bool = False
    """Whether it is complex128, which safetensors lacks, held as pairs of float64."""
    encoding: tuple[str, str] | None = None
    trains: bool | None = None
    """True for a module's parameter that trains, False for a frozen array, and else None."""

    @property
    def shape(self) -> tuple[int, ...]:
        return self.tensor.shape[:-1] if self.paired else self.tensor.shape


@dataclass(frozen=True)
class Absent:
    """Stands where code was, or a value that could not be stored."""


@dataclass(frozen=True)
class Text:
    """A key of the user's own class, which is found again by its text."""

    text: str

    def __str__(self) -> str:
        return self.text


class Attribute(Text):
    """The key of a mapping's attribute, as opposed to one of its items."""


CLASS = Attribute("__class__")

for _cls in (Stored, Absent, values.Member):
    register_leaf(_cls)

_SEQUENCES: dict[str, type] = {cls.__name__: cls for cls in (list, tuple, set, frozenset, deque)}
_KINDS: dict[str, NodeKind] = {
    **{cls.__name__: CollectionKind(cls) for cls in (list, set, deque)},
    **{cls.__name__: TupleKind(cls) for cls in (tuple, frozenset)},
    "dict": DictKind(dict),
    "object": DictKind(Fields),
}


@uncollected
def tabulate(flat: Flat, arrays: dict[int, Stored]) -> tuple[str, list[int]]:
    """The table of a walked tree, and the slots whose values it could not hold."""
    entries: list[Any] = [None] * len(flat.objects)
    reached = bytearray(len(entries))
    # An optimiser's state repeats the same few keys and numbers for each parameter.
    labels: dict[Any, list[Any]] = {}
    atoms: dict[int, Any] = {}
    lost: list[int] = []
    first: dict[int, int] = {}
    todo = deque([0])
    while todo:
        if reached[slot := todo.popleft()]:
            continue
        reached[slot], x = True, flat.objects[slot]
        if slot in arrays:
            array = arrays[slot]
            entries[slot] = ["array", array.tensor.name, array.paired, array.encoding, array.trains]
        elif slot in flat.node_at:
            entries[slot] = _node_entry(x, flat.node_at[slot], labels)
            todo += entries[slot][1]
        elif type(x) in ATOMS:
            if id(x) not in atoms:
                atoms[id(x)] = values.encode(x)
            entries[slot] = atoms[id(x)]
        elif first.setdefault(id(x), slot) != slot:
            entries[slot] = ["same", first[id(x)]]
        else:
            try:
                entries[slot] = values.encode(x)
            except values.Unstorable:
                entries[slot] = ["absent"]
                if not values.is_program(x):
                    lost.append(slot)
    return json.dumps(entries, separators=(",", ":"), check_circular=False), lost


def portarr_class(x: Any) -> str | None:
    """The name of one of portarr's classes. One rule must not stand for another."""
    return type(x).__name__ if type(x).__module__.startswith("portarr.") else None


def _node_entry(x: Any, node: Node, known: dict[Any, list[Any]]) -> list[Any]:
    _, kind, _, keys, refs = node
    if isinstance(keys, range) or (
        isinstance(x, MutableSequence | tuple | set | frozenset) and keys == tuple(range(len(keys)))
    ):
        tag = next((tag for tag, cls in _SEQUENCES.items() if isinstance(x, cls)), "list")
        if tag.endswith("set") and not all(map(_plain_key, x)):
            tag = "list"  # what stands for its members may not be hashable
        return [tag, list(refs), x.maxlen if tag == "deque" else None]
    kept = [i for i, key in enumerate(keys) if kind.saves(key)]
    labels = [keys[i] for i in kept]
    if {str}.issuperset(map(type, labels)):
        labels = known.setdefault(tuple(labels), labels)
    else:
        labels = [values.encode(k) if _plain_key(k) else ["text", str(k)] for k in labels]
    tag, extra = ("dict", len(x)) if isinstance(x, Mapping) else ("object", portarr_class(x))
    return [tag, [refs[i] for i in kept], labels, extra]


def _plain_key(key: Any) -> bool:
    if isinstance(key, tuple):
        return all(map(_plain_key, key))
    plain = *ATOMS, np.number, np.bool_, datetime.date, pathlib.PurePath
    return isinstance(key, plain) and not isinstance(key, enum.Enum)


@uncollected
def skeleton(reader: Reader | Shards) -> Flat:
    """The file's tree, in plain containers, with a `Stored` as the leaf for each array."""
    if reader.table is None:
        return _walk({name: Stored(tensor) for name, tensor in sorted(reader.tensors.items())})
    try:
        return _walk(_build(json.loads(reader.table), reader.tensors))
    except (PortarrError, *_MALFORMED) as error:
        raise reader.error(f"its tree is damaged ({type(error).__name__}: {error})") from None


# What Python and NumPy raise on being handed the wrong fields.
_MALFORMED = (ValueError, TypeError, LookupError, ArithmeticError, AttributeError, RecursionError)


def _walk(tree: Any) -> Flat:
    return walk(tree, lambda x: type(x) is Stored)


def _build(entries: list[Any], tensors: dict[str, Tensor]) -> Any:
    built: list[Any] = [None] * len(entries)
    nodes: list[Node] = []
    for slot, entry in enumerate(entries):
        tag = entry[0] if isinstance(entry, list) else None
        if tag in _KINDS:
            _, refs, extra, *more = entry
            if not all(type(ref) is int and 0 <= ref < len(entries) for ref in refs):
                raise ValueError(f"entry {slot} refers outside the table")
            if tag in _SEQUENCES:
                nodes.append((slot, _KINDS[tag], extra, range(len(refs)), refs))
            else:
                keys = [_key(key) for key, _ in zip(extra, refs, strict=True)]
                if tag == "dict":
                    keys[more[0] :] = (Attribute(str(key)) for key in keys[more[0] :])
                elif more[0] is not None:
                    keys, refs = [*keys, CLASS], [*refs, len(built)]
                    built.append(str(more[0]))
                nodes.append((slot, _KINDS[tag], PLAIN, tuple(keys), refs))
        elif tag == "array":
            _, name, paired, encoding, trains = entry
            tensor = tensors[name]
            if paired and (tensor.dtype, tensor.shape[-1:]) != ("float64", (2,)):
                raise ValueError(f"{name!r} does not hold complex numbers")
            encoding = encoding and (encoding[0], str(encoding[1]))
            built[slot] = Stored(tensor, paired, encoding, None if trains is None else bool(trains))
        elif tag != "same":
            built[slot] = Absent() if tag == "absent" else values.decode(entry)
    for slot, entry in enumerate(entries):
        if isinstance(entry, list) and entry[0] == "same":
            built[slot] = built[entry[1]]
    # A child follows its first parent, so backwards is nearly the order of building.
    return rebuild(built, nodes[::-1], cyclic=True)


def _key(entry: Any) -> Any:
    is_text = isinstance(entry, list) and entry[0] == "text"
    return Text(str(entry[1])) if is_text else values.decode(entry)


@uncollected
def plain(file: Flat, arrays: list[Any]) -> list[Any]:
    """Rebuild the file's tree with these arrays, as for no `like`, and list its values by slot."""
    built = [
        None if type(x) is Absent else x.value if type(x) is values.Member else x
        for x in file.objects
    ]
    for slot, array in zip(file.leaf_slots, arrays, strict=True):
        built[slot] = array
    nodes: list[Node] = []
    for slot, kind, aux, keys, refs in file.nodes:
        if issubclass(kind.cls, dict):
            # A mapping comes back as its items; of its attributes, only arrays are worth a key.
            items = {
                str(key) if isinstance(key, Text) else key: ref
                for key, ref in zip(keys, refs, strict=True)
                if type(key) is not Attribute or ref in file.holders
            }
            kind, keys, refs = _KINDS["dict"], tuple(items), list(items.values())
        nodes.append((slot, kind, aux, keys, refs))
    rebuild(built, nodes, file.cyclic(nodes))
    return built
