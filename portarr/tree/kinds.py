"""How a tree takes each sort of container apart, and puts it together again."""

import enum
import functools
import types
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, TypeAlias

from portarr.dispatch.registry import type_backend

Mark: TypeAlias = Literal["parameter", "frozen", "state", "counter", "derived"]
"""What a node says of the arrays under one of its children.

- parameter: its replacement goes through `Backend.as_parameter`; overrides `frozen`.
- frozen: it does not train.
- state: a cast never takes it below float32.
- counter: a cast leaves it alone.
- derived: a checkpoint need not have it.
"""

Parts: TypeAlias = tuple[Any, Sequence[Any], Iterable[Any]]
"""What else rebuilding needs (hashable), each child's key (a tuple or range), and the children."""

ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})


class NodeKind:
    """How one class is taken apart and rebuilt.

    A mutable kind defines `shell` and `fill`, which lets it close a cycle. Others define `build`.
    """

    rebuilds: Literal["always", "with_children", "with_arrays"] = "with_arrays"
    mutable = True
    pinned: tuple[str, str] | None = None
    """The one backend whose arrays the node can hold, and the remedy for a user who asks more."""

    def __init__(self, cls: type[Any]) -> None:
        self.cls = cls

    def split(self, node: Any) -> Parts:
        raise NotImplementedError

    def shell(self, aux: Any) -> Any:
        raise NotImplementedError

    def fill(self, node: Any, aux: Any, keys: Sequence[Any], children: list[Any]) -> None:
        raise NotImplementedError

    def build(self, aux: Any, keys: Sequence[Any], children: list[Any]) -> Any:
        node = self.shell(aux)
        self.fill(node, aux, keys, children)
        return node

    def saves(self, key: Any) -> bool:
        """False for a child that belongs to this process, and has no place in a checkpoint."""
        return True

    def marks(self, node: Any) -> Iterable[tuple[Any, Mark]]:
        """Values under `node`, each with what the node says of the arrays in it."""
        return ()


class Sealed(NodeKind):
    """An object that is never rebuilt. `peek` lists what can be seen inside it, for warnings."""

    def __init__(self, peek: Callable[[Any], Iterable[Any]]) -> None:
        self.peek = peek


OPAQUE = Sealed(lambda _: ())
"""The kind of an object that trees neither enter nor look into."""


def _names_itself(key: Any) -> bool:
    """Whether a dict key is a label, as opposed to an object that may have to be replaced."""
    if type(key) in ATOMS or isinstance(key, type | enum.Enum):
        return True
    if isinstance(key, tuple | frozenset):
        return all(map(_names_itself, key))
    has_state = hasattr(key, "__dict__") or hasattr(key, "__slots__")
    by_identity = type(key).__hash__ is object.__hash__
    return type_backend(key) is None and not (by_identity and has_state)


class DictKind(NodeKind):
    """Dicts. `aux` is a defaultdict's factory, and the positions of keys that are children too."""

    rebuilds = "always"

    def __init__(self, cls: type[Any]) -> None:
        super().__init__(cls)
        # A subclass's own methods may convert, refuse or invent items, so they are bypassed.
        self.base: Any = OrderedDict if issubclass(cls, OrderedDict) else dict

    def split(self, node: Any) -> Parts:
        factory = node.default_factory if isinstance(node, defaultdict) else None
        keys, values = tuple(self.base.keys(node)), list(self.base.values(node))
        if ATOMS.issuperset(map(type, keys)):
            return (factory, ()), keys, values
        objects = tuple(i for i, key in enumerate(keys) if not _names_itself(key))
        labels = list(keys)
        for i in objects:
            labels[i] = f"value{i}"
            labels.append(f"key{i}")
            values.append(keys[i])
        return (factory, objects), tuple(labels), values

    def shell(self, aux: Any) -> Any:
        node = self.base.__new__(self.cls)
        if aux[0] is not None:
            object.__setattr__(node, "default_factory", aux[0])
        return node

    def fill(self, node: Any, aux: Any, keys: Sequence[Any], children: list[Any]) -> None:
        count = len(keys) - len(aux[1])
        real = list(keys[:count])
        for i, key in zip(aux[1], children[count:], strict=True):
            real[i] = key
        for key, value in zip(real, children, strict=False):
            self.base.__setitem__(node, key, value)


class ProxyKind(DictKind):
    mutable = False

    def split(self, node: Any) -> Parts:
        return super().split(dict(node))

    def build(self, aux: Any, keys: Sequence[Any], children: list[Any]) -> Any:
        return types.MappingProxyType(DictKind(dict).build(aux, keys, children))


class CollectionKind(NodeKind):
    """Lists, deques and sets. `aux` is a deque's limit."""

    rebuilds = "always"

    def __init__(self, cls: type[Any]) -> None:
        super().__init__(cls)
        self.base: Any = next(base for base in (list, deque, set) if issubclass(cls, base))

    def split(self, node: Any) -> Parts:
        children = list(self.base.__iter__(node))
        return node.maxlen if self.base is deque else None, range(len(children)), children

    def shell(self, aux: Any) -> Any:
        return self.base.__new__(self.cls)

    def fill(self, node: Any, aux: Any, keys: Sequence[Any], children: list[Any]) -> None:
        self.base.__init__(node, children, *(() if aux is None else (aux,)))


class TupleKind(NodeKind):
    """Tuples, named or not, and frozen sets."""

    rebuilds = "with_children"
    mutable = False

    def __init__(self, cls: type[Any]) -> None:
        super().__init__(cls)
        self.base: Any = tuple if issubclass(cls, tuple) else frozenset
        self.struct = hasattr(cls, "n_sequence_fields")  # a named tuple written in C
        self.fields = getattr(cls, "__match_args__" if self.struct else "_fields", ())

    def split(self, node: Any) -> Parts:
        children = tuple(self.base.__iter__(node))
        named = self.fields and len(self.fields) == len(children)
        return None, tuple(self.fields) if named else range(len(children)), children

    def build(self, aux: Any, keys: Sequence[Any], children: list[Any]) -> Any:
        return self.cls(children) if self.struct else self.base.__new__(self.cls, children)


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
