"""How trees enter MLX's modules."""

import sys
from collections.abc import Iterator
from typing import Any

from portarr.dispatch.nodes import Mark
from portarr.plugin import NodeKind, ObjectKind
from portarr.tree.kinds import DictKind


class _Module(ObjectKind):
    pinned = "mlx", "move its parameters() instead"

    def marks(self, node: Any) -> Iterator[tuple[Any, Mark]]:
        for key, value in node.items():
            # Freezing lists a module's own keys; a submodule answers for itself.
            if key.startswith("_") or (key in node._no_grad and not _is_module(type(value))):
                yield value, "frozen"


def _is_module(cls: type) -> bool:
    nn = sys.modules.get("mlx.nn")
    return nn is not None and issubclass(cls, nn.Module)


def kind_of(cls: type) -> NodeKind | None:
    """The kind of one of MLX's classes, where it is not a plain object."""
    return _Module(cls, DictKind(cls)) if _is_module(cls) else None
