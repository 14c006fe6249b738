"""Evaluating arrays without losing a gradient.

After an inner gradient, MLX forgets that an outer one follows its arrays. `mx.eval` then cuts
their graph, and the outer gradient is silently zero.
"""

import contextlib
from collections.abc import Sequence

import mlx.core as mx

from portarr.dispatch.escapes import is_differentiating
from portarr.plugin import Array, backend_of


def _is_differentiating(arrays: Sequence[Array]) -> bool:
    return bool(arrays) and is_differentiating(backend_of(arrays[0]))


def evaluate(arrays: Sequence[Array]) -> None:
    """`mx.eval`. Under a derivative it is done inside a gradient rule, where MLX cuts nothing."""
    if not _is_differentiating(arrays):
        mx.eval(arrays)
        return

    def rule(x: Array, dy: Array, y: Array) -> Array:
        mx.eval(arrays)
        return dy

    (same := mx.custom_function(lambda x: x)).vjp(rule)
    mx.vjp(same, [mx.zeros(())], [mx.zeros(())])


def start(arrays: Sequence[Array]) -> None:
    """`mx.async_eval`, unless the arrays are being traced."""
    if not _is_differentiating(arrays):
        with contextlib.suppress(ValueError):
            mx.async_eval(arrays)
