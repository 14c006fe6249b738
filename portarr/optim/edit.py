"""Changing a state between steps: `adjust`, `freeze` and `thaw`."""

import dataclasses
import difflib
from typing import Any

from portarr.errors import ArgumentError
from portarr.optim.checks import check_state_suffices
from portarr.optim.rule import NoRule, adjusted, settings
from portarr.optim.state import State, assembled, check_state
from portarr.optim.where import Where, select
from portarr.tree.flat import pick
from portarr.tree.path import quoted


def _chosen(state: State, where: Where, usage: str) -> list[int]:
    check_state(state, usage)
    return select(where, [(entry.path, *entry.tied) for entry in state._layout.entries])


def adjust(state: State, /, where: Where = None, **hyperparameters: Any) -> State:
    """A state with other hyperparameters, for all parameters or for those that match `where`.

    A name applies to each rule that has it, inside chains and wrappers too.

    >>> import numpy as np
    >>> from portarr import optim
    >>> state = optim.setup(optim.AdamW(), {"weight": np.ones(2), "bias": np.ones(2)})
    >>> state = adjust(state, where="*bias", weight_decay=0)
    >>> [leaf["rule"].weight_decay for leaf in state.leaves.values()]
    [0.01, 0]
    """
    chosen = _chosen(state, where, "adjust(state, lr=...)")
    entries, rules = state._layout.entries, state._rules()
    distinct = {entries[i].rule: rules[i] for i in chosen}
    known = sorted({name for rule in distinct.values() for name, _ in settings(rule)})
    for name in hyperparameters.keys() - known:
        close = difflib.get_close_matches(name, known, 1)
        hint = f"did you mean {close[0]!r}?" if close else f"they have {', '.join(known)}"
        raise ArgumentError(f"no rule of these parameters has a hyperparameter {name!r}; {hint}")
    made = {position: adjusted(rule, hyperparameters) for position, rule in distinct.items()}
    for i in chosen:
        rules[i] = made[entries[i].rule]
    if hyperparameters.keys() != {"lr"}:  # lr never changes what state there is
        check_state_suffices(pick(entries, chosen), pick(rules, chosen))
    return assembled(state._layout, entries, rules, state._steps, state._arrays)


def _set_frozen(state: State, where: Where, frozen: bool, usage: str) -> State:
    chosen, entries = _chosen(state, where, usage), [*state._layout.entries]
    for i in chosen:
        if type(state._layout.rules[entries[i].rule]) is not NoRule:
            entries[i] = entries[i]._replace(frozen=frozen)
        elif where is not None and not frozen:
            raise ArgumentError(
                f"{quoted(entries[i].path)} was set up with None for a rule, and cannot be thawed; "
                "call setup with a rule for it"
            )
    layout = dataclasses.replace(state._layout, entries=tuple(entries))
    return State(layout, state._numbers, state._steps, state._arrays)


def freeze(state: State, where: Where = None) -> State:
    """A state in which the parameters that match `where` take no steps and keep their state.

    >>> import numpy as np
    >>> from portarr import optim
    >>> params = {"body": np.ones(1), "head": np.ones(1)}
    >>> state = freeze(optim.setup(optim.SGD(lr=1), params), "body")
    >>> optim.update(state, params, params)[1]
    {'body': array([1.]), 'head': array([0.])}
    """
    return _set_frozen(state, where, True, "freeze(state, where)")


def thaw(state: State, where: Where = None) -> State:
    """A state in which the parameters that match `where`, by default all with a rule, step again.

    >>> import numpy as np
    >>> from portarr import optim
    >>> thaw(freeze(optim.setup(optim.SGD(), {"w": np.ones(1)}))).leaves["w"]["frozen"]
    False
    """
    return _set_frozen(state, where, False, "thaw(state, where)")
