"""A node that has no kernel, inside a run of kernels."""

from collections.abc import Callable
from typing import Any

from portarr.program.program import Kernels, Program


class LibraryCall(Kernels):
    """The kernels around it wait while `function` computes it by the backend's own calls."""

    def __init__(self, inside: Program, function: Callable[..., Any], keeps: bool) -> None:
        super().__init__("library_call", inside, function)
        self.keeps = keeps
        """Whether the function may keep its arguments, and so needs copies."""
