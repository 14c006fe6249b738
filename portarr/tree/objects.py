"""Instances of Python classes, rebuilt attribute by attribute with none of their code run."""

import functools
import types
from collections.abc import Iterable, Sequence
from typing import Any

from portarr.dispatch.nodes import NodeKind, Parts
from portarr.tree.kinds import CollectionKind, DictKind

_attribute = object.__getattribute__


@functools.cache
def _inline_kind(cls: type) -> NodeKind:
    return CollectionKind(cls) if cls is list else DictKind(cls)


class RecordKind(NodeKind):
    """An object that is its attributes: those in its `__dict__`, its slots or both."""

    def __init__(self, cls: type[Any]) -> None:
        super().__init__(cls)
        self.has_dict = bool(cls.__dictoffset__)
        self.new: Any = (
            types.SimpleNamespace if issubclass(cls, types.SimpleNamespace) else object
        ).__new__
        self.slots = {
            name: member
            for base in reversed(cls.__mro__)
            if "__slots__" in vars(base)
            for name, member in vars(base).items()
            if isinstance(member, types.MemberDescriptorType)
        }

    def attributes(self, node: Any) -> dict[str, Any]:
        """The attributes that the rebuilt object gets, in a dict of their own."""
        found = {}
        if self.has_dict and (instance_dict := _attribute(node, "__dict__")) is not node:
            found = {**instance_dict}  # unless it is a dict whose items are its attributes
        for name in self.slots:
            try:
                found[name] = self.slots[name].__get__(node)
            except AttributeError:  # an unset slot
                continue
        return found

    def split(self, node: Any) -> Parts:
        attributes = self.attributes(node)
        return None, tuple(attributes), attributes.values()

    def shell(self, aux: Any) -> Any:
        return self.new(self.cls)

    def fill(self, node: Any, aux: Any, keys: Sequence[Any], children: list[Any]) -> None:
        slots = self.slots
        instance_dict: Any = self.has_dict and _attribute(node, "__dict__")
        for i, name in enumerate(keys):
            if name in slots:
                slots[name].__set__(node, children[i])
            else:
                instance_dict[name] = children[i]


class ObjectKind(RecordKind):
    """An object with attributes, slots or both, and the items of the container it may extend.

    The items of the dicts or lists named in `inline` count as the object's own children, so
    that a path reads `layer.weight` and not `layer._parameters.weight`.
    """

    def __init__(
        self, cls: type[Any], items: NodeKind | None = None, inline: Iterable[str] = ()
    ) -> None:
        super().__init__(cls)
        self.items, self.inline = items, tuple(inline)
        if items is not None:
            self.rebuilds, self.mutable = items.rebuilds, items.mutable
        elif self.inline:
            self.rebuilds = "always"

    def split(self, node: Any) -> Parts:
        attributes = self.attributes(node)
        keys: list[Any] = []
        children: list[Any] = []
        sections = []

        def take(name: str | None, kind: NodeKind, container: Any) -> None:
            aux, item_keys, items = kind.split(container)
            sections.append((name, type(container), aux, len(item_keys)))
            keys.extend(item_keys)
            children.extend(items)

        if self.items is not None:
            take(None, self.items, node)
        for name in self.inline:
            container: Any = attributes.get(name)
            if type(container) is list or isinstance(container, dict):
                take(name, _inline_kind(type(container)), attributes.pop(name))

        # An attribute that repeats an item, as a transformers output's do, is not a second child.
        places = {key: i for i, key in enumerate(keys)}
        names = []
        for name, value in attributes.items():
            if name in places and children[places[name]] is value:
                names.append((name, places[name]))
            else:
                names.append((name, len(keys)))
                keys.append(f"@{name}" if name in places else name)
                children.append(value)
        is_its_dict = isinstance(node, dict) and self.cls.__dictoffset__ and vars(node) is node
        return (tuple(sections), tuple(names), is_its_dict), tuple(keys), children

    def shell(self, aux: Any) -> Any:
        return super().shell(aux) if self.items is None else self.items.shell(aux[0][0][2])

    def build(self, aux: Any, keys: Sequence[Any], children: list[Any]) -> Any:
        if self.items is None or self.mutable:
            return super().build(aux, keys, children)
        _, _, items_aux, count = aux[0][0]
        node = self.items.build(items_aux, keys[:count], children[:count])
        self.fill(node, aux, keys, children)
        return node

    def fill(self, node: Any, aux: Any, keys: Sequence[Any], children: list[Any]) -> None:
        sections, names, is_its_dict = aux
        if is_its_dict:
            object.__setattr__(node, "__dict__", node)
        attributes, start = {}, 0
        for name, cls, section_aux, count in sections:
            section = section_aux, keys[start : start + count], children[start : start + count]
            start += count
            if name is not None:
                attributes[name] = _inline_kind(cls).build(*section)
            elif self.items is not None and self.mutable:
                self.items.fill(node, *section)
        attributes.update((name, children[i]) for name, i in names)
        super().fill(node, None, [*attributes], [*attributes.values()])
