"""Pools and their gradients: what each takes and means."""

import math
from typing import Any, TypeVar

from portarr.dispatch.dtypes import COMPLEX, DTYPES, FLOATING
from portarr.dispatch.op import checks_for
from portarr.errors import ArgumentError
from portarr.ops import pool_generic as ops
from portarr.ops.operands import checked_dtype, flag, real_number
from portarr.ops.window_checks import Padding, Sizes, adaptive, check_dy, sliding

A = TypeVar("A")
OutputSize = int | tuple[int | None, ...] | list[int | None]

_ORDERED = DTYPES - COMPLEX


def _exponent(name: str, p: Any) -> float:
    exponent = real_number(name, "p", p)
    if exponent == 0 or math.isnan(exponent):
        raise ArgumentError(f"{name}: p must be a number other than zero, not {p}")
    return exponent


@checks_for(ops.max_pool)
def max_pool(
    x: A,
    window: Sizes,
    *,
    stride: Sizes | None = None,
    padding: Padding = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    channels_last: bool = False,
) -> A:
    """The largest value in each window of `x`, or NaN if it holds one.

    `x` is `(batch, channels, *space)`, or `(batch, *space, channels)` with `channels_last`.
    `stride` defaults to `window`. `padding` is an int, an int or a `(before, after)` pair for each
    axis, "valid" or "same". `ceil_mode` keeps a last window that overhangs the end.

    >>> import numpy as np
    >>> max_pool(np.array([[[1, 3, 2, 0, 5]]]), 2, ceil_mode=True)
    array([[[3, 2, 5]]])
    """
    checked_dtype("max_pool", "x", x, _ORDERED)
    geometry = sliding("max_pool", x, window, stride, padding, dilation, ceil_mode, channels_last)
    return ops.max_pool(x, geometry)


@checks_for(ops.max_pool_grad)
def max_pool_grad(
    dy: A,
    x: A,
    window: Sizes,
    *,
    stride: Sizes | None = None,
    padding: Padding = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    channels_last: bool = False,
) -> A:
    """The gradient of `max_pool` with respect to `x`, given `dy`, that of its result.

    The first of equal maxima takes it.

    >>> import numpy as np
    >>> max_pool_grad(np.ones((1, 1, 1)), np.array([[[5.0, 5.0]]]), 2)
    array([[[1., 0.]]])
    """
    checked_dtype("max_pool_grad", "x", x, FLOATING)
    geometry = sliding(
        "max_pool_grad", x, window, stride, padding, dilation, ceil_mode, channels_last
    )
    check_dy("max_pool_grad", dy, x, geometry)
    return ops.max_pool_grad(dy, x, geometry)


@checks_for(ops.avg_pool)
def avg_pool(
    x: A,
    window: Sizes,
    *,
    stride: Sizes | None = None,
    padding: Padding = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    channels_last: bool = False,
) -> A:
    """The mean of each window of `x`; the windows are those of `max_pool`.

    Padding counts as zeros unless `count_include_pad` is false. An overhang never counts.

    >>> import numpy as np
    >>> avg_pool(np.array([[[2.0, 4.0, 6.0]]]), 2, ceil_mode=True)
    array([[[3., 6.]]])
    """
    checked_dtype("avg_pool", "x", x, FLOATING)
    geometry = sliding("avg_pool", x, window, stride, padding, dilation, ceil_mode, channels_last)
    return ops.avg_pool(x, geometry, flag("avg_pool", "count_include_pad", count_include_pad))


@checks_for(ops.avg_pool_grad)
def avg_pool_grad(
    dy: A,
    x: A,
    window: Sizes,
    *,
    stride: Sizes | None = None,
    padding: Padding = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    channels_last: bool = False,
) -> A:
    """The gradient of `avg_pool` with respect to `x`, given `dy`, that of its result.

    >>> import numpy as np
    >>> avg_pool_grad(np.ones((1, 1, 1)), np.zeros((1, 1, 2)), 2)
    array([[[0.5, 0.5]]])
    """
    checked_dtype("avg_pool_grad", "x", x, FLOATING)
    geometry = sliding(
        "avg_pool_grad", x, window, stride, padding, dilation, ceil_mode, channels_last
    )
    check_dy("avg_pool_grad", dy, x, geometry)
    padded = flag("avg_pool_grad", "count_include_pad", count_include_pad)
    return ops.avg_pool_grad(dy, x, geometry, padded)


@checks_for(ops.lp_pool)
def lp_pool(
    x: A,
    window: Sizes,
    *,
    p: float = 2,
    stride: Sizes | None = None,
    padding: Padding = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    channels_last: bool = False,
) -> A:
    """`sum(x ** p) ** (1 / p)` over each window, as in torch; `max(abs(x))` if `p` is infinite.

    >>> import numpy as np
    >>> lp_pool(np.array([[[3.0, 4.0]]]), 2)
    array([[[5.]]])
    """
    checked_dtype("lp_pool", "x", x, FLOATING)
    geometry = sliding("lp_pool", x, window, stride, padding, dilation, ceil_mode, channels_last)
    return ops.lp_pool(x, geometry, _exponent("lp_pool", p))


@checks_for(ops.lp_pool_grad)
def lp_pool_grad(
    dy: A,
    x: A,
    window: Sizes,
    *,
    p: float = 2,
    stride: Sizes | None = None,
    padding: Padding = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    channels_last: bool = False,
) -> A:
    """The gradient of `lp_pool` with respect to `x`, given `dy`, that of its result.

    A window whose sum is zero sends none.

    >>> import numpy as np
    >>> lp_pool_grad(np.ones((1, 1, 1)), np.array([[[3.0, 4.0]]]), 2)
    array([[[0.6, 0.8]]])
    """
    checked_dtype("lp_pool_grad", "x", x, FLOATING)
    geometry = sliding(
        "lp_pool_grad", x, window, stride, padding, dilation, ceil_mode, channels_last
    )
    check_dy("lp_pool_grad", dy, x, geometry)
    return ops.lp_pool_grad(dy, x, geometry, _exponent("lp_pool_grad", p))


@checks_for(ops.adaptive_max_pool)
def adaptive_max_pool(x: A, size: OutputSize, *, channels_last: bool = False) -> A:
    """The maxima of windows chosen to give a result of spatial shape `size`.

    None in `size` keeps that axis as it is.

    >>> import numpy as np
    >>> adaptive_max_pool(np.array([[[1, 2, 5, 4, 3]]]), 2)
    array([[[5, 5]]])
    """
    checked_dtype("adaptive_max_pool", "x", x, _ORDERED)
    geometry = adaptive("adaptive_max_pool", x, size, channels_last)
    return ops.adaptive_max_pool(x, geometry)


@checks_for(ops.adaptive_max_pool_grad)
def adaptive_max_pool_grad(dy: A, x: A, size: OutputSize, *, channels_last: bool = False) -> A:
    """The gradient of `adaptive_max_pool` with respect to `x`, given `dy`, that of its result.

    >>> import numpy as np
    >>> adaptive_max_pool_grad(np.ones((1, 1, 2)), np.array([[[1.0, 5.0, 3.0]]]), 2)
    array([[[0., 2., 0.]]])
    """
    checked_dtype("adaptive_max_pool_grad", "x", x, FLOATING)
    geometry = adaptive("adaptive_max_pool_grad", x, size, channels_last)
    check_dy("adaptive_max_pool_grad", dy, x, geometry)
    return ops.adaptive_max_pool_grad(dy, x, geometry)


@checks_for(ops.adaptive_avg_pool)
def adaptive_avg_pool(x: A, size: OutputSize, *, channels_last: bool = False) -> A:
    """The means of the windows of `adaptive_max_pool`.

    >>> import numpy as np
    >>> adaptive_avg_pool(np.array([[[1.0, 3.0, 7.0]]]), 2)
    array([[[2., 5.]]])
    """
    checked_dtype("adaptive_avg_pool", "x", x, FLOATING)
    geometry = adaptive("adaptive_avg_pool", x, size, channels_last)
    return ops.adaptive_avg_pool(x, geometry)


@checks_for(ops.adaptive_avg_pool_grad)
def adaptive_avg_pool_grad(dy: A, x: A, size: OutputSize, *, channels_last: bool = False) -> A:
    """The gradient of `adaptive_avg_pool` with respect to `x`, given `dy`, that of its result.

    >>> import numpy as np
    >>> adaptive_avg_pool_grad(np.ones((1, 1, 2)), np.zeros((1, 1, 3)), 2)
    array([[[0.5, 1. , 0.5]]])
    """
    checked_dtype("adaptive_avg_pool_grad", "x", x, FLOATING)
    geometry = adaptive("adaptive_avg_pool_grad", x, size, channels_last)
    check_dy("adaptive_avg_pool_grad", dy, x, geometry)
    return ops.adaptive_avg_pool_grad(dy, x, geometry)
