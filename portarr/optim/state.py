"""An optimiser's state, and how trees see it."""

import itertools
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from operator import itemgetter
from typing import Any, NamedTuple, TypeAlias

from portarr.compiler.captures import Captures
from portarr.dispatch.arrays import namespace
from portarr.dispatch.backend import Array
from portarr.dispatch.cache import Plans, cached_property
from portarr.dispatch.late import Count, as_inputs, from_input
from portarr.dispatch.nodes import Mark, NodeKind, Parts
from portarr.dispatch.registry import backend_of, find_backend
from portarr.errors import ArgumentTypeError
from portarr.optim.rule import (
    Rule,
    duplicate,
    fingerprint,
    holds_objects,
    numbers_of,
    with_numbers,
    without_numbers,
)
from portarr.tree.classify import register_kind, register_leaf

Form: TypeAlias = Any
"""How one parameter's state nests: None, `ARRAY`, or a tuple's class followed by its forms."""
Held: TypeAlias = Sequence[tuple[Array, ...]]
"""The arrays of each parameter's state."""
ARRAY = "array"
NAME = "optim.update"


def unnest(state: Any, into: list[Any]) -> Form:
    """Add the arrays of one parameter's state to `into`, and return how they nest."""
    if isinstance(state, tuple | list):
        cls = type(state) if hasattr(state, "_fields") else tuple
        return cls, *[unnest(part, into) for part in state]
    if state is None:
        return None
    into.append(state)
    return ARRAY


def nest(form: Form, arrays: Iterator[Any]) -> Any:
    """The inverse of `unnest`."""
    if type(form) is tuple:
        return tuple.__new__(form[0], [nest(part, arrays) for part in form[1:]])
    return None if form is None else next(arrays)


def sketch(form: Form) -> str:
    """A form as an error message shows it."""
    return f"({', '.join(map(sketch, form[1:]))})" if type(form) is tuple else str(form)


class Entry(NamedTuple):
    """All that is known of one parameter and that a step leaves as it is."""

    path: str
    tied: tuple[str, ...]
    """The other paths at which the tree has this parameter."""
    shape: tuple[int, ...]
    form: Form
    frozen: bool = False
    rule: int = 0
    """The position of its rule among the layout's."""


@dataclass(eq=False, repr=False)
class Layout:
    """A state without its hyperparameters' numbers, its step counts and its arrays.

    One program serves the states of all equal layouts.
    """

    entries: tuple[Entry, ...] = ()
    rules: tuple[Rule, ...] = ()
    """The distinct rules, as `without_numbers` gives them."""
    ties: bool = True
    counts_place: Any = None
    """Where a jit keeps the step counts, as `Stepper.place_for_counts` gave it."""
    recorded: bool = False
    """Whether `setup` ran inside a library's jit, each call of which then starts afresh."""
    # What steps have learnt, which is shared with the layouts that `adjust` and `freeze` make.
    matchings: Plans[Any] = field(default_factory=lambda: Plans(signatures=1))
    programs: Captures = field(default_factory=lambda: Captures(NAME, watched=False))
    """The programs of rules that hold a user's objects. Those must not outlive the state."""
    times_apart: Counter[tuple[int, ...]] = field(default_factory=Counter)
    """How often these entries have stepped together, without the others."""

    def __post_init__(self) -> None:
        self._key = self.ties, self.recorded, self.entries, [*map(fingerprint, self.rules)]
        self.holds_objects = any(map(holds_objects, self.rules))
        self._parts = Plans["Layout"](signatures=max(8, len(self.entries)))

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Layout) and self._key == other._key)

    def __hash__(self) -> int:
        return len(self.entries)

    def part(self, indices: tuple[int, ...]) -> "Layout":
        """The layout of some entries, without their paths, so that like parts are equal."""
        if found := self._parts.get(indices):
            return found[0]
        entries = tuple([Entry("", (), *self.entries[i][2:]) for i in indices])
        return self._parts.add(indices, Layout(entries, self.rules))

    def rules_with(self, numbers: Iterable[Any]) -> list[Rule]:
        """The distinct rules, with these numbers in their holes."""
        source = map(from_input, numbers)
        return [with_numbers(rule, source) for rule in self.rules]

    @cached_property
    def children(self) -> tuple[tuple[str, ...], Callable[[Sequence[Any]], Any]]:
        """The names of a state's numbers, arrays and step counts, and what cuts such a list up.

        The first piece has the numbers, the last the counts, and each other one an entry's arrays.
        """
        count = len(numbers_of(self.rules))
        runs = [[f"hyperparameter {n}" for n in range(count)]]
        for entry in self.entries:
            runs.append([f"{entry.path}.state.{n}" for n in range(sketch(entry.form).count(ARRAY))])
        runs.append([f"{entry.path}.step" for entry in self.entries])
        edges = itertools.pairwise(itertools.accumulate(map(len, runs), initial=0))
        return (*itertools.chain(*runs),), itemgetter(*itertools.starmap(slice, edges))


class State:
    """What `setup` makes and `update` advances. It is a tree, for `to_device`, `fmap` and `save`.

    >>> import numpy as np
    >>> from portarr import optim
    >>> leaf = optim.setup(optim.Momentum(lr=0.1), {"w": np.ones(2)}).leaves["w"]
    >>> leaf["rule"].lr, leaf["step"], leaf["frozen"], leaf["state"]
    (0.1, 0, False, array([0., 0.]))
    """

    __slots__ = ("_arrays", "_layout", "_numbers", "_steps")

    def __init__(self, layout: Layout, numbers: Sequence[Any], steps: Any, arrays: Held) -> None:
        self._layout, self._numbers, self._arrays = layout, numbers, arrays
        self._steps = steps
        """Each entry's step count: a tuple of ints, or one vector in a jit and after it."""

    def _rules(self) -> list[Rule]:
        """Each entry's rule."""
        distinct = self._layout.rules_with(self._numbers)
        return [distinct[entry.rule] for entry in self._layout.entries]

    def _counts(self) -> Any:
        """The steps taken by each entry: a tuple, unless they are being traced."""
        steps = self._steps
        if type(steps) is tuple:
            return steps
        if hasattr(steps, "shape") and not find_backend(steps):  # a state of shapes alone
            return (0,) * len(self._layout.entries)
        backend = backend_of(steps)
        return tuple(backend.to_host(steps).tolist()) if backend.concrete(steps) else steps

    @property
    def leaves(self) -> dict[str, dict[str, Any]]:
        """By first path, each parameter's rule, step, frozen, tied (paths), shape and state."""
        # Each has its own copy of the rule, so that `adjust` never changes the tree's structure.
        return {
            entry.path: {
                "rule": duplicate(rule),
                "step": step,
                "frozen": entry.frozen,
                "tied": entry.tied,
                "shape": entry.shape,
                "state": nest(entry.form, iter(arrays)),
            }
            for entry, rule, step, arrays in zip(
                self._layout.entries, self._rules(), self._counts(), self._arrays, strict=True
            )
        }

    def __reduce__(self) -> Any:
        return from_leaves, (self.leaves, self._layout.ties)

    def __repr__(self) -> str:
        count, rules = len(self._arrays), ", ".join(dict.fromkeys(map(repr, self._rules())))
        return f"<optimiser state of {count} array{'s' * (count != 1)}: {rules}>"


def assembled(
    like: Layout, entries: Sequence[Entry], rules: Sequence[Rule], steps: Any, arrays: Held
) -> State:
    """The state in which each entry has one of these rules. Its layout is otherwise `like`."""
    objects = {id(rule): rule for rule in rules}
    prints = {identity: fingerprint(rule) for identity, rule in objects.items()}
    distinct = dict(zip(prints.values(), objects.values(), strict=True))
    positions, kept = {key: n for n, key in enumerate(distinct)}, (*distinct.values(),)
    pairs = zip(entries, rules, strict=True)
    numbered = tuple([Entry(*entry[:-1], positions[prints[id(rule)]]) for entry, rule in pairs])
    layout = replace(like, entries=numbered, rules=(*map(without_numbers, kept),))
    return State(like if layout == like else layout, numbers_of(kept), steps, arrays)


def from_leaves(leaves: dict[str, dict[str, Any]], ties: bool) -> State:
    """The inverse of `State.leaves`."""
    entries, rules, arrays = [], [], []
    equal: dict[Hashable, Rule] = {}
    for path, leaf in leaves.items():
        held: list[Array] = []
        form = unnest(leaf["state"], held)
        entries.append(Entry(path, leaf["tied"], leaf["shape"], form, leaf["frozen"]))
        rules.append(equal.setdefault(fingerprint(leaf["rule"], only_now=True), leaf["rule"]))
        arrays.append(tuple(held))
        for x in held:  # loads the backend, which may have to tell its library about `State`
            find_backend(x)
    steps = tuple([leaf["step"] for leaf in leaves.values()])
    traced = steps and all(map(find_backend, steps))
    counts = namespace(*steps).stack(steps) if traced else steps
    return assembled(Layout(ties=ties), entries, rules, counts, arrays)


class _BriefKind(NodeKind):
    """A state as its rules' numbers, its arrays and its step counts, for a program.

    `aux` is its layout, which is in a tuple if the counts are one traced vector.
    """

    rebuilds = "always"

    def split(self, node: State) -> Parts:
        layout, steps = node._layout, node._counts()
        keys = layout.children[0]
        children = [*as_inputs(node._numbers), *itertools.chain(*node._arrays)]
        if type(steps) is not tuple:
            return (layout,), (*keys[: len(children)], "steps"), [*children, steps]
        return layout, keys, children + as_inputs(steps)

    def shell(self, aux: Any) -> Any:
        return State.__new__(State)

    def fill(self, node: State, aux: Any, keys: Sequence[Any], children: list[Any]) -> None:
        node._layout = layout = aux[0] if type(aux) is tuple else aux
        node._numbers, *node._arrays, steps = layout.children[1](tuple(children))
        if Count in map(type, steps):
            steps = (*map(from_input, steps),)
        node._steps = steps if layout is aux else steps[0]


class _StateKind(NodeKind):
    rebuilds = "always"
    mutable = False
    brief = _BriefKind(State)

    def split(self, node: State) -> Parts:
        return None, ("ties", "leaves"), (node._layout.ties, node.leaves)

    def build(self, aux: Any, keys: Sequence[Any], children: list[Any]) -> State:
        return from_leaves(children[1], children[0])

    def marks(self, node: State) -> Iterator[tuple[Any, Mark]]:
        for x in itertools.chain(*node._arrays):
            yield x, "state"
            yield x, "frozen"


register_kind(State, _StateKind)
register_leaf(Layout)


def check_state(state: Any, usage: str) -> None:
    """Raise unless `state` is a `State`. `usage` shows the caller's order of arguments."""
    if not isinstance(state, State):
        hint = "; load a checkpoint with like= to get one back" if isinstance(state, dict) else ""
        raise ArgumentTypeError(
            f"state must come from optim.setup, not be a {type(state).__name__}; "
            f"the order is {usage}{hint}"
        )
