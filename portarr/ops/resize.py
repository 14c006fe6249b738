"""`resize`. A route's `x` has a `Stretch` for each spatial axis, and any number of leading ones."""

import functools
from typing import Literal, NamedTuple

import numpy as np

from portarr.dispatch.arrays import constant, dtype_of, namespace
from portarr.dispatch.backend import A, Array, Host
from portarr.dispatch.batches import leading
from portarr.dispatch.dtypes import DTYPES, FLOATING
from portarr.dispatch.op import Op, checks_for
from portarr.dispatch.registry import backend_of
from portarr.errors import ArgumentError
from portarr.ops.operands import checked_dtype, flag, one_of, widened
from portarr.ops.scatter import scattered
from portarr.ops.taps import constant_along
from portarr.ops.window_checks import Sizes, adaptive


class Stretch(NamedTuple):
    """How `size` elements are read from the `length` along an `axis`, counted from the end.

    `mode` is "nearest", "linear" or "corners" (linear, with corners aligned); or one of `pad`'s,
    with `before` elements of padding first.
    """

    axis: int
    length: int
    size: int
    mode: str
    before: int = 0


@functools.lru_cache(64)
def sources(stretch: Stretch) -> tuple[Host, Host]:
    """The elements that each result reads, and their weights: one row of each, or two."""
    _, length, size, mode, before = stretch
    places = np.arange(size)
    if mode in ("linear", "corners") and size != length:
        if mode == "corners":
            at = places * (length - 1) / max(size - 1, 1)
        else:
            at = np.maximum((places + 0.5) * length / size - 0.5, 0)
        first = at.astype(np.int64)
        pair = [first, np.minimum(first + 1, length - 1)]
        return np.array(pair), np.array([1 - (at - first), at - first])
    if mode == "nearest":  # torch rounds the ratio to float32, which moves a few borders
        rough = places.astype(np.float32) * (np.float32(length) / np.float32(size))
        places = places if size == length else np.minimum(rough.astype(np.int64), length - 1)
    elif size != length:
        places = np.pad(np.arange(length), (before, size - length - before), mode)  # type: ignore[call-overload]
    return places[None], np.ones((1, size))


def _in_turn(stretches: tuple[Stretch, ...]) -> list[Stretch]:
    """The stretches that change an axis, in the order that leaves the last axis least work."""
    shrinking = [one for one in stretches if one.size < one.length]
    return shrinking + [one for one in reversed(stretches) if one.size > one.length]


def _weighted(x: Array, weights: Host, axis: int) -> Array:
    return x if (weights == 1).all() else x * constant_along(weights, x, axis, dtype_of(x))


@Op
def _resize(x: Array, stretches: tuple[Stretch, ...]) -> Array:
    xp, y = namespace(x), widened(x)
    for one in _in_turn(stretches):
        axis = x.ndim + one.axis
        first, *others = (
            _weighted(xp.take(y, constant(index, x, "int32"), axis=axis), weights, axis)
            for index, weights in zip(*sources(one), strict=True)
        )
        y = sum(others, first)
    return xp.astype(y, x.dtype, copy=y is x)


@Op
def resize_grad(dy: Array, stretches: tuple[Stretch, ...]) -> Array:
    """The gradient of `resize` with respect to `x`."""
    dx = widened(dy)
    for one in reversed(_in_turn(stretches)):
        axis, part = dy.ndim + one.axis, dx
        shape = (*part.shape[:axis], one.length, *part.shape[axis + 1 :])
        dx = backend_of(part).full(part, shape, dtype_of(part), 0)
        for index, weights in zip(*sources(one), strict=True):
            values = _weighted(part, weights, axis)
            dx = scattered(dx, constant(index, dy, "int32"), values, axis, "sum")
    return namespace(dy).astype(dx, dy.dtype, copy=dx is dy)


_resize.gradient(lambda dy, y, x, stretches: (resize_grad(dy, stretches),))
resize_grad.gradient(lambda g, dx, dy, stretches: (_resize(g, stretches),))
_resize.batch, resize_grad.batch = leading(_resize), leading(resize_grad)


@checks_for(_resize)
def resize(
    x: A,
    size: Sizes,
    *,
    mode: Literal["nearest", "linear"] = "nearest",
    align_corners: bool = False,
    channels_last: bool = False,
) -> A:
    """`x` with its spatial axes stretched to `size`, as by torch's `interpolate`.

    `x` is `(batch, channels, *space)`. "linear" is bilinear on two axes, and does not antialias.

    >>> resize(np.array([[[0.0, 4.0]]]), 4, mode="linear")
    array([[[0., 1., 3., 4.]]])
    """
    name, linear = "resize", one_of("resize", "mode", mode, ("nearest", "linear")) == "linear"
    checked_dtype(name, "x", x, FLOATING if linear else DTYPES)
    if flag(name, "align_corners", align_corners) and not linear:
        raise ArgumentError(f"{name}: align_corners needs mode='linear'")
    window, how = adaptive(name, x, size, channels_last), "corners" if align_corners else mode
    rank = len(window.axes) + 2
    return _resize(x, tuple([Stretch(i - rank, a.length, a.out, how) for i, a in window.placed()]))
