"""Taking each of a backend's fusion compilers in turn, and sparing a library's own compiler."""

import importlib
from collections.abc import Callable, Iterator
from typing import Any

from portarr.dispatch.device import resolve
from portarr.fusion.compiler import compilers


def each_compiler(device: Any) -> Iterator[str]:
    """Loop over the ways in which `device` runs a step or a fused function, eager code last.

    In the loop's body the compiler is the only one; what it declines runs eagerly.
    """
    backend = resolve(device)[0]
    backend.load_routes()
    registered = compilers.get(backend.name, [])
    try:
        for compiler in registered:
            compilers[backend.name] = [compiler]
            yield compiler.name
        compilers[backend.name] = []
        yield "eager code"
    finally:
        compilers[backend.name] = registered


def in_one_piece(f: Callable[..., Any], device: Any) -> Callable[..., Any]:
    """`f`, compiled once for a library that would compile each of its steps for each shape.

    The library's own functions and gradient rules run either way, which `portarr.compile` would
    replace with portarr's.
    """
    return importlib.import_module("jax").jit(f) if resolve(device)[0].name == "jax" else f
