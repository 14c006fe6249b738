"""Evaluating arrays without losing a gradient.

After an inner gradient, MLX forgets that an outer one follows its arrays. `mx.eval` then cuts
their graph, and the outer gradient is silently zero.
"""

from collections.abc import Callable, Sequence
from typing import TypeVar

import mlx.core as mx

from portarr.plugin import Array
from portarr_ext.mlx.private import is_tracing

T = TypeVar("T")


def retaining_graphs(work: Callable[[], T]) -> T:
    """`work()`, done inside a gradient rule, where evaluating an array cuts no graph."""
    results: list[T] = []

    def rule(x: Array, dy: Array, y: Array) -> Array:
        results.append(work())
        return dy

    (same := mx.custom_function(lambda x: x)).vjp(rule)
    mx.vjp(same, [mx.array(0.0)], [mx.array(0.0)])
    return results.pop()


def evaluate(arrays: Sequence[Array]) -> None:
    """`mx.eval`, which is safe under a derivative too."""
    if is_tracing():
        retaining_graphs(lambda: mx.eval(arrays))
    else:
        mx.eval(arrays)


def start(arrays: Sequence[Array]) -> None:
    """`mx.async_eval`, unless the arrays may be traced."""
    if not is_tracing():
        mx.async_eval(arrays)
