"""A convolution as an operator that torch's compilers do not enter, so that TF32 stays off.

A graph does not hold torch's precision settings, and inductor drops `_convolution`'s `allow_tf32`.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from portarr.plugin import Array
from portarr_ext.torch import cudnn


@torch.compiler.allow_in_graph  # dynamo refuses a function that has a forward mode
def in_graph(by: int, x: Array, w: Array, y: Array | None, *geometry: Any) -> Array:
    """`cudnn.computed`, with all its derivatives."""
    return cudnn.differentiable(lambda *args: _convolution(*args, *geometry), by, x, w, y)


def _as_traced(result: Array, x: Array) -> Array:
    """`result` in a layout that a graph can know ahead: with its channels last if `x` has."""
    last = {4: torch.channels_last, 5: torch.channels_last_3d}.get(x.ndim)
    if last is None or x.is_contiguous() or not x.is_contiguous(memory_format=last):
        return result.contiguous()
    return result.contiguous(memory_format=last)


@torch.library.custom_op("portarr::convolution", mutates_args=())
def _convolution(
    by: int,
    x: Tensor,
    w: Tensor,
    y: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
) -> Tensor:
    return _computed(by, x, w, y, stride, padding, dilation, groups)


@_convolution.register_fake
def _computed(by: int, x: Array, *rest: Any) -> Array:
    return _as_traced(cudnn.computed(by, x, *rest), x)


@_convolution.register_vmap
def _as_groups(info: Any, axes: Any, by: int, *args: Any) -> tuple[Array, int]:
    """Each example becomes groups of its own."""
    size, channels = info.batch_size, (1, 0, 1)

    def merged(x: Array | None, axis: int | None, to: int) -> Array | None:
        if x is None:
            return None
        x = x.expand(size, *x.shape).movedim(0, to) if axis is None else x.movedim(axis, to)
        return x.flatten(to, to + 1)

    factors = map(merged, args[:3], axes[1:4], channels)
    result = _convolution(by, *factors, *args[3:-1], args[-1] * size)
    return result.unflatten(channels[by], (size, -1)), channels[by]
