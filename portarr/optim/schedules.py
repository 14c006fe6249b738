"""Learning rates that follow the step `t`, which counts from 1."""

import itertools
import math
from dataclasses import dataclass
from typing import Any

from portarr.errors import ArgumentError
from portarr.optim.hyperparameters import COUNT, NOT_NEGATIVE, plain, require
from portarr.optim.rule import Rate, attributes
from portarr.standard import elementwise as xp


@dataclass(frozen=True)
class _Schedule:
    def __post_init__(self) -> None:
        for name, value in attributes(self).items():
            what = f"{type(self).__name__}'s {name}"
            value = plain(value, what)
            object.__setattr__(self, name, value)
            self._check(name, what, value)

    def _check(self, name: str, what: str, value: Any) -> None:
        require(what, value, COUNT if name == "steps" else NOT_NEGATIVE)

    def __call__(self, t: Any) -> Any:
        return self._rate(t - 1)

    def _rate(self, done: Any) -> Any:
        """The rate after `done` steps."""
        raise NotImplementedError


@dataclass(frozen=True)
class Constant(_Schedule):
    """Always `lr`.

    >>> Constant(0.1)(7)
    0.1
    """

    lr: float

    def _rate(self, done: Any) -> Any:
        return self.lr


@dataclass(frozen=True)
class Linear(_Schedule):
    """From `lr` along a line, to reach `end` once `steps` steps are done, and stay.

    >>> [Linear(1.0, steps=2)(t) for t in (1, 2, 3, 4)]
    [1.0, 0.5, 0.0, 0.0]
    """

    lr: float
    steps: int
    end: float = 0.0

    def _rate(self, done: Any) -> Any:
        return self.end + (self.lr - self.end) * xp.maximum(1 - done / self.steps, 0.0)


@dataclass(frozen=True)
class Cosine(_Schedule):
    """From `lr` along half a cosine, to reach `end` once `steps` steps are done, and stay.

    >>> [Cosine(1.0, steps=2)(t) for t in (1, 2, 3, 4)]
    [1.0, 0.5, 0.0, 0.0]
    """

    lr: float
    steps: int
    end: float = 0.0

    def _rate(self, done: Any) -> Any:
        angle = math.pi * xp.minimum(done / self.steps, 1.0)
        return self.end + (self.lr - self.end) * (1 + xp.cos(angle)) / 2


@dataclass(frozen=True)
class Exponential(_Schedule):
    """From `lr`, smoothly, by a factor of `gamma` in every `steps` steps.

    >>> [Exponential(1.0, gamma=0.5)(t) for t in (1, 2, 3)]
    [1.0, 0.5, 0.25]
    """

    lr: float
    gamma: float
    steps: int = 1

    def _rate(self, done: Any) -> Any:
        return self.lr * self.gamma ** (done / self.steps)


@dataclass(frozen=True)
class Piecewise(_Schedule):
    """`values[0]` up to and including step `boundaries[0]`, then `values[1]`, and so on.

    >>> [Piecewise(boundaries=[2], values=[1.0, 0.1])(t) for t in (1, 2, 3)]
    [1.0, 1.0, 0.1]
    """

    boundaries: tuple[int, ...]
    values: tuple[float, ...]

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.values) != len(self.boundaries) + 1:
            raise ArgumentError("Piecewise needs one more value than it has boundaries")
        if any(a >= b for a, b in itertools.pairwise(self.boundaries)):
            raise ArgumentError(f"Piecewise's boundaries must rise: {self.boundaries}")

    def _check(self, name: str, what: str, value: Any) -> None:
        if type(value) is not tuple:
            raise ArgumentError(f"{what} must be a list of numbers, not {value!r}")
        for item in value:
            require(f"each of {what}", item, COUNT if name == "boundaries" else NOT_NEGATIVE)

    def _rate(self, done: Any) -> Any:
        lr = self.values[0]
        for boundary, value in zip(self.boundaries, self.values[1:], strict=True):
            lr = xp.where(done >= boundary, value, lr)
        return lr


@dataclass(frozen=True)
class Warmup(_Schedule):
    """Rises in `steps` equal steps to the first rate of `lr`, a number or a schedule; then `lr`.

    >>> [Warmup(Linear(1.0, steps=2), steps=2)(t) for t in (1, 2, 3, 4, 5)]
    [0.5, 1.0, 1.0, 0.5, 0.0]
    """

    lr: Rate
    steps: int

    def _check(self, name: str, what: str, value: Any) -> None:
        if name == "steps":
            require(what, value, (lambda v: isinstance(v, int) and v >= 0, "an int of at least 0"))
        elif not callable(value):
            super()._check(name, what, value)

    def _rate(self, done: Any) -> Any:
        later = (done - self.steps) * (done > self.steps) + 1
        lr = self.lr(later) if callable(self.lr) else self.lr
        return lr * xp.minimum((done + 1) / self.steps, 1.0) if self.steps else lr
