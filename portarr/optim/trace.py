"""A rule's step for one parameter, as graphs."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from portarr.dispatch.arrays import dtype_of
from portarr.dispatch.device import whereabouts
from portarr.dispatch.dtypes import FLOATING, wide_dtype, working_dtype
from portarr.dispatch.interpreter import Site, opens_interpreter
from portarr.errors import ArgumentTypeError
from portarr.fusion.graph import Graph
from portarr.fusion.namespace import RuleNamespace
from portarr.fusion.trace import Tracer, Untraceable
from portarr.fusion.traces import Traces
from portarr.optim.groups import Group
from portarr.optim.rule import Rule, contents, users_classes, with_floats
from portarr.optim.state import Form, nest, sketch, unnest
from portarr.standard.operands import as_operand
from portarr.standard.standin import UNKNOWN
from portarr.tree.kinds import ATOMS


def applied(rule: Rule, form: Form, t: Any, xp: Any, row: Sequence[Any]) -> tuple[Any, list[Any]]:
    """The step for a row of a parameter, its gradient and its state; and the new state's arrays."""
    name = type(rule).__name__
    result = rule.apply(xp, nest(form, iter(row[2:])), row[0], row[1], t)
    if not isinstance(result, tuple) or len(result) != 2 or result[1] is None:
        raise ArgumentTypeError(f"{name}.apply must return (new state, step)")
    state: list[Any] = []
    if (new := unnest(result[0], state)) != form and sketch(new) != sketch(form):
        raise ArgumentTypeError(
            f"{name}.apply returned a state of the form {sketch(new)}, but init gave "
            f"{sketch(form)}; a state keeps its form"
        )
    return result[1], state


class Row(NamedTuple):
    """All that a trace depends on, but for the rule and the step count."""

    site: Site
    form: Form
    dtypes: tuple[str, ...]
    shapes: tuple[tuple[int, ...], ...]
    """For each column, the parameter's shape, which may be `UNKNOWN`, or () for a 0-d state."""
    delta: bool
    """Whether the first output is the change, and not the new parameter."""

    @classmethod
    def of(cls, group: Group, shaped: bool, delta: bool) -> "Row":
        arrays, shape = [column[0] for column in group.columns], group.shapes[0]
        dtypes, shapes = (*map(dtype_of, arrays),), [tuple(x.shape) for x in arrays]
        for dtype, own in zip(dtypes, shapes, strict=True):
            if dtype not in FLOATING:
                raise Untraceable(f"it keeps a state of {dtype}")
            if own not in (shape, ()):
                raise Untraceable("its state is neither 0-d nor of the parameter's shape")
        shapes = [(shape if shaped else UNKNOWN) if own == shape else () for own in shapes]
        return cls(Site(*whereabouts(arrays[0])), group.entry.form, dtypes, (*shapes,), delta)


class Trace(NamedTuple):
    """The graph of a rule's step, and how its outputs go back into a group's columns."""

    graph: Graph
    shares: tuple[Graph, ...]
    """For each sum over the tree that the rule asks for, one row's share."""
    changed: tuple[int, ...]
    """The column that each output replaces."""
    into: tuple[int | None, ...]
    """The column that each output may be written over; None if their dtypes differ."""


def traced(traces: Traces[Trace], rule: Rule, t: int, row: Row) -> tuple[Trace, Sequence[float]]:
    """The graphs of a rule that has no schedule left, and their scalars at step `t`."""
    values = contents(rule)
    floats = [value for value in values if type(value) is float]
    fixed = [float if type(value) is float else (type(value), value) for value in values]
    plain = all(type(value) in ATOMS or isinstance(value, type) for value in values)
    return traces.get(
        (row, *fixed) if plain else None,
        [t, *floats],
        lambda numbers: _record(with_floats(rule, iter(numbers[1:])), numbers[0], row),
        lambda: [own for cls in users_classes(rule) for own in (cls.apply, cls)],
    )


@opens_interpreter
def _record(rule: Rule, t: Any, row: Row) -> tuple[Trace, Sequence[Any]]:
    wide, shares = working_dtype(row.dtypes[0]), []
    changed, outputs, into = [], [], []

    def tree_sum(x: Any) -> Any:
        shares.append(tracer.graph([(tracer.total(as_operand(x)), wide)], total=True))
        return tracer.input(wide, (), total=True)

    with Tracer(*row.site, wide, row.shapes[0]) as tracer:
        inputs = [*map(tracer.input, row.dtypes, row.shapes)]
        x = inputs[0].twin()
        xp = RuleNamespace(x, wide, tree_sum, row.dtypes[0])
        step, state = applied(rule, row.form, t, xp, inputs)
        values = [-step if row.delta else x - step, *state]
        for slot, value in zip([0, *range(2, len(inputs))], values, strict=True):
            dtype = wide_dtype(row.dtypes[slot]) if slot else row.dtypes[0]
            node = tracer.output(tracer.number(as_operand(value)), row.shapes[slot])
            if node != slot or dtype != row.dtypes[slot]:
                changed.append(slot)
                outputs.append((node, dtype))
                into.append(slot if dtype == row.dtypes[slot] else None)
    return Trace(tracer.graph(outputs), (*shares,), (*changed,), (*into,)), tracer.scalars
