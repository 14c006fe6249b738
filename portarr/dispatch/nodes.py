"""What a tree asks of a container's class. A backend answers for its library's classes."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

Mark: TypeAlias = Literal["parameter", "frozen", "state", "counter", "derived", "host"]
"""What a node says of the arrays under one of its children.

- parameter: its replacement goes through `Backend.as_parameter`; overrides `frozen`.
- frozen: it does not train.
- state: a cast never takes it below float32.
- counter: a cast leaves it alone.
- derived: a checkpoint need not have it.
- host: it stays on the host when its owner moves to a device of the backend in `NodeKind.host`.
"""

Parts: TypeAlias = tuple[Any, Sequence[Any], Iterable[Any]]
"""What else rebuilding needs (hashable), each child's key (a tuple or range), and the children."""


class NodeKind:
    """How one class is taken apart and rebuilt.

    A mutable kind defines `shell` and `fill`, which lets it close a cycle. Others define `build`.
    """

    rebuilds: Literal["always", "with_children", "with_arrays"] = "with_arrays"
    mutable = True
    pinned: tuple[str, str] | None = None
    """The one backend whose arrays the node can hold, and the remedy for a user who asks more."""
    host: str | None = None
    """The device, such as "torch:cpu", of what the node marks as staying on the host."""

    brief: "NodeKind | None" = None
    """A quicker kind for a program's arguments, whose children are only arrays and numbers."""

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
        """Whether a checkpoint holds this child. It holds none that belongs to this process."""
        return True

    def marks(self, node: Any) -> Iterable[tuple[Any, Mark]]:
        """Values under `node`, each with what the node says of the arrays in it."""
        return ()

    def expecting(self, node: Any, saved: Any) -> Any:
        """What `load` fills in place of a node that describes arrays, or makes them only later.

        `saved` is what the file has there, in plain containers. Its arrays, and the result's new
        ones, are `Blank`s.
        """
        return node

    def current(self, node: Any) -> Any:
        """The tree in `node` that running a model may replace, such as a running mean."""
        return None

    def catch_up(self, node: Any, value: Any) -> None:
        """Give `node` the `current` value of its copy, on which `value_and_grad` ran the model."""


@dataclass(frozen=True, eq=False)
class Blank:
    """Stands for an array that is still to be loaded."""

    shape: tuple[int, ...]
    device: str | None = None
    """Where the array goes. With None, it goes where the tree's other arrays are."""
    arrange: Callable[[Any], Any] | None = None
    """What lays out the array once it is on that device."""
