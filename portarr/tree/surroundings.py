"""What a function can read besides its arguments, and whether that is still as it was."""

import functools
import gc
import io
import itertools
import math
import operator
import pickle
import random
import sys
import sysconfig
import types
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np

from portarr.dispatch.op import Op
from portarr.dispatch.registry import backend_of, loaded
from portarr.tree.bytecode import names_read
from portarr.tree.flat import Flat, outline
from portarr.tree.kinds import ATOMS
from portarr.tree.structure import token
from portarr.tree.walk import walk

_INSTALLED = tuple(map(sysconfig.get_path, ("stdlib", "platstdlib", "purelib", "platlib")))
_NEVER_THE_USERS = {"portarr", "portarr_ext", *sys.stdlib_module_names}
_ABSENT = object()
_IMPLICIT = {
    *(f"__{side}{name.rstrip('_')}__" for name in operator.__all__ for side in ("", "r")),
    *("__init__", "__post_init__", "__getattr__", "__iter__", "__len__", "__bool__"),
    *("__contains__", "__float__", "__int__", "__enter__", "__exit__"),
}
"""The methods that code calls without naming them."""


class _Snapshot(NamedTuple):
    """A tree as it was."""

    structure: Any
    arrays: list[Any]
    revisions: list[Hashable]

    @classmethod
    def of(cls, flat: Flat) -> "_Snapshot":
        structure, arrays = outline(flat), flat.leaves
        hash(structure)
        return cls(structure, arrays, [backend_of(x).revision(x) for x in arrays])

    @property
    def checksummed(self) -> int:
        """How many elements `holds` reads. A revision that is a tuple is a checksum."""
        pairs = zip(self.arrays, self.revisions, strict=True)
        return sum(math.prod(x.shape) for x, revision in pairs if type(revision) is tuple)

    def holds(self, tree: Any) -> bool:
        now = _Snapshot.of(walk(tree, brief=True))
        same = now.structure == self.structure and now.revisions == self.revisions
        return same and all(a is b for a, b in zip(now.arrays, self.arrays, strict=True))


def _in_cell(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # an empty one
        return _ABSENT


def _keyword_default(f: types.FunctionType, name: str) -> Any:
    return (f.__kwdefaults__ or {}).get(name, _ABSENT)


def _random_state(x: Any) -> Hashable:
    if isinstance(x, random.Random):
        return None if isinstance(x, random.SystemRandom) else x.getstate()
    if isinstance(x, np.random.Generator | np.random.RandomState | np.random.BitGenerator):
        return pickle.dumps(x)
    if isinstance(x, Iterator) and not isinstance(x, io.IOBase):
        return _progress(x, 3)
    states = (backend.random_state(x) for backend in list(loaded.values()))
    return next((state for state in states if state is not None), None)


def _progress(iterator: Any, depth: int) -> Hashable:
    """What is seen to change as an iterator advances: its length, and what it refers to."""

    def of(x: Any) -> Hashable:
        if isinstance(x, Iterator):
            return _progress(x, depth - 1) if depth else None
        if type(x) is tuple and all(isinstance(own, Iterator) for own in x):  # as in `zip`
            return tuple(map(of, x))
        return token(x) if type(x) in ATOMS else _random_state(x) or id(x)

    if type(iterator) is itertools.count:
        return repr(iterator)
    return operator.length_hint(iterator), *map(of, gc.get_referents(iterator))


class Surroundings:
    """The closure cells and globals that a call's functions name, and all that those hold.

    It follows the user's own functions, classes and modules, and stops at installed libraries'.
    """

    def __init__(self, call: Flat, name: Callable[[int], str]) -> None:
        """`call` is a walked tree whose first child is the function. `name` describes its slots."""
        self._bindings: list[tuple[str, Callable[[], Any], Any]] = []
        self._trees: list[tuple[str, Any, _Snapshot]] = []
        self._generators: list[tuple[str, Any]] = []
        self._seen: dict[Any, Any] = {}
        self._holders: list[tuple[str, Any]] = []
        self._attributes = set(_IMPLICIT)
        self._waiting: list[tuple[str, Any]] = []
        self._packages = {_package(f) for f in _unwrapped(call.objects[1])} - _NEVER_THE_USERS
        self._look_into(call, name)
        while self._waiting:
            while self._waiting:
                self._follow(*self._waiting.pop())
            for owner, holder in self._holders:
                for attribute in self._attributes & vars(holder).keys():
                    self._bind(f"{owner}.{attribute}", holder, attribute)
        del self._seen, self._holders, self._attributes

    @property
    def checksummed(self) -> dict[str, int]:
        """For each variable, how many elements are read at each call to see if they changed."""
        return {name: was.checksummed for name, _, was in self._trees}

    def changed(self) -> str | None:
        """The name of something that is no longer as it was."""
        for name, read, value in self._bindings:
            now = read()
            if now is not value and not (type(now) in ATOMS and token(now) == token(value)):
                return name
        return next((name for name, tree, was in self._trees if not was.holds(tree)), None)

    def random_states(self) -> dict[str, Hashable]:
        """By name, what changes when a stateful random generator or an iterator is drawn from."""
        return {
            "Python's random module": random.getstate(),
            "np.random": pickle.dumps(np.random.get_state()),
            **{f"{name}'s generator": own.random_state() for name, own in list(loaded.items())},
            **{name: _random_state(x) for name, x in self._generators},
        }

    def _is_new(self, key: Any, kept: Any) -> bool:
        """Whether `key` is met for the first time. `kept` stays alive, so its `id` is its own."""
        new = key not in self._seen
        self._seen.setdefault(key, kept)
        return new

    def _bind(self, name: str, holder: Any, key: str) -> None:
        if self._is_new((id(holder), key), holder):
            names = holder if type(holder) is dict else vars(holder)
            self._note(name, functools.partial(names.get, key, _ABSENT))

    def _note(self, name: str, read: Callable[[], Any]) -> None:
        self._bindings.append((repr(name), read, value := read()))
        self._waiting.append((name, value))

    def _is_users(self, x: Any) -> bool:
        """Whether a function, class or module is from no library but that of the compiled one."""
        package = _package(x)
        if package in self._packages:
            return True
        module = x if isinstance(x, types.ModuleType) else sys.modules.get(str(x.__module__))
        installed = str(getattr(module, "__file__", "")).startswith(_INSTALLED)
        return not (installed or package in _NEVER_THE_USERS)

    def _follow(self, name: str, x: Any) -> None:
        if x is _ABSENT or not self._is_new(id(x), x) or _never_changes(x):
            return
        if isinstance(x, Op):
            self._waiting += [] if x.ours else [(name, x.generic), (name, x.gradient_rule)]
        elif isinstance(x, types.FunctionType):
            self._follow_function(x)
        elif isinstance(x, types.ModuleType | type):
            bases = x.__mro__ if isinstance(x, type) else [x]
            self._holders += [(own.__name__, own) for own in bases if self._is_users(own)]
        elif isinstance(x, property | staticmethod | classmethod | functools.cached_property):
            self._waiting += [(name, getattr(x, own, None)) for own in ("fget", "__func__", "func")]
        else:
            flat = walk(x, brief=True)
            if flat.nodes or flat.leaf_slots:
                self._trees.append((repr(name), x, _Snapshot.of(flat)))
            self._look_into(
                flat, lambda slot: repr(".".join(filter(None, (name, flat.path(slot)))))
            )

    def _look_into(self, flat: Flat, name: Callable[[int], str]) -> None:
        """Follow the code that a tree holds, and note its generators."""
        self._waiting += [(kind.cls.__name__, kind.cls) for kind in flat.kinds]
        leaves = set(flat.leaf_slots)
        for slot, x in enumerate(flat.objects):
            if type(x) in ATOMS or slot in leaves:
                continue
            if _random_state(x) is not None:
                self._generators.append((name(slot), x))
            elif isinstance(x, types.FunctionType | types.ModuleType | type | Op):
                self._waiting.append((getattr(x, "__name__", ""), x))
            elif callable(x) and "__wrapped__" in getattr(x, "__dict__", ()):
                self._waiting.append((getattr(x, "__name__", ""), x.__wrapped__))

    def _follow_function(self, f: types.FunctionType) -> None:
        cells = dict(zip(f.__code__.co_freevars, f.__closure__ or (), strict=True))
        if not self._is_users(f):  # it may be a decorator's wrapper of one
            held = [*map(_in_cell, cells.values()), vars(f).get("__wrapped__")]
            self._waiting += [(getattr(x, "__name__", f.__name__), x) for x in held if callable(x)]
            return
        names = names_read(f.__code__)
        self._attributes |= names.attributes
        self._holders.append((f.__name__, f))
        for name in names.cells & cells.keys():
            if self._is_new(id(cells[name]), cells[name]):
                self._note(name, functools.partial(_in_cell, cells[name]))
        for name in names.globals & f.__globals__.keys():
            self._bind(name, f.__globals__, name)
        for part in ("__code__", "__defaults__"):  # which a reload replaces
            self._note(f"{f.__name__}.{part}", functools.partial(getattr, f, part))
        for name in f.__kwdefaults__ or ():
            self._note(f"{f.__name__}.{name}", functools.partial(_keyword_default, f, name))


def _never_changes(x: Any) -> bool:
    return type(x) in ATOMS or (type(x) is tuple and all(map(_never_changes, x)))


def _package(x: Any) -> str:
    module = x.__name__ if isinstance(x, types.ModuleType) else getattr(x, "__module__", None)
    return str(module).partition(".")[0]


def _unwrapped(f: Any) -> Iterator[Any]:
    """`f`, and the functions that it wraps."""
    for _ in range(100):
        yield f
        if (f := getattr(f, "__wrapped__", None) or getattr(f, "func", None)) is None:
            return
