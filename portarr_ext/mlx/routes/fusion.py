"""Fused kernels and optimiser steps through `mx.compile`."""

import contextlib
import functools
import math
import os
import shutil
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Literal

import mlx.core as mx

from portarr.dispatch.escapes import is_differentiating
from portarr.dispatch.namespace import namespace_of
from portarr.fusion import Columns, Compiler, Graph, Launch, evaluate, register_compiler
from portarr.fusion.compiler import exclusive
from portarr.fusion.graph import OPERATIONS
from portarr.plugin import Array, Stepper, register_stepper
from portarr_ext.mlx import backend, metal, namespace
from portarr_ext.mlx.arrays import on_gpu

# On the CPU, mx.compile runs a C++ compiler for seconds, to save nanoseconds for each element.
_WORTH_COMPILING = 1 << 18


@functools.cache
def cannot_build() -> str | None:
    """What MLX lacks to build a kernel for the CPU. It would raise only as it evaluates."""
    # As `compile` in mlx/backend/cpu/compiled.cpp names it.
    folder = Path(os.environ.get("TMPDIR", "/tmp"), "mlx", mx.__version__, "cpu")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:
        return f"MLX cannot write its kernels to {folder}; set TMPDIR to a folder that it can"
    return None if shutil.which("g++") else "MLX builds kernels for the CPU with g++; install it"


class Lazy(Compiler):
    """The graph as MLX's own operations, one by one."""

    name = "MLX's own operations"
    operations = OPERATIONS
    kind: Literal["native", "kernel"] = "native"
    broadcasts = True
    repays = math.inf  # a program is compiled whole

    def function(self, graph: Graph) -> Callable[..., list[Array]]:
        return functools.partial(
            evaluate,
            graph,
            backend,
            xp=namespace_of(backend) if is_differentiating(backend) else None,
        )

    def run(self, launches: Sequence[Launch]) -> list[Columns]:
        results = [self._outputs(launch) for launch in launches]
        if exclusive(launches):
            # With no handle left on its old value, MLX can reuse an input's memory.
            for launch, columns in zip(launches, results, strict=True):
                for n, slot in enumerate(launch.into):
                    if slot is not None:
                        columns[n] = [*map(_overwrite, launch.columns[slot], columns[n])]
        return results

    def _outputs(self, launch: Launch) -> Columns:
        function, dtype = self.function(launch.graph), backend.dtype(launch.graph.dtype)
        # Arrays, since mx.compile would compile again for each new Python number.
        scalars = [mx.array(value, dtype) for value in launch.scalars]
        pairs = zip(zip(*launch.columns, strict=True), launch.shapes, strict=True)
        rows = [function(row, scalars, tuple(shape)) for row, shape in pairs]
        if launch.graph.total:
            return [[mx.sum(mx.stack([row[0] for row in rows]))]]
        # New handles: an output may be an input, and a handle can be written to.
        return [[*map(mx.array, column)] for column in zip(*rows, strict=True)]


class Compiled(Lazy):
    name = "mx.compile"
    kind = "kernel"

    def declines(self, launch: Launch) -> str | None:
        if is_differentiating(backend):
            return "MLX's gradient of a compiled graph differs at kinks and infinities"
        if on_gpu():
            return _too_wide(launch.graph, len(launch.scalars))
        if sum(map(math.prod, launch.shapes)) < _WORTH_COMPILING:
            return "so few elements would never repay the compiler's time on a CPU"
        return cannot_build()

    def function(self, graph: Graph) -> Callable[..., list[Array]]:
        return _compiled(graph)


@functools.lru_cache(1024)
def _compiled(graph: Graph) -> Callable[..., list[Array]]:
    return namespace.compiled(lambda *args: evaluate(graph, backend, *args))


@functools.lru_cache(1024)
def _too_wide(graph: Graph, scalars: int) -> str | None:
    row = [mx.zeros(() if one else (2,), backend.dtype(dtype)) for dtype, one in graph.inputs]
    numbers = [mx.zeros((), backend.dtype(graph.dtype)) for _ in range(scalars)]
    return metal.too_wide(_compiled(graph)(row, numbers, (2,)))


def _overwrite(x: Array, new: Array) -> Array:
    x[...] = new
    return x


class MlxStepper(Stepper):
    def overwrite(self, x: Array, new: Array) -> Array:
        return _overwrite(x, new)

    def settle(self, arrays: list[Array]) -> list[Array]:
        # Unevaluated, each step would keep all earlier ones alive.
        with contextlib.suppress(ValueError):  # inside the user's own mx.compile
            mx.eval(arrays)
        return arrays


register_compiler("mlx", Lazy())
register_compiler("mlx", Compiled())
register_stepper("mlx", MlxStepper())
