"""Adam and its kin. m and v are running means of g and g²; m̂ and v̂ are free of their bias."""

import bisect
import functools
from dataclasses import dataclass, field
from typing import Any

from portarr.dispatch.backend import Array
from portarr.dispatch.late import Late
from portarr.optim.rule import Rate
from portarr.optim.rules.base import Checked, Descent
from portarr.optim.rules.momentum import trust_ratio


def _debias(xp: Any, beta: float, t: Any) -> Any:
    """1 / (1 − β^t), in a form that keeps its digits when a jit makes `t` a float32."""
    return -1 / xp.expm1(t * xp.log(beta)) if beta else 1.0


def _mean(beta: float, old: Array, new: Array) -> Array:
    return beta * old + (1 - beta) * new


def _ahead(xp: Any, beta: float, m: Array, g: Array, t: Any) -> Array:
    """m̂ with Nesterov's look ahead, as optax takes it."""
    return beta * _debias(xp, beta, t + 1) * m + (1 - beta) * _debias(xp, beta, t) * g


@dataclass(frozen=True)
class _TorchAdam(Descent):
    """Weight decay that joins the gradient or, if decoupled, the step."""

    lr: Rate = 1e-3
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.0
    decoupled_weight_decay: bool = field(default=False, kw_only=True)

    def init(self, xp: Any, x: Array) -> Any:
        return xp.zeros_like(x), xp.zeros_like(x)

    def _coupled(self, x: Array, dx: Array) -> Array:
        return self._gradient(x, dx, 0.0 if self.decoupled_weight_decay else self.weight_decay)

    def _decoupled(self, x: Array, step: Array) -> Array:
        decays = self.decoupled_weight_decay and self.weight_decay
        return step + self.lr * self.weight_decay * x if decays else step


@dataclass(frozen=True)
class Adam(_TorchAdam):
    """Kingma and Ba, 2015: step = lr m̂ / (√v̂ + eps). `amsgrad` takes the largest v so far."""

    amsgrad: bool = False

    def init(self, xp: Any, x: Array) -> Any:
        return tuple(xp.zeros_like(x) for _ in range(3 if self.amsgrad else 2))

    def apply(self, xp: Any, state: Any, x: Array, dx: Array, t: Any) -> tuple[Any, Array]:
        (m, v, *peak), (b1, b2), g = state, self.betas, self._coupled(x, dx)
        m, v = _mean(b1, m, g), _mean(b2, v, g * g)
        if self.amsgrad:
            peak = [xp.maximum(peak[0], v)]
        root = xp.sqrt(_debias(xp, b2, t) * (peak[0] if self.amsgrad else v))
        step = self.lr * _debias(xp, b1, t) * m / (root + self.eps)
        return (m, v, *peak), self._decoupled(x, step)


@dataclass(frozen=True)
class AdamW(Adam):
    """Loshchilov and Hutter, 2019: Adam's step, plus lr weight_decay x."""

    weight_decay: float = 0.01
    decoupled_weight_decay: bool = field(default=True, kw_only=True)


@dataclass(frozen=True)
class AMSGrad(Adam):
    """Reddi et al., 2018: `Adam(amsgrad=True)`."""

    amsgrad: bool = True


@dataclass(frozen=True)
class Adamax(_TorchAdam):
    """Kingma and Ba, 2015: u = max(β2 u, |g| + eps); step = lr m̂ / u."""

    lr: Rate = 2e-3

    def apply(self, xp: Any, state: Any, x: Array, dx: Array, t: Any) -> tuple[Any, Array]:
        (m, u), (b1, b2), g = state, self.betas, self._coupled(x, dx)
        m, u = _mean(b1, m, g), xp.maximum(b2 * u, xp.abs(g) + self.eps)
        return (m, u), self._decoupled(x, self.lr * _debias(xp, b1, t) * m / u)


@dataclass(frozen=True)
class NAdam(_TorchAdam):
    """Dozat, 2016: Adam with Nesterov's momentum μ, which rises with time towards β1."""

    lr: Rate = 2e-3
    momentum_decay: float = 4e-3

    def init(self, xp: Any, x: Array) -> Any:
        return xp.zeros_like(x), xp.zeros_like(x), xp.ones(())

    def apply(self, xp: Any, state: Any, x: Array, dx: Array, t: Any) -> tuple[Any, Array]:
        (m, v, product), (b1, b2), g = state, self.betas, self._coupled(x, dx)
        mu, mu_next = (b1 * (1 - 0.5 * 0.96 ** (n * self.momentum_decay)) for n in (t, t + 1))
        m, v, product = _mean(b1, m, g), _mean(b2, v, g * g), product * mu
        ahead = mu_next / (1 - product * mu_next) * m + (1 - mu) / (1 - product) * g
        step = self.lr * ahead / (xp.sqrt(_debias(xp, b2, t) * v) + self.eps)
        return (m, v, product), self._decoupled(x, step)


@functools.lru_cache
def _first_rectified(beta: float) -> int:
    """The first step at which RAdam's ρ passes 5: too close a call to leave to float32."""

    def passes(t: int) -> bool:
        return 2 / (1 - beta) - 1 - 2 * t * beta**t / (1 - beta**t) > 5

    return bisect.bisect_left(range(2**31 - 1), True, lo=1, key=passes)


@dataclass(frozen=True)
class RAdam(_TorchAdam):
    """Liu et al., 2020: Adam scaled down while v is a noisy estimate, and at first just lr m̂."""

    def apply(self, xp: Any, state: Any, x: Array, dx: Array, t: Any) -> tuple[Any, Array]:
        (m, v), (b1, b2), g = state, self.betas, self._coupled(x, dx)
        m, v = _mean(b1, m, g), _mean(b2, v, g * g)
        step = self.lr * _debias(xp, b1, t) * m
        limit = 2 / (1 - b2) - 1
        if limit > 5:
            rho = xp.maximum(limit - 2 * t * (_debias(xp, b2, t) - 1), 5.0)
            ratio = (rho - 4) * (rho - 2) * limit / ((limit - 4) * (limit - 2) * rho)
            adaptive = xp.sqrt(ratio / _debias(xp, b2, t)) / (xp.sqrt(v) + self.eps)
            step = step * xp.where(t >= Late.apply(_first_rectified, b2), adaptive, 1.0)
        return (m, v), self._decoupled(x, step)


@dataclass(frozen=True)
class AdaBelief(Checked):
    """Zhuang et al., 2020, as optax has it: Adam in which v is the mean of (g − m)²."""

    lr: Rate = 1e-3
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-16
    eps_root: float = 1e-16
    weight_decay: float = 0.0
    nesterov: bool = False

    def init(self, xp: Any, x: Array) -> Any:
        return xp.zeros_like(x), xp.zeros_like(x)

    def apply(self, xp: Any, state: Any, x: Array, dx: Array, t: Any) -> tuple[Any, Array]:
        (m, v), (b1, b2) = state, self.betas
        m = _mean(b1, m, dx)
        v = _mean(b2, v, (dx - m) ** 2) + self.eps_root
        mean = _ahead(xp, b1, m, dx, t) if self.nesterov else _debias(xp, b1, t) * m
        update = mean / (xp.sqrt(_debias(xp, b2, t) * v) + self.eps)
        return (m, v), self.lr * (update + self.weight_decay * x if self.weight_decay else update)


@dataclass(frozen=True)
class Yogi(Checked):
    """Zaheer et al., 2018, as optax has it: Adam with v = v − (1 − β2) sign(v − g²) g²."""

    lr: Rate = 1e-3
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-3

    def init(self, xp: Any, x: Array) -> Any:
        return xp.zeros_like(x), xp.full_like(x, 1e-6)

    def apply(self, xp: Any, state: Any, x: Array, dx: Array, t: Any) -> tuple[Any, Array]:
        (m, v), (b1, b2), square = state, self.betas, dx * dx
        m, v = _mean(b1, m, dx), v - (1 - b2) * xp.sign(v - square) * square
        root = xp.sqrt(_debias(xp, b2, t) * v)
        return (m, v), self.lr * _debias(xp, b1, t) * m / (root + self.eps)


@dataclass(frozen=True)
class LAMB(Checked):
    """You et al., 2020, as optax has it: AdamW's direction u, scaled by each array's ‖x‖ / ‖u‖."""

    lr: Rate = 1e-3
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-6
    eps_root: float = 0.0
    weight_decay: float = 0.0

    def init(self, xp: Any, x: Array) -> Any:
        return xp.zeros_like(x), xp.zeros_like(x)

    def apply(self, xp: Any, state: Any, x: Array, dx: Array, t: Any) -> tuple[Any, Array]:
        (m, v), (b1, b2) = state, self.betas
        m, v = _mean(b1, m, dx), _mean(b2, v, dx * dx)
        root = xp.sqrt(_debias(xp, b2, t) * v + self.eps_root)
        u = _debias(xp, b1, t) * m / (root + self.eps) + self.weight_decay * x
        return (m, v), self.lr * trust_ratio(xp, x, u) * u


@dataclass(frozen=True)
class OAdam(Checked):
    """Optimistic Adam (Daskalakis et al., 2018), as optax's `optimistic_adam_v2` has it.

    With u for Adam's direction, step = lr (alpha u + beta (u − the last u)).
    """

    lr: Rate = 1e-3
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    eps_root: float = 0.0
    alpha: float = 1.0
    beta: float = 1.0
    nesterov: bool = True

    def init(self, xp: Any, x: Array) -> Any:
        return xp.zeros_like(x), xp.zeros_like(x), xp.zeros_like(x)

    def apply(self, xp: Any, state: Any, x: Array, dx: Array, t: Any) -> tuple[Any, Array]:
        (m, v, last), (b1, b2) = state, self.betas
        m, v = _mean(b1, m, dx), _mean(b2, v, dx * dx)
        mean = _ahead(xp, b1, m, dx, t) if self.nesterov else _debias(xp, b1, t) * m
        u = mean / (xp.sqrt(_debias(xp, b2, t) * v + self.eps_root) + self.eps)
        optimism = xp.where(t == 1, 0.0, self.beta)
        return (m, v, u), self.lr * (self.alpha * u + optimism * (u - last))
