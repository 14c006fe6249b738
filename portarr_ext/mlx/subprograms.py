"""A compiled function as one step of MLX's autodiff, with host kernels both ways."""

from collections.abc import Callable, Sequence

import mlx.core as mx
import numpy as np

from portarr.plugin import Array, Arrays, Pullback, Subprogram
from portarr_ext.mlx import backend
from portarr_ext.mlx.evaluation import retaining_graphs

Rule = Callable[[list[Array], list[Array]], Arrays]
"""From a function's inputs and the gradients of its results to those of its inputs."""


def followed(subprogram: Subprogram, inputs: Arrays) -> Arrays | None:
    """`Runner.followed`. MLX does not say which arrays it follows, so all get a gradient."""
    (body,), count = subprogram.bodies, len(subprogram.made)
    inputs = [*inputs, *body.constants.values()]
    subprogram = subprogram.with_constants_as_inputs
    if backend.recorder(inputs) or not (pullback := subprogram.pullback(_inexact(inputs))):
        return None
    results = retaining_graphs(lambda: pullback.split.forward.execute(inputs))

    def gradients(given: list[Array], dys: list[Array]) -> Arrays:
        return _gradients(pullback, given, results[count:], dys)

    return _step(results[:count], subprogram.bodies[0], inputs, gradients)


def _gradients(pullback: Pullback, inputs: Arrays, residuals: Arrays, dys: Arrays) -> Arrays:
    """The gradient of each input, as a step that MLX can differentiate again."""
    count = len(inputs)

    def filled(found: Sequence[Array | None]) -> Arrays:
        known = {i: dx for i, dx in zip(pullback.wanted, found, strict=True) if dx is not None}
        return [known[i] if i in known else mx.zeros_like(x) for i, x in enumerate(inputs)]

    def from_inputs(*given: Array) -> Arrays:
        return filled(pullback(given[:count], None, given[count:]))

    if backend.recorder(dys):
        return from_inputs(*inputs, *dys)
    # MLX gives zeros for a result that nothing uses, and an infinite slope would make them NaN.
    alone = len(pullback.used) == 1
    used = [dy if alone or np.any(backend.to_host(dy)) else None for dy in dys]
    found = filled(pullback(inputs, residuals, used, unseen=True))

    def gradients(given: list[Array], seeds: list[Array]) -> Arrays:
        return mx.vjp(from_inputs, given, seeds)[1]

    return _step(found, from_inputs, [*inputs, *dys], gradients)


def _inexact(arrays: Arrays) -> list[int]:
    return [i for i, x in enumerate(arrays) if mx.issubdtype(x.dtype, mx.inexact)]


def _step(results: Arrays, f: Callable[..., Arrays], inputs: list[Array], rule: Rule) -> Arrays:
    """The `results` of `f(*inputs)`, tied to those inputs. Only forward mode calls `f`."""
    step = mx.custom_function(lambda given: [*results])
    step.vjp(lambda given, dys, ys: [*rule(given, dys)])

    @step.jvp
    def tangents(given: list[Array], moves: list[Array | None]) -> Arrays:
        moved = {i: move for i, move in enumerate(moves) if move is not None}

        def of_moved(*arrays: Array) -> Arrays:
            new = dict(zip(moved, arrays, strict=True))
            return [*f(*(new.get(i, x) for i, x in enumerate(given)))]

        return mx.jvp(of_moved, [given[i] for i in moved], [*moved.values()])[1]

    return step(inputs)
