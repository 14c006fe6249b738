"""`setup`: the state before the first step."""

from collections.abc import Mapping, Sequence
from typing import Any

from portarr.dispatch.arrays import as_array, dtype_of
from portarr.dispatch.backend import Array
from portarr.dispatch.dtypes import wide_dtype
from portarr.dispatch.late import check_counts_advance
from portarr.dispatch.registry import backend_of, find_backend
from portarr.errors import ArgumentError, ArgumentTypeError, TieError, TreeError
from portarr.optim.pairs import as_working
from portarr.optim.rule import NoRule, Rule, checked
from portarr.optim.state import Entry, Form, Layout, State, assembled, unnest
from portarr.optim.where import by_name, select
from portarr.program.stepper import computing, stepper_of
from portarr.standard.rule_namespace import RuleNamespace
from portarr.tree.flat import Flat
from portarr.tree.overlap import overlaps
from portarr.tree.path import quoted
from portarr.tree.walk import walk


def setup(rule: Rule | Mapping[Any, Rule | None], params: Any, *, ties: bool = True) -> State:
    """The state with which `rule` trains the floating and complex arrays of the tree `params`.

    `rule` may be a dict from globs or predicates of the path to rules; the first match wins, and
    None freezes its arrays with no state. An array at several paths has one state and takes one
    step, unless `ties=False`.

    >>> import numpy as np
    >>> from portarr import optim
    >>> params = {"weight": np.ones((2, 2)), "bias": np.ones(2)}
    >>> setup({"bias": optim.Momentum(), "*": optim.Nesterov()}, params)
    <optimiser state of 2 arrays: Nesterov(lr=0.001, momentum=0.9), Momentum(lr=0.01, momentum=0.9)>
    """
    if isinstance(params, Rule):
        raise ArgumentTypeError("params is a rule; the order is setup(rule, params)")
    given = rule if isinstance(rule, Mapping) else {None: checked(rule)}
    rules = {where: NoRule() if each is None else checked(each) for where, each in given.items()}
    flat = walk(params)
    leaves, parameters = flat.leaves, _parameters(flat, ties)
    chosen = _assign(rules, [paths for _, paths in parameters])

    entries, arrays = [], []
    for (leaf, paths), each in zip(parameters, chosen, strict=True):
        x, frozen = leaves[leaf], type(each) is NoRule
        try:
            form, state = (None, ()) if frozen else initial(each, x)
        except ArgumentError as error:
            raise ArgumentError(f"at {quoted(paths[0])}: {error}") from None
        entries.append(Entry(paths[0], tuple(paths[1:]), tuple(x.shape), form, frozen))
        arrays.append(state)
    first = leaves[parameters[0][0]]
    if backend_of(first).records_real_arrays:  # a later recording could take this state too
        check_counts_advance("setup", [first])
    counts_place = stepper_of(backend_of(first)).place_for_counts(first)
    recorded = any(backend_of(x).recorder([x]) for x in leaves)
    like = Layout(ties=bool(ties), counts_place=counts_place, recorded=recorded)
    return assembled(like, entries, chosen, (0,) * len(entries), arrays)


def _parameters(flat: Flat, ties: bool) -> list[tuple[int, list[str]]]:
    """The leaf and the paths of each parameter that trains."""
    flat.report_untrained()
    trains, leaves = flat.trainable(), flat.leaves
    if not any(trains):
        raise TreeError(
            "params holds nothing to train: only floating and complex arrays do, and not buffers "
            "or frozen parameters; pass a model, or a dict or list of arrays (not an iterator)"
        )
    for i, x in enumerate(leaves):
        if trains[i] and (special := backend_of(x).special(x)):
            raise ArgumentTypeError(f"the parameter at {quoted(flat.paths[i])} is {special}")
    check_no_overlap(flat)
    found: dict[Any, tuple[int, list[str]]] = {}
    for name, leaf in by_name(flat.occurrences()).items():
        if trains[leaf]:
            found.setdefault(leaf if ties else name, (leaf, []))[1].append(name)
    return list(found.values())


def check_no_overlap(flat: Flat) -> None:
    """Raise if an array that trains overlaps another."""
    trains: list[bool] = []
    for i, j in overlaps(flat.leaves):
        trains = trains or flat.trainable()
        if trains[i] or trains[j]:
            raise TieError(
                f"{quoted(flat.paths[i])} and {quoted(flat.paths[j])} overlap in memory without "
                "being the same array, so their steps would collide; hold one array and take the "
                "view where it is used, or copy one of them"
            )


def _assign(rules: Mapping[Any, Rule], parameters: Sequence[Sequence[str]]) -> list[Rule]:
    chosen: dict[int, Rule] = {}
    for where, rule in rules.items():
        fresh = [i for i in select(where, parameters) if i not in chosen]
        if not fresh and where != "*":
            raise ArgumentError(
                f"every parameter that {where!r} matches is taken by an earlier rule; the first "
                "match wins, so put the narrower pattern first"
            )
        chosen.update(dict.fromkeys(fresh, rule))
    for i, paths in enumerate(parameters):
        if i not in chosen:
            raise ArgumentError(f"no rule matches {quoted(paths[0])}; end the dict with '*': rule")
    return [chosen[i] for i in range(len(parameters))]


def initial(rule: Rule, x: Array) -> tuple[Form, tuple[Array, ...]]:
    """The form and arrays of the state with which `x` starts."""
    backend = backend_of(x)
    made: list[Any] = []
    with computing(backend, x):
        like = as_working(x)
        form = unnest(rule._at(1).init(RuleNamespace(like, dtype_of(like)), like), made)
        for i, value in enumerate(made):
            value = as_array(value)
            if find_backend(value) is not backend:
                raise ArgumentTypeError(
                    f"{type(rule).__name__}.init must return an array made with xp, a tuple of "
                    f"them, or None, not a {type(value).__name__}; xp.zeros(()) holds one number"
                )
            # A copy, as it will be overwritten and may be `x`, a view, or there twice.
            dtype = wide_dtype(dtype_of(value))
            made[i] = backend.xp.astype(value, backend.dtype(dtype), copy=True)
    return form, tuple(made)
