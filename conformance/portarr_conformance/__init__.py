"""The suite that any portarr backend can run, and test helpers for library authors."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from portarr_conformance.compare import assert_close
    from portarr_conformance.routes import each_route

__all__ = ["assert_close", "each_route"]

_HOMES = {"assert_close": "compare", "each_route": "routes"}


def __getattr__(name: str) -> Any:
    # pytest imports this package in every project, so NumPy and portarr wait until they are used.
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
