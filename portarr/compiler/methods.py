"""How a type checker tells that `compile` decorates a method: by its first parameter's name.

Such a method keeps its own type, since no other type binds, overrides and is overridden as it does.
"""

from typing import Any, Protocol, TypeVar

R_co = TypeVar("R_co", covariant=True)


class TakesAnything(Protocol[R_co]):
    """A function whose parameters are unknown, which would pass for a method too."""

    def __call__(self, of_any_name: Any, *args: Any, **kwargs: Any) -> R_co: ...


class TakesSelf(Protocol):
    def __call__(function, self: Any, *args: Any, **kwargs: Any) -> object: ...


class TakesCls(Protocol):
    def __call__(function, cls: Any, *args: Any, **kwargs: Any) -> object: ...


Method = TypeVar("Method", bound=TakesSelf | TakesCls)
