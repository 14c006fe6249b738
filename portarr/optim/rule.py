"""What a rule is, and reading and copying one."""

import copy
import dataclasses
import itertools
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self, TypeAlias

from portarr.dispatch.backend import Array
from portarr.dispatch.late import Late
from portarr.dispatch.registry import find_backend
from portarr.errors import ArgumentTypeError
from portarr.optim.hyperparameters import NOT_NEGATIVE, plain, require, scheduled
from portarr.tree.kinds import ATOMS

Rate: TypeAlias = Any
"""A number or a schedule. `init` and `apply` always see a number."""


@dataclass(frozen=True)
class Rule:
    """An optimiser for one array: a frozen dataclass of hyperparameters, with two methods.

    Both see real arrays of float32 or wider. `xp` is an array-API namespace whose elementwise
    functions also take Python numbers. In `apply`, `xp.tree_sum(a)` adds up `a` over all arrays.

    >>> @dataclass(frozen=True)
    ... class SignSGD(Rule):
    ...     lr: float = 0.5
    ...     def apply(self, xp, state, x, dx, t):
    ...         return state, self.lr * xp.sign(dx)
    >>> import numpy as np
    >>> from portarr import optim
    >>> x = np.zeros(2)
    >>> optim.update(optim.setup(SignSGD(), x), x, np.array([3.0, -3.0]))[1]
    array([-0.5,  0.5])
    """

    def init(self, xp: Any, x: Array) -> Any:
        """The state for the parameter `x`: an array, a tuple of them, or None."""
        return None

    def apply(self, xp: Any, state: Any, x: Array, dx: Array, t: Any) -> tuple[Any, Array]:
        """The new state, and the step to subtract from `x`. `t` counts from 1."""
        raise NotImplementedError

    def __post_init__(self) -> None:
        for name, value in attributes(self).items():
            object.__setattr__(self, name, plain(value, f"{type(self).__name__}'s {name}"))
        lr = getattr(self, "lr", 0.0)
        if not callable(lr):
            require(f"{type(self).__name__}'s lr", lr, NOT_NEGATIVE)

    def _at(self, t: Any) -> Self:
        """This rule with each schedule in it replaced by its value at step `t`."""
        changes = {}
        for name, value in attributes(self).items():
            if name == "lr" and callable(value):
                changes[name] = Late.apply(scheduled, value, t)
            elif (new := map_rules(lambda rule: rule._at(t), value)) is not value:
                changes[name] = new
        return with_attributes(self, changes) if changes else self


@dataclass(frozen=True)
class NoRule(Rule):
    """What `setup` makes of None: the parameter is frozen, and has no state to be thawed with."""


def attributes(record: Any) -> dict[str, Any]:
    """The fields of a dataclass instance, and anything else that it holds."""
    slots = dataclasses.fields(record) if "__slots__" in vars(type(record)) else ()
    return {x.name: getattr(record, x.name) for x in slots} | getattr(record, "__dict__", {})


def with_attributes(record: Any, changes: dict[str, Any]) -> Any:
    """A copy of a frozen dataclass, made without its checks."""
    new = copy.copy(record)
    for name, value in changes.items():
        object.__setattr__(new, name, value)
    return new


def map_rules(f: Callable[[Rule], Rule], value: Any) -> Any:
    """`value` with `f` applied to it, or to the rules in it; `value` itself if none changes."""
    if isinstance(value, Rule):
        return f(value)
    if type(value) is tuple:
        items = tuple(map_rules(f, item) for item in value)
        return value if all(a is b for a, b in zip(items, value, strict=True)) else items
    return value


@dataclass(frozen=True)
class _Hole:
    """Stands in a rule for a number of that class."""

    kind: type


def _kind(value: Any) -> type:
    return value.kind if type(value) in (Late, _Hole) else type(value)


def _map_numbers(f: Callable[[Any], Any], value: Any) -> Any:
    if _kind(value) in (float, int):
        return f(value)
    if isinstance(value, Rule):
        return with_attributes(value, {k: _map_numbers(f, v) for k, v in attributes(value).items()})
    return tuple(_map_numbers(f, item) for item in value) if type(value) is tuple else value


def contents(value: Any) -> list[Any]:
    """A rule's class and hyperparameters, with rules and tuples spelt out in turn."""
    if isinstance(value, Rule):
        return [type(value), *contents((*attributes(value).values(),))]
    return [item for part in value for item in contents(part)] if type(value) is tuple else [value]


def numbers_of(rule: Rule | tuple[Rule, ...]) -> list[Any]:
    """The hyperparameters that are floats or ints, in inner rules too. A schedule has none."""
    return [value for value in contents(rule) if _kind(value) in (float, int)]


def without_numbers(rule: Rule) -> Rule:
    """The rule with a hole in place of each of its `numbers_of`."""
    return _map_numbers(lambda number: _Hole(_kind(number)), rule)


def with_numbers(rule: Rule, numbers: Iterator[Any]) -> Rule:
    """The inverse of `without_numbers`."""
    return _map_numbers(lambda _: next(numbers), rule)


def settings(rule: Rule) -> Iterator[tuple[str, Any]]:
    """Each hyperparameter of `rule` and of the rules in it. A name may come more than once."""
    for field in dataclasses.fields(rule):
        value = getattr(rule, field.name)
        items = value if type(value) is tuple else (value,)
        if inner := [item for item in items if isinstance(item, Rule)]:
            yield from itertools.chain(*map(settings, inner))
        elif field.init:
            yield field.name, value


def adjusted(rule: Rule, changes: Mapping[str, Any]) -> Rule:
    """`rule` with these values for its `settings`, which are checked as a new rule's are."""
    changed = {}
    for name in (field.name for field in dataclasses.fields(rule) if field.init):
        value = getattr(rule, name)
        if (new := map_rules(lambda inner: adjusted(inner, changes), value)) is not value:
            changed[name] = new
        elif name in changes and any(value is held for _, held in settings(rule)):
            changed[name] = changes[name]
    return checked(dataclasses.replace(rule, **changed)) if changed else rule


def _is_record(value: Any) -> bool:
    return dataclasses.is_dataclass(value) and not isinstance(value, type)


def duplicate(value: Any) -> Any:
    """An equal rule that shares no container with `value`."""
    if _is_record(value):
        held = {k: duplicate(v) for k, v in attributes(value).items() if type(v) not in ATOMS}
        return with_attributes(value, held)
    return tuple(map(duplicate, value)) if type(value) is tuple else value


def fingerprint(value: Any, only_now: bool = False) -> Hashable:
    """A key that is equal for rules that do the same. `only_now` compares mutable ones by value."""
    if type(value) is Late:
        return Late, value.position
    if _is_record(value):
        if not (only_now or value.__dataclass_params__.frozen):
            return id(value)
        held = sorted(attributes(value).items())
        return type(value), *((name, fingerprint(x, only_now)) for name, x in held)
    if type(value) is tuple:
        return tuple(fingerprint(item, only_now) for item in value)
    return value if isinstance(value, Hashable) and not find_backend(value) else id(value)


def holds_objects(rule: Rule) -> bool:
    """Whether a rule without its numbers holds more than plain values, such as a schedule."""
    return not all(type(x) in ATOMS or isinstance(x, type | _Hole) for x in contents(rule))


def users_classes(rule: Rule) -> list[type[Rule]]:
    """The classes of the rule, and of the rules in it, that are not portarr's own."""
    classes = (v for v in contents(rule) if isinstance(v, type) and issubclass(v, Rule))
    return [cls for cls in classes if not cls.__module__.startswith("portarr.")]


def checked(rule: Any, what: str = "rule") -> Rule:
    """A user's rule with plain hyperparameters, even if its `__post_init__` hides ours."""
    if isinstance(rule, type) and issubclass(rule, Rule):
        raise ArgumentTypeError(f"{what} must be an instance; write {rule.__name__}()")
    if not isinstance(rule, Rule):
        raise ArgumentTypeError(
            f"{what} must be an optim.Rule such as optim.Adam(), not {type(rule).__name__}"
        )
    if type(rule).apply is Rule.apply:
        raise ArgumentTypeError(f"{type(rule).__name__} must define apply(xp, state, x, dx, t)")
    if type(rule).__post_init__ is not Rule.__post_init__ and users_classes(rule):
        rule = copy.copy(rule)
        Rule.__post_init__(rule)
    return rule
