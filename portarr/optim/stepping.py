"""The step of some parameters. In a capture each group is one node, and elsewhere array code."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from portarr.compiler.formula import Formula, Overwritten, Untraceable, why_untraceable
from portarr.dispatch.arrays import as_array, astype, dtype_of
from portarr.dispatch.backend import Array, Wrapper
from portarr.dispatch.dtypes import COMPLEX, FLOATING, working_dtype
from portarr.dispatch.interpreter import Traced, Type, type_of
from portarr.dispatch.primitive import bind
from portarr.dispatch.registry import backend_of
from portarr.flow.rows import Rows
from portarr.optim.groups import Group, Row, check_state_shapes, groups_of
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


class Stepped(NamedTuple):
    """The results of a group."""

    indices: Sequence[int]
    columns: list[list[Array] | None]
    """The new parameters, and then each new array of their states; None for what is unchanged."""


class Refused(Exception):
    """A rule can be no kernel. Its arguments are the reason, and an entry that has the rule."""


@dataclasses.dataclass
class Stepping:
    """How groups take their steps."""

    delta: bool
    """Whether a parameter's result is what to add to it."""
    refuses: bool = False
    """Whether a user's rule that is no elementwise body raises `Refused`."""

    def run(
        self,
        layout: Layout,
        steps: Any,
        rows: dict[int, Row],
        totals: Sequence[Array],
        whole: bool,
    ) -> list[Stepped] | Array:
        """The results for these rows, by their entries' indices, given some sums over the tree.

        If a rule asks for another sum, and the rows are not the `whole` tree, it is their share.
        """
        waiting, done = groups_of(layout, steps, [*rows], [*rows.values()]), list[Stepped]()
        while True:
            try:
                outcomes = [pair for group in waiting for pair in self._attempt(group, totals)]
            except (Refused, Overwritten):
                raise
            except Exception:
                # Only `init` knows a state's shapes, and it is too costly to ask at every step.
                for i in (i for group in waiting for i in group.indices):
                    check_state_shapes(layout.entries[i], rows[i][0], rows[i][2:])
                raise
            done += [Stepped((*g.indices,), new) for g, new in outcomes if type(new) is list]
            waiting = [group for group, new in outcomes if type(new) is not list]
            if not waiting:
                return [_as_given(stepped, rows) for stepped in done]
            total = added([share for _, share in outcomes if type(share) is not list])
            if not whole:
                return total
            totals = [*totals, total]

    def _attempt(self, group: Group, totals: Sequence[Array]) -> Iterator[tuple[Group, Any]]:
        """Each part of the group, with its new columns or else its share of the next sum."""
        x, capture = group.rows[0][0], whole_capture()
        if 0 in group.entry.shape:
            yield group, [None] * (len(group.rows[0]) - 1)
            return
        totals = [beside(total, x) for total in totals]
        if capture and isinstance(x, Traced) and isinstance(group.t, int):
            try:
                yield from self._as_nodes(capture, group, totals)
                return
            except Overwritten:
                raise
            except Exception as error:
                if self.refuses and users_classes(group.entry.rule):
                    reason = why_untraceable(type(group.entry.rule).__name__, error)
                    raise Refused(reason, group.indices[0]) from None
        rule, whole = group.entry.rule._at(group.t), stepper_of(backend_of(x)).whole
        for i, row in zip(group.indices, group.rows, strict=True):
            new = stepped_row(group.entry, rule, group.t, row, totals, self.delta)
            outcome = [[y] for y in new] if type(new) is list else whole(new)
            yield group._replace(indices=[i], rows=[row]), outcome

    def _as_nodes(self, capture: Capture, group: Group, totals: Row) -> list[tuple[Group, Any]]:
        """One node for parameters of any shapes if the rule allows, and else one for each shape."""
        types, shape = [*map(type_of, group.rows[0])], group.rows[0][0].shape
        try:
            for found in types:
                if found.dtype not in FLOATING:
                    raise Untraceable(f"it keeps a state of {found.dtype}")
            if any(found.shape not in (shape, ()) for found in types):
                if self.refuses and users_classes(group.entry.rule):
                    raise Untraceable("its state is neither 0-d nor of the parameter's shape")
                raise NeedsShape
            types = [Type(UNKNOWN if x.shape == shape else (), x.dtype) for x in types]
            return [(group, self._node(capture, group, types, totals))]
        except NeedsShape:
            return [
                (part, self._node(capture, part, [*map(type_of, part.rows[0])], totals))
                for part in group.by_shape()
            ]

    def _node(self, capture: Capture, group: Group, types: list[Type], totals: Row) -> Any:
        rule, width = group.entry.rule._at(group.t), len(types)
        template, delta = without_numbers(rule), self.delta
        entry = group.entry._replace(rule=template)

        def step(arrays: list[Array], numbers: Sequence[Any]) -> Any:
            t, present = numbers[0], with_numbers(template, iter(numbers[1:]))
            return stepped_row(entry, present, t, arrays[:width], arrays[width:], delta)

        users: list[Any] = [part for cls in users_classes(rule) for part in (cls, cls.apply)]
        users += [x for x in contents(template) if users and type(x) not in ATOMS]
        types, floating = [*types, *map(type_of, totals)], working_dtype(types[0].dtype)
        formula = Formula(step, capture.site, types, floating, users, self.refuses and bool(users))
        body, numbers = formula.staged(capture, [group.t, *numbers_of(rule)])
        arrays = [capture.site, *(x for row in group.rows for x in row), *totals, *numbers]
        shapes, shared = [row[0].shape for row in group.rows], len(totals) + len(numbers)
        if type(body.form) is not list:
            return bind(Rows(NAME, body.program, shapes, shared, total=True), arrays)[0]
        inputs, outputs = body.program.inputs, body.program.outputs
        columns = [0, *range(2, width)]
        changed = [n for n, at in enumerate(columns) if not n or outputs[n] is not inputs[at]]
        program = dataclasses.replace(body.program, outputs=pick(outputs, changed))
        made = bind(Rows(NAME, program, shapes, shared, replaces=pick(columns, changed)), arrays)
        new = {n: [*made[at :: len(changed)]] for at, n in enumerate(changed)}
        return [*map(new.get, range(len(columns)))]


def _as_given(stepped: Stepped, rows: dict[int, Row]) -> Stepped:
    """The results, in which a parameter that was complex is so again."""
    old, new = [rows[i][0] for i in stepped.indices], stepped.columns[0]
    if new and dtype_of(old[0]) in COMPLEX:
        with computing(backend_of(old[0]), old[0]):
            stepped.columns[0] = [*map(from_pairs, new, old)]
    return stepped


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
