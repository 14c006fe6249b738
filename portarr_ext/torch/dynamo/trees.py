"""Taking arguments and results apart in Python that dynamo can follow, as it cannot portarr's walk.

By following it, dynamo guards the tree's structure and takes its tensors as inputs of the graph.
"""

import collections
import functools
import types
from collections.abc import Sequence
from typing import Any, TypeAlias

import torch

from portarr.tree.classify import action_of
from portarr.tree.kinds import Sealed
from portarr.tree.objects import RecordKind
from portarr_ext.torch import private

Skeleton: TypeAlias = tuple[str, Any, tuple[Any, ...]]
"""A tree without its leaves and objects: its form, what that form needs, and its children."""

_FORMS = {
    **dict.fromkeys((float, int), "leaf"),
    **dict.fromkeys((type(None), bool, str, bytes, complex, torch.dtype, torch.device), "value"),
    **dict.fromkeys((list, tuple, set, frozenset, torch.Size), "collection"),
    **dict.fromkeys((dict, collections.OrderedDict), "dict"),
    **dict.fromkeys((types.FunctionType, types.BuiltinFunctionType, types.ModuleType), "object"),
    types.MethodType: "method",
    functools.partial: "partial",
}
_DEEPEST = 40


@torch.compiler.assume_constant_result
def _form_of(cls: type) -> str:
    """How to take an instance apart, so that portarr's walk finds the same in its copy."""
    if cls in _FORMS:
        return _FORMS[cls]
    if issubclass(cls, tuple):
        return "named tuple" if hasattr(cls, "_make") and not cls.__dictoffset__ else "unknown"
    try:
        kind = action_of(object.__new__(cls))
    except TypeError:  # it extends a class that is written in C
        return "unknown"
    if isinstance(kind, Sealed):
        return "object"
    module = issubclass(cls, torch.nn.Module) and not cls.__module__.startswith("torch._")
    return "record" if type(kind) is RecordKind or module else "unknown"


@torch.compiler.assume_constant_result
def _slots_of(cls: type) -> str:
    return " ".join(RecordKind(cls).slots)


@torch.compiler.assume_constant_result
def _is_from_outside(name: str) -> bool:
    return private.is_from_outside(name)


class Parts:
    """What `split` takes out of trees."""

    def __init__(self) -> None:
        self.leaves: list[Any] = []
        """Tensors, floats and ints, any of which may be symbolic."""
        self.objects: list[Any] = []
        """Functions, and whatever else only its identity stands for."""
        self.unknown: str | None = None
        """What could not be taken apart, such as "a deque"."""

    def add_object(self, x: Any) -> int:
        """Add `x` to the objects, and return its position among them."""
        if torch.compiler.is_dynamo_compiling() and not _is_from_outside("x"):
            self.unknown = f"a {type(x).__name__} that the compiled caller makes"
        else:
            id(x)  # dynamo would otherwise take any closure of the same code for this one
            self.objects.append(x)
        return len(self.objects) - 1

    def split(self, x: Any, depth: int = 0) -> Skeleton:
        """The skeleton of a tree. The rest of it is added to these parts."""
        cls = type(x)
        if isinstance(x, torch.Tensor):
            form = "leaf"
        elif isinstance(x, type):
            form = "value"
        else:
            form = _form_of(cls) if depth < _DEEPEST and self.unknown is None else "unknown"
        detail: Any = None
        children: Any = ()
        if form == "leaf":
            detail = len(self.leaves)
            self.leaves.append(x)
        elif form == "object":
            detail = self.add_object(x)
        elif form == "value":
            detail = x
        elif form in ("collection", "named tuple"):
            detail, children = cls, x
        elif form == "dict":
            detail, children = cls, x.items()
        elif form == "method":
            children = x.__func__, x.__self__
        elif form == "partial":
            children = x.func, x.args, x.keywords
        elif form == "record":
            attributes = dict(x.__dict__) if hasattr(x, "__dict__") else {}
            for name in _slots_of(cls).split():
                if hasattr(x, name):
                    attributes[name] = getattr(x, name)
            detail, children = (cls, tuple(attributes)), attributes.values()
        elif self.unknown is None:
            self.unknown = f"a {cls.__name__}"
        return form, detail, tuple([self.split(child, depth + 1) for child in children])


def joined(skeleton: Skeleton, leaves: Sequence[Any], objects: Sequence[Any]) -> Any:
    """The tree that was split into these."""
    form, detail, inside = skeleton
    if form == "leaf":
        return leaves[detail]
    if form == "object":
        return objects[detail]
    if form == "value":
        return detail
    children = [joined(child, leaves, objects) for child in inside]
    if form == "named tuple":
        return detail(*children)
    if form == "method":
        return types.MethodType(children[0], children[1])
    if form == "partial":
        return functools.partial(children[0], *children[1], **children[2])
    if form == "record":
        record = object.__new__(detail[0])
        for name, child in zip(detail[1], children, strict=True):
            object.__setattr__(record, name, child)
        return record
    return detail(children)
