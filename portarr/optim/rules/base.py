"""What the built-in rules share: limits on hyperparameters by name, and `maximize`."""

import dataclasses
import math
from dataclasses import dataclass, field
from typing import Any

from portarr.dispatch.backend import Array
from portarr.errors import ArgumentError, ArgumentTypeError
from portarr.optim.hyperparameters import COUNT, NOT_NEGATIVE, Limit, require
from portarr.optim.rule import Rule, checked

_DECAY: Limit = (lambda v: 0 <= v < 1, "at least 0 and below 1")
FRACTION: Limit = (lambda v: 0 <= v <= 1, "from 0 to 1")
_FINITE: Limit = (math.isfinite, "finite")

_LIMITS: dict[str, Any] = {
    "betas": [_DECAY, _DECAY],
    "etas": [(lambda v: 0 < v < 1, "between 0 and 1"), (lambda v: v > 1, "above 1")],
    "step_sizes": [NOT_NEGATIVE, (lambda v: v >= 0, "at least 0")],
    "ns_coefficients": [_FINITE] * 3,
    "rho": FRACTION,
    "dampening": _FINITE,
    "beta2_decay": (lambda v: v <= 0, "at most 0"),
    "d": (lambda v: v >= 1, "at least 1"),
    "limit": (lambda v: v > 0, "above 0"),
    "steps": COUNT,
    "ns_steps": COUNT,
}


@dataclass(frozen=True)
class Checked(Rule):
    """A rule whose numbers are not negative, unless a limit by their name says otherwise."""

    def __post_init__(self) -> None:
        super().__post_init__()
        for declared in dataclasses.fields(self):
            name, value = declared.name, getattr(self, declared.name)
            what = f"{type(self).__name__}'s {name}"
            limit = _LIMITS.get(name, NOT_NEGATIVE)
            if declared.type is bool:
                if value not in (True, False):
                    raise ArgumentTypeError(f"{what} must be True or False, not {value!r}")
            elif declared.type is Rule:
                object.__setattr__(self, name, checked(value))
            elif isinstance(limit, list):
                if type(value) is not tuple or len(value) != len(limit):
                    raise ArgumentError(f"{what} must be {len(limit)} numbers, not {value!r}")
                for i, item in enumerate(value):
                    require(f"{what}[{i}]", item, limit[i])
            elif declared.type in (int, float):
                require(what, value, limit)


@dataclass(frozen=True)
class Descent(Checked):
    """A rule that torch has too, and so can also climb."""

    maximize: bool = field(default=False, kw_only=True)

    def _gradient(self, x: Array, dx: Array, weight_decay: float = 0.0) -> Array:
        """The gradient of the objective and of an L2 penalty."""
        dx = -dx if self.maximize else dx
        return dx + weight_decay * x if weight_decay else dx
