"""Batch and group normalisation.

A route's `x` has at least two axes, and `weight` and `bias` are None or of its dtype. The running
statistics are constants, in the dtype in which `x` accumulates.
"""

import math
from typing import Any

from portarr.dispatch.arrays import astype, common_backend, dtype_of, namespace
from portarr.dispatch.backend import A, Array
from portarr.dispatch.dtypes import FLOATING, wide_dtype
from portarr.dispatch.op import checks_for
from portarr.errors import ArgumentError
from portarr.ops.channels import channel_affine, channel_moments
from portarr.ops.composite import Composite
from portarr.ops.normalise import checked_eps, nan_if_overflowed
from portarr.ops.operands import (
    checked_dtype,
    flag,
    integer,
    misfit,
    narrowed,
    promoted,
    real_number,
    reshaped,
    widened,
)
from portarr.primitives.elementwise import stop_gradient


def _in_three_axes(x: Array, last: bool, pooled: bool) -> tuple[Array, bool]:
    """`x` and `last` as the passes take them. If examples are `pooled`, they may count as space."""
    batch, channels = x.shape[0], x.shape[-1 if last else 1]
    space = math.prod(x.shape[1:-1] if last else x.shape[2:])
    if pooled and space == 1:
        return reshaped(x, (1, batch, channels)), True
    return reshaped(x, (batch, space, channels) if last else (batch, channels, space)), last


def _pooled(mean: Array, var: Array, axis: int) -> tuple[Array, Array]:
    """The moments of the union of equal parts, which lie along an axis."""
    xp, count = namespace(mean), max(mean.shape[axis], 1)
    whole = xp.sum(mean, axis=axis, keepdims=True) / count
    apart = mean - whole
    return whole, nan_if_overflowed(xp.sum(var + apart * apart, axis=axis, keepdims=True) / count)


def _normalised(
    x: Array, mean: Array, var: Array, weight: Array, bias: Array, eps: float, last: bool
) -> Array:
    xp, shape = namespace(x, mean, var, weight, bias), (x.shape[0], x.shape[2 if last else 1])
    scale = (1 if weight is None else widened(weight)) / xp.sqrt(var + eps)
    shift = xp.zeros_like(mean) if bias is None else widened(bias)
    mean, scale, shift = (xp.broadcast_to(a, shape) for a in (mean, scale, shift))
    return channel_affine(x, mean, scale, shift, last)


def _operands(name: str, x: Array, last: Any, weight: Any, bias: Any, **statistics: Any) -> Any:
    """`x`, the running statistics, `weight` and `bias`, as routes get them."""
    planes, gain, shift = promoted(name, FLOATING, {"x": x}, weight=weight, bias=bias)
    for label, running in statistics.items():
        checked_dtype(name, label, running, FLOATING)
    vectors = {**statistics, "weight": weight, "bias": bias}
    common_backend(name, (x, *vectors.values()))
    axis = -1 if flag(name, "channels_last", last) else 1
    shapes = [tuple(vector.shape) for vector in vectors.values() if vector is not None]
    if x.ndim < 2 or any(shape != (x.shape[axis],) for shape in shapes):
        layout = "(batch, *space, channels)" if last else "(batch, channels, *space)"
        raise misfit(name, f"need x {layout}, and the others (channels,)", x=x, **vectors)
    wide = wide_dtype(dtype_of(planes))
    return planes, *[astype(stop_gradient(a), wide) for a in statistics.values()], gain, shift


@Composite
def _group_norm(x: Array, groups: int, weight: Array, bias: Array, eps: float, last: bool) -> Array:
    # Widened once, as the gradients by way of the moments and of `x` itself nearly cancel.
    xp, (cube, last) = namespace(x), _in_three_axes(widened(x), last, False)
    mean, var = channel_moments(cube, last)
    flat, grouped = mean.shape, (mean.shape[0], groups, mean.shape[1] // groups)
    moments = _pooled(reshaped(mean, grouped), reshaped(var, grouped), 2)
    mean, var = (reshaped(xp.broadcast_to(moment, grouped), flat) for moment in moments)
    return reshaped(narrowed(_normalised(cube, mean, var, weight, bias, eps, last), x), x.shape)


@checks_for(_group_norm)
def group_norm(
    x: A,
    groups: int,
    weight: A | None = None,
    bias: A | None = None,
    *,
    eps: float = 1e-5,
    channels_last: bool = False,
) -> A:
    """Standardise each example's `groups` runs of channels, then scale and shift each channel.

    >>> import numpy as np
    >>> group_norm(np.array([[1.0, 3.0, 10.0, 30.0]]), 2, eps=0)
    array([[-1.,  1., -1.,  1.]])
    """
    name = "group_norm"
    planes, gain, shift = _operands(name, x, channels_last, weight, bias)
    groups, channels = integer(name, x, "groups", groups), planes.shape[-1 if channels_last else 1]
    if channels % groups:
        raise misfit(name, f"groups={groups} must divide the {channels} channels", x=x)
    return _group_norm(planes, groups, gain, shift, checked_eps(name, eps), bool(channels_last))


@Composite
def _batch_norm(
    x: Array, mean: Array, var: Array, weight: Array, bias: Array, eps: float, last: bool
) -> Array:
    cube, last = _in_three_axes(x, last, True)
    return reshaped(_normalised(cube, mean, var, weight, bias, eps, last), x.shape)


@checks_for(_batch_norm)
def batch_norm(
    x: A,
    mean: A,
    var: A,
    weight: A | None = None,
    bias: A | None = None,
    *,
    eps: float = 1e-5,
    channels_last: bool = False,
) -> A:
    """`(x - mean) / sqrt(var + eps) * weight + bias`, by channel. `mean` and `var` get no gradient.

    >>> import numpy as np
    >>> batch_norm(np.array([[1.0], [5.0]]), np.array([1.0]), np.array([4.0]), eps=0)
    array([[0.],
           [2.]])
    """
    arrays = _operands("batch_norm", x, channels_last, weight, bias, mean=mean, var=var)
    return _batch_norm(*arrays, checked_eps("batch_norm", eps), bool(channels_last))


def _values_per_channel(x: Array, last: bool) -> int:
    return math.prod(x.shape[:-1]) if last else x.shape[0] * math.prod(x.shape[2:])


@Composite
def _batch_norm_train(
    x: Array,
    mean: Array,
    var: Array,
    weight: Array,
    bias: Array,
    momentum: float,
    eps: float,
    last: bool,
) -> tuple[Array, Array, Array]:
    count, (cube, last) = _values_per_channel(x, last), _in_three_axes(widened(x), last, True)
    moments = _pooled(*channel_moments(cube, last), 0)
    batch_mean, batch_var = (stop_gradient(moment)[0, :] for moment in moments)
    return (
        reshaped(narrowed(_normalised(cube, *moments, weight, bias, eps, last), x), x.shape),
        mean * (1 - momentum) + batch_mean * momentum,
        var * (1 - momentum) + batch_var * (momentum * count / (count - 1)),
    )


@checks_for(_batch_norm_train)
def batch_norm_train(
    x: A,
    mean: A,
    var: A,
    weight: A | None = None,
    bias: A | None = None,
    *,
    momentum: float = 0.1,
    eps: float = 1e-5,
    channels_last: bool = False,
) -> tuple[A, A, A]:
    """`batch_norm` by the batch's own statistics, and the new running `mean` and `var`.

    Those move by `momentum` towards the batch's mean and unbiased variance.

    >>> import numpy as np
    >>> batch_norm_train(np.array([[1.0], [3.0]]), np.zeros(1), np.ones(1))[1:]
    (array([0.2]), array([1.1]))
    """
    name = "batch_norm_train"
    arrays = _operands(name, x, channels_last, weight, bias, mean=mean, var=var)
    if _values_per_channel(x, channels_last) < 2:
        rule = "a variance needs two values for each channel, so use a larger batch, or batch_norm"
        raise misfit(name, rule, x=x)
    momentum = real_number(name, "momentum", momentum)
    if not 0 <= momentum <= 1:
        raise ArgumentError(f"{name}: momentum must be from 0 to 1, not {momentum}")
    y, new_mean, new_var = _batch_norm_train(
        *arrays, momentum, checked_eps(name, eps), bool(channels_last)
    )
    return y, narrowed(new_mean, mean), narrowed(new_var, var)
