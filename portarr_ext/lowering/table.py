"""A target's rules, by the name of their primitive."""

from collections.abc import Callable
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])


class Rules:
    """Each function takes a primitive's arguments, after the primitive if that holds more."""

    def __init__(self, base: "Rules | None" = None) -> None:
        self.lowers: dict[str, Callable[..., Any]] = {**base.lowers} if base else {}
        """They take the `Lowering` first, and a `View` for each array. An operation that has none
        is lowered as its generic body."""
        self.limits: dict[str, Callable[..., bool]] = {**base.limits} if base else {}
        """Whether to lower it at all, with a `Type` for each array. If not, it keeps its route."""

    def add(self, name: str, limit: Callable[..., bool] | None = None) -> Callable[[F], F]:
        def added(lower: F) -> F:
            self.lowers[name] = lower
            self.limits.update({name: limit} if limit else {})
            return lower

        return added


SHARED = Rules()
