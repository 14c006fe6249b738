"""`vmap`."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeAlias, TypeVar

from portarr.batching.batch import Batch
from portarr.dispatch.backend import Array
from portarr.dispatch.interpreter import Traced, opens_interpreter, site_of
from portarr.dispatch.transformable import Transformable
from portarr.errors import ArgumentError, ArgumentTypeError
from portarr.ops.operands import check_functions
from portarr.standard.constants import real
from portarr.standard.manipulation import moveaxis
from portarr.standard.operands import copy
from portarr.tree.flat import Flat
from portarr.tree.path import quoted
from portarr.tree.walk import walk

P = ParamSpec("P")
R = TypeVar("R")
Axes: TypeAlias = int | tuple[int | None, ...] | list[int | None] | None


def vmap(f: Callable[P, R], in_axes: Axes = 0, out_axes: Axes = 0) -> Callable[P, R]:
    """Make a function for a batch of examples out of one for a single example.

    `in_axes` is the axis along which the arrays of each positional argument hold the batch, or None
    for an argument that all examples share, as they do keywords. `out_axes` is where the results
    get it. Either may be a tuple, with an entry for each argument or result.

    >>> import numpy as np
    >>> vmap(lambda x, w: x @ w, in_axes=(0, None))(np.eye(2), np.array([3.0, 4.0]))
    array([3., 4.])
    """
    check_functions("vmap", f=f)
    for name, axes in (("in_axes", in_axes), ("out_axes", out_axes)):
        each = axes if isinstance(axes, tuple | list) else [axes]
        if not all(axis is None or type(axis) is int for axis in each):
            raise ArgumentTypeError(f"{name} must be an int, None or a tuple of those, not {axes}")
    if isinstance(f, Transformable):
        ins, outs = (tuple(x) if isinstance(x, list) else x for x in (in_axes, out_axes))
        return f.transformed(vmap, ("in_axes", ins), ("out_axes", outs))

    @functools.wraps(f, updated=())
    @opens_interpreter
    def mapped(*args: Any, **kwargs: Any) -> Any:
        flats = [*map(walk, (*args, kwargs))]
        axes = [*_one_each("in_axes", in_axes, args, "positional arguments"), None]
        like, size = _batch_of(flats, axes)
        with Batch(site_of(like), size) as batch:
            stand_in = _once_each(functools.partial(_input, batch))
            *trees, keywords = (
                _filled(flat, axis, stand_in) for flat, axis in zip(flats, axes, strict=True)
            )
            return _results(batch, f(*trees, **keywords), out_axes)

    return mapped


def _one_each(name: str, axes: Axes, values: Any, what: str) -> list[int | None]:
    if not isinstance(axes, tuple | list):
        return [axes] * len(values)
    if not isinstance(values, tuple | list) or len(axes) != len(values):
        count = len(values) if isinstance(values, tuple | list) else "no tuple of"
        raise ArgumentError(f"vmap: {name} has {len(axes)} entries, for {count} {what}")
    return list(axes)


def _batch_of(flats: list[Flat], axes: list[int | None]) -> tuple[Array, int]:
    """A mapped array, and the number of examples."""
    found: dict[int, tuple[Array, str]] = {}
    for n, (flat, axis) in enumerate(zip(flats, axes, strict=True)):
        if axis is None:
            continue
        for i, x in enumerate(flat.leaves):
            if (has_axis := -x.ndim <= axis < x.ndim) and x.shape[axis] in found:
                continue
            where = f"argument {n}" + (f" at {quoted(flat.paths[i])}" if flat.paths[i] else "")
            if not has_axis:
                raise ArgumentError(
                    f"vmap: {where} has shape {tuple(x.shape)}, and no axis {axis}; give None in "
                    "in_axes for an argument that all examples share"
                )
            found[x.shape[axis]] = x, where
    if len(found) != 1:
        sizes = " and ".join(f"{size} in {where}" for size, (_, where) in found.items())
        raise ArgumentError(
            f"vmap: the mapped axes must have one size, but there are {sizes}"
            if found
            else "vmap has no array to map over; in_axes must give an axis for an array"
        )
    ((size, (like, _)),) = found.items()
    return like, size


def _once_each(f: Callable[[Array, Any], Any]) -> Callable[[Array, Any], Any]:
    """`f`, which gives one result for an array that is tied between trees."""
    made: dict[tuple[int, Any], Any] = {}

    def once(x: Array, axis: Any) -> Any:
        if (id(x), axis) not in made:
            made[id(x), axis] = f(x, axis)
        return made[id(x), axis]

    return once


def _filled(flat: Flat, axis: int | None, f: Callable[[Array, Any], Any]) -> Any:
    leaves = flat.leaves
    return flat.structure.fill([f(x, axis) for x in leaves]) if leaves else flat.objects[0]


def _input(batch: Batch, x: Array, axis: int | None) -> Any:
    if axis is None:
        return batch.constant(x) if site_of(x).backend is batch.backend else x
    x = batch.lowered(x, batch)
    return batch.example(moveaxis(x, axis, 0) if axis else x).borrowed()


def _results(batch: Batch, result: Any, out_axes: Axes) -> Any:
    @_once_each
    def whole(y: Array, axis: int | None) -> Array:
        if axis is None:
            if batch.owns(y):
                raise ArgumentError(
                    "vmap: out_axes is None for a result that depends on the batch; give it an axis"
                )
            return real(y)
        y = batch.whole(y) if batch.owns(y) and y.memory is None else copy(batch.whole(y))
        if not -y.ndim <= axis < y.ndim:
            raise ArgumentError(
                f"vmap: out_axes has {axis} for a result that has {y.ndim} axes with the batch's"
            )
        y = moveaxis(y, 0, axis) if axis else y
        return y.twin() if isinstance(y, Traced) else y

    if not isinstance(out_axes, tuple | list):
        return _filled(walk(result), out_axes, whole)
    axes = _one_each("out_axes", out_axes, result, "results")
    pairs = zip(result, axes, strict=True)
    parts = [_filled(walk(part), axis, whole) for part, axis in pairs]
    return getattr(type(result), "_make", type(result))(parts)
