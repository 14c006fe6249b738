"""Programs on MLX: as host kernels on a CPU, and as one `mx.compile` on a GPU."""

from collections.abc import Callable, Mapping

import mlx.core as mx

from portarr import TraceError
from portarr.plugin import (
    Array,
    Arrays,
    Executable,
    Host,
    Program,
    Scan,
    Site,
    Subprogram,
    register_runner,
)
from portarr_ext.host.runner import HostRunner
from portarr_ext.lowering.lower import Target
from portarr_ext.mlx import backend, linalg, metal, namespace, subprograms
from portarr_ext.mlx.arrays import on_gpu
from portarr_ext.mlx.evaluation import start
from portarr_ext.mlx.memory import MlxMemory
from portarr_ext.mlx.private import is_tracing

_MOST_CALLS = 50_000  # MLX has no loop, so a scan is unrolled
_READ_VALUES = {"while_loop", "counted_scan", "cond", "callback", *linalg.PRIMITIVES}


def _calls(program: Program) -> int:
    """How many calls a run makes."""
    calls = len(program.nodes)
    for node in program.nodes:
        times = node.primitive.length if isinstance(node.primitive, Scan) else 1
        calls += times * sum(map(_calls, node.programs))
    return calls


def _not_compiled(program: Program) -> str | None:
    for node in program.everywhere():
        if node.primitive.name in _READ_VALUES:
            return f"mx.compile cannot read values, as {node.primitive.name} must"
    return "mx.compile would unroll too long a loop" if _calls(program) > _MOST_CALLS else None


class MlxRunner(HostRunner):
    @property
    def jit(self) -> str | None:  # type: ignore[override]
        return "MLX" if on_gpu() else None

    def target(self, site: Site, inputs: Arrays = ()) -> Target | str:
        return "MLX compiles for its GPU" if on_gpu() else super().target(site, inputs)

    def declines(self, program: Program, inputs: Arrays) -> str | None:
        if not is_tracing() or (on_gpu() and not program.acts):
            return None
        if program.acts and (jit := backend.recorder(inputs)):  # it would have its effect once
            raise TraceError(
                f"a callback needs values, which {jit} hides; use portarr's in its place"
            )
        return "a transformation of MLX's cannot see into a kernel"

    def followed(self, subprogram: Subprogram, inputs: Arrays) -> Arrays | None:
        return subprograms.followed(subprogram, inputs)

    def guard(self, program: Program, arrays: Arrays) -> Callable[[list[Array]], bool]:
        known = [*map(backend.signature, arrays)]
        return lambda others: (
            [*map(backend.signature, others)] == known and not self.declines(program, others)
        )

    def numbers(self, values: Host, like: Array) -> Array:
        return super().numbers(values, like) if on_gpu() else backend.from_host(values, "")

    def can_branch(self, arrays: Arrays) -> bool:
        return not backend.recorder(arrays)

    def remat(self, body: Callable[..., Arrays], arrays: Arrays, again: bool) -> Arrays:
        arrays = mx.depends([*arrays], [*arrays]) if again else arrays
        return mx.checkpoint(lambda *given: body(*given))(*arrays)

    def prepare(self, program: Program, inputs: Arrays) -> Executable:
        executable = super().prepare(program, inputs)
        executable = self._compiled(executable, inputs) if on_gpu() else executable
        return executable._replace(run=_evaluating(executable.run, program.donations()))

    def _compiled(self, executable: Executable, inputs: Arrays) -> Executable:
        planned, run, _, _ = executable
        if not (reason := _not_compiled(planned)):
            jitted = namespace.compiled(run)
            blanks = (mx.zeros(x.shape, x.dtype) for x in inputs)  # with no graphs behind them
            reason = metal.too_wide(jitted(*blanks))
            run = run if reason else jitted
        if reason:
            return Executable(planned, run, f"MLX's own operations; {reason}", "native")
        return Executable(planned, run, "mx.compile", "kernel")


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


register_runner("mlx", MlxRunner(MlxMemory()))
