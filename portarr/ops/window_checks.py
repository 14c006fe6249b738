"""From the arguments of a pool or of `conv` to a `Window`."""

from typing import Any

import numpy as np

from portarr.dispatch.backend import Array
from portarr.dispatch.dtypes import FLOATING
from portarr.errors import ArgumentError
from portarr.ops.operands import checked_dtype, flag, integer
from portarr.ops.window import Axis, Window

Sizes = int | tuple[int, ...] | list[int]
Padding = int | str | tuple[int | tuple[int, int], ...] | list[Any]


def check_dy(name: str, dy: Array, x: Array, window: Window, channels: int | None = None) -> None:
    """Raise unless `dy` is a floating array with the shape of the result for `x`."""
    checked_dtype(name, "dy", dy, FLOATING)
    expected = window.result_shape(x.shape, channels)
    if tuple(dy.shape) != expected:
        raise ArgumentError(
            f"{name}: dy must have the result's shape, {expected} for x of shape "
            f"{tuple(x.shape)}, not {tuple(dy.shape)}"
        )


def is_listed(value: Any) -> bool:
    return isinstance(value, (tuple, list)) or (isinstance(value, np.ndarray) and value.ndim > 0)


def per_axis(name: str, x: Array, label: str, value: Any) -> Any:
    """The argument `label` with one entry for each spatial axis of `x`, still unchecked."""
    rank = x.ndim - 2
    if not is_listed(value):
        return (value,) * rank
    if len(value) != rank:
        raise ArgumentError(
            f"{name}: {label}={value!r} needs one entry for each spatial axis, and x of shape "
            f"{tuple(x.shape)} has {rank} beside its batch and channel axes"
        )
    return value


def padding_per_axis(name: str, x: Array, padding: Any) -> Any:
    one_pair = x.ndim == 3 and is_listed(padding) and len(padding) == 2
    return per_axis(name, x, "padding", (padding,) if one_pair else padding)


def spatial_shape(name: str, x: Array, channels_last: bool) -> tuple[int, ...]:
    """The lengths of the spatial axes of `x`, which must be 1 to 3, none empty."""
    shape = tuple(x.shape)
    lengths = shape[1:-1] if flag(name, "channels_last", channels_last) else shape[2:]
    if not 1 <= len(lengths) <= 3 or 0 in lengths:
        layout = "(batch, *space, channels)" if channels_last else "(batch, channels, *space)"
        raise ArgumentError(
            f"{name} takes x as {layout} with 1 to 3 spatial axes, none empty, not shape {shape}"
        )
    return lengths


def sides(name: str, x: Array, padding: Any, needed: int) -> tuple[int, int]:
    """One axis's padding as `(before, after)`. For 'same', they add up to what is `needed`."""
    if isinstance(padding, str):
        if padding not in ("same", "valid"):
            raise ArgumentError(f"{name}: padding takes ints, 'same' or 'valid', not {padding!r}")
        total = max(needed, 0) if padding == "same" else 0
        return total // 2, total - total // 2
    if not is_listed(padding):
        both = integer(name, x, "padding", padding, 0)
        return both, both
    if len(padding) != 2:
        raise ArgumentError(f"{name}: an axis's padding is (before, after), not {padding!r}")
    return integer(name, x, "padding", padding[0], 0), integer(name, x, "padding", padding[1], 0)


def sliding(
    name: str,
    x: Array,
    window: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    ceil_mode: bool,
    channels_last: bool,
) -> Window:
    """The geometry of equal windows. A `stride` of None is the window."""
    lengths = spatial_shape(name, x, channels_last)
    sizes = per_axis(name, x, "window", window)
    strides = sizes if stride is None else per_axis(name, x, "stride", stride)
    dilations = per_axis(name, x, "dilation", dilation)
    paddings = padding_per_axis(name, x, padding)
    ceil_mode = flag(name, "ceil_mode", ceil_mode)
    axes = []
    for i, length in enumerate(lengths):
        size = integer(name, x, "window", sizes[i])
        step = integer(name, x, "stride", strides[i])
        gap = integer(name, x, "dilation", dilations[i])
        span = (size - 1) * gap + 1
        before, after = sides(name, x, paddings[i], (length - 1) // step * step + span - length)
        room = before + length + after - span
        if room < 0:
            raise ArgumentError(
                f"{name}: window {window} spans {span} along spatial axis {i}, where x of shape "
                f"{tuple(x.shape)} has {room + span} with its padding; pad more or shrink it"
            )
        out = room // step + 1
        if ceil_mode and room % step and out * step < before + length:
            out += 1
        axes.append(Axis(length, out, size, step, gap, before, after))
    return Window(tuple(axes), bool(channels_last))


def adaptive(name: str, x: Array, size: Any, channels_last: bool) -> Window:
    """The geometry of `size` windows that cover the input. None keeps an axis as it is."""
    lengths = spatial_shape(name, x, channels_last)
    axes = []
    for length, wanted in zip(lengths, per_axis(name, x, "size", size), strict=True):
        out = length if wanted is None else integer(name, x, "size", wanted)
        if length % out:
            longest = length // out + (2 if out % (length % out) else 1)
            axes.append(Axis(length, out, longest, uneven=True))
        else:
            axes.append(Axis(length, out, length // out, length // out))
    return Window(tuple(axes), bool(channels_last))
