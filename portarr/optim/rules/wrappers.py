"""Rules made of other rules."""

from dataclasses import dataclass
from typing import Any, Self

import ml_dtypes

from portarr.dispatch.backend import Array
from portarr.dispatch.dtypes import HALF
from portarr.dispatch.late import Late
from portarr.errors import ArgumentError
from portarr.optim.rule import Rule, checked, with_attributes
from portarr.optim.rules.base import Checked


@dataclass(frozen=True)
class Chain(Rule):
    """Rules in turn, each of whose steps is the next one's gradient. `chain` makes it."""

    rules: tuple[Rule, ...]

    def init(self, xp: Any, x: Array) -> Any:
        return tuple(rule.init(xp, x) for rule in self.rules)

    def apply(self, xp: Any, state: Any, x: Array, dx: Array, t: Any) -> tuple[Any, Array]:
        states = []
        for rule, inner in zip(self.rules, state, strict=True):
            inner, dx = rule.apply(xp, inner, x, dx, t)
            states.append(inner)
        return tuple(states), dx


def chain(*rules: Rule) -> Rule:
    """One rule, and one kernel, in which each rule's step is the next one's gradient.

    >>> import numpy as np
    >>> from portarr import optim
    >>> x = np.zeros(2)
    >>> state = optim.setup(chain(optim.ClipValue(1.0), optim.SGD(lr=0.5)), x)
    >>> optim.update(state, x, np.array([9.0, -0.5]))[1]
    array([-0.5 ,  0.25])
    """
    if not rules:
        raise ArgumentError("chain needs at least one rule")
    return Chain(tuple(checked(rule, f"chain's argument {n}") for n, rule in enumerate(rules, 1)))


def _select(xp: Any, condition: Any, new: Any, old: Any) -> Any:
    if isinstance(old, tuple):
        return tuple(_select(xp, condition, *pair) for pair in zip(new, old, strict=True))
    return None if old is None else xp.where(condition, new, old)


@dataclass(frozen=True)
class Accumulate(Checked):
    """Steps `rule` once in every `steps`, on the mean gradient. Its `t` counts its own steps."""

    rule: Rule
    steps: int

    def _inner(self, t: Any) -> Any:
        return (t - 1) // self.steps + 1

    def _at(self, t: Any) -> Self:
        return with_attributes(self, {"rule": self.rule._at(self._inner(t))})

    def init(self, xp: Any, x: Array) -> Any:
        return xp.zeros_like(x), self.rule.init(xp, x)

    def apply(self, xp: Any, state: Any, x: Array, dx: Array, t: Any) -> tuple[Any, Array]:
        total, inner, due = state[0] + dx, state[1], Late.read(t % self.steps == 0)
        if due is False:
            return (total, inner), xp.zeros_like(dx)
        stepped, step = self.rule.apply(xp, inner, x, total / self.steps, self._inner(t))
        new = xp.zeros_like(dx), stepped
        if due is True:
            return new, step
        return _select(xp, due, new, (total, inner)), xp.where(due, step, 0.0)  # `t` is traced


def _following(xp: Any, master: Array, x: Array) -> Array:
    """The float32 copy of a half-precision parameter, which the user may have changed.

    It is `x` and the copy's extra digits, as long as that still rounds to `x`.
    """
    half = ml_dtypes.finfo(xp.stored_dtype)
    shift, subnormal = 2.0 ** (23 - half.nmant), float(half.smallest_subnormal) / 2

    def extra_digits(y: Array) -> Array:
        split = y * shift + y  # Veltkamp's, as a kernel has no casts
        return y - (split - (split - y))

    def rounds_to_x(y: Array) -> Array:
        return xp.abs(y - x) <= xp.maximum(xp.abs(extra_digits(y)), subnormal)

    moved = x + extra_digits(master)
    return xp.where(rounds_to_x(master), master, xp.where(rounds_to_x(moved), moved, x))


@dataclass(frozen=True)
class MixedPrecision(Checked):
    """Steps a float32 copy of each parameter, so that steps too small for a half add up."""

    rule: Rule

    def init(self, xp: Any, x: Array) -> Any:
        return x, self.rule.init(xp, x)

    def apply(self, xp: Any, state: Any, x: Array, dx: Array, t: Any) -> tuple[Any, Array]:
        master, inner = state
        master = _following(xp, master, x) if xp.stored_dtype in HALF else x
        inner, step = self.rule.apply(xp, inner, master, dx, t)
        master = master - step
        return (master, inner), x - master
