"""`conv_transpose`, which is the gradient of `conv` with respect to its input.

A route gets the `Window` of that `conv`, whose results are as many as the elements of `x`.
"""

from typing import Any

from portarr.dispatch.arrays import common_backend, dtype_of, namespace
from portarr.dispatch.backend import A, Array
from portarr.dispatch.dtypes import FLOATING
from portarr.dispatch.op import checks_for
from portarr.errors import ArgumentError
from portarr.ops.composite import Composite
from portarr.ops.conv_generic import _conv_grad
from portarr.ops.operands import integer, misfit, promoted, reshaped
from portarr.ops.pad import pad
from portarr.ops.window import Axis, Window
from portarr.ops.window_checks import (
    Padding,
    Sizes,
    padding_per_axis,
    per_axis,
    sides,
    spatial_shape,
)

_NAME = "conv_transpose"


@Composite
def _conv_transpose(x: Array, w: Array, bias: Array, window: Window, groups: int) -> Array:
    lengths, channels = [axis.length for axis in window.axes], w.shape[1] * groups
    shape = (*lengths, channels) if window.channels_last else (channels, *lengths)
    backend, xp = common_backend(_NAME, (x, w)), namespace(x, w)
    unread = xp.broadcast_to(backend.full(x, (), dtype_of(x), 0), (x.shape[0], *shape))
    y = _conv_grad(x, unread, w, window, groups, (True, False))[0]
    if bias is None:
        return y
    return y + reshaped(bias, (channels, *(1,) * (x.ndim - 1 - window.channel_axis)))


def _axis(x: Array, count: int, size: int, stride: Any, padding: Any, extra: Any, gap: Any) -> Axis:
    size, stride = integer(_NAME, x, "window", size), integer(_NAME, x, "stride", stride)
    gap, extra = integer(_NAME, x, "dilation", gap), integer(_NAME, x, "output_padding", extra, 0)
    if extra >= max(stride, gap):
        raise ArgumentError(
            f"{_NAME}: output_padding={extra} must be less than the stride or the dilation"
        )
    if isinstance(padding, str) and padding == "same":
        raise ArgumentError(f"{_NAME}: padding takes ints or 'valid', not 'same'")
    before, after = sides(_NAME, x, padding, 0)
    length = (count - 1) * stride + (size - 1) * gap + 1 + extra - before - after
    if length < 1:
        raise misfit(_NAME, f"padding={padding} leaves nothing of the result; use less", x=x)
    return Axis(length, count + extra // stride, size, stride, gap, before, after)


@checks_for(_conv_transpose)
def conv_transpose(
    x: A,
    w: A,
    bias: A | None = None,
    *,
    stride: Sizes = 1,
    padding: Padding = 0,
    output_padding: Sizes = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    channels_last: bool = False,
) -> A:
    """Add a copy of the filters `w` to the result for each element of `x`, `stride` apart.

    `w` is `(in, out / groups, *window)`. `padding` is cut from the result, and `output_padding`
    lengthens its end.

    >>> import numpy as np
    >>> conv_transpose(np.array([[[1.0, 10.0]]]), np.array([[[1.0, 2.0, 3.0]]]), stride=2)
    array([[[ 1.,  2., 13., 20., 30.]]])
    """
    planes, filters, term = promoted(_NAME, FLOATING, {"x": x, "w": w}, bias=bias)
    counts, groups = spatial_shape(_NAME, x, channels_last), integer(_NAME, x, "groups", groups)
    channels = planes.shape[-1 if channels_last else 1]
    fits = filters.ndim == planes.ndim and filters.shape[0] == channels and not channels % groups
    if not fits or (term is not None and tuple(term.shape) != (filters.shape[1] * groups,)):
        rule = (
            f"need w (in, out / groups, *window) and bias (out,), where x has {channels} channels "
            f"in and groups={groups} divides them"
        )
        raise misfit(_NAME, rule, x=x, w=w, bias=bias)
    columns = (
        per_axis(_NAME, x, "stride", stride),
        padding_per_axis(_NAME, x, padding),
        per_axis(_NAME, x, "output_padding", output_padding),
        per_axis(_NAME, x, "dilation", dilation),
    )
    axes = [_axis(x, *row) for row in zip(counts, filters.shape[2:], *columns, strict=True)]
    window = Window(tuple(axes), bool(channels_last))
    if window.out != counts:  # output_padding has made room for more windows, which add nothing
        pairs = zip(window.result_shape(planes.shape), planes.shape, strict=True)
        planes = pad(planes, [(0, wanted - held) for wanted, held in pairs])
    return _conv_transpose(planes, filters, term, window, groups)
