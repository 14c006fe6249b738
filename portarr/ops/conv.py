"""`conv` and its gradient."""

from collections.abc import Sequence
from typing import Any

from portarr.dispatch.arrays import astype, dtype_of, namespace
from portarr.dispatch.backend import A, Array
from portarr.dispatch.batches import folding, merged, parted, spread_over
from portarr.dispatch.dtypes import FLOATING, promote, wide_dtype
from portarr.dispatch.op import checks_for
from portarr.errors import ArgumentError
from portarr.ops.conv_generic import _conv, _conv_grad
from portarr.ops.operands import REAL, checked_dtype, integer, promoted, widened
from portarr.ops.window import Window
from portarr.ops.window_checks import Padding, Sizes, check_dy, sliding, spatial_shape


@_conv.gradient
def _conv_rule(
    dy: Array, y: Array, x: Array, w: Array, bias: Array | None, window: Window, groups: int
) -> tuple[Any, ...]:
    xp, space = namespace(dy), tuple(position - 1 for position, _ in window.placed())
    return (
        lambda: _conv_grad(dy, x, w, window, groups, (True, False))[0],
        lambda: _conv_grad(dy, x, w, window, groups, (False, True))[1],
        lambda: xp.sum(xp.sum(widened(dy), axis=0), axis=space),  # long rows first is quicker
    )


@_conv_grad.gradient
def _conv_grad_rule(
    g: Any, result: Any, dy: Array, x: Array, w: Array, window: Window, groups: int, needs: Any
) -> tuple[Any, ...]:
    """The gradient of `conv_grad`, whose `dx` models use as a transposed convolution."""
    xp = namespace(dy)
    gx, gw = (xp.zeros_like(a) if b is None else b for a, b in zip((x, w), g, strict=True))

    def of_dy() -> Array:
        through_dx = _conv(gx, w, None, window, groups)
        return through_dx + _conv(x, gw, None, window, groups) if needs[1] else through_dx

    return (
        of_dy,
        lambda: _conv_grad(dy, x, gw, window, groups, (True, False))[0],
        lambda: _conv_grad(dy, gx, w, window, groups, (False, True))[1],
    )


def _geometry(
    name: str, x: Array, w: Array, stride: Any, padding: Any, dilation: Any, groups: Any, last: bool
) -> tuple[Window, int]:
    spatial_shape(name, x, last)
    groups = integer(name, x, "groups", groups)
    shape, channels = tuple(w.shape), x.shape[-1 if last else 1]
    if w.ndim != x.ndim or shape[1] * groups != channels or shape[0] % groups:
        raise ArgumentError(
            f"{name}: w of shape {shape} does not fit x of shape {tuple(x.shape)}, which has "
            f"{channels} channels {'last' if last else 'first'}; w must be (out, in / groups, "
            f"*window) with as many axes as x, and groups={groups} must divide out and in"
        )
    if stride is None:  # which to a pool means its window
        integer(name, x, "stride", stride)
    return sliding(name, x, shape[2:], stride, padding, dilation, False, last), groups


@checks_for(_conv)
def conv(
    x: A,
    w: A,
    bias: A | None = None,
    *,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    channels_last: bool = False,
) -> A:
    """Slide the filters `w` over `x` without flipping them, as torch does, and add `bias`.

    `x` is `(batch, in, *space)`, or `(batch, *space, in)` with `channels_last`. `w` is
    `(out, in / groups, *window)` in both layouts. `padding` is as for `max_pool`.

    >>> import numpy as np
    >>> conv(np.array([[[1.0, 2.0, 4.0]]]), np.array([[[-1.0, 1.0]]]))
    array([[[1., 2.]]])
    """
    planes, filters, term = promoted("conv", REAL, {"x": x, "w": w}, bias=bias)
    window, groups = _geometry("conv", x, w, stride, padding, dilation, groups, channels_last)
    if term is not None and tuple(term.shape) != (filters.shape[0],):
        raise ArgumentError(
            f"conv: bias must have shape ({filters.shape[0]},) for w of shape "
            f"{tuple(filters.shape)}, not {tuple(term.shape)}"
        )
    return _conv(planes, filters, term, window, groups)


@checks_for(_conv_grad)
def conv_grad(
    dy: A,
    x: A,
    w: A,
    *,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    channels_last: bool = False,
) -> tuple[A, A]:
    """The gradients `(dx, dw)` of `conv`, given `dy`, that of its result.

    The gradient of a bias is `dy` summed over all but its channel axis.

    >>> import numpy as np
    >>> conv_grad(np.ones((1, 1, 2)), np.array([[[1.0, 2.0, 4.0]]]), np.array([[[-1.0, 1.0]]]))
    (array([[[-1.,  0.,  1.]]]), array([[[3., 6.]]]))
    """
    filters: Array = w
    of_x = checked_dtype("conv_grad", "x", x, FLOATING)
    of_w = checked_dtype("conv_grad", "w", w, FLOATING)
    window, groups = _geometry("conv_grad", x, w, stride, padding, dilation, groups, channels_last)
    check_dy("conv_grad", dy, x, window, filters.shape[0])
    if dtype_of(dy) == of_x == of_w:
        return _conv_grad(dy, x, w, window, groups, (True, True))
    dtype = promote(of_x, of_w)
    dtype = dtype if dtype_of(dy) == dtype else wide_dtype(dtype)
    upstream, planes, filters = (astype(a, dtype) for a in (dy, x, w))
    dx, dw = _conv_grad(upstream, planes, filters, window, groups, (True, True))
    return astype(dx, of_x), astype(dw, of_w)


# Examples that share a weight join the batch. Those with their own each become groups.


def _channels(x: Array, window: Window) -> int:
    """The axis of an example's channels."""
    return x.ndim - 2 if window.channels_last else 1


def _conv_batch(size: int, mapped: Sequence[bool], *args: Any) -> Array:
    if not any(mapped[1:]):
        return folding(lambda x: _conv(x, *args[1:]))(size, mapped[:1], args[0])
    x, w, bias, window, groups = spread_over(size, mapped, args)
    axis, bias = _channels(x, window), None if bias is None else merged(bias)
    y = _conv(merged(x, axis), merged(w), bias, window, groups * size)
    return parted(y, size, w.shape[1], axis)


def _conv_grad_batch(size: int, mapped: Sequence[bool], *args: Any) -> tuple[Array, Array]:
    dy, x, w, window, groups, needs = spread_over(size, mapped, args)
    if not (mapped[2] or needs[1]):
        dx = _conv_grad(merged(dy), merged(x), args[2], window, groups, needs)[0]
        return parted(dx, size, x.shape[1]), None
    axis = _channels(x, window)
    dx, dw = _conv_grad(merged(dy, axis), merged(x, axis), merged(w), window, groups * size, needs)
    return (
        parted(dx, size, x.shape[axis + 1], axis) if needs[0] else None,
        parted(dw, size, w.shape[1]) if needs[1] else None,
    )


_conv.batch, _conv_grad.batch = _conv_batch, _conv_grad_batch
