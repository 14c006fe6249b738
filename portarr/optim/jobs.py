"""How a group takes its step: as one kernel, or an array at a time.

A rule may ask for sums over the whole tree. Both ways give their share of the first sum that is
not yet known, until all are; only then is anything written.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TypeAlias

from portarr.dispatch.backend import Array, Wrapper
from portarr.dispatch.interpreter import site_of, staging
from portarr.dispatch.routes import Kind
from portarr.fusion.compiler import Columns, Compiler, Launch, choose
from portarr.fusion.graph import Graph
from portarr.fusion.table import program_compilers
from portarr.fusion.trace import Overwritten, why_untraceable
from portarr.optim.by_array import EagerJob, total_for
from portarr.optim.groups import Group
from portarr.optim.staged import StagedJob, whole_program
from portarr.optim.trace import Row, Trace, traced
from portarr.standard.standin import NeedsShape


class KernelJob:
    """A group's traced step, and the compiler that runs it as one kernel."""

    compiler: Compiler
    kind: Kind
    reason: str

    def __init__(self, group: Group, trace: Trace, scalars: Sequence[float], inplace: bool) -> None:
        self.group, self.shares, self.changed = group, trace.shares, trace.changed
        # The sums are not known yet; a compiler looks only at what sort of arrays it is given.
        columns = [*group.columns, *[group.columns[0]] * len(self.shares)]
        into = trace.into if inplace else (None,) * len(trace.into)
        self.step = Launch(
            trace.graph, columns, group.shapes, scalars, into, findings=group.findings
        )

    def launch(self, totals: Sequence[Array], graph: Graph | None = None) -> Launch:
        """The launch of the step itself, or of one of its shares."""
        if not self.shares:
            return self.step
        group = self.group
        step = replace(self.step, graph=graph, into=(None,)) if graph else self.step
        known = totals[: len(step.graph.inputs) - len(group.columns)]
        sums = [[total_for(total, group.columns[0][0])] * len(group.shapes) for total in known]
        return replace(step, columns=[*group.columns, *sums])

    def share(self, totals: Sequence[Array]) -> list[Array]:
        """The group's share of the first sum that is not in `totals`, if the rule asks for one."""
        if len(totals) >= len(self.shares):
            return []
        return list(self.compiler.run([self.launch(totals, self.shares[len(totals)])])[0][0])

    def results(self, outputs: Columns) -> Columns:
        """The group's columns after the step, given the launch's outputs."""
        columns = list(self.group.columns)
        for slot, column in zip(self.changed, outputs, strict=True):
            columns[slot] = column
        return columns


Job: TypeAlias = KernelJob | EagerJob | StagedJob


def jobs_of(group: Group, inplace: bool, delta: bool) -> Iterator[Job]:
    """How a group will take its step. Nothing is computed yet."""
    if not isinstance(group.t, int) or group.backend.follows_python():
        rule = group.entry.rule._at(group.t)
        yield EagerJob(group, rule, delta, "native", "the enclosing jit fuses the rule")
        return
    try:
        yield _job(group, inplace, delta, shaped=False)
    except NeedsShape:
        for part in group.split(group.shapes):
            yield _job(part, inplace, delta, shaped=True)


def _job(group: Group, inplace: bool, delta: bool, shaped: bool) -> Job:
    rule, capture = group.entry.rule._at(group.t), whole_program()
    if isinstance(group.backend, Wrapper) and capture is None:
        kind: Kind = "generic" if staging() is None else "native"
        return EagerJob(group, rule, delta, kind, "the step is itself being followed")
    try:
        row = Row.of(group, shaped, delta)
        if capture and isinstance(group.backend, Wrapper):
            return StagedJob(group, row, capture)
        job = KernelJob(group, *traced(group.traces, rule, group.t, row), inplace)
    except (NeedsShape, Overwritten):
        raise
    except Exception as error:
        eager = EagerJob(group, rule, delta, "generic", why_untraceable(type(rule).__name__, error))
        return eager.as_program() if program_compilers(*site_of(group.columns[0][0])) else eager
    # At each step, since a compiler declines for more than the arrays, as inside torch.func.
    compiler, reason = choose(group.backend, job.step)
    if compiler is None:
        return EagerJob(group, rule, delta, "generic", reason)
    job.compiler, job.kind, job.reason = compiler, compiler.kind, reason
    return job
