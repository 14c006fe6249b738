"""One check of any function's gradient, against finite differences in float64."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

import portarr as pa
from portarr.dispatch.arrays import scope_of
from portarr.plugin import FLOATING, INEXACT, Array, Host, constant, dtype_of
from portarr_conformance.compare import assert_close

Shapes: TypeAlias = Sequence[tuple[int, ...]]
Case: TypeAlias = tuple[Callable[..., Any], Shapes]
"""A function `f(xp, *arrays)`, which returns an array or several, and the arrays' shapes."""
Loss: TypeAlias = Callable[[list[Array]], Array]


def inputs(shapes: Shapes, seed: int = 0) -> list[Host]:
    """Values between 0.1 and 0.9 that float32 holds exactly, too far apart to meet at a kink."""
    sizes = [math.prod(shape) for shape in shapes]
    values = np.random.default_rng(seed).permutation(np.linspace(0.17, 0.9, sum(sizes)) ** 1.2)
    parts = np.split(values.astype(np.float32).astype(np.float64), np.cumsum(sizes)[:-1])
    return [part.reshape(shape) for part, shape in zip(parts, shapes, strict=True)]


def results(result: Any) -> list[Array]:
    """The arrays that a case returned."""
    if isinstance(result, tuple | list):
        return [y for part in result for y in results(part)]
    return [np.asarray(result) if isinstance(result, np.generic) else result]


def as_loss(function: Callable[..., Any]) -> Loss:
    """A scalar in which each element of `function(xp, *arrays)` has a weight of its own."""

    def loss(arrays: list[Array]) -> Array:
        xp = pa.namespace(*arrays)
        terms = [xp.sum(arrays[0]) * 0]
        with scope_of(arrays[0]):
            ys = results(function(xp, *arrays))
        for i, y in enumerate(ys):
            if dtype_of(y) in INEXACT:
                parts = [y] if dtype_of(y) in FLOATING else results([xp.real(y), xp.imag(y)])
                for j, part in enumerate(parts):
                    weights = np.cos(np.arange(math.prod(y.shape)) + i + j / 2).reshape(y.shape)
                    terms.append(xp.sum(part * constant(weights, part, dtype_of(part))))
        return sum(terms[1:], terms[0])

    return loss


def finite_differences(loss: Loss, arrays: list[Host], step: float = 1e-6) -> list[Host]:
    """The gradient of `loss` by each of the arrays, from central differences."""
    grads = [np.zeros_like(x) for x in arrays]
    for x, grad in zip(arrays, grads, strict=True):
        for index in np.ndindex(x.shape):
            middle, sides = x[index], []
            for side in (step, -step):
                x[index] = middle + side
                sides.append(float(loss(arrays)))
            x[index], grad[index] = middle, (sides[0] - sides[1]) / (2 * step)
    return grads


def magnitude(arrays: Sequence[Host]) -> float:
    """The largest absolute value, and at least 1: what an absolute tolerance is scaled by."""
    return max([1.0, *(float(np.abs(x).max(initial=0)) for x in arrays)])


def check_gradient(gradient: Callable[..., Any], expected: Any, case: Case, device: Any) -> None:
    """Hold `gradient(loss)(arrays)`, in float32 on the device, to the expected values."""
    function, shapes = case
    grads = gradient(as_loss(function))(pa.to_device(inputs(shapes), device, dtype="float32"))
    assert {(pa.device_of(x), dtype_of(x)) for x in grads} == {(device, "float32")}
    assert_close(grads, expected, rtol=2e-4, atol=3e-5 * magnitude(expected))
