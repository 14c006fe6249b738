"""An optimiser's step inside `compile`: one node of the program for each kernel."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

from portarr.dispatch import routes
from portarr.dispatch.arrays import astype
from portarr.dispatch.backend import Array, Backend, Wrapper
from portarr.dispatch.cache import cached_property
from portarr.dispatch.interpreter import Traced, Type, current, type_of
from portarr.dispatch.late import Late
from portarr.dispatch.lines import user_line
from portarr.dispatch.op import Op
from portarr.dispatch.primitive import Primitive, bind
from portarr.dispatch.registry import backend_of
from portarr.errors import TraceError
from portarr.fusion.compiler import Columns, Compiler, Launch, choose
from portarr.fusion.graph import Graph, evaluate
from portarr.fusion.traces import Traces
from portarr.optim.groups import Group
from portarr.optim.rule import Rule, floats_of, with_floats, without_floats
from portarr.optim.state import State
from portarr.optim.trace import Row, Trace, traced
from portarr.program.capture import Capture
from portarr.program.program import Scalars
from portarr.program.runner import runner_of
from portarr.program.stepper import computing, stepper_of
from portarr.standard.operands import copy, filled
from portarr.tree.flat import pick
from portarr.tree.walk import walk


def whole_program() -> Capture | None:
    """The capture of a compiled function, unless a loop, a tape or a batch is open inside it."""
    innermost = current.get()
    return innermost if isinstance(innermost, Capture) and innermost.outer is None else None


class Stepping(Op[..., tuple[Array, ...]]):
    """A graph on rows of arrays. It takes its scalars, and then each column's arrays in turn."""

    announced = False

    def __init__(
        self, graph: Graph, shapes: Sequence[Any], slots: Sequence[int], into: Sequence[Any] = ()
    ) -> None:
        """Each output replaces the column at one of `slots`, and may overwrite those of `into`."""
        Primitive.__init__(self, "optim.update", infer=self._infer)
        self.graph, self.shapes, self.slots = graph, shapes, slots
        self.into = tuple(into) or (None,) * len(graph.outputs)
        self.generic, self.candidates, self.ours = self._evaluated, {}, True

    @cached_property
    def replaces(self) -> list[int]:
        """For each result, the position of the argument whose new value it is."""
        rows = len(self.shapes)
        return [1 + slot * rows + n for slot in self.slots for n in range(rows)]

    def _columns(self, arrays: Sequence[Array]) -> Columns:
        rows = len(self.shapes)
        return [arrays[start : start + rows] for start in range(0, len(arrays), rows)]

    def _infer(self, scalars: Any, *arrays: Array) -> tuple[Type, ...]:
        if self.graph.total:
            return (Type((), self.graph.dtype),)
        columns, pairs = self._columns(arrays), zip(self.slots, self.graph.outputs, strict=True)
        return tuple(Type(type_of(x).shape, y.dtype) for slot, y in pairs for x in columns[slot])

    def _evaluated(self, scalars: Any, *arrays: Array) -> tuple[Array, ...]:
        like, dtype, backend = arrays[0], self.graph.dtype, backend_of(arrays[0])
        if type(scalars) is Scalars:
            values = [filled(like, (), dtype, value) for value in scalars]
        else:
            values = [scalars[i] for i in range(scalars.shape[0])]
        rows = [
            evaluate(self.graph, backend, row, values)
            for row in zip(*self._columns(arrays), strict=True)
        ]
        if self.graph.total:
            shares = [stepper_of(backend).whole(row[0]) for row in rows]
            return (sum(shares[1:], shares[0]),)
        return tuple(copy(y) for column in zip(*rows, strict=True) for y in column)

    def _launch(self, scalars: Any, *arrays: Array) -> Launch:
        return Launch(self.graph, self._columns(arrays), self.shapes, scalars, self.into)

    def choose(self, backend: Backend, args: Any, kwargs: Any) -> Callable[..., Any]:
        if jit := runner_of(backend).jit:
            routes.announce(self.name, backend.name, "native", f"{jit} fuses the rule")
            return self._evaluated
        with computing(backend, args[1]):
            compiler, reason = choose(backend, self._launch(*args))
        routes.announce(self.name, backend.name, compiler.kind if compiler else "generic", reason)
        return lambda *args: self._by(compiler, backend, *args)

    def _by(self, compiler: Compiler | None, backend: Backend, *args: Any) -> tuple[Array, ...]:
        stepper = stepper_of(backend)
        with computing(backend, args[1]):
            if compiler is None:
                made = [*self._evaluated(*args)]
            else:
                made = functools.reduce(operator.iadd, compiler.run([self._launch(*args)])[0], [])
            if self.graph.total:
                return (stepper.whole(made[0]),)
            old = pick(args, self.replaces)
            return tuple(
                made if all(map(operator.is_, old, made)) else stepper.fit_to_replace(old, made)
            )


def _trace_at(traces: Traces[Trace], row: Row, template: Rule, t: int, *floats: float) -> Any:
    trace, scalars = traced(traces, with_floats(template, iter(floats))._at(t), t, row)
    return (trace, len(scalars)), Scalars(scalars)


class StagedJob:
    """A group's step as nodes. Its scalars are late, and so are worked out before each run."""

    def __init__(self, group: Group, row: Row, capture: Capture) -> None:
        self.group, rule = group, group.entry.rule
        numbers = group.t, *floats_of(rule)
        both = Late.apply(_trace_at, group.traces, row, without_floats(rule), *numbers)
        form, self.scalars = (Late.apply(operator.getitem, both, n) for n in (0, 1))
        self.form, count = Late.read(form)
        if type(self.scalars) is Late:
            self.scalars = capture.array_of(self.scalars, self.form.graph.dtype, count)
        self._totals: Sequence[Array] = []

    def _bound(self, stepping: Stepping, totals: Sequence[Array]) -> Any:
        graph, columns, rows = stepping.graph, self.group.columns, len(self.group.shapes)
        sums = [[astype(x, graph.dtype)] * rows for x in totals[: len(graph.inputs) - len(columns)]]
        return bind(stepping, [self.scalars, *(x for own in (*columns, *sums) for x in own)])

    def share(self, totals: Sequence[Array]) -> list[Array]:
        self._totals = totals
        if len(totals) >= len(self.form.shares):
            return []
        return [
            *self._bound(Stepping(self.form.shares[len(totals)], self.group.shapes, ()), totals)
        ]

    def results(self) -> Columns:
        """The group's columns after the step."""
        form, shapes, columns = self.form, self.group.shapes, list(self.group.columns)
        stepping, rows = Stepping(form.graph, shapes, form.changed), len(shapes)
        places = [
            None if at is None else 1 + at * rows + n for at in form.into for n in range(rows)
        ]
        stepping.overwriting = Stepping(form.graph, shapes, form.changed, form.into), places
        made = self._bound(stepping, self._totals)
        for n, slot in enumerate(form.changed):
            columns[slot] = made[n * rows : (n + 1) * rows]
        return columns


def lifted(trees: tuple[State, Any, Any], inplace: bool) -> Any:
    """A step's state, parameters and gradients, all of stand-ins if any array is one."""
    flat = walk(trees, brief=True)
    stand_ins = next((backend_of(x) for x in flat.leaves if isinstance(x, Traced)), None)
    if not isinstance(stand_ins, Wrapper) or all(isinstance(x, Traced) for x in flat.leaves):
        return trees
    if inplace and not all(isinstance(x, Traced) for x in walk(trees[:2], brief=True).leaves):
        raise TraceError(
            f"{user_line()}: update(inplace=True) inside compile would leave a state or parameters "
            "from outside as they are; pass them as arguments of the compiled function"
        )
    own = stand_ins.inner
    return flat.replace([stand_ins.lift(x) if backend_of(x) is own else x for x in flat.leaves])


def donated(old: tuple[State, Any], new: tuple[State, Any]) -> tuple[State, Any]:
    """`new`, which the program may write over `old`. That then has the new values too."""
    capture, before, after = whole_program(), walk(old, brief=True), walk(new, brief=True)
    if capture is None or before.leaf_slots != after.leaf_slots:
        return new
    leaves = [*map(capture.donate, before.leaves, after.leaves)]
    if type(old[0]._steps) is tuple:
        old[0]._steps = new[0]._steps
    return after.replace(leaves)
