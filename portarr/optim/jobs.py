"""The two ways in which a group takes its step: as a kernel, or as eager array code.

A rule may ask for sums over the whole tree. Both ways give their share of the first sum that is
not yet known, until all are; only then is anything written.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from portarr.dispatch.arrays import astype, dtype_of
from portarr.dispatch.backend import Array, Wrapper
from portarr.dispatch.dtypes import FLOATING, HALF
from portarr.dispatch.registry import backend_of, find_backend
from portarr.dispatch.routes import Kind
from portarr.errors import ArgumentError, ArgumentTypeError
from portarr.fusion.compiler import Columns, Compiler, Launch, choose
from portarr.fusion.graph import Graph
from portarr.fusion.namespace import RuleNamespace
from portarr.fusion.trace import Overwritten, Tracer, Untraceable, excuse
from portarr.optim.groups import Group
from portarr.optim.pairs import working_dtype
from portarr.optim.rule import Rule, built_in
from portarr.optim.state import nest, sketch, unnest
from portarr.optim.stepper import computing, stepper_of
from portarr.standard.operands import SCALARS, as_operand, copy, filled
from portarr.standard.standin import UNKNOWN, NeedsShape
from portarr.transfer.array import move
from portarr.tree.path import quoted


def _advance(group: Group, rule: Rule, xp: Any, row: Sequence[Any]) -> tuple[Any, list[Any]]:
    """The step, and the new state's arrays."""
    form, name = group.entry.form, type(rule).__name__
    result = rule.apply(xp, nest(form, iter(row[2:])), row[0], row[1], group.t)
    if not isinstance(result, tuple) or len(result) != 2 or result[1] is None:
        raise ArgumentTypeError(f"{name}.apply must return (new state, step)")
    state: list[Any] = []
    if (new := unnest(result[0], state)) != form and sketch(new) != sketch(form):
        raise ArgumentTypeError(
            f"{name}.apply returned a state of the form {sketch(new)}, but init gave "
            f"{sketch(form)}; a state keeps its form"
        )
    return result[1], state


def _stored(x: Array) -> str:
    return "float32" if dtype_of(x) in HALF else dtype_of(x)


def beside(total: Array, like: Array) -> Array:
    """A sum over the tree, on the device of a parameter and in the dtype of its step."""
    backend = backend_of(like)
    place, dtype = backend.place(like), working_dtype(dtype_of(like))
    if place is None:
        return astype(total, dtype)
    return move(total, backend, place, dtype, None)


class KernelJob:
    """A traced step. With `delta` its first output is the change, and not the new parameter."""

    compiler: Compiler
    kind: Kind
    reason: str

    def __init__(self, group: Group, rule: Rule, inplace: bool, delta: bool, shaped: bool) -> None:
        self.group = group
        row, shape = [column[0] for column in group.columns], group.shapes[0]
        dtypes, shapes = [*map(dtype_of, row)], [tuple(x.shape) for x in row]
        for dtype, own in zip(dtypes, shapes, strict=True):
            if dtype not in FLOATING:
                raise Untraceable(f"it keeps a state of {dtype}")
            if own not in (shape, ()):
                raise Untraceable("its state is neither 0-d nor of the parameter's shape")
        self.shares: list[Graph] = []
        self.changed, outputs, into = [], [], []
        wide, place = working_dtype(dtypes[0]), group.backend.place(row[0])

        def tree_sum(x: Any) -> Any:
            self.shares.append(tracer.graph([(tracer.total(as_operand(x)), wide)], total=True))
            return tracer.input(wide, (), total=True)

        with Tracer(group.backend, place, wide, shape if shaped else UNKNOWN) as tracer:
            owns = [tracer.shape if own == shape else () for own in shapes]
            inputs = [*map(tracer.input, dtypes, owns)]
            x = inputs[0].twin()
            step, state = _advance(group, rule, RuleNamespace(x, wide, tree_sum), inputs)
            values = [-step if delta else x - step, *state]
            for slot, value in zip([0, *range(2, len(row))], values, strict=True):
                dtype = _stored(row[slot]) if slot else dtypes[0]
                node = tracer.output(tracer.number(as_operand(value)), owns[slot])
                if node != slot or dtype != dtypes[slot]:
                    self.changed.append(slot)
                    outputs.append((node, dtype))
                    into.append(slot if inplace and dtype == dtypes[slot] else None)
        self.scalars, self.graph, self.into = tracer.scalars, tracer.graph(outputs), tuple(into)

    def launch(self, totals: Sequence[Array], graph: Graph | None = None) -> Launch:
        """The launch of the step itself, or of one of its shares."""
        group, into = self.group, self.into if graph is None else (None,)
        graph = graph or self.graph
        known = totals[: len(graph.inputs) - len(group.columns)]
        sums = [[beside(total, group.columns[0][0])] * len(group.shapes) for total in known]
        return Launch(graph, [*group.columns, *sums], group.shapes, self.scalars, into, group.notes)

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
        self.trusted = built_in(rule)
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
                return beside(total, x)
            raise _Pending(backend.xp.sum(term) if find_backend(term) else term)

        inputs = [astype(a, dtype) if dtype_of(a) in FLOATING else a for a in row]
        start = inputs[0]
        # It may write `dx += ...`, as it can when traced.
        if not self.trusted and (backend.mutable or isinstance(backend, Wrapper)):
            inputs = [*map(copy, inputs)]
        step, state = _advance(self.group, self.rule, RuleNamespace(x, dtype, tree_sum), inputs)
        step = self._conform(step, x, x.shape, dtype)
        new = [
            self._conform(-step if self.delta else start - step, x, x.shape, dtype_of(x)),
            row[1],
        ]
        for old, value in zip(row[2:], state, strict=True):
            value = self._conform(value, old, old.shape, _stored(old))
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


def plan(group: Group, inplace: bool, delta: bool) -> Iterator[KernelJob | EagerJob]:
    """How a group will take its step. Nothing is computed yet."""
    rule = group.entry.rule._at(group.t)
    if not isinstance(group.t, int) or group.backend.follows_python():
        yield EagerJob(group, rule, delta, "native", "the enclosing jit fuses the rule")
        return
    try:
        yield _job(group, rule, inplace, delta, shaped=False)
    except NeedsShape:
        for part in group.split(group.shapes):
            yield _job(part, rule, inplace, delta, shaped=True)


def _job(
    group: Group, rule: Rule, inplace: bool, delta: bool, shaped: bool
) -> KernelJob | EagerJob:
    if isinstance(group.backend, Wrapper):
        return EagerJob(group, rule, delta, "generic", "the step is itself being followed")
    try:
        job = KernelJob(group, rule, inplace, delta, shaped)
    except (NeedsShape, Overwritten):
        raise
    except Exception as error:
        return EagerJob(group, rule, delta, "generic", excuse(type(rule).__name__, error))
    # The sums are not known yet; a compiler looks only at what sort of arrays it is given.
    columns = [*group.columns, *[group.columns[0]] * len(job.shares)]
    compiler, reason = choose(
        group.backend, Launch(job.graph, columns, group.shapes, job.scalars, job.into, group.notes)
    )
    if compiler is None:
        return EagerJob(group, rule, delta, "generic", reason)
    job.compiler, job.kind, job.reason = compiler, compiler.kind, reason
    return job
