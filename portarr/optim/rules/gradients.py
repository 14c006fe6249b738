"""Rules that change a gradient on its way along a `chain`."""

from dataclasses import dataclass
from typing import Any

from portarr.dispatch.backend import Array
from portarr.optim.rules.base import Checked


@dataclass(frozen=True)
class WeightDecay(Checked):
    """Adds weight_decay x, the gradient of an L2 penalty."""

    weight_decay: float = 5e-4

    def apply(self, xp: Any, state: Any, x: Array, dx: Array, t: Any) -> tuple[Any, Array]:
        return state, dx + self.weight_decay * x


@dataclass(frozen=True)
class SignDecay(Checked):
    """Adds sign_decay sign(x), the gradient of an L1 penalty."""

    sign_decay: float = 1e-3

    def apply(self, xp: Any, state: Any, x: Array, dx: Array, t: Any) -> tuple[Any, Array]:
        return state, dx + self.sign_decay * xp.sign(x)


@dataclass(frozen=True)
class ClipValue(Checked):
    """Keeps each element between −limit and limit."""

    limit: float

    def apply(self, xp: Any, state: Any, x: Array, dx: Array, t: Any) -> tuple[Any, Array]:
        return state, xp.clip(dx, -self.limit, self.limit)


def _shrink(xp: Any, squares: Array, limit: float) -> Array:
    """The factor of torch's `clip_grad_norm_`."""
    return xp.minimum(limit / (xp.sqrt(squares) + 1e-6), 1.0)


@dataclass(frozen=True)
class ClipNorm(Checked):
    """Scales each array down to a 2-norm of at most `limit`."""

    limit: float

    def apply(self, xp: Any, state: Any, x: Array, dx: Array, t: Any) -> tuple[Any, Array]:
        return state, dx * _shrink(xp, xp.sum(dx * dx), self.limit)


@dataclass(frozen=True)
class ClipGlobalNorm(Checked):
    """Scales all arrays by one factor, to a joint 2-norm of at most `limit`."""

    limit: float

    def apply(self, xp: Any, state: Any, x: Array, dx: Array, t: Any) -> tuple[Any, Array]:
        return state, dx * _shrink(xp, xp.tree_sum(dx * dx), self.limit)
