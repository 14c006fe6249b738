"""What `value_and_grad` asks of a library's own autodiff."""

from collections.abc import Callable
from typing import TypeAlias

from portarr.dispatch.backend import Array
from portarr.errors import ArgumentTypeError

Differentiable: TypeAlias = Callable[[list[Array]], tuple[Array, list[Array]]]
"""From a list of arrays to a real 0-d loss, and other arrays that are not differentiated."""

Differentiated: TypeAlias = tuple[Array, list[Array], list[Array | None]]
"""The loss, the other arrays, and a gradient for each input: None if the loss never met it."""


class Autodiff:
    """Reverse-mode differentiation of functions on lists of one backend's arrays."""

    def value_and_grad(self, f: Differentiable, arrays: list[Array]) -> Differentiated:
        """Call `f` once. Each gradient is an array of its own, of its input's dtype and device."""
        raise NotImplementedError

    def stop_gradient(self, x: Array) -> Array:
        """The values of `x`, as a constant."""
        raise NotImplementedError

    def stored_grad(self, x: Array) -> Array | None:
        """The gradient that the library keeps on `x`. Errors are worded to follow its path."""
        raise ArgumentTypeError("is of a backend that keeps no .grad; use value_and_grad")


registered: dict[str, Autodiff] = {}


def register_autodiff(backend: str, autodiff: Autodiff) -> None:
    """Use `autodiff`, and not the tape, for the backend of that name.

    Call it from the backend's `routes`, which are imported before the first gradient is taken.

    >>> register_autodiff("example", Autodiff())
    """
    if not isinstance(backend, str) or not isinstance(autodiff, Autodiff):
        raise ArgumentTypeError("register_autodiff takes a backend's name and an Autodiff instance")
    registered[backend.lower()] = autodiff
