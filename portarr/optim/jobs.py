"""The two ways in which a group takes its step: as a kernel, or as eager array code.

A rule may ask for sums over the whole tree. Both ways give their share of the first sum that is
not yet known, until all are; only then is anything written.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from portarr.dispatch.arrays import astype, dtype_of
from portarr.dispatch.backend import Array, Wrapper
from portarr.dispatch.dtypes import FLOATING
from portarr.dispatch.interpreter import staging
from portarr.dispatch.registry import backend_of, find_backend
from portarr.dispatch.routes import Kind
from portarr.errors import ArgumentError, ArgumentTypeError
from portarr.fusion.compiler import Columns, Compiler, Launch, choose
from portarr.fusion.graph import Graph
from portarr.fusion.namespace import RuleNamespace
from portarr.fusion.trace import Overwritten, why_untraceable
from portarr.optim.groups import Group
from portarr.optim.pairs import working_dtype
from portarr.optim.rule import Rule, users_classes
from portarr.optim.staged import StagedJob, whole_program
from portarr.optim.stepper import computing, stepper_of
from portarr.optim.trace import Row, Trace, applied, stored, traced
from portarr.standard.operands import SCALARS, as_operand, copy, filled
from portarr.standard.standin import NeedsShape
from portarr.transfer.array import move
from portarr.tree.path import quoted


def total_for(total: Array, like: Array) -> Array:
    """A sum over the tree, on the device of a parameter and in the dtype of its step."""
    backend = backend_of(like)
    place, dtype = backend.place(like), working_dtype(dtype_of(like))
    if place is None or isinstance(backend, Wrapper):
        return astype(total, dtype)
    return move(total, backend, place, dtype, None)


class KernelJob:
    """A traced step. With `delta` its first output is the change, and not the new parameter."""

    compiler: Compiler
    kind: Kind
    reason: str

    def __init__(self, group: Group, trace: Trace, scalars: Sequence[float], inplace: bool) -> None:
        self.group, (graph, self.shares, self.changed, into) = group, trace
        # The sums are not known yet; a compiler looks only at what sort of arrays it is given.
        columns = [*group.columns, *[group.columns[0]] * len(self.shares)]
        into = into if inplace else (None,) * len(into)
        self.step = Launch(graph, columns, group.shapes, scalars, into, findings=group.findings)

    def launch(self, totals: Sequence[Array], graph: Graph | None = None) -> Launch:
        """The launch of the step itself, or of one of its shares."""
        if not self.shares:
            return self.step
        group, step = (
            self.group,
            replace(self.step, graph=graph, into=(None,)) if graph else self.step,
        )
        known = totals[: len(step.graph.inputs) - len(group.columns)]
        sums = [[total_for(total, group.columns[0][0])] * len(group.shapes) for total in known]
        return replace(step, columns=[*group.columns, *sums])

    def share(self, totals: Sequence[Array]) -> list[Array]:
        if len(totals) >= len(self.shares):
            return []
        return list(self.compiler.run([self.launch(totals, self.shares[len(totals)])])[0][0])

    def results(self, outputs: Columns) -> Columns:
        """The group's columns after the step, given the launch's outputs."""
        columns = list(self.group.columns)
        for slot, column in zip(self.changed, outputs, strict=True):
            columns[slot] = column
        return columns


class _Pending(BaseException):
    """Carries one array's share of a sum that is not yet known."""


class EagerJob:
    """A step by the backend's own functions, one array at a time. It overwrites nothing."""

    def __init__(self, group: Group, rule: Rule, delta: bool, kind: Kind, reason: str) -> None:
        self.group, self.rule, self.delta, self.kind, self.reason = group, rule, delta, kind, reason
        # Kernels decline such arrays, so only here need each be asked.
        for i, dx in zip(group.indices, group.columns[1], strict=True):
            if special := group.backend.special(dx):
                path = quoted(group.layout.entries[i].path)
                raise ArgumentTypeError(f"the gradient at {path} is {special}")
        self.trusted = not users_classes(rule)
        self.done: dict[int, list[Array]] = {}

    def share(self, totals: Sequence[Array]) -> list[Array]:
        shares = []
        for n, row in enumerate(zip(*self.group.columns, strict=True)):
            if n not in self.done:
                with computing(self.group.backend, row[0]), np.errstate(all="ignore"):
                    try:
                        self.done[n] = self._step(row, totals)
                    except _Pending as pending:
                        dtype = working_dtype(dtype_of(row[0]))
                        share = self._conform(pending.args[0], row[0], (), dtype)
                        shares.append(stepper_of(self.group.backend).whole(share))
        return shares

    def results(self) -> Columns:
        """The group's columns after the step."""
        return [*zip(*(self.done[n] for n in range(len(self.done))), strict=True)]

    def _step(self, row: Sequence[Array], totals: Sequence[Array]) -> list[Array]:
        backend, x = self.group.backend, row[0]
        dtype, known = working_dtype(dtype_of(x)), iter(totals)

        def tree_sum(term: Any) -> Array:
            for total in known:
                return total_for(total, x)
            raise _Pending(backend.xp.sum(term) if find_backend(term) else term)

        inputs = [astype(a, dtype) if dtype_of(a) in FLOATING else a for a in row]
        start = inputs[0]
        # It may write `dx += ...`, as it can when traced.
        if not self.trusted and (backend.mutable or isinstance(backend, Wrapper)):
            inputs = [*map(copy, inputs)]
        xp = RuleNamespace(x, dtype, tree_sum)
        step, state = applied(self.rule, self.group.entry.form, self.group.t, xp, inputs)
        step = self._conform(step, x, x.shape, dtype)
        new = [
            self._conform(-step if self.delta else start - step, x, x.shape, dtype_of(x)),
            row[1],
        ]
        for old, value in zip(row[2:], state, strict=True):
            value = self._conform(value, old, old.shape, stored(dtype_of(old)))
            shared = value is not old and any(value is other for other in (*row, *new))
            new.append(copy(value) if shared else value)
        return new

    def _conform(self, value: Any, like: Array, shape: Any, dtype: str) -> Array:
        """A result of the rule as an array of that shape and dtype."""
        backend, shape = self.group.backend, tuple(shape)
        if type(value) in SCALARS or isinstance(value, np.generic):
            return filled(like, shape, dtype, as_operand(value))
        name = f"{type(self.rule).__name__}.apply"
        if find_backend(value) is not backend:
            raise ArgumentTypeError(f"{name} returned a {type(value).__name__}, not an xp array")
        if tuple(value.shape) != shape:
            if value.ndim:
                raise ArgumentError(
                    f"{name} returned shape {tuple(value.shape)} in place of {shape}, at "
                    f"{quoted(self.group.entry.path)} or a parameter like it"
                )
            value = copy(backend.xp.broadcast_to(value, shape))
        return astype(value, dtype)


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
        return EagerJob(group, rule, delta, "generic", why_untraceable(type(rule).__name__, error))
    # At each step, since a compiler declines for more than the arrays, as inside torch.func.
    compiler, reason = choose(group.backend, job.step)
    if compiler is None:
        return EagerJob(group, rule, delta, "generic", reason)
    job.compiler, job.kind, job.reason = compiler, compiler.kind, reason
    return job
