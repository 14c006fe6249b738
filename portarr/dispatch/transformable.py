"""How a function can take part in its own transformation, as a compiled one does."""

from collections.abc import Callable, Hashable
from typing import Any


class Transformable:
    """A function that `value_and_grad` and `vmap` ask for the transformed function."""

    def transformed(
        self, transformation: Callable[..., Any], *options: tuple[str, Hashable]
    ) -> Callable[..., Any]:
        """A function that gives what `transformation` gives for a plain call of this one."""
        raise NotImplementedError
