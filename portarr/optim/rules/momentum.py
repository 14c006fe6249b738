"""Gradient descent, and rules that add momentum to it. In formulas, g is the gradient."""

import math
from dataclasses import dataclass
from typing import Any

from portarr.dispatch.backend import Array
from portarr.errors import ArgumentError
from portarr.optim.rule import Rate
from portarr.optim.rules.base import Checked, Descent


@dataclass(frozen=True)
class SGD(Descent):
    """torch's `SGD`: v = momentum v + (1 − dampening) g, starting from g; step = lr v."""

    lr: Rate = 1e-3
    momentum: float = 0.0
    dampening: float = 0.0
    weight_decay: float = 0.0
    nesterov: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.nesterov and (not self.momentum or self.dampening):
            raise ArgumentError("SGD's nesterov needs a momentum above 0 and no dampening")

    def init(self, xp: Any, x: Array) -> Any:
        return xp.zeros_like(x) if self.momentum else None

    def apply(self, xp: Any, state: Any, x: Array, dx: Array, t: Any) -> tuple[Any, Array]:
        g = self._gradient(x, dx, self.weight_decay)
        if not self.momentum:
            return state, self.lr * g
        v = self.momentum * state + xp.where(t == 1, 1.0, 1 - self.dampening) * g
        return v, self.lr * (g + self.momentum * v if self.nesterov else v)


@dataclass(frozen=True)
class Momentum(Checked):
    """The heavy ball (Polyak, 1964): v = momentum v + g; step = lr v."""

    lr: Rate = 0.01
    momentum: float = 0.9

    def init(self, xp: Any, x: Array) -> Any:
        return xp.zeros_like(x)

    def apply(self, xp: Any, state: Any, x: Array, dx: Array, t: Any) -> tuple[Any, Array]:
        v = self.momentum * state + dx
        return v, self.lr * v


@dataclass(frozen=True)
class Nesterov(Checked):
    """Nesterov's momentum, as torch has it: v = momentum v + g; step = lr (g + momentum v)."""

    lr: Rate = 1e-3
    momentum: float = 0.9

    def init(self, xp: Any, x: Array) -> Any:
        return xp.zeros_like(x)

    def apply(self, xp: Any, state: Any, x: Array, dx: Array, t: Any) -> tuple[Any, Array]:
        v = self.momentum * state + dx
        return v, self.lr * (dx + self.momentum * v)


@dataclass(frozen=True)
class Lion(Checked):
    """Chen et al., 2023, as optax has it: step = lr (sign(β1 m + (1 − β1) g) + weight_decay x)."""

    lr: Rate = 1e-4
    betas: tuple[float, float] = (0.9, 0.99)
    weight_decay: float = 1e-3

    def init(self, xp: Any, x: Array) -> Any:
        return xp.zeros_like(x)

    def apply(self, xp: Any, state: Any, x: Array, dx: Array, t: Any) -> tuple[Any, Array]:
        b1, b2 = self.betas
        direction = xp.sign(b1 * state + (1 - b1) * dx)
        return b2 * state + (1 - b2) * dx, self.lr * (direction + self.weight_decay * x)


def trust_ratio(xp: Any, x: Array, update: Array, scale: float = 1.0, eps: float = 0.0) -> Array:
    """scale ‖x‖ / (‖update‖ + eps), or 1 if either norm is 0."""
    size, change = xp.sqrt(xp.sum(x * x)), xp.sqrt(xp.sum(update * update))
    return xp.where((size == 0) | (change == 0), 1.0, scale * size / (change + eps))


@dataclass(frozen=True)
class LARS(Checked):
    """You et al., 2017, as optax has it: momentum on lr g, scaled by each array's ‖x‖ / ‖g‖."""

    lr: Rate = 0.1
    weight_decay: float = 0.0
    trust_coefficient: float = 1e-3
    eps: float = 0.0
    momentum: float = 0.9
    nesterov: bool = False

    def init(self, xp: Any, x: Array) -> Any:
        return xp.zeros_like(x)

    def apply(self, xp: Any, state: Any, x: Array, dx: Array, t: Any) -> tuple[Any, Array]:
        g = dx + self.weight_decay * x
        g = self.lr * trust_ratio(xp, x, g, self.trust_coefficient, self.eps) * g
        v = self.momentum * state + g
        return v, g + self.momentum * v if self.nesterov else v


@dataclass(frozen=True)
class Muon(Checked):
    """Jordan et al., 2024: momentum, orthogonalised by Newton-Schulz steps. For matrices only.

    The numbers are torch's, except that its Newton-Schulz steps are rounded to bfloat16.
    """

    lr: Rate = 1e-3
    weight_decay: float = 0.1
    momentum: float = 0.95
    nesterov: bool = True
    ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315)
    eps: float = 1e-7
    ns_steps: int = 5
    adjust_lr_fn: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.adjust_lr_fn not in (None, "original", "match_rms_adamw"):
            raise ArgumentError(
                "Muon's adjust_lr_fn must be None, 'original' or 'match_rms_adamw', "
                f"not {self.adjust_lr_fn!r}"
            )

    def init(self, xp: Any, x: Array) -> Any:
        if x.ndim != 2:
            raise ArgumentError(
                f"Muon takes only matrices, not shape {tuple(x.shape)}; give the other arrays "
                "another rule, as in setup({'*.weight': Muon(), '*': AdamW()}, params)"
            )
        return xp.zeros_like(x)

    def apply(self, xp: Any, state: Any, x: Array, dx: Array, t: Any) -> tuple[Any, Array]:
        m = self.momentum * state + (1 - self.momentum) * dx
        u = self.momentum * m + (1 - self.momentum) * dx if self.nesterov else m
        (rows, columns), (a, b, c) = x.shape, self.ns_coefficients
        u = u / xp.maximum(xp.sqrt(xp.sum(u * u)), self.eps)
        for _ in range(self.ns_steps):
            gram = xp.matrix_transpose(u) @ u if rows > columns else u @ xp.matrix_transpose(u)
            poly = b * gram + c * (gram @ gram)
            u = a * u + (u @ poly if rows > columns else poly @ u)
        if self.adjust_lr_fn == "match_rms_adamw":
            scale = 0.2 * math.sqrt(max(rows, columns))
        else:
            scale = math.sqrt(max(1, rows / columns))
        return m, self.lr * scale * u + self.lr * self.weight_decay * x
