"""Programs on MLX, each as one `mx.compile` where that can take it and repays its time."""

import functools
import math
import os
import shutil
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path

import mlx.core as mx

from portarr import TraceError
from portarr.plugin import (
    Array,
    Arrays,
    Executable,
    Primitive,
    Program,
    Rows,
    Runner,
    Scan,
    register_runner,
)
from portarr_ext.mlx import backend, linalg, metal, namespace
from portarr_ext.mlx.arrays import on_gpu
from portarr_ext.mlx.evaluation import start

# On the CPU, mx.compile runs a C++ compiler for about a second for each kernel.
_LEAST_ELEMENTS, _LEAST_CALLS = 1 << 20, 1000
_MOST_CALLS = 50_000  # MLX has no loop, so a scan is unrolled
_MOST_STEPS = 350  # of a formula, which mx.compile cuts into kernels of about ten
_READ_VALUES = {"while_loop", "cond", "callback", *linalg.PRIMITIVES}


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


def _work(program: Program) -> tuple[int, int]:
    """How many calls a run makes, and how many elements they give."""
    calls = elements = 0
    for node in program.nodes:
        primitive, calls = node.primitive, calls + 1
        if isinstance(primitive, Rows):  # whose kernel spares several passes over memory
            elements += 4 * sum(map(math.prod, primitive.shapes))
            continue
        elements += sum(math.prod(y.type.shape) for y in node.results)
        times = primitive.length if isinstance(primitive, Scan) else 1
        for inner_calls, inner_elements in map(_work, node.programs):
            calls, elements = calls + times * inner_calls, elements + times * inner_elements
    return calls, elements


def _is_lengthy(primitive: Primitive) -> bool:
    steps = len(primitive.bodies[0].nodes) if isinstance(primitive, Rows) else 0
    return primitive.lengthy or steps > _MOST_STEPS


def _not_compiled(program: Program) -> str | None:
    calls, elements = _work(program)
    for node in program.everywhere():
        if node.primitive.name in _READ_VALUES:
            return f"mx.compile cannot read values, as {node.primitive.name} must"
    if not on_gpu() and calls < _LEAST_CALLS and elements < _LEAST_ELEMENTS:
        return "so little work would never repay mx.compile's time on a CPU"
    if not on_gpu() and any(_is_lengthy(node.primitive) for node in program.everywhere()):
        return "mx.compile would take minutes over so long a formula on a CPU"
    if calls > _MOST_CALLS:
        return "mx.compile would unroll too long a loop"
    return None if on_gpu() else cannot_build()


class MlxRunner(Runner):
    jit = "MLX"

    def can_branch(self, arrays: Arrays) -> bool:
        return not backend.recorder(arrays)

    def remat(self, body: Callable[..., Arrays], arrays: Arrays, again: bool) -> Arrays:
        arrays = mx.depends([*arrays], [*arrays]) if again else arrays
        return mx.checkpoint(lambda *given: body(*given))(*arrays)

    def prepare(self, program: Program, inputs: Arrays) -> Executable:
        planned, run, _, _ = super().prepare(program, inputs)
        if not (reason := _not_compiled(planned)):
            jitted = namespace.compiled(run)
            blanks = (mx.zeros(x.shape, x.dtype) for x in inputs)  # with no graphs behind them
            reason = metal.too_wide(jitted(*blanks)) if on_gpu() else None
            run = run if reason else jitted
        run = functools.partial(_untraced, run) if program.acts else run
        run = _evaluating(run, program.donations())
        if reason:
            return Executable(planned, run, f"MLX's own operations; {reason}", "native")
        return Executable(planned, run, "mx.compile", "kernel")


def _untraced(run: Callable[..., Arrays], *arrays: Array) -> Arrays:
    """`run`, whose effects a transformation of MLX's would have only once."""
    if jit := backend.recorder(arrays):
        raise TraceError(f"a callback needs values, which {jit} hides; use portarr's in its place")
    return run(*arrays)


def _evaluating(run: Callable[..., Arrays], donations: Mapping[int, int]) -> Callable[..., Arrays]:
    """`run`, after which a loop of its calls holds nothing of the earlier ones."""

    def evaluated(*arrays: Array) -> Arrays:
        outputs = [*run(*arrays)]
        # With no handle left on its old value, MLX can reuse an input's memory.
        for i, at in donations.items():
            arrays[at][...] = outputs[i]
            outputs[i] = arrays[at]
        start(outputs)
        return outputs

    return evaluated


register_runner("mlx", MlxRunner())
