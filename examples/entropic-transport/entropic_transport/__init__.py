"""Entropic optimal transport between two point clouds, on any array library.

Sinkhorn's iteration runs in the log domain until it converges. The gradient does not go back
through that loop: it solves one linear system at the fixed point.
"""

import math
from typing import Any, Generic, NamedTuple, TypeVar

import portarr as pa

__all__ = ["Transport", "transport"]

Array = TypeVar("Array", bound=Any)
TOLERANCE, MOST_STEPS = 1e-5, 1000


class Transport(NamedTuple, Generic[Array]):
    """What `transport` returns."""

    cost: Array
    """The plan's mean squared distance, plus the strength times its relative entropy."""
    plan: Array
    """The mass that goes from each point of `x` to each of `y`."""
    error: Array
    """The most by which a point's mass is off, as a fraction. It is small if the loop converged."""


@pa.compile
def transport(x: Array, y: Array, strength: Array | float = 0.1) -> Transport[Array]:
    """Move equal masses from the rows of `x` to those of `y`. More `strength` blurs the plan."""
    if x.ndim != 2 or x.shape[1:] != y.shape[1:]:
        raise ValueError(f"x and y must have shapes (n, d) and (m, d), not {x.shape} and {y.shape}")
    if isinstance(strength, float | int) and not strength > 0:
        raise ValueError(f"strength must be positive, not {strength}")
    xp, n, m = pa.namespace(x, y), x.shape[0], y.shape[0]
    scores = -distances(x, y) / strength
    rows, columns = scales(scores)
    plan = xp.exp(scores + rows + columns)
    cost = strength * (xp.mean(rows) + xp.mean(columns) + math.log(n * m))
    error = xp.max(xp.abs(n * xp.sum(plan, axis=1) - 1))
    return Transport(cost, plan, pa.stop_gradient(error))


def distances(x: Any, y: Any) -> Any:
    """The squared distance from each row of `x` to each of `y`."""
    return pa.namespace(x).sum((x[:, None, :] - y[None, :, :]) ** 2, axis=-1)


def sweep(scores: Any, columns: Any) -> tuple[Any, Any]:
    """The logarithms of the scales that give each row, and then each column, its share of mass."""
    n, m = scores.shape
    rows = -math.log(n) - pa.logsumexp(scores + columns, axis=1, keepdims=True)
    return rows, -math.log(m) - pa.logsumexp(scores + rows, axis=0, keepdims=True)


@pa.op
def scales(scores: Any) -> tuple[Any, Any]:
    """`sweep`, until nothing moves. Only the sums of a row's and a column's have a meaning."""
    xp = pa.namespace(scores)

    def step(carry: Any) -> Any:
        rows, columns = sweep(scores, carry[1])
        return rows, columns, xp.max(xp.abs(columns - carry[1]))

    start = *sweep(scores, xp.zeros_like(scores[:1, :])), math.inf
    return pa.while_loop(lambda carry: carry[2] > TOLERANCE, step, start, max_steps=MOST_STEPS)[:2]


@scales.gradient
def implicit_gradient(gradients: Any, results: Any, scores: Any) -> tuple[Any]:
    """The scales move so that the plan's rows still sum to 1/n, and its columns to 1/m."""
    (of_rows, of_columns), (rows, columns) = gradients, results
    xp, (n, m) = pa.namespace(scores), scores.shape
    plan = xp.exp(scores + rows + columns)
    # The rows' equations are eliminated. The last term fixes a constant that the scales may trade.
    system = xp.eye(m, dtype=plan.dtype) / m - n * plan.mT @ plan + 1 / m**2
    v = xp.linalg.solve(system, of_columns.mT - n * plan.mT @ of_rows)
    u = n * (of_rows - plan @ v)
    return (-plan * (u + v.mT),)
