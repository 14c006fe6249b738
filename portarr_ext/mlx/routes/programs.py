"""Programs on MLX, each as one `mx.compile` where that can take it and repays its time."""

import contextlib
import math
from collections.abc import Callable
from typing import Any

import mlx.core as mx

from portarr.dispatch.interpreter import Site
from portarr.plugin import Array
from portarr.program.program import Program, Value
from portarr.program.runner import Arrays, Executable, Runner, on_host, register_runner
from portarr_ext.mlx import backend, linalg, metal, namespace
from portarr_ext.mlx.arrays import on_gpu
from portarr_ext.mlx.routes.fusion import cannot_build

# On the CPU, mx.compile runs a C++ compiler for about a second for each kernel.
_LEAST_ELEMENTS, _LEAST_CALLS = 1 << 20, 1000
_MOST_CALLS = 50_000  # MLX has no loop, so a scan is unrolled
_READ_VALUES = {"while_loop", "cond", *linalg.PRIMITIVES}


def _work(program: Program) -> tuple[int, int]:
    """How many calls a run makes, and how many elements they give."""
    calls = elements = 0
    for node in program.nodes:
        calls, elements = calls + 1, elements + sum(math.prod(y.type.shape) for y in node.results)
        for body in getattr(node.primitive, "bodies", ()):
            times, (own_calls, own_elements) = getattr(node.primitive, "length", 1), _work(body)
            calls, elements = calls + times * own_calls, elements + times * own_elements
    return calls, elements


def _not_compiled(program: Program) -> str | None:
    calls, elements = _work(program)
    for node in program.everywhere():
        if node.primitive.name in _READ_VALUES:
            return f"mx.compile cannot read values, as {node.primitive.name} must"
    if not on_gpu() and calls < _LEAST_CALLS and elements < _LEAST_ELEMENTS:
        return "so little work would never repay mx.compile's time on a CPU"
    if calls > _MOST_CALLS:
        return "mx.compile would unroll too long a loop"
    return None if on_gpu() else cannot_build()


class MlxRunner(Runner):
    jit = "MLX"

    def prepare(self, program: Program, inputs: Arrays) -> Executable:
        program, run, _ = super().prepare(program, inputs)
        if not (reason := _not_compiled(program)):
            jitted = namespace.compiled(run)
            blanks = (mx.zeros(x.shape, x.dtype) for x in inputs)  # with no graphs behind them
            reason = metal.too_wide(jitted(*blanks)) if on_gpu() else None
            run = run if reason else jitted
        how = f"MLX's own operations; {reason}" if reason else "mx.compile"
        return Executable(program, _evaluating(run), how)

    def number(self, site: Site, value: Value, number: Any) -> Any:
        return backend.from_host(on_host(value, number), "")


def _evaluating(run: Callable[..., Arrays]) -> Callable[..., Arrays]:
    """`run`, after which a loop of its calls holds nothing of the earlier ones."""

    def evaluated(*arrays: Array) -> Arrays:
        outputs = run(*arrays)
        with contextlib.suppress(ValueError):  # inside the user's own mx.compile
            mx.async_eval(outputs)
        return outputs

    return evaluated


register_runner("mlx", MlxRunner())
