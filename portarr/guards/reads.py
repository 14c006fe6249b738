"""The guards of one capture: for each thing that was read, a test that it is still the same.

Only *outer* objects are guarded: modules, classes, arguments, and whatever is reached from those.
Any other was made during the capture, and a later call would make it again.
"""

import contextvars
import dataclasses
import functools
import gc
import io
import math
import operator
import sys
import threading
import types
import weakref
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

import numpy as np

from portarr.dispatch.interpreter import Traced
from portarr.dispatch.late import Late
from portarr.dispatch.registry import advertised, backend_named, find_backend, loaded
from portarr.guards.contents import (
    ABSENT,
    INERT,
    PORTARR,
    Cache,
    are_same,
    bytes_of,
    contents,
    entries_of,
    in_cell,
    in_class,
    is_followed,
    is_module,
    is_same,
    package_of,
    random_state,
    wrapped_by,
)
from portarr.tree.classify import action_of
from portarr.tree.kinds import ATOMS, Sealed
from portarr.tree.objects import RecordKind
from portarr.tree.structure import token
from portarr.tree.walk import contents_of, walk

UNKNOWN: Any = object()
"""A value that the function has, and that following its instructions did not show."""
_CODE = (types.FunctionType, types.CodeType, types.FrameType, types.MethodDescriptorType)
_NEVER_GUARDED = (Traced, Late, io.IOBase, BaseException, types.WrapperDescriptorType)


class Guard(NamedTuple):
    name: str
    read: Callable[[], Any]
    value: Any
    same: Callable[[Any, Any], Any] = is_same


class Reads:
    """What the instructions of a capture have read, as they report it."""

    def __init__(self) -> None:
        self.guards: list[Guard] = []
        self.generators: list[tuple[str, Any, Hashable]] = []
        """Each outer iterator or random generator that was used, and its state before that."""
        self.checksummed: dict[str, int] = {}
        """How many elements of each array are read at every call."""
        self.libraries: set[str] = set()
        """The backends whose own functions or modules were used."""
        self.typed: list[Any] = []
        """The late numbers that `type` was asked of; `UNKNOWN` if it may have been of any."""
        self.functions: dict[types.CodeType, list[types.FunctionType]] = {}
        """The outer functions, by their own code and by that of the functions inside them."""
        self.cached: dict[types.CodeType, str] = {}
        """The code of the functions whose results a cache keeps, which makes them outer."""
        self.arrays: list[Any] = []
        """The outer arrays whose values were used."""
        self.places: set[Hashable] = set()
        """Once finished, what was read: an object's `id`, or that and the key of a part of it."""
        self._outer: dict[int, tuple[Any, str]] = {}
        self._owners: dict[types.FunctionType, list[tuple[type, str]]] = {}
        self._known: dict[Hashable, Guard | None] = {}
        """By what it is of, a guard that waits for a true read; None if no more is needed."""
        self._postponed: dict[Hashable, list[Hashable]] = {}
        """Those keys, by the `id` of the object that each is a part of."""
        self._of_classes: dict[Hashable, Any] = {}
        """By the `id` of a class and a name, what `class_attribute` has already dealt with."""
        self._whole: set[int] = set()
        self._namespaces: list[Any] = []
        """The modules, classes and functions that an `UNKNOWN` may be."""
        self._fetched: set[str] = set()
        """The names of attributes that unfollowed code may have got from any of those."""
        self._caches: list[Any] = []
        self._context = contextvars.copy_context()

    # Guards

    def guard(
        self,
        key: Hashable,
        name: str,
        read: Callable[[], Any],
        only_adds: bool = False,
        same: Callable[[Any, Any], bool] = is_same,
    ) -> None:
        """Guard what `read` gives, unless it has a guard or the function itself wrote it.

        A value that is only added to, as a log or a count of calls is, waits for a true read.
        """
        if key not in self._known:
            self._known[key] = Guard(repr(name), read, read(), same)
            self._postponed.setdefault(key[0] if type(key) is tuple else key, []).append(key)
        if not only_adds and (waiting := self._known[key]):
            self.guards.append(waiting)
            self._known[key] = None

    def written(self, holder: Any, key: Hashable) -> None:
        self._known.setdefault((id(holder), key), None)

    def changed(self) -> str | None:
        """The name of something that is no longer as it was."""
        try:
            for name, read, value, same in self.guards:
                if (now := read()) is not value and not same(now, value):
                    return name
        except Exception:  # it comes again from the user's line, if the function still reads that
            return name
        return None

    # Outer objects

    def is_outer(self, x: Any) -> bool:
        return id(x) in self._outer

    def name_of(self, x: Any, part: Any = ABSENT) -> str:
        name = self._outer.get(id(x), (x, type(x).__name__))[1]
        return name if part is ABSENT else f"{name}.{part}"

    def reached(self, x: Any, name: str) -> Any:
        """Note that `x` is outer, and return it."""
        cls = type(x)
        if cls in ATOMS or x is ABSENT or id(x) in self._outer or issubclass(cls, _NEVER_GUARDED):
            return x
        self._outer[id(x)] = x, name
        if is_module(x) or cls in (types.FunctionType, types.BuiltinFunctionType):
            self.libraries.add(package_of(x))
        if cls is types.FunctionType:
            for code in _with_inner(x.__code__):
                self.functions.setdefault(code, []).append(x)
        elif issubclass(cls, type):
            self._register_methods(x)
        elif cls is tuple:
            for inner in x:
                self.reached(inner, name)
        elif cls is functools.partial:
            self.used(x)
        self.reached(cls, cls.__name__)
        for inner in wrapped_by(x):
            self.reached(inner, name)
        return x

    def _register_methods(self, cls: type) -> None:
        """Operators and properties run without being named, and are guarded when they do."""
        self.libraries.add(package_of(cls))
        for base in cls.__mro__:
            of_base = package_of(base)
            for name, method in [*vars(base).items()] if is_followed(of_base) else ():
                if type(method) is types.FunctionType or wrapped_by(method):
                    self.reached(method, f"{base.__name__}.{name}")
                    for f in (method, *wrapped_by(method)):
                        if type(f) is types.FunctionType:
                            self._owners.setdefault(f, []).append((cls, name))

    def started(self, code: types.CodeType) -> None:
        """Guard the outer functions whose code has begun to run."""
        for f in self.functions.get(code, ()):
            if f.__code__ is code and (id(f), "__code__") not in self._known:
                for part in ("__code__", "__defaults__"):  # which a reload replaces
                    self.reached(self.repeated(f, part), self.name_of(f, part))
                if f.__kwdefaults__:
                    self.used(self.repeated(f, "__kwdefaults__"))
                for cls, name in self._owners.get(f, ()):
                    self.class_attribute(cls, name)

    def find_functions(self, code: types.CodeType) -> None:
        """Search all objects for the functions of a closure that was called from out of sight."""
        self.functions[code] = []
        for f in gc.get_referrers(code):
            if type(f) is types.FunctionType:
                self.reached(f, f.__name__)

    # Reading one thing

    def cell(self, code: types.CodeType, name: str, value: Any, only_adds: bool) -> None:
        """Guard a variable of an enclosing function, which a running frame says has this value."""
        for cell in self._cells(code, name, value):
            self.guard((id(cell), name), name, functools.partial(in_cell, cell), only_adds)
            self.reached(value, name)

    def cell_written(self, code: types.CodeType, name: str, value: Any) -> None:
        for cell in self._cells(code, name, value):
            self.written(cell, name)

    def _cells(self, code: types.CodeType, name: str, value: Any) -> Iterable[types.CellType]:
        """The cells in which the outer functions of this code hold `value` under that name."""
        for f in self.functions.get(code, ()):
            if name in (names := f.__code__.co_freevars):
                cell = (f.__closure__ or ())[names.index(name)]
                if in_cell(cell) is value:
                    yield cell

    def item(self, holder: dict[Any, Any], key: Any, name: str, only_adds: bool = False) -> Any:
        """An item of an outer dict, such as a module's variables, or `ABSENT`."""
        read = functools.partial(dict.get, holder, key, ABSENT)
        if id(holder) not in self._whole:
            self.guard((id(holder), key), name, read, only_adds)
        return self.reached(read(), name)

    def own_attribute(self, x: Any, name: str, only_adds: bool) -> Any:
        """What is in the `__dict__` of an outer object, which may be each thread's own."""
        label = self.name_of(x, name)
        self.guard((id(vars(x)), name), label, lambda: x.__dict__.get(name, ABSENT), only_adds)
        return self.reached(vars(x).get(name, ABSENT), label)

    def class_attribute(self, cls: type, name: str, only_adds: bool = False) -> Any:
        """`in_class`. Every class counts as outer."""
        found, key = in_class(cls, name), (id(cls), name)
        if self._of_classes.get(key, UNKNOWN) is found:
            return found
        if not only_adds:
            self._of_classes[key] = found
        label = f"{self.reached(cls, cls.__name__).__name__}.{name}"
        if is_followed(package_of(cls)) and not cls.__flags__ & 1 << 8:  # the flag of immutability
            self.guard(key, label, functools.partial(in_class, cls, name), only_adds)
        return self.reached(found, label)

    def repeated(self, x: Any, name: str, only_adds: bool = False) -> Any:
        """An attribute of an outer object that unfollowed code gives, such as a tensor's `grad`."""
        read, label = functools.partial(getattr, x, name, ABSENT), self.name_of(x, name)
        try:
            value = read()
            steady = is_same(value, read())
        except Exception:  # the function is about to meet it too
            steady = False
        if not steady:  # a new object each time, such as `x.T`
            self.used(x)
            return UNKNOWN
        self.guard((id(x), name), label, read, only_adds)
        return self.reached(value, label)

    def unknown_attribute(self, name: str | None, of: Any = UNKNOWN) -> None:
        """An attribute, or any, of an `UNKNOWN` or else of `of`. Of an object that is used whole,
        only a module, a class or a function has no guard for it."""
        for x in [*self._namespaces] if of is UNKNOWN else [of] * _is_namespace(of):
            is_class = issubclass(type(x), type)
            every = (
                [key for base in (x.__mro__ if is_class else [x]) for key in vars(base)]
                if not name and is_followed(package_of(x))
                else []
            )
            for key in [name] if name else [key for key in every if not key.startswith("__")]:
                if is_class and in_class(x, key) is not ABSENT:
                    self.used(self.class_attribute(x, key))
                elif not is_class and key in vars(x):
                    self.used(self.item(vars(x), key, self.name_of(x, key)))

    def fetched(self, *paths: Any) -> None:
        """Note the attributes that an `operator.attrgetter` or a template names."""
        self._fetched.update(
            name for path in paths if type(path) is str for name in path.split(".")
        )

    def length(self, x: Any) -> None:
        """Guard how many elements a built-in container has, if it is outer."""
        if self._known.get(id(x)):  # the function has added to it
            self.guard(id(x), self.name_of(x), object)
        elif self.is_outer(x):
            self.guard((id(x), len), self.name_of(x), functools.partial(len, x))

    def answer(self, f: Any, args: list[Any]) -> Any:
        """The result of a call that is cheap to repeat, and changes nothing when it is."""
        name, ask = self.name_of(f) + "()", functools.partial(f, *args)
        try:
            value = ask()
        except Exception:  # the function is about to meet it too
            return NotImplemented
        self.guard((id(f), *map(_identity, args)), name, ask)
        return self.reached(value, name)

    def elements(self, x: Any, only_adds: bool = False) -> list[Any]:
        """Guard which objects an outer container holds, but nothing inside those."""
        name = self.name_of(x)
        self.guard(id(x), name, functools.partial(contents, x), only_adds, same=are_same)
        return [] if only_adds else [self.reached(element, name) for element in contents(x)]

    # Using an object whole

    def used(self, *values: Any) -> None:
        """Guard all that can be reached from these values, as unfollowed code has got them."""
        waiting, seen = [*values], set()
        while waiting:
            x = waiting.pop()
            cls = type(x)
            if cls in ATOMS or id(x) in self._whole or id(x) in seen or x is UNKNOWN or x is ABSENT:
                continue
            if issubclass(cls, Traced):
                continue
            seen.add(id(x))
            if x is type:
                self.typed.append(UNKNOWN)
            elif cls is operator.attrgetter:
                self.fetched(*x.__reduce__()[1])
            elif x is sys.modules:  # which changes all the time; each import has its own guard
                continue
            elif _is_namespace(x) and (cls is not types.FunctionType or self.is_outer(x)):
                self._whole.add(id(self.reached(x, getattr(x, "__name__", ""))))
                self._namespaces.append(x)
                if cls is types.FunctionType and is_followed(package_of(x)):
                    self.repeated(x, "__defaults__")  # which `inspect.signature` shows
            elif not issubclass(cls, _CODE + _NEVER_GUARDED):
                parts = self._guarded_whole(x) if self.is_outer(x) else self._inside(x)
                waiting += parts if not ATOMS.issuperset(map(type, parts)) else ()

    def _inside(self, x: Any) -> list[Any]:
        """What an object holds that was made during the capture, and so needs no guard."""
        cls = type(x)
        plain = cls in (tuple, list, dict) or is_followed(package_of(cls))
        return contents(x) if plain and not find_backend(x) else []

    def _guarded_whole(self, x: Any) -> list[Any]:
        cls, name = type(x), self.name_of(x)
        self._whole.add(id(x))
        if issubclass(cls, np.ndarray) and x.dtype == object:
            self.guard(id(x), name, lambda: [*x.flat], same=are_same)
            return [self.reached(item, name) for item in x.flat]
        if backend := find_backend(x):
            self.arrays.append(x)
            self.guard(id(x), name, functools.partial(backend.revision, x), same=operator.eq)
            if type(self.guards[-1].value) is tuple:  # a checksum
                self.checksummed[repr(name)] = math.prod(x.shape)
            return []
        if (state := random_state(x)) is not None:
            self.generators.append((repr(name), x, state))
            return []
        if cls is Cache:
            self._caches.append(x)
            return self._cache(x)
        if package_of(cls) in PORTARR:
            return self._portarrs(x)
        if cls in (tuple, frozenset):
            return [self.reached(item, name) for item in x]
        if read := self._reader(x):
            value = self._context.run(read) if cls is contextvars.ContextVar else read()
            self.guards.append(Guard(repr(name), read, value))
            return [self.reached(item, name) for item in (value, read())]
        if package_of(cls) in INERT:
            return []
        if bytes_of(x) is not None:
            self.guard((id(x), bytes), name, functools.partial(bytes_of, x))
        for key in self._postponed.pop(id(x), ()):
            self.guard(key, name, object)
        return self.elements(x)

    def _reader(self, x: Any) -> Callable[[], Any] | None:
        """For an object that stands for another value, a function that gives that."""
        if type(x) is contextvars.ContextVar:
            return functools.partial(_current, x)
        if issubclass(type(x), threading.local):
            return functools.partial(vars, x)
        return (
            functools.partial(weakref.ref.__call__, x) if issubclass(type(x), weakref.ref) else None
        )

    def _portarrs(self, x: Any) -> list[Any]:
        """Of portarr's own objects, only rules and states hold data of the user's."""
        kind = action_of(x)
        if isinstance(kind, Sealed) or (
            type(kind) is RecordKind and not dataclasses.is_dataclass(x)
        ):
            return []
        self.guard(
            id(x), name := self.name_of(x), functools.partial(contents_of, x), same=operator.eq
        )
        return [self.reached(leaf, name) for leaf in walk(x, brief=True).leaves]

    def _cache(self, cache: Any) -> list[Any]:
        name = self.name_of(cache) + "()"
        if code := getattr(cache.__wrapped__, "__code__", None):
            self.cached[code] = name
        return [self.reached(result, name) for _, result in entries_of(cache)]

    def finish(self) -> None:
        """Add the guards of caches and of libraries' modes, and drop what only a capture needs."""
        for name in [*self._fetched]:
            self.unknown_attribute(name)
        for cache in self._caches:  # which grows
            self.used(*self._cache(cache))
            kept = entries_of(cache)
            whole = len(kept) == cache.cache_info().currsize
            read = functools.partial(entries_of, cache) if whole else list
            self.guards.append(Guard(repr(self.name_of(cache)), read, kept, _include))
        for name in self.libraries & {*advertised(), *loaded}:
            modes: Any = backend_named(name).modes  # type: ignore[union-attr]
            if modes() is not None:
                self.guards.append(Guard(f"a mode of {name}", modes, modes(), operator.eq))
        self.places = {*self._known}
        del self._outer, self._owners, self._known, self._whole, self._namespaces, self._caches
        del self.functions, self.cached, self._postponed, self._context, self._of_classes


def _with_inner(code: types.CodeType) -> Iterable[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if type(constant) is types.CodeType:
            yield from _with_inner(constant)


def _is_namespace(x: Any) -> bool:
    return is_module(x) or issubclass(type(x), type) or type(x) is types.FunctionType


def _identity(x: Any) -> Hashable:
    return token(x) if type(x) in ATOMS else tuple(map(_identity, x)) if type(x) is tuple else id(x)


def _current(variable: contextvars.ContextVar[Any]) -> Any:
    try:
        return variable.get()
    except LookupError:
        return ABSENT


def _include(entries: list[tuple[Any, Any]], earlier: list[tuple[Any, Any]]) -> bool:
    """Whether a cache has kept its entries. Others may have joined them."""
    now = {(id(key), id(result)) for key, result in entries}
    return all((id(key), id(result)) in now for key, result in earlier)
