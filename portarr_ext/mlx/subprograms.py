"""A compiled function as one step of MLX's autodiff, with host kernels both ways."""

import functools
from collections.abc import Callable

import mlx.core as mx

from portarr.plugin import Array, Arrays, Pullback, Subprogram
from portarr_ext.mlx import backend
from portarr_ext.mlx.evaluation import retaining_graphs

Rule = Callable[[list[Array], list[int], Arrays], Arrays]
"""From a function's inputs, the results that are used and their gradients, to the inputs'."""


def followed(subprogram: Subprogram, inputs: Arrays) -> Arrays | None:
    """`Runner.followed`. MLX does not say which arrays it follows, so all get a gradient."""
    (body,), count = subprogram.bodies, len(subprogram.made)
    inputs = [*inputs, *body.constants.values()]
    subprogram = subprogram.with_constants_as_inputs
    if backend.recorder(inputs) or not (pullback := subprogram.pullback(_inexact(inputs))):
        return None
    results = retaining_graphs(lambda: pullback.split.forward.execute(inputs))
    gradients = functools.partial(_gradients, pullback, results[count:])
    return _step(results[:count], subprogram.bodies[0], inputs, gradients)


def _gradients(
    pullback: Pullback, residuals: Arrays, inputs: Arrays, used: list[int], dys: Arrays
) -> Arrays:
    """The gradient of each input, as a step that MLX can differentiate again."""
    count, results = len(inputs), range(len(pullback.subprogram.made))

    def from_inputs(*given: Array, kept: Arrays | None = None) -> Arrays:
        seeds = [*map(dict(zip(used, given[count:], strict=True)).get, results)]
        found = pullback(given[:count], kept, seeds, unseen=kept is not None)
        known = {i: dx for i, dx in zip(pullback.wanted, found, strict=True) if dx is not None}
        return [known[i] if i in known else mx.zeros_like(x) for i, x in enumerate(inputs)]

    def gradients(given: list[Array], needed: list[int], seeds: Arrays) -> Arrays:
        def of_needed(*arrays: Array) -> Arrays:
            found = from_inputs(*arrays)
            return [found[i] for i in needed]

        return mx.vjp(of_needed, given, [*seeds])[1]

    if backend.recorder(dys):
        return from_inputs(*inputs, *dys)
    found = from_inputs(*inputs, *dys, kept=residuals)
    return _step(found, from_inputs, [*inputs, *dys], gradients)


def _inexact(arrays: Arrays) -> list[int]:
    return [i for i, x in enumerate(arrays) if mx.issubdtype(x.dtype, mx.inexact)]


def _step(results: Arrays, f: Callable[..., Arrays], inputs: list[Array], rule: Rule) -> Arrays:
    """The `results` of `f(*inputs)`, tied to those inputs. Only forward mode calls `f`."""
    step = mx.custom_function(lambda given: [*results])
    # MLX gives zeros for a result that nothing uses, and an infinite slope would make them NaN.
    reached: set[int] = set()

    @step.vjp
    def gradients(given: list[Array], dys: list[Array], ys: list[Array]) -> Arrays:
        used = sorted(reached)
        reached.clear()
        return [*rule(given, used, [dys[i] for i in used])]

    @step.jvp
    def tangents(given: list[Array], moves: list[Array | None]) -> Arrays:
        moved = {i: move for i, move in enumerate(moves) if move is not None}

        def of_moved(*arrays: Array) -> Arrays:
            new = dict(zip(moved, arrays, strict=True))
            return [*f(*(new.get(i, x) for i, x in enumerate(given)))]

        return mx.jvp(of_moved, [given[i] for i in moved], [*moved.values()])[1]

    return [_noting(y, functools.partial(reached.add, i)) for i, y in enumerate(step(inputs))]


def _noting(y: Array, note: Callable[[], None]) -> Array:
    """`y`, with a call of `note` whenever a gradient passes back through it."""
    same = mx.custom_function(lambda x: x)

    @same.vjp
    def rule(x: Array, dy: Array, y: Array) -> Array:
        note()
        return dy

    return same(y)
