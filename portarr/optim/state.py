"""An optimiser's state, and how trees see it."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

from portarr.compiler.captures import Captures
from portarr.dispatch.arrays import namespace
from portarr.dispatch.backend import Array
from portarr.dispatch.cache import Plans, cached_property
from portarr.dispatch.late import Count, Late
from portarr.dispatch.nodes import Mark, NodeKind, Parts
from portarr.dispatch.registry import backend_of, find_backend
from portarr.errors import ArgumentTypeError
from portarr.optim.rule import (
    Rule,
    as_inputs,
    duplicate,
    fingerprint,
    holds_objects,
    numbers_of,
    with_numbers,
    without_numbers,
)
from portarr.tree.classify import register_kind

Form: TypeAlias = Any
"""How one parameter's state nests: None, `ARRAY`, or a tuple's class followed by its forms."""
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
    rule: Rule
    form: Form
    frozen: bool = False


class Numbered(NamedTuple):
    """A layout's entries, in a form that is equal for layouts that differ only in their rules."""

    entries: list[Entry]
    """Each has its rule's position in `rules` in place of the rule."""
    rules: dict[Any, Rule]
    """The distinct rules, by fingerprint."""


class History:
    """What steps have learnt. A layout shares it with those that `adjust` and `freeze` make."""

    def __init__(self) -> None:
        self.matchings: Plans[Any] = Plans(signatures=8)
        self.programs = Captures(NAME, watched=False)
        """Those whose rules hold a user's objects, which must not outlive the state."""
        self.parts: Counter[tuple[int, ...]] = Counter()
        """How often these entries have stepped together, apart from the others."""
        self.recorded = False
        """Whether `setup` ran inside a library's jit, each call of which then starts afresh."""


class Layout:
    """The entries of a state. Equal layouts step alike, so it can be a jit's static argument."""

    def __init__(self, entries: Sequence[Entry], ties: bool, counts_place: Any = None) -> None:
        self.entries, self.ties = tuple(entries), ties
        self.counts_place = counts_place
        """See `Stepper.place_for_counts`."""
        self.history = History()

    def with_entries(self, entries: Sequence[Entry]) -> "Layout":
        new = Layout(entries, self.ties, self.counts_place)
        new.history = self.history
        return new

    @cached_property
    def numbered(self) -> Numbered:
        given = {id(entry.rule): entry.rule for entry in self.entries}
        prints, numbers = [*map(fingerprint, given.values())], dict[Any, Any]()
        of = dict(zip(given, (numbers.setdefault(p, len(numbers)) for p in prints), strict=True))
        entries = [
            Entry(e.path, e.tied, e.shape, of[id(e.rule)], e.form, e.frozen) for e in self.entries
        ]
        return Numbered(entries, dict(zip(prints, given.values(), strict=True)))

    @cached_property
    def _key(self) -> Any:
        return self.ties, self.numbered.entries, [*self.numbered.rules]

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Layout) and self._key == other._key)

    def __hash__(self) -> int:
        return hash((self.ties, len(self.entries)))

    def __reduce__(self) -> Any:
        return Layout, (self.entries, self.ties)

    @cached_property
    def blueprint_and_numbers(self) -> tuple["Blueprint", list[Any]]:
        """The layout as a program's signature has it, and the numbers of its distinct rules."""
        entries, rules = self.numbered.entries, self.numbered.rules.values()
        numbers = as_inputs(value for rule in rules for value in numbers_of(rule))
        return Blueprint(entries, [*map(without_numbers, rules)], len(numbers), self), numbers


class Blueprint:
    """A layout without the numbers of its rules. Its entries are those of `Numbered`."""

    def __init__(
        self, entries: list[Any], rules: list[Rule], count: int, of: Layout | None = None
    ) -> None:
        """Its rules have `count` numbers in all."""
        self.entries, self.rules, self.count = entries, rules, count
        self.ties = of.ties if of else True
        self.counts_place: Any = of and of.counts_place
        self._key = self.ties, entries, [*map(fingerprint, rules)]
        self.holds_objects = any(map(holds_objects, rules))
        self._last: tuple[object, Any] = None, None
        self._parts = Plans["Blueprint"](signatures=max(8, len(entries)))

    @cached_property
    def sizes(self) -> list[int]:
        """How many state arrays each entry has."""
        return [sketch(entry.form).count(ARRAY) for entry in self.entries]

    @cached_property
    def slices(self) -> list[slice]:
        """Where each entry's arrays are among the `keys`, and then where the step counts are."""
        ends = itertools.accumulate(self.sizes, initial=self.count)
        return [*itertools.starmap(slice, itertools.pairwise([*ends, None]))]

    @cached_property
    def keys(self) -> tuple[str, ...]:
        """The names of the rules' numbers, the state's arrays and the step counts."""
        pairs = zip(self.entries, self.sizes, strict=True)
        arrays = [f"{entry.path}.state.{i}" for entry, size in pairs for i in range(size)]
        steps = [f"{entry.path}.step" for entry in self.entries]
        return (*(f"hyperparameter {n}" for n in range(self.count)), *arrays, *steps)

    def part(self, indices: tuple[int, ...]) -> "Blueprint":
        """That of some entries, without their paths, so that parts which are alike are equal."""
        if found := self._parts.get(indices):
            return found[0]
        entries = [Entry("", (), *self.entries[i][2:]) for i in indices]
        return self._parts.add(indices, Blueprint(entries, self.rules, self.count))

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Blueprint) and self._key == other._key)

    def __hash__(self) -> int:
        return len(self.entries)

    def filled(self, numbers: list[Any]) -> Layout:
        """The layout that has these numbers. It is the last one again, if they are the same."""
        (known, layout), late = self._last, Late in map(type, numbers)
        if not late and numbers == known:
            return layout
        given = (int(number) if type(number) is Count else number for number in numbers)
        rules = [with_numbers(rule, given) for rule in self.rules]
        layout = Layout(
            [e._replace(rule=rules[e.rule]) for e in self.entries], self.ties, self.counts_place
        )
        vars(layout)["blueprint_and_numbers"] = self, as_inputs(numbers)
        if not late:
            self._last = numbers, layout
        return layout


class State:
    """What `setup` makes and `update` advances. It is a tree, for `to_device`, `fmap` and `save`.

    >>> import numpy as np
    >>> from portarr import optim
    >>> leaf = optim.setup(optim.Momentum(lr=0.1), {"w": np.ones(2)}).leaves["w"]
    >>> leaf["rule"].lr, leaf["step"], leaf["frozen"], leaf["state"]
    (0.1, 0, False, array([0., 0.]))
    """

    __slots__ = ("_arrays", "_layout", "_steps")

    def __init__(self, layout: Layout, steps: Any, arrays: Sequence[tuple[Array, ...]]) -> None:
        self._layout, self._arrays = layout, arrays
        self._steps = steps
        """Each entry's step count: a tuple of ints, or one vector in a jit and after it."""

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
                "rule": duplicate(entry.rule),
                "step": step,
                "frozen": entry.frozen,
                "tied": entry.tied,
                "shape": entry.shape,
                "state": nest(entry.form, iter(arrays)),
            }
            for entry, step, arrays in zip(
                self._layout.entries, self._counts(), self._arrays, strict=True
            )
        }

    def __reduce__(self) -> Any:
        return _unpickle, (self._layout, self._counts(), self._arrays)

    def __repr__(self) -> str:
        entries = self._layout.entries
        rules = ", ".join(dict.fromkeys(repr(entry.rule) for entry in entries))
        return f"<optimiser state of {len(entries)} array{'s' * (len(entries) != 1)}: {rules}>"


def _unpickle(layout: Layout, steps: Any, arrays: Sequence[tuple[Array, ...]]) -> State:
    for own in arrays:  # loads the backend, which may have to tell its library about `State`
        for x in own:
            find_backend(x)
    return State(layout, steps, arrays)


def from_leaves(leaves: dict[str, dict[str, Any]], ties: bool) -> State:
    """The inverse of `State.leaves`."""
    entries, steps, arrays = [], [], []
    rules: dict[Any, Rule] = {}
    for path, leaf in leaves.items():
        own: list[Array] = []
        form = unnest(leaf["state"], own)
        rule = rules.setdefault(fingerprint(leaf["rule"], only_now=True), leaf["rule"])
        entries.append(Entry(path, leaf["tied"], leaf["shape"], rule, form, leaf["frozen"]))
        steps.append(leaf["step"])
        arrays.append(tuple(own))
    traced = steps and all(map(find_backend, steps))
    counts = namespace(*steps).stack(steps) if traced else tuple(steps)
    return State(Layout(entries, ties), counts, arrays)


class _BriefKind(NodeKind):
    """A state as its rules' numbers, its arrays and its step counts, for a program.

    `aux` is its blueprint, which is in a tuple if the counts are one traced vector.
    """

    rebuilds = "always"

    def split(self, node: State) -> Parts:
        (blueprint, numbers), steps = node._layout.blueprint_and_numbers, node._counts()
        children = [*numbers, *itertools.chain(*node._arrays)]
        if type(steps) is not tuple:
            return (blueprint,), (*blueprint.keys[: len(children)], "steps"), [*children, steps]
        steps = as_inputs(steps) if Late in map(type, steps) else map(Count, steps)
        children += steps
        return blueprint, blueprint.keys, children

    def shell(self, aux: Any) -> Any:
        return State.__new__(State)

    def fill(self, node: State, aux: Any, keys: Sequence[Any], children: list[Any]) -> None:
        blueprint = aux[0] if type(aux) is tuple else aux
        node._layout = blueprint.filled(children[: blueprint.count])
        *node._arrays, steps = map(tuple(children).__getitem__, blueprint.slices)
        if Count in map(type, steps):
            steps = tuple([int(t) if type(t) is Count else t for t in steps])
        node._steps = steps if blueprint is aux else steps[0]


class _StateKind(NodeKind):
    rebuilds = "always"
    mutable = False
    brief = _BriefKind(State)

    def split(self, node: State) -> Parts:
        return None, ("ties", "leaves"), (node._layout.ties, node.leaves)

    def build(self, aux: Any, keys: Sequence[Any], children: list[Any]) -> State:
        return from_leaves(children[1], children[0])

    def marks(self, node: State) -> Iterator[tuple[Any, Mark]]:
        for own in node._arrays:
            for x in own:
                yield x, "state"
                yield x, "frozen"


register_kind(State, _StateKind)


def check_state(state: Any, usage: str) -> None:
    """Raise unless `state` is a `State`. `usage` shows the caller's order of arguments."""
    if not isinstance(state, State):
        hint = "; load a checkpoint with like= to get one back" if isinstance(state, dict) else ""
        raise ArgumentTypeError(
            f"state must come from optim.setup, not be a {type(state).__name__}; "
            f"the order is {usage}{hint}"
        )
