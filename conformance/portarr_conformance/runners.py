"""Running programs with and without a backend's runner, and sparing a library's own compiler."""

import importlib
from collections.abc import Callable, Iterator
from typing import Any

from portarr.dispatch.device import resolve
from portarr.program.runner import runners


def each_runner(device: Any) -> Iterator[str]:
    """Loop over the ways in which `device` runs a step or a fused function.

    The first is the backend's own runner, if it has one, and the last is a plan of its calls.
    """
    backend = resolve(device)[0]
    backend.load_routes()
    if (registered := runners.get(backend.name)) is None:
        yield "a plan"
        return
    yield type(registered).__name__
    try:
        del runners[backend.name]
        yield "a plan"
    finally:
        runners[backend.name] = registered


def in_one_piece(f: Callable[..., Any], device: Any) -> Callable[..., Any]:
    """`f`, compiled once for a library that would compile each of its steps for each shape.

    The library's own functions and gradient rules run either way, which `portarr.compile` would
    replace with portarr's.
    """
    return importlib.import_module("jax").jit(f) if resolve(device)[0].name == "jax" else f
