"""Deciding, once for each class, what a tree does with its instances."""

import contextlib
import enum
import functools
import gc
import io
import logging
import numbers
import pathlib
import random
import threading
import types
import weakref
from collections import OrderedDict, UserDict, UserList, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, cast

from portarr.dispatch.backend import Backend
from portarr.dispatch.late import Late
from portarr.dispatch.nodes import NodeKind, Parts
from portarr.dispatch.registry import backends_near, loaded, type_backend
from portarr.errors import ArgumentTypeError
from portarr.tree import kinds
from portarr.tree.kinds import OPAQUE, Sealed
from portarr.tree.objects import ObjectKind, RecordKind

# Values, and the machinery of a program, from which all of its data can often be reached.
_NEVER_ENTERED = (
    *(Late, str, bytes, bytearray, range, numbers.Number, enum.Enum, pathlib.PurePath),
    *(random.Random, type, types.ModuleType, types.CodeType, types.FrameType, BaseException),
    *(logging.Filterer, logging.LoggerAdapter, io.IOBase, threading.Thread),
)

_CONTAINERS: dict[type, Callable[[type], NodeKind] | None] = {
    **dict.fromkeys((dict, OrderedDict, defaultdict), kinds.DictKind),
    **dict.fromkeys((list, set), kinds.CollectionKind),
    deque: kinds.DequeKind,
    **dict.fromkeys((tuple, frozenset), kinds.TupleKind),
    **dict.fromkeys((object, types.SimpleNamespace), None),
    functools.partial: kinds.PartialKind,
    types.MappingProxyType: kinds.ProxyKind,
    types.MethodType: kinds.MethodKind,
    weakref.ref: kinds.WeakKind,
}

actions: dict[type, Backend | NodeKind] = {}
"""For each class seen: its backend if it is an array type, else its kind."""

array_types: set[type] = set()
containers: dict[type, NodeKind] = {}
"""The parts of `actions` for which the walk asks first: the leaves, and what it enters."""

_registered: dict[type, Callable[[type], NodeKind]] = {}
_asked: set[str] = set()


def action_of(x: Any) -> Backend | NodeKind:
    """What a tree does with `x`."""
    cls = type(x)
    if cls not in actions:
        _record(cls, _registered_kind(cls) or type_backend(x) or _kind(cls))
    return actions[cls]


def _record(cls: type, action: Backend | NodeKind) -> None:
    if isinstance(action, Backend):
        array_types.add(cls)
    elif isinstance(action, Sealed):
        containers.pop(cls, None)
    else:
        containers[cls] = action
    actions[cls] = action


def reclassify() -> bool:
    """Let the backends loaded since the last call claim plain objects; True if one did.

    A model's class may be met before the first of its arrays has loaded their backend.
    """
    if len(_asked) == len(loaded):
        return False
    _asked.update(list(loaded))
    claimed = False
    for cls, kind in list(containers.items()):
        if type(kind) is RecordKind and (backends_kind := _backend_kind(cls)) is not None:
            _record(cls, backends_kind)
            claimed = True
    return claimed


def _backend_kind(cls: type) -> NodeKind | None:
    found = (backend.node_kind(cls) for backend in backends_near(cls))
    return next((kind for kind in found if kind is not None), None)


def by_class(labels: list[Any], values: list[Any]) -> Iterator[tuple[Backend, Any, list[Any]]]:
    """The arrays among walked `values`, a class at a time: `(backend, labels, arrays)`."""
    classes = set(map(type, values))
    for cls in classes & array_types:
        columns = labels, values
        if len(classes) > 1:
            rows = [i for i, x in enumerate(values) if type(x) is cls]
            columns = [labels[i] for i in rows], [values[i] for i in rows]
        yield cast(Backend, actions[cls]), *columns


def _registered_kind(cls: type) -> NodeKind | None:
    return next((_registered[base](cls) for base in cls.__mro__ if base in _registered), None)


def _kind(cls: type) -> NodeKind:
    if cls in kinds.ATOMS or cls is object or issubclass(cls, _NEVER_ENTERED):
        return OPAQUE
    if (backends_kind := _backend_kind(cls)) is not None:
        return backends_kind
    base = next(base for base in cls.__mro__ if base in _CONTAINERS or _written_in_c(base))
    if hasattr(cls, "n_sequence_fields") and issubclass(cls, tuple):
        base = tuple
    if base not in _CONTAINERS or (base is weakref.ref and cls is not base):
        return _SEALED
    make = _CONTAINERS[base]
    if make is None:
        wraps = issubclass(cls, UserDict | UserList)
        return ObjectKind(cls, inline=["data"]) if wraps else RecordKind(cls)
    kind = ObjectKind(cls, items := make(cls))
    return kind if cls.__dictoffset__ or kind.slots else items


def _written_in_c(cls: type) -> bool:
    heap, immutable, no_instances = 1 << 9, 1 << 8, 1 << 7
    if cls.__basicsize__ == object.__basicsize__:  # holds nothing, like `Generic`
        return False
    if not cls.__flags__ & heap or cls.__flags__ & (immutable | no_instances):
        return True
    return isinstance(vars(cls).get("__new__"), types.BuiltinFunctionType)


def _peek(x: Any) -> Iterator[Any]:
    """What an object that cannot be rebuilt is seen to hold. A module's globals do not count."""
    if isinstance(x, types.FunctionType):
        for cell in x.__closure__ or ():
            with contextlib.suppress(ValueError):  # an empty cell
                yield cell.cell_contents
        yield from (x.__defaults__, x.__kwdefaults__, vars(x))
    elif callable(x) and "__wrapped__" in getattr(x, "__dict__", ()):
        yield x.__wrapped__  # a compiled or cached function, whose caches are its own affair
    else:
        for held in gc.get_referents(x):
            if not (type(held) is dict and "__builtins__" in held):
                yield held


_SEALED = Sealed(_peek)


class _Registered(NodeKind):
    mutable = False

    def __init__(
        self, cls: type, flatten: Callable[..., Any], unflatten: Callable[..., Any]
    ) -> None:
        super().__init__(cls)
        self.flatten, self.unflatten = flatten, unflatten

    def split(self, node: Any) -> Parts:
        parts = self.flatten(node)
        if not (isinstance(parts, tuple | list) and len(parts) == 2):
            raise ArgumentTypeError(
                f"the flatten function of {self.cls.__name__} must return (children, aux)"
            )
        children, aux = parts
        if isinstance(children, Mapping):
            return (aux, True), tuple(children), list(children.values())
        children = list(children)
        return (aux, False), range(len(children)), children

    def build(self, aux: Any, keys: Sequence[Any], children: list[Any]) -> Any:
        users_aux, keyed = aux
        given = dict(zip(keys, children, strict=True)) if keyed else children
        return self.unflatten(users_aux, given)


def register_kind(cls: type, make: Callable[[type], NodeKind]) -> None:
    """Use `make(subclass)` as the kind of `cls` and of each of its subclasses."""
    if not isinstance(cls, type) or cls.__module__ == "builtins":
        raise ArgumentTypeError(f"cls must be a class that is not one of Python's own, not {cls!r}")
    _registered[cls] = make
    for known in list(actions):
        if issubclass(known, cls):
            del actions[known]
            array_types.discard(known)
            containers.pop(known, None)


def register_node(
    cls: type,
    flatten: Callable[[Any], tuple[Iterable[Any], Any]],
    unflatten: Callable[[Any, Any], Any],
) -> None:
    """Say how trees enter `cls`, where copying its attributes is not right.

    `flatten(node)` returns `(children, aux)`: a sequence or a dict, and anything else that
    `unflatten(aux, children)` needs.

    >>> import numpy as np, portarr as pa
    >>> class Normed:
    ...     def __init__(self, x):
    ...         self.x, self.norm = x, float(abs(x).sum())
    >>> register_node(Normed, lambda n: ([n.x], None), lambda aux, children: Normed(*children))
    >>> pa.fmap(lambda x: 2 * x, Normed(np.ones(3))).norm
    6.0
    """
    if not (callable(flatten) and callable(unflatten)):
        raise ArgumentTypeError("flatten and unflatten must be functions")
    register_kind(cls, lambda sub: _Registered(sub, flatten, unflatten))


def register_leaf(cls: type) -> None:
    """Make trees pass instances of `cls` through as they are, with any arrays inside them.

    >>> import numpy as np, portarr as pa
    >>> class Dataset:
    ...     def __init__(self):
    ...         self.images = np.zeros((9, 8, 8))
    >>> register_leaf(Dataset)
    >>> pa.leaves({"data": Dataset()})
    []
    """
    register_kind(cls, lambda _: OPAQUE)
