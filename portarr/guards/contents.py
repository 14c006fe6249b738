"""Whose code an object is, what it holds, and how to tell that it has changed."""

import contextlib
import functools
import gc
import io
import itertools
import operator
import pickle
import random
import types
from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np

from portarr.dispatch.op import Op
from portarr.dispatch.registry import advertised, loaded
from portarr.tree.classify import action_of
from portarr.tree.kinds import ATOMS, Sealed
from portarr.tree.structure import token

ABSENT: Any = object()
"""The value of a variable, an attribute or an item that is not there."""
PORTARR = frozenset({"portarr", "portarr_ext"})
INERT = frozenset(
    {"logging", "warnings", "re", "importlib", "threading", "typing", "random", "tempfile"}
    | {"concurrent", "multiprocessing"}
)
"""Python's own packages whose state changes as they work, and reaches a result only through the
few questions that `frames` repeats."""
_UNFOLLOWED = {
    *("array_api_compat", "ml_dtypes", "jaxlib", "cupyx", "cupy_backends"),
    *("copy", "dataclasses"),
    *("inspect", "weakref", "_weakrefset", "_frozen_importlib", "_frozen_importlib_external"),
}
Cache = type(functools.cache(print))


def package_of(x: Any) -> str:
    """The top-level package of a module, or of a function's code, or else of `x.__module__`."""
    if type(x) is types.FunctionType:  # `functools.wraps` gives it another's `__module__`
        name = x.__globals__.get("__name__")
    else:
        name = vars(x).get("__name__") if is_module(x) else getattr(x, "__module__", None)
    return str(name).partition(".")[0]


def is_module(x: Any) -> bool:
    return issubclass(type(x), types.ModuleType)  # `isinstance` would ask a proxy for `__class__`


def is_followed(package: str) -> bool:
    """Whether its Python is read as it runs. That of an array library is not: its caches change
    with every call, and its settings are its backend's `modes`."""
    listed = package in PORTARR or package in INERT or package in _UNFOLLOWED
    return not (listed or package in loaded or package in advertised())


def is_same(a: Any, b: Any) -> bool:
    """Whether two values are one object, or equal numbers, strings or tuples of such."""
    if a is b:
        return True
    if type(a) is not type(b):
        return False
    if type(a) in ATOMS:
        return token(a) == token(b)
    return issubclass(type(a), tuple) and are_same(a, b)


def are_same(a: Any, b: Any) -> bool:
    return len(a) == len(b) and (all(map(operator.is_, a, b)) or all(map(is_same, a, b)))


def in_class(cls: type, name: str) -> Any:
    """What a class or its bases have under a name, before any descriptor has its say."""
    for base in cls.__mro__:
        if (found := base.__dict__.get(name, ABSENT)) is not ABSENT:
            return found
    return ABSENT


def in_cell(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # an empty one
        return ABSENT


def wrapped_by(x: Any) -> list[Any]:
    """What a wrapper calls, where the wrapper's own code is not followed."""
    cls = type(x)
    if cls is types.MethodType:
        return [x.__func__, x.__self__]
    if issubclass(cls, property):
        return [x.fget]
    if issubclass(cls, Op):
        return [] if x.ours else [x.generic, x.gradient_rule]
    if cls is types.FunctionType and not is_followed(package_of(x)):
        return [*filter(callable, map(in_cell, x.__closure__ or ()))]
    if cls in (staticmethod, classmethod):
        return [x.__func__]
    if cls in (functools.cached_property, functools.partialmethod):
        return [x.func]
    attributes = vars(x) if cls.__dictoffset__ and not issubclass(cls, type) and callable(x) else {}
    return [attributes["__wrapped__"]] if "__wrapped__" in attributes else []


def contents(x: Any) -> list[Any]:
    """The objects that a container or an instance holds directly."""
    cls = type(x)
    if cls is dict:
        return [*x, *x.values()]
    if cls is list:
        return x.copy()
    found: list[Any] = [*dict.keys(x)] if issubclass(cls, dict) else []
    if cls.__dictoffset__:  # which is made on demand, and would then change what is referred to
        object.__getattribute__(x, "__dict__")
    if not is_followed(package_of(cls)) and isinstance(kind := action_of(x), Sealed):
        return [*kind.peek(x)]
    return found + gc.get_referents(x)


def bytes_of(x: Any) -> bytes | None:
    """The memory of an object such as an `array.array`; None if it shows none."""
    with contextlib.suppress(TypeError, ValueError, BufferError):
        return memoryview(x).tobytes()
    return None


def entries_of(cache: Any) -> list[tuple[Any, Any]]:
    """The keys and results in a `functools.cache`, which only the garbage collector is shown."""
    held = gc.get_referents(cache)
    if cache.cache_parameters()["maxsize"] is None:
        return [*next(x for x in held if type(x) is dict and x is not vars(cache)).items()]
    links = [i for i, x in enumerate(held) if type(x) is type and x.__name__ == "_lru_list_elem"]
    return [(held[i - 2], held[i - 1]) for i in links[: cache.cache_info().currsize]]


def random_state(x: Any) -> Hashable:
    """What changes when a random generator or an iterator is drawn from; None for any other."""
    cls = type(x)
    if issubclass(cls, random.Random):
        return None if issubclass(cls, random.SystemRandom) else x.getstate()
    if issubclass(cls, np.random.Generator | np.random.RandomState | np.random.BitGenerator):
        return pickle.dumps(x)
    # One written in Python is guarded as any object is.
    if issubclass(cls, Iterator) and not (issubclass(cls, io.IOBase) or cls.__dictoffset__):
        return _progress(x, 3)
    states = (backend.random_state(x) for backend in list(loaded.values()) if x is not None)
    return next((state for state in states if state is not None), None)


def _progress(iterator: Any, depth: int) -> Hashable:
    """What is seen to change as an iterator advances: its length, and what it refers to."""

    def of(x: Any) -> Hashable:
        if isinstance(x, Iterator):
            return _progress(x, depth - 1) if depth else None
        if type(x) is tuple and all(isinstance(item, Iterator) for item in x):  # as in `zip`
            return tuple(map(of, x))
        return token(x) if type(x) in ATOMS else random_state(x) or id(x)

    if type(iterator) is itertools.count:
        return repr(iterator)
    return operator.length_hint(iterator), *map(of, gc.get_referents(iterator))


def global_random_states() -> dict[str, Hashable]:
    """By name, the state of each generator that a library's functions draw from."""
    return {
        "Python's random module": random.getstate(),
        "np.random": pickle.dumps(np.random.get_state()),
        **{f"{name}'s generator": backend.random_state() for name, backend in list(loaded.items())},
    }
