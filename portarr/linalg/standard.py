"""The standard's `linalg`, as functions that find the namespace from their arguments."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from portarr.dispatch.arrays import common_backend
from portarr.dispatch.namespace import namespace_of

F = TypeVar("F", bound=Callable[..., Any])


def dispatching(standard: F) -> F:
    """Make one of the standard's functions a function of `portarr.linalg`."""
    name = standard.__name__

    @functools.wraps(standard)
    def function(*args: Any, **options: Any) -> Any:
        xp = namespace_of(common_backend(name, [*args, *options.values()]))
        return getattr(xp.linalg, name)(*args, **options)

    function.__module__ = "portarr.linalg"
    function.__doc__ = f"The standard's `linalg.{name}`, from the namespace of its arguments."
    return cast(F, function)
