"""What an extension needs to fit a rule into its library's own optimiser interface."""

import dataclasses
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from typing import Any

from portarr.dispatch.backend import Array
from portarr.dispatch.interpreter import site_of, type_of
from portarr.dispatch.interrupts import Uninterrupted
from portarr.errors import ArgumentError
from portarr.optim.edit import adjusted, check_state_suffices
from portarr.optim.match import matched
from portarr.optim.pairs import as_working
from portarr.optim.row import stepped_row
from portarr.optim.rule import Rule, rules_in
from portarr.optim.start import setup
from portarr.optim.state import Entry, Layout, State, nest, unnest
from portarr.optim.step import advance
from portarr.program.capture import captured_apart


def _settings(rule: Rule) -> Iterator[tuple[str, Any]]:
    """Each hyperparameter of `rule` and of the rules in it. A name may come more than once."""
    for field in dataclasses.fields(rule):
        value = getattr(rule, field.name)
        inner = rules_in(value)
        for own in inner:
            yield from _settings(own)
        if field.init and not inner:
            yield field.name, value


def _differing(rule: Rule, values: Mapping[str, Any]) -> dict[str, Any]:
    """Those of `values` that some rule in `rule` has otherwise."""
    given = ((name, own, values[name]) for name, own in _settings(rule) if name in values)
    return {name: value for name, own, value in given if value is not own and value != own}


def hyperparameters(rule: Rule) -> dict[str, Any]:
    """What `adjust` can set, by name, apart from names on which inner rules disagree."""
    found = dict(_settings(rule))
    disputed = _differing(rule, found)
    return {name: value for name, value in found.items() if name not in disputed}


def with_hyperparameters(rule: Rule, values: Mapping[str, Any]) -> Rule:
    """`rule` with those of `values` that are its hyperparameters."""
    differ = _differing(rule, values)
    return adjusted(rule, differ, set()) if differ else rule


def parts(state: State) -> tuple[Layout, Any, Sequence[tuple[Array, ...]]]:
    """The arguments from which `State` makes this one: what is static, the steps, the arrays."""
    return state._layout, state._steps, state._arrays


def changes(state: State, params: Any, grads: Any) -> tuple[State, Any]:
    """`update`, whose tree has what to add to each stepped parameter, and not its new value."""
    return advance(state, params, grads, delta=True)


def reads_parameters(state: State, grads: Any) -> bool:
    """Whether some rule may look at the values of its parameters, to judge by its first step."""
    layout, examples = state._layout, {}
    for i, dx in enumerate(matched(layout, grads, grads, None).dxs):
        if dx is not None:
            examples[layout.numbered.entries[i].rule, dx.shape] = i, dx
    return any(
        _reads_its_parameter(layout.entries[i], as_working(dx), state._arrays[i])
        for i, dx in examples.values()
    )


def _reads_its_parameter(entry: Entry, dx: Array, state: Sequence[Array]) -> bool:
    def change(*row: Array) -> list[Array]:
        totals: list[Array] = []
        while type(new := stepped_row(entry, entry.rule._at(1), 1, row, totals, True)) is not list:
            totals.append(new)
        return new

    try:
        program = captured_apart(change, site_of(dx), [*map(type_of, (dx, dx, *state))])[0]
    except Exception:
        return True
    return program.inputs[0] in program.read


class ForeignSteps:
    """Steps in place, for a library that keeps a dict of state for each parameter."""

    def __init__(self) -> None:
        self._layout = Layout([], ties=True)

    def step(
        self,
        rules: Sequence[Rule],
        xs: list[Array],
        dxs: list[Array],
        records: Sequence[MutableMapping[str, Any]],
    ) -> None:
        """Step each `x`. Its record, empty at first, gets the keys `step` and `state`."""
        if fresh := {str(i): xs[i] for i, record in enumerate(records) if not record}:
            distinct = {id(rules[int(name)]): rules[int(name)] for name in fresh}.values()
            chosen = {(lambda path, own=own: rules[int(path)] is own): own for own in distinct}
            for name, leaf in setup(chosen, fresh, ties=False).leaves.items():
                records[int(name)].update(step=0, state=leaf["state"])
        entries, arrays = [], []
        for i, (rule, x, record) in enumerate(zip(rules, xs, records, strict=True)):
            if "state" not in record:
                raise ArgumentError(
                    f"the state of parameter {i} is another optimiser's; clear it to start afresh"
                )
            own: list[Array] = []
            entries.append(Entry(str(i), (), tuple(x.shape), rule, unnest(record["state"], own)))
            arrays.append(tuple(own))
        if self._layout.entries != tuple(entries):
            for entry in {(id(e.rule), e.form, len(e.shape)): e for e in entries}.values():
                check_state_suffices(entry, entry.rule)
            self._layout = self._layout.with_entries(entries)
        steps = tuple(int(record["step"]) for record in records)
        with Uninterrupted():
            state, stepped = advance(State(self._layout, steps, arrays), xs, dxs, inplace=True)
            for record, entry, count, new in zip(
                records, entries, state._steps, state._arrays, strict=True
            ):
                record.update(step=count, state=nest(entry.form, iter(new)))
        if stepped is not xs:
            raise ArgumentError("a parameter cannot be written in place; give it its own memory")
