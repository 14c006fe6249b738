"""Rules that size each element's step by its past gradients. In formulas, g is the gradient."""

import math
from dataclasses import dataclass
from typing import Any

from portarr.dispatch.backend import Array
from portarr.errors import ArgumentError
from portarr.optim.hyperparameters import NOT_NEGATIVE, require
from portarr.optim.rule import Rate
from portarr.optim.rules.base import FRACTION, Descent


@dataclass(frozen=True)
class Adagrad(Descent):
    """Duchi et al., 2011: s = s + g²; step = lr g / (√s + eps)."""

    lr: Rate = 0.01
    lr_decay: float = 0.0
    weight_decay: float = 0.0
    initial_accumulator_value: float = 0.0
    eps: float = 1e-10

    def init(self, xp: Any, x: Array) -> Any:
        return xp.full_like(x, self.initial_accumulator_value)

    def apply(self, xp: Any, state: Any, x: Array, dx: Array, t: Any) -> tuple[Any, Array]:
        g = self._gradient(x, dx, self.weight_decay)
        s = state + g * g
        return s, self.lr / (1 + (t - 1) * self.lr_decay) * g / (xp.sqrt(s) + self.eps)


@dataclass(frozen=True)
class Adadelta(Descent):
    """Zeiler, 2012: Δ = g √(mean Δ² + eps) / √(mean g² + eps); step = lr Δ."""

    lr: Rate = 1.0
    rho: float = 0.9
    eps: float = 1e-6
    weight_decay: float = 0.0

    def init(self, xp: Any, x: Array) -> Any:
        return xp.zeros_like(x), xp.zeros_like(x)

    def apply(self, xp: Any, state: Any, x: Array, dx: Array, t: Any) -> tuple[Any, Array]:
        (v, u), g = state, self._gradient(x, dx, self.weight_decay)
        v = self.rho * v + (1 - self.rho) * g * g
        delta = xp.sqrt((u + self.eps) / (v + self.eps)) * g
        return (v, self.rho * u + (1 - self.rho) * delta * delta), self.lr * delta


@dataclass(frozen=True)
class RMSprop(Descent):
    """Hinton, 2012: step = lr g / (√(mean g²) + eps). `centered` takes the variance of g."""

    lr: Rate = 0.01
    alpha: float = 0.99
    eps: float = 1e-8
    weight_decay: float = 0.0
    momentum: float = 0.0
    centered: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        require("RMSprop's alpha", self.alpha, FRACTION)

    def init(self, xp: Any, x: Array) -> Any:
        kept = (True, self.centered, self.momentum)
        return tuple(xp.zeros_like(x) if keep else None for keep in kept)

    def apply(self, xp: Any, state: Any, x: Array, dx: Array, t: Any) -> tuple[Any, Array]:
        (v, mean, velocity), g = state, self._gradient(x, dx, self.weight_decay)
        v = spread = self.alpha * v + (1 - self.alpha) * g * g
        if self.centered:
            mean = self.alpha * mean + (1 - self.alpha) * g
            # Under a steady gradient, rounding takes the difference below 0.
            spread = xp.maximum(v - mean * mean, 0.0)
        update = g / (xp.sqrt(spread) + self.eps)
        if self.momentum:
            update = velocity = self.momentum * velocity + update
        return (v, mean, velocity), self.lr * update


@dataclass(frozen=True)
class Rprop(Descent):
    """Riedmiller and Braun, 1993: a step grows while g keeps its sign, and shrinks when it flips.

    `lr` is only the first step's size.
    """

    lr: Rate = 0.01
    etas: tuple[float, float] = (0.5, 1.2)
    step_sizes: tuple[float, float] = (1e-6, 50.0)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.step_sizes[0] > self.step_sizes[1]:
            raise ArgumentError(f"Rprop's step_sizes are (least, most), not {self.step_sizes}")

    def init(self, xp: Any, x: Array) -> Any:
        return xp.zeros_like(x), xp.full_like(x, self.lr)

    def apply(self, xp: Any, state: Any, x: Array, dx: Array, t: Any) -> tuple[Any, Array]:
        (last, size), g = state, self._gradient(x, dx)
        agree = g * last
        factor = xp.where(agree > 0, self.etas[1], xp.where(agree < 0, self.etas[0], 1.0))
        size, g = xp.clip(size * factor, *self.step_sizes), xp.where(agree < 0, 0.0, g)
        return (g, size), size * xp.sign(g)


def _rms(xp: Any, a: Array, axis: int | None = None) -> Array:
    if not hasattr(xp, "linalg"):  # an optional part of the standard, which spares a temporary
        return xp.sqrt(xp.mean(a * a, axis=axis, keepdims=axis is not None))
    count = math.prod(a.shape) if axis is None else a.shape[axis]
    return xp.linalg.vector_norm(a, axis=axis, keepdims=axis is not None) / math.sqrt(count)


@dataclass(frozen=True)
class Adafactor(Descent):
    """Shazeer and Stern, 2018, as torch has it: a matrix keeps the mean g² by row and by column."""

    lr: Rate = 0.01
    beta2_decay: float = -0.8
    eps: tuple[float | None, float] = (None, 1e-3)
    d: float = 1.0
    weight_decay: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if type(self.eps) is not tuple or len(self.eps) != 2:
            raise ArgumentError(f"Adafactor's eps must be a pair, not {self.eps!r}")
        require("Adafactor's eps[0]", self.eps[0] or 0.0, NOT_NEGATIVE)
        require("Adafactor's eps[1]", self.eps[1], NOT_NEGATIVE)

    def init(self, xp: Any, x: Array) -> Any:
        if x.ndim < 2:
            return xp.zeros_like(x)
        return tuple(xp.sum(xp.zeros_like(x), axis=axis, keepdims=True) for axis in (-1, -2))

    def apply(self, xp: Any, state: Any, x: Array, dx: Array, t: Any) -> tuple[Any, Array]:
        g, fresh = self._gradient(x, dx), (1.0 * t) ** self.beta2_decay
        eps = float(xp.finfo(x.dtype).eps) if self.eps[0] is None else self.eps[0]
        if x.ndim < 2:
            state = (1 - fresh) * state + fresh * g * g
            u = g / xp.maximum(xp.sqrt(state), eps)
        else:
            state = rows, columns = tuple(
                (1 - fresh) * old + fresh * _rms(xp, g, axis) ** 2
                for old, axis in zip(state, (-1, -2), strict=True)
            )
            rows = rows / xp.maximum(xp.mean(rows, axis=-2, keepdims=True), eps)
            u = g / xp.maximum(xp.sqrt(rows) * xp.sqrt(columns), eps)
        rate = xp.maximum(_rms(xp, x), self.eps[1]) * xp.minimum(self.lr, t**-0.5)
        u *= rate / xp.maximum(_rms(xp, u) / self.d, 1.0)
        return state, u + self.lr * self.weight_decay * x if self.weight_decay else u
