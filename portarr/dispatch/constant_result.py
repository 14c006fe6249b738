"""Keeping portarr's caches and lazy imports out of the sight of compilers that trace Python."""

from collections.abc import Callable
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])

TRACER = "torch._dynamo"
"""The module of the one such compiler that is known."""


def constant_result(function: F) -> F:
    """Mark a function that a tracer should call, not follow. It must return a name or a number."""
    # All that torch.compiler.assume_constant_result does, without importing torch.
    vars(function)["_dynamo_marked_constant"] = True
    return function
