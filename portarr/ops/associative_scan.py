"""`associative_scan`: running results of an associative function, in logarithmic depth."""

from collections.abc import Callable
from typing import TypeAlias, TypeVar

from portarr.dispatch.arrays import common_backend, namespace
from portarr.dispatch.backend import Array
from portarr.dispatch.dtypes import DTYPES
from portarr.dispatch.interpreter import type_of
from portarr.dispatch.registry import find_backend
from portarr.errors import ArgumentError
from portarr.ops.operands import check_functions, checked_axis, checked_dtype, flag, reshaped
from portarr.tree.align import align
from portarr.tree.path import quoted
from portarr.tree.walk import walk

T = TypeVar("T")
Arrays: TypeAlias = list[Array]


def _part(x: Array, axis: int, start: int, stop: int, step: int = 1) -> Array:
    return x[(*(slice(None),) * axis, slice(start, stop, step), ...)]


def _woven(x: Array, odd: Array, even: Array, axis: int) -> Array:
    """The first slice of `x`, and then those of `odd` and `even` in turn."""
    xp, count = namespace(x, odd, even), even.shape[axis]
    pairs = xp.stack([_part(odd, axis, 0, count), even], axis=axis + 1)
    parts = [
        _part(x, axis, 0, 1),
        reshaped(pairs, (*x.shape[:axis], 2 * count, *x.shape[axis + 1 :])),
    ]
    if odd.shape[axis] > count:
        parts.append(_part(odd, axis, count, count + 1))
    return xp.concat(parts, axis=axis)


def prefixes(combine: Callable[[Arrays, Arrays], Arrays], xs: Arrays, axes: list[int]) -> Arrays:
    """New arrays of the running results of `combine`, each along its axis.

    Neighbours are combined in pairs, whose own running results are those at the odd places. Each
    even place then needs one step more. So there are fewer than two steps for each slice.
    """

    def parts(arrays: Arrays, *bounds: int) -> Arrays:
        return [_part(x, axis, *bounds) for x, axis in zip(arrays, axes, strict=True)]

    length = xs[0].shape[axes[0]]
    if length < 2:
        return [namespace(x).astype(x, x.dtype, copy=True) for x in xs]
    odd = combine(parts(xs, 0, length - 1, 2), parts(xs, 1, length, 2))
    if length == 2:
        pairs = zip(parts(xs, 0, 1), odd, axes, strict=True)
        return [namespace(x, y).concat([x, y], axis=axis) for x, y, axis in pairs]
    if length > 3:
        odd = prefixes(combine, odd, axes)
    even = combine(parts(odd, 0, (length - 1) // 2), parts(xs, 2, length, 2))
    return [*map(_woven, xs, odd, even, axes)]


def associative_scan(f: Callable[[T, T], T], xs: T, *, axis: int = 0, reverse: bool = False) -> T:
    """The running results `a, f(a, b), f(f(a, b), c), ...` of the slices of `xs` along `axis`.

    `xs` is any tree. `f` must be associative. It gets many slices at once, still along `axis`, and
    is called about `2 log2(length)` times. With `reverse`, `a` is the last slice.

    >>> import numpy as np
    >>> associative_scan(lambda a, b: a * b, np.array([1, 2, 3, 4]))
    array([ 1,  2,  6, 24])
    """
    name = "associative_scan"
    check_functions(name, f=f)
    flat, reverse = walk(xs, ties=False), flag(name, "reverse", reverse)
    common_backend(name, flat.leaves)
    axes, lengths = [], dict[int, str]()
    for path, x in zip(map(quoted, flat.paths), flat.leaves, strict=True):
        checked_dtype(name, f"xs at {path}", x, DTYPES)
        axes.append(checked_axis(f"{name}, for xs at {path}", x, axis))
        lengths.setdefault(x.shape[axes[-1]], path)
    if len(lengths) > 1:
        found = " and ".join(f"{length} at {path}" for length, path in lengths.items())
        raise ArgumentError(f"{name}: xs must have one length along axis {axis}; got {found}")

    def combine(earlier: Arrays, later: Arrays) -> Arrays:
        result = f(flat.structure.fill(earlier), flat.structure.fill(later))
        ys = align(flat, result, "the result of f", None)
        for path, x, y in zip(flat.paths, later, ys, strict=True):
            given = type_of(y) if find_backend(y) else type(y).__name__
            if given != type_of(x):
                raise ArgumentError(
                    f"{name}: f got {type_of(x)} at {quoted(path)} and returned {given}; it must "
                    "keep the shapes and dtypes of its arguments, which hold many slices at once"
                )
        return ys

    def turned(arrays: Arrays) -> Arrays:
        pairs = zip(arrays, axes, strict=True)
        return [namespace(x).flip(x, axis=along) for x, along in pairs] if reverse else arrays

    return flat.structure.fill(turned(prefixes(combine, turned(flat.leaves), axes)))
