"""How a tree takes each sort of container apart, and puts it together again."""

import enum
import functools
import types
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from portarr.dispatch.nodes import NodeKind, Parts
from portarr.dispatch.registry import type_backend

ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})


class Sealed(NodeKind):
    """An object that is never rebuilt. `peek` lists what can be seen inside it, for warnings."""

    def __init__(self, peek: Callable[[Any], Iterable[Any]]) -> None:
        self.peek = peek


OPAQUE = Sealed(lambda _: ())
"""The kind of an object that trees neither enter nor look into."""


PLAIN = (None, (), None)
"""The `aux` of a dict with no factory, whose keys are all strings or ints."""


def _names_itself(key: Any) -> bool:
    """Whether a dict key is a label, as opposed to an object that may have to be replaced."""
    if type(key) in ATOMS or isinstance(key, type | enum.Enum):
        return True
    if isinstance(key, tuple | frozenset):
        return all(map(_names_itself, key))
    has_state = hasattr(key, "__dict__") or hasattr(key, "__slots__")
    by_identity = type(key).__hash__ is object.__hash__
    return type_backend(key) is None and not (by_identity and has_state)


def _classes(key: Any) -> object:
    """What tells equal keys apart, such as 1 and True."""
    if type(key) is tuple:
        return tuple(map(_classes, key))
    return key.hex() if type(key) is float else type(key)


def _overrides(cls: type, base: type, methods: Iterable[str]) -> bool:
    """Whether a subclass has such methods of its own. They may convert or invent items."""
    return any(getattr(cls, name) is not getattr(base, name) for name in methods)


class DictKind(NodeKind):
    """Dicts. `aux` has a factory, the positions of keys that are children, and keys' classes."""

    rebuilds = "always"

    def __init__(self, cls: type[Any]) -> None:
        super().__init__(cls)
        self.base: Any = OrderedDict if issubclass(cls, OrderedDict) else dict
        self.overrides = _overrides(cls, self.base, ("__iter__", "values"))
        self.defaults = issubclass(cls, defaultdict)

    def split(self, node: Any) -> Parts:
        factory = node.default_factory if self.defaults else None
        items = dict(self.base.items(node)) if self.overrides else node
        keys = tuple(items)
        for key in keys:
            if type(key) is not str and type(key) is not int:
                break
        else:
            return PLAIN if factory is None else (factory, (), None), keys, items.values()
        values = list(items.values())
        objects = tuple(i for i, key in enumerate(keys) if not _names_itself(key))
        labels = list(keys)
        for i in objects:
            labels[i] = f"value{i}"
            labels.append(f"key{i}")
            values.append(keys[i])
        return (factory, objects, _classes(keys)), tuple(labels), values

    def shell(self, aux: Any) -> Any:
        node = self.base.__new__(self.cls)
        if aux[0] is not None:
            object.__setattr__(node, "default_factory", aux[0])
        return node

    def fill(self, node: Any, aux: Any, keys: Sequence[Any], children: list[Any]) -> None:
        if objects := aux[1]:
            keys = list(keys[: -len(objects)])
            for i, key in zip(objects, children[len(keys) :], strict=True):
                keys[i] = key
        for i, key in enumerate(keys):
            self.base.__setitem__(node, key, children[i])

    def build(self, aux: Any, keys: Sequence[Any], children: list[Any]) -> Any:
        if aux is not PLAIN or self.cls is not dict:
            return super().build(aux, keys, children)
        node: Any = {}
        for i, key in enumerate(keys):
            node[key] = children[i]
        return node


class ProxyKind(DictKind):
    mutable = False

    def split(self, node: Any) -> Parts:
        return super().split(dict(node))

    def build(self, aux: Any, keys: Sequence[Any], children: list[Any]) -> Any:
        return types.MappingProxyType(DictKind(dict).build(aux, keys, children))


class _Positional(NodeKind):
    """A container whose children go by position. What its class needs is worked out once."""

    def __init__(self, cls: type[Any], bases: tuple[type, ...]) -> None:
        super().__init__(cls)
        self.base: Any = next(base for base in bases if issubclass(cls, base))
        self.overrides = _overrides(cls, self.base, ("__iter__", "__len__"))
        self.keys = _Positions()

    def split(self, node: Any) -> Parts:
        children = [*self.base.__iter__(node)] if self.overrides else node
        return None, self.keys[len(children)], children


class _Positions(dict[int, Sequence[Any]]):
    """Children's keys by their number, so that the nodes of a tree share one object."""

    def __missing__(self, count: int) -> range:
        if count < 100:
            self[count] = range(count)
        return range(count)


class CollectionKind(_Positional):
    """Lists and sets."""

    rebuilds = "always"

    def __init__(self, cls: type[Any]) -> None:
        super().__init__(cls, (list, deque, set))

    def shell(self, aux: Any) -> Any:
        return self.base.__new__(self.cls)

    def fill(self, node: Any, aux: Any, keys: Sequence[Any], children: list[Any]) -> None:
        self.base.__init__(node, children, *(() if aux is None else (aux,)))

    def build(self, aux: Any, keys: Sequence[Any], children: list[Any]) -> Any:
        return children if self.cls is list else super().build(aux, keys, children)


class DequeKind(CollectionKind):
    """`aux` is the deque's limit."""

    def split(self, node: Any) -> Parts:
        return node.maxlen, *super().split(node)[1:]


class TupleKind(_Positional):
    """Tuples, named or not, and frozen sets."""

    rebuilds = "with_children"
    mutable = False

    def __init__(self, cls: type[Any]) -> None:
        super().__init__(cls, (tuple, frozenset))
        struct = hasattr(cls, "n_sequence_fields")  # a named tuple written in C
        if fields := getattr(cls, "__match_args__" if struct else "_fields", ()):
            self.keys[len(fields)] = tuple(fields)
        self.make = cls if struct or cls is self.base else functools.partial(self.base.__new__, cls)

    def build(self, aux: Any, keys: Sequence[Any], children: list[Any]) -> Any:
        return self.make(children)


class PartialKind(NodeKind):
    mutable = False

    def split(self, node: Any) -> Parts:
        return None, ("func", "args", "keywords"), (node.func, node.args, node.keywords)

    def build(self, aux: Any, keys: Sequence[Any], children: list[Any]) -> Any:
        func, args, keywords = children
        return functools.partial.__new__(self.cls, func, *args, **keywords)


class MethodKind(NodeKind):
    """A bound method follows its object."""

    mutable = False

    def split(self, node: Any) -> Parts:
        return None, ("__func__", "__self__"), (node.__func__, node.__self__)

    def build(self, aux: Any, keys: Sequence[Any], children: list[Any]) -> Any:
        return types.MethodType(*children)


class WeakKind(NodeKind):
    """A weak reference follows its target if the tree holds that too; the walk links them."""

    mutable = False

    def split(self, node: Any) -> Parts:
        return None, (), ()

    def build(self, aux: Any, keys: Sequence[Any], children: list[Any]) -> Any:
        return weakref.ref(children[0])
