"""Changing a state between steps: `adjust`, `freeze` and `thaw`."""

import contextlib
import dataclasses
import difflib
from typing import Any

import numpy as np

from portarr.errors import ArgumentError
from portarr.optim.rule import NoRule, Rule, checked, map_rules, rules_in
from portarr.optim.state import Entry, State, check_state, unnest
from portarr.optim.where import Where, select
from portarr.standard.rule_namespace import RuleNamespace
from portarr.tree.path import quoted


def _chosen(state: State, where: Where, usage: str) -> list[bool]:
    check_state(state, usage)
    return select(where, [(entry.path, *entry.tied) for entry in state._layout.entries])


def _with_entries(state: State, entries: list[Entry]) -> State:
    return State(state._layout.with_entries(entries), state._steps, state._arrays)


def adjusted(rule: Rule, changes: dict[str, Any], seen: set[str]) -> Rule:
    """`rule` with these values for its own fields and for those of the rules in it.

    The name of each hyperparameter that is met is added to `seen`.
    """
    own = {}
    for field in dataclasses.fields(rule):
        if field.init:
            value = getattr(rule, field.name)
            if (new := map_rules(lambda inner: adjusted(inner, changes, seen), value)) is not value:
                own[field.name] = new
            elif not rules_in(value):
                seen.add(field.name)
                if field.name in changes:
                    own[field.name] = changes[field.name]
    return checked(dataclasses.replace(rule, **own)) if own else rule


def check_state_suffices(entry: Entry, rule: Rule) -> None:
    """Raise unless the entry has all the state arrays that `rule` would make for it."""

    def suffices(shape: tuple[int, ...]) -> bool:
        x = np.zeros(shape, np.float32)
        state = rule._at(1).init(RuleNamespace(x, "float32"), x)
        return _covers(entry.form, unnest(state, []))

    # One element is enough to tell, unless `init` depends on the size.
    with contextlib.suppress(Exception):
        if suffices((1,) * len(entry.shape)):
            return
    if not suffices(entry.shape):
        raise ArgumentError(
            f"{rule!r} needs state arrays that {quoted(entry.path)} was not set up with; "
            "call setup with it"
        )


def _covers(have: Any, need: Any) -> bool:
    """Whether a state of the form `have` has an array wherever one of the form `need` does."""
    if type(have) is tuple and type(need) is tuple:
        return len(have) >= len(need) and all(map(_covers, have[1:], need[1:]))
    return need is None or have == need


def adjust(state: State, /, where: Where = None, **hyperparameters: Any) -> State:
    """A state with other hyperparameters, for all parameters or for those that match `where`.

    A name applies to each rule that has it, inside chains and wrappers too.

    >>> from portarr import optim
    >>> state = optim.setup(optim.AdamW(), {"weight": np.ones(2), "bias": np.ones(2)})
    >>> state = adjust(state, where="*bias", weight_decay=0)
    >>> [leaf["rule"].weight_decay for leaf in state.leaves.values()]
    [0.01, 0]
    """
    chosen = _chosen(state, where, "adjust(state, lr=...)")
    entries = list(state._layout.entries)
    seen: set[str] = set()
    made: dict[Any, Rule] = {}
    for i, entry in enumerate(entries):
        if chosen[i]:
            key = id(entry.rule), len(entry.shape), entry.form
            if key not in made:
                made[key] = adjusted(entry.rule, hyperparameters, seen)
                if hyperparameters.keys() != {"lr"}:  # lr never changes what state there is
                    check_state_suffices(entry, made[key])
            entries[i] = Entry(
                entry.path, entry.tied, entry.shape, made[key], entry.form, entry.frozen
            )
    for name in hyperparameters.keys() - seen:
        close = difflib.get_close_matches(name, seen, 1)
        hint = f"did you mean {close[0]!r}?" if close else f"they have {', '.join(sorted(seen))}"
        raise ArgumentError(f"no rule of these parameters has a hyperparameter {name!r}; {hint}")
    return _with_entries(state, entries)


def _set_frozen(state: State, where: Where, frozen: bool, usage: str) -> State:
    entries = []
    for chosen, entry in zip(_chosen(state, where, usage), state._layout.entries, strict=True):
        has_rule = type(entry.rule) is not NoRule
        if chosen and where is not None and not (frozen or has_rule):
            raise ArgumentError(
                f"{quoted(entry.path)} was set up with None for a rule, and cannot be thawed; call "
                "setup with a rule for it"
            )
        entries.append(entry._replace(frozen=frozen) if chosen and has_rule else entry)
    return _with_entries(state, entries)


def freeze(state: State, where: Where = None) -> State:
    """A state in which the parameters that match `where` take no steps and keep their state.

    >>> from portarr import optim
    >>> params = {"body": np.ones(1), "head": np.ones(1)}
    >>> state = freeze(optim.setup(optim.SGD(lr=1), params), "body")
    >>> optim.update(state, params, params)[1]
    {'body': array([1.]), 'head': array([0.])}
    """
    return _set_frozen(state, where, True, "freeze(state, where)")


def thaw(state: State, where: Where = None) -> State:
    """A state in which the parameters that match `where`, by default all with a rule, step again.

    >>> from portarr import optim
    >>> thaw(freeze(optim.setup(optim.SGD(), {"w": np.ones(1)}))).leaves["w"]["frozen"]
    False
    """
    return _set_frozen(state, where, False, "thaw(state, where)")
