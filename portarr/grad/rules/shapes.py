"""Derivatives of the functions that only move, copy or drop elements."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from portarr.dispatch.backend import Array
from portarr.grad.rules.elementwise import Pullbacks, Rule
from portarr.grad.rules.indexing import positions, scatter
from portarr.grad.rules.reductions import along


def _reshaped(xp: Any, y: Array, x: Array, *args: Any, order: str = "C", **options: Any) -> Any:
    if order != "C" or len(args) > 1:
        raise TypeError("only the order 'C' is supported")
    shape = x.shape
    return (lambda g: xp.reshape(g, shape),)


def _permute_dims(xp: Any, y: Array, x: Array, axes: Any = None) -> Pullbacks:
    order = range(x.ndim)[::-1] if axes is None else [axis % x.ndim for axis in axes]
    inverse = tuple(sorted(range(x.ndim), key=order.__getitem__))
    return (lambda g: xp.permute_dims(g, inverse),)


def _roll(xp: Any, y: Array, x: Array, shift: Any, axis: Any = None) -> Pullbacks:
    back = tuple(-n for n in shift) if np.iterable(shift) else -shift
    return (lambda g: xp.roll(g, back, axis=axis),)


def _concat(xp: Any, y: Array, arrays: Sequence[Array], axis: Any = 0) -> Pullbacks:
    shapes = [np.shape(x) if isinstance(x, list | tuple) else x.shape for x in arrays]
    sizes = [math.prod(shape) if axis is None else shape[axis] for shape in shapes]
    ends = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    joined = (axis or 0) % y.ndim

    def part(span: tuple[int, int], shape: tuple[int, ...]) -> Any:
        # The standard does not let a slice start at the end of an axis, as an empty one might.
        key = along(joined, *(span if span[0] < span[1] else (0, 0)))
        return lambda g: xp.reshape(g[key], shape)

    return tuple(map(part, ends, shapes))


def _stack(xp: Any, y: Array, arrays: Sequence[Array], axis: int = 0) -> Pullbacks:
    before = (slice(None),) * (axis % y.ndim)

    def part(i: int) -> Any:
        return lambda g: g[(*before, i, ...)]

    return tuple(map(part, range(len(arrays))))


def _gathering(name: str) -> Rule:
    """The rule of any function that picks elements: see which, by running it on their numbers."""

    def rule(xp: Any, y: Array, x: Array, *args: Any, **options: Any) -> Pullbacks:
        function = getattr(xp.linalg if name == "diagonal" else xp, name)
        shape = x.shape
        return (lambda g: scatter(xp, g, function(positions(g, shape), *args, **options), shape),)

    return rule


def _take(xp: Any, y: Array, x: Array, indices: Array, axis: Any = None) -> Pullbacks:
    shape = x.shape
    if axis is None or axis % x.ndim or not hasattr(indices, "shape"):
        return _gathering("take")(xp, y, x, indices, axis=axis)
    return (lambda g: scatter(xp, g, xp.take(positions(g, shape[:1]), indices), shape, 1),)


def _sort(xp: Any, y: Array, x: Array, *, axis: int = -1, **options: Any) -> Pullbacks:
    def pull(g: Array) -> Array:
        ranks = xp.argsort(xp.argsort(x, axis=axis, **options), axis=axis)
        return xp.reshape(xp.take_along_axis(g, ranks, axis=axis), x.shape)  # NumPy's axis=None

    return (pull,)


def _cast(xp: Any, y: Array, x: Array, dtype: Any, *, copy: Any = True) -> Pullbacks:
    return (lambda g: g,)


RULES: dict[str, Rule] = {
    **dict.fromkeys(("reshape", "expand_dims", "squeeze"), _reshaped),
    **{name: _gathering(name) for name in ("repeat", "tile", "take_along_axis")},
    "linalg.diagonal": _gathering("diagonal"),
    "permute_dims": _permute_dims,
    "matrix_transpose": lambda xp, y, x: (xp.matrix_transpose,),
    "moveaxis": lambda xp, y, x, source, destination: (
        lambda g: xp.moveaxis(g, destination, source),
    ),
    "flip": lambda xp, y, x, axis=None: (lambda g: xp.flip(g, axis=axis),),
    "tril": lambda xp, y, x, k=0: (lambda g: xp.tril(g, k=k),),
    "triu": lambda xp, y, x, k=0: (lambda g: xp.triu(g, k=k),),
    "broadcast_to": lambda xp, y, x, shape: (lambda g: g,),
    "roll": _roll,
    "concat": _concat,
    "stack": _stack,
    "take": _take,
    "sort": _sort,
    "astype": _cast,
}
