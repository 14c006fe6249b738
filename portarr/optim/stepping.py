"""The step of some parameters. In a capture each group is one node, and elsewhere array code."""

import contextlib
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from portarr.compiler.formula import Formula, Overwritten, Untraceable, why_untraceable
from portarr.dispatch.arrays import as_array, astype, dtype_of
from portarr.dispatch.backend import Array, Wrapper
from portarr.dispatch.dtypes import COMPLEX, FLOATING, working_dtype
from portarr.dispatch.interpreter import Traced, Type, type_of
from portarr.dispatch.primitive import bind
from portarr.dispatch.registry import backend_of
from portarr.flow.rows import Rows
from portarr.optim.checks import check_state_shapes
from portarr.optim.groups import Group, Row, grouped, groups_of
from portarr.optim.pairs import from_pairs
from portarr.optim.row import stepped_row
from portarr.optim.rule import contents, numbers_of, users_classes, with_numbers, without_numbers
from portarr.optim.state import NAME, Layout
from portarr.program.capture import Capture, whole_capture
from portarr.program.stepper import computing, stepper_of
from portarr.standard.standin import UNKNOWN, NeedsShape
from portarr.transfer.array import move
from portarr.tree.flat import pick
from portarr.tree.kinds import ATOMS

Stepped: TypeAlias = dict[int, Sequence[Array | None]]
"""By entry, the new parameter and then each new array of its state; None for what is unchanged."""


class Refused(Exception):
    """A user's rule can be no kernel, for the reason that is its argument."""


@dataclasses.dataclass
class Stepping:
    """How groups take their steps."""

    totals: Sequence[Array]
    """The sums over the tree that are known so far."""
    delta: bool
    """Whether a parameter's result is what to add to it."""
    refuses: bool = False
    """Whether a user's rule that is no elementwise body raises `Refused`."""

    def run(
        self, layout: Layout, numbers: Sequence[Any], steps: Any, rows: Mapping[int, Row]
    ) -> Stepped | Array:
        """These entries' results, or their share of the next sum if a rule asks for one more."""
        groups = groups_of(layout, numbers, steps, rows)
        try:
            outcomes = [outcome for group in groups for outcome in self._outcomes(group)]
        except (Refused, Overwritten):
            raise
        except Exception:
            # Only `init` knows a state's shapes, and it is too costly to ask at every step.
            for group in groups:
                for i in group.rows:
                    check_state_shapes(layout.entries[i], group.rule, rows[i][0], rows[i][2:])
            raise
        if shares := [outcome for outcome in outcomes if type(outcome) is not dict]:
            return added(shares)
        return {i: _as_given(rows[i][0], *new) for done in outcomes for i, new in done.items()}

    def _outcomes(self, group: Group) -> list[Stepped | Array]:
        """For each part of the group, its results or else its share of the next sum."""
        (x, _, *state), capture = next(iter(group.rows.values())), whole_capture()
        if 0 in group.entry.shape:
            return [dict.fromkeys(group.rows, (None,) * (1 + len(state)))]
        totals = [beside(total, x) for total in self.totals]
        if capture and isinstance(x, Traced) and isinstance(group.t, int):
            try:
                return self._as_nodes(capture, group, totals)
            except Overwritten:
                raise
            except Exception as error:
                if self.refuses and users_classes(group.rule):
                    raise Refused(why_untraceable(type(group.rule).__name__, error)) from None
        rule, whole, outcomes = group.rule._at(group.t), stepper_of(backend_of(x)).whole, []
        for i, row in group.rows.items():
            new = stepped_row(group.entry, rule, group.t, row, totals, self.delta)
            outcomes.append({i: new} if type(new) is list else whole(new))
        return outcomes

    def _as_nodes(self, capture: Capture, group: Group, totals: Row) -> list[Stepped | Array]:
        """Step the group in one node if its rule ignores shapes, and else in one for each shape."""
        rows = group.rows
        types = [*map(type_of, next(iter(rows.values())))]
        for found in types:
            if found.dtype not in FLOATING:
                raise Untraceable(f"it keeps a state of {found.dtype}")
        if all(found.shape in (types[0].shape, ()) for found in types):
            unshaped = [Type(UNKNOWN if x.shape == types[0].shape else (), x.dtype) for x in types]
            with contextlib.suppress(NeedsShape):
                return [self._node(capture, group, [*rows], unshaped, totals)]
        elif self.refuses and users_classes(group.rule):
            raise Untraceable("its state is neither 0-d nor of the parameter's shape")
        parts = grouped(rows, [row[0].shape for row in rows.values()])
        return [
            self._node(capture, group, at, [*map(type_of, rows[at[0]])], totals) for at in parts
        ]

    def _node(
        self, capture: Capture, group: Group, indices: list[int], types: list[Type], totals: Row
    ) -> Stepped | Array:
        """The outcome for some of a group's rows, whose body is captured for these types."""
        rule, width, rows = group.rule._at(group.t), len(types), [group.rows[i] for i in indices]
        template, entry, delta = without_numbers(rule), group.entry, self.delta

        def step(arrays: list[Array], numbers: Sequence[Any]) -> Any:
            t, present = numbers[0], with_numbers(template, iter(numbers[1:]))
            return stepped_row(entry, present, t, arrays[:width], arrays[width:], delta)

        users: list[Any] = [part for cls in users_classes(rule) for part in (cls, cls.apply)]
        users += [x for x in contents(template) if users and type(x) not in ATOMS]
        types, floating = [*types, *map(type_of, totals)], working_dtype(types[0].dtype)
        formula = Formula(step, capture.site, types, floating, users, self.refuses and bool(users))
        body, numbers = formula.staged(capture, [group.t, *numbers_of(rule)])
        arrays = [capture.site, *(x for row in rows for x in row), *totals, *numbers]
        shapes, shared = [row[0].shape for row in rows], len(totals) + len(numbers)
        if type(body.form) is not list:
            return bind(Rows(NAME, body.program, shapes, shared, total=True), arrays)[0]
        inputs, outputs = body.program.inputs, body.program.outputs
        columns = [0, *range(2, width)]
        changed = [n for n, at in enumerate(columns) if not n or outputs[n] is not inputs[at]]
        program = dataclasses.replace(body.program, outputs=pick(outputs, changed))
        made = bind(Rows(NAME, program, shapes, shared, replaces=pick(columns, changed)), arrays)
        source, results = iter(made), range(len(columns))
        return {i: [next(source) if n in changed else None for n in results] for i in indices}


def _as_given(old: Array, new: Array | None, *state: Array | None) -> Sequence[Array | None]:
    """A row's results, in which a parameter that was complex is so again."""
    if new is not None and dtype_of(old) in COMPLEX:
        with computing(backend_of(old), old):
            new = from_pairs(new, old)
    return new, *state


def beside(total: Array, like: Array) -> Array:
    """A sum over the tree, on the device of a parameter and in the dtype of its step."""
    backend = backend_of(like)
    place, dtype = backend.place(like), working_dtype(dtype_of(like))
    if place is None or isinstance(backend, Wrapper):
        return astype(total, dtype)
    return move(total, backend, place, dtype, None)


def added(shares: Sequence[Array]) -> Array:
    """The sum of 0-d arrays, which may be on several devices."""
    like = next((share for share in shares if dtype_of(share) == "float64"), shares[0])
    with computing(backend_of(like), like):
        first, *rest = (beside(share, like) for share in shares)
        return as_array(sum(rest, first))
