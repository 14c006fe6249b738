"""Calls at zeros, ties and bounds, where libraries choose different gradients."""

import math
from collections.abc import Callable
from typing import Any

TIES = [[1.0, 3.0, 3.0], [0.0, 0.0, 2.0], [0.0, -2.0, 2.0], [0.0, 0.0, 0.0]]

KINKS: dict[str, Callable[..., Any]] = {
    "abs": lambda xp, x: xp.abs(x),
    "steps": lambda xp, x: [f(x) * x for f in (xp.sign, xp.floor, xp.ceil, xp.round, xp.trunc)],
    "max": lambda xp, x: (xp.max(x), xp.max(x, axis=1), xp.min(x, axis=0)),
    "maximum": lambda xp, x: (xp.maximum(x, x[:1, :]), xp.minimum(x, xp.zeros_like(x))),
    "maximum with a number": lambda xp, x: (xp.maximum(x, 0.0), xp.minimum(2.0, x)),
    "clip": lambda xp, x: (xp.clip(x, 0.0, 2.0), xp.clip(x, min=0.0), xp.clip(x, max=2.0)),
    "clip by arrays": lambda xp, x: (xp.clip(x, min=x[1, :]), xp.clip(x, x[2, :] - 1, x[0, :])),
    "pow": lambda xp, x: [xp.pow(x, n) for n in (0, 1, 2, 0.0, 3.0)],
    "pow of arrays": lambda xp, x: (xp.pow(x * x, x[:1, :]), xp.pow(x[1, :], x[3, :])),
    "copysign": lambda xp, x: xp.copysign(x, x[2, :]),
    "remainder": lambda xp, x: (xp.remainder(x, 2.0), xp.remainder(x, -x[0, :])),
    "hypot": lambda xp, x: xp.hypot(x, x[1, :]),
    "atan2": lambda xp, x: xp.atan2(x, x[1, :]),
    "logaddexp": lambda xp, x: xp.logaddexp(x * 50, x[:1, :] * 50),
    "prod": lambda xp, x: (xp.prod(x), xp.prod(x, axis=1), xp.prod(x, axis=0)),
    "cumulative_prod": lambda xp, x: [xp.cumulative_prod(x, axis=i) for i in (0, 1)],
    "std": lambda xp, x: xp.std(x, axis=1),
    "sort": lambda xp, x: (xp.sort(x), xp.sort(x, axis=0, descending=True)),
    "linalg.vector_norm": lambda xp, x: [
        xp.linalg.vector_norm(x, axis=1, ord=p) for p in (1, 2, 3, math.inf)
    ],
    "linalg.matrix_norm": lambda xp, x: [
        xp.linalg.matrix_norm(y, ord=p) for p in ("fro", 1, math.inf) for y in (x, x[3:, :])
    ],
    "linalg.det": lambda xp, x: xp.linalg.det(x[1:, :] + x[:3, :] * x[:3, :1] * x[:3, 1:2]),
}
"""Functions `f(xp, x)` that meet their kinks where `x` is `TIES`."""
