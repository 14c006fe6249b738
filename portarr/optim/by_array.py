"""A step of a rule that is no elementwise graph: as a program, or else as eager array code."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from portarr.dispatch import routes
from portarr.dispatch.arrays import astype, dtype_of
from portarr.dispatch.backend import Array, Wrapper
from portarr.dispatch.dtypes import FLOATING, wide_dtype, working_dtype
from portarr.dispatch.interpreter import staging
from portarr.dispatch.late import Count
from portarr.dispatch.registry import backend_of, find_backend
from portarr.dispatch.routes import Kind
from portarr.errors import ArgumentError, ArgumentTypeError, PortarrError
from portarr.fusion.compiler import Columns
from portarr.fusion.namespace import RuleNamespace
from portarr.optim.groups import Group
from portarr.optim.rule import Rule, users_classes
from portarr.optim.state import Form
from portarr.optim.trace import applied
from portarr.program.compile import Preparer
from portarr.program.stepper import computing, stepper_of
from portarr.standard.operands import SCALARS, as_operand, copy, filled
from portarr.transfer.array import move
from portarr.tree.path import quoted


def total_for(total: Array, like: Array) -> Array:
    """A sum over the tree, on the device of a parameter and in the dtype of its step."""
    backend = backend_of(like)
    place, dtype = backend.place(like), working_dtype(dtype_of(like))
    if place is None or isinstance(backend, Wrapper):
        return astype(total, dtype)
    return move(total, backend, place, dtype, None)


class _Pending(BaseException):
    """Carries one array's share of a sum that is not yet known."""


@dataclass(frozen=True)
class _Step:
    """A rule at one step count, as a function of rows that `compile` can capture."""

    rule: Rule
    form: Form
    t: Any
    delta: bool
    copies: bool
    """Whether the rule is a user's, which may write `dx += ...` as it can when traced."""
    path: Any

    def __call__(self, rows: Sequence[Sequence[Array]], totals: Sequence[Array]) -> list[Any]:
        """For each row, its new arrays in a list, or else its share of the next sum."""
        found: list[Any] = []
        for row in rows:
            try:
                with computing(backend_of(row[0]), row[0]), np.errstate(all="ignore"):
                    found.append(self._row(row, totals))
            except _Pending as pending:
                dtype = working_dtype(dtype_of(row[0]))
                found.append(self._conform(pending.args[0], row[0], (), dtype))
        return found

    def _row(self, row: Sequence[Array], totals: Sequence[Array]) -> list[Array]:
        backend, x = backend_of(row[0]), row[0]
        dtype, known = working_dtype(dtype_of(x)), iter(totals)

        def tree_sum(term: Any) -> Array:
            for total in known:
                return total_for(total, x)
            raise _Pending(backend.xp.sum(term) if find_backend(term) else term)

        inputs = [astype(a, dtype) if dtype_of(a) in FLOATING else a for a in row]
        start = inputs[0]
        if self.copies and (backend.mutable or isinstance(backend, Wrapper)):
            inputs = [*map(copy, inputs)]
        xp = RuleNamespace(x, dtype, tree_sum, dtype_of(x))
        step, state = applied(self.rule, self.form, self.t, xp, inputs)
        step = self._conform(step, x, x.shape, dtype)
        stepped = self._conform(-step if self.delta else start - step, x, x.shape, dtype_of(x))
        new = [stepped, None]  # laid out as the row is, with nothing in the gradient's place
        for old, value in zip(row[2:], state, strict=True):
            value = self._conform(value, old, old.shape, wide_dtype(dtype_of(old)))
            shared = value is not old and any(value is other for other in (*row, *new))
            new.append(copy(value) if shared else value)
        return new

    def _conform(self, value: Any, like: Array, shape: Any, dtype: str) -> Array:
        """A result of the rule as an array of that shape and dtype."""
        backend, shape = backend_of(like), tuple(shape)
        if type(value) in SCALARS or isinstance(value, np.generic):
            return filled(like, shape, dtype, as_operand(value))
        name = f"{type(self.rule).__name__}.apply"
        if find_backend(value) is not backend:
            raise ArgumentTypeError(f"{name} returned a {type(value).__name__}, not an xp array")
        if tuple(value.shape) != shape:
            if value.ndim:
                raise ArgumentError(
                    f"{name} returned shape {tuple(value.shape)} in place of {shape}, at "
                    f"{quoted(self.path)} or a parameter like it"
                )
            value = copy(backend.xp.broadcast_to(value, shape))
        return astype(value, dtype)


_prepared = Preparer(_Step.__call__)


class EagerJob:
    """A step by the backend's own functions, one array at a time. It overwrites nothing."""

    def __init__(self, group: Group, rule: Rule, delta: bool, kind: Kind, reason: str) -> None:
        self.group, self.kind, self.reason = group, kind, reason
        # Kernels decline such arrays, so only here need each be asked.
        for i, dx in zip(group.indices, group.columns[1], strict=True):
            if special := group.backend.special(dx):
                path = quoted(group.layout.entries[i].path)
                raise ArgumentTypeError(f"the gradient at {path} is {special}")
        entry, users = group.entry, bool(users_classes(rule))
        self._step = _Step(rule, entry.form, group.t, delta, users, entry.path)
        self._run: Callable[..., list[Any]] = self._step
        self._rows = [*zip(*group.columns, strict=True)]
        self._done: dict[int, list[Array]] = {}

    def as_program(self) -> "EagerJob":
        """The job, as one program for all of its arrays if kernels will run that."""
        # A user's rule may count its calls or read values, and a capture takes eager code in.
        if self._step.copies or staging() is not None:
            return self
        backend, like = self.group.backend, self._rows[0][0]
        step = replace(self._step, t=Count(self.group.t), path="")
        with routes.withheld(), computing(backend, like):
            try:
                program, before_any_sum = _prepared(step, self._rows, [])
            except PortarrError:  # for arrays that `compile` does not take
                return self

        def run(rows: Sequence[Any], totals: Sequence[Array]) -> list[Any]:
            sums = [total_for(total, like) for total in totals]
            with routes.withheld(), computing(backend, like):
                return _prepared(step, rows, sums)[1]() if sums else before_any_sum()

        if any(node.route and node.route.kind == "kernel" for node in program.nodes):
            self._run, self.kind, self.reason = run, "kernel", "a program of kernels"
        return self

    def share(self, totals: Sequence[Array]) -> list[Array]:
        """Step each row that these sums suffice for, and give the others' shares of the next."""
        waiting = [n for n in range(len(self._rows)) if n not in self._done]
        found = self._run([self._rows[n] for n in waiting], totals) if waiting else []
        self._done |= {n: new for n, new in zip(waiting, found, strict=True) if type(new) is list}
        return [stepper_of(self.group.backend).whole(x) for x in found if type(x) is not list]

    def results(self) -> Columns:
        """The group's columns after the step."""
        columns: Columns = [*zip(*(self._done[n] for n in range(len(self._done))), strict=True)]
        columns[1] = self.group.columns[1]
        return columns
