"""The passes over an array that batch and group normalisation are made of.

`x` is `(batch, channels, space)`, or `(batch, space, channels)` if `last`. A number for each
example and channel is `(batch, channels)`, in the dtype in which `x` accumulates.
"""

from typing import Any

from portarr.dispatch.arrays import namespace
from portarr.dispatch.backend import Array
from portarr.dispatch.batches import folding
from portarr.dispatch.op import Op
from portarr.ops.operands import narrowed, widened


def _over_space(numbers: Array, last: bool) -> Array:
    return numbers[:, None, :] if last else numbers[:, :, None]


def _total(x: Array, last: bool) -> Array:
    return namespace(x).sum(x, axis=1 if last else 2)


def _count(x: Array, last: bool) -> int:
    return max(x.shape[1 if last else 2], 1)


@Op
def channel_moments(x: Array, last: bool) -> tuple[Array, Array]:
    """The mean and the variance over space."""
    wide = widened(x)
    mean = _total(wide, last) / _count(x, last)
    centred = wide - _over_space(mean, last)
    return mean, _total(centred * centred, last) / _count(x, last)


@Op
def channel_affine(x: Array, centre: Array, scale: Array, shift: Array, last: bool) -> Array:
    """`(x - centre) * scale + shift`."""
    centre, scale, shift = (_over_space(numbers, last) for numbers in (centre, scale, shift))
    return narrowed((widened(x) - centre) * scale + shift, x)


@Op
def channel_sums(dy: Array, x: Array, centre: Array, last: bool) -> tuple[Array, Array]:
    """The sums over space of `dy`, and of `dy * (x - centre)`."""
    dy = widened(dy)
    return _total(dy, last), _total(dy * (widened(x) - _over_space(centre, last)), last)


@channel_moments.gradient
def _moments_rule(dy: Any, y: Any, x: Array, last: bool) -> tuple[Array]:
    count = _count(x, last)
    return (channel_affine(x, y[0], dy[1] * (2 / count), dy[0] / count, last),)


@channel_affine.gradient
def _affine_rule(
    dy: Array, y: Array, x: Array, centre: Array, scale: Array, shift: Array, last: bool
) -> tuple[Any, ...]:
    zero, (total, along) = namespace(scale).zeros_like(scale), channel_sums(dy, x, centre, last)
    return lambda: channel_affine(dy, zero, scale, zero, last), -total * scale, along, total


for _operation in (channel_moments, channel_affine, channel_sums):
    _operation.batch = folding(_operation)
