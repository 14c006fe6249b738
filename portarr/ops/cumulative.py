"""Running maxima, minima and log-sums. Each is an associative scan along an `axis` from 0 up."""

import math
from collections.abc import Callable

from portarr.dispatch.arrays import namespace
from portarr.dispatch.backend import A, Array
from portarr.dispatch.batches import along_the_next
from portarr.dispatch.interpreter import site_of
from portarr.dispatch.op import checks_for
from portarr.dispatch.registry import backend_of
from portarr.ops.associative_scan import prefixes
from portarr.ops.composite import Composite
from portarr.ops.operands import (
    REAL,
    as_float,
    checked_axis,
    checked_dtype,
    kept_or,
    narrowed,
    reshaped,
    widened,
)
from portarr.ops.scatter import scattered


def _running(f: Callable[[Array, Array], Array], x: Array, axis: int) -> Array:
    (y,) = prefixes(lambda a, b: [f(a[0], b[0])], [widened(x)], [axis])
    return narrowed(y, x)


# `maximum` and `minimum` share a gradient among equals, which would then depend on the pairing.


def _larger(a: Array, b: Array) -> Array:
    xp = namespace(a)
    return xp.where(xp.logical_or(b >= a, b != b), b, a)


def _smaller(a: Array, b: Array) -> Array:
    xp = namespace(a)
    return xp.where(xp.logical_or(b <= a, b != b), b, a)


def _log_of_sum(a: Array, b: Array) -> Array:
    """`logaddexp`, whose gradient is never NaN for infinities."""
    xp = namespace(a)
    later = xp.logical_or(b >= a, b != b)
    high, low = xp.where(later, b, a), xp.where(later, a, b)
    finite = xp.isfinite(high)
    return high + xp.log1p(xp.exp(kept_or(finite, low, 0) - kept_or(finite, high, 0)))


@Composite
def _cumulative_max(x: Array, axis: int) -> Array:
    return _running(_larger, x, axis)


@Composite
def _cumulative_min(x: Array, axis: int) -> Array:
    return _running(_smaller, x, axis)


def _to_the_holders(dy: Array, y: Array, x: Array, axis: int) -> tuple[Array]:
    """Each element's gradient goes to the latest one that set or equalled the extreme."""
    xp, backend, size = namespace(dy, x), backend_of(x), math.prod(x.shape)
    integer, device = backend.dtype(site_of(x).integer), backend.device_argument(x)
    places = reshaped(xp.arange(size, dtype=integer, device=device), x.shape)
    holders = _cumulative_max(kept_or((x == y) | (x != x), places, 0), axis)
    shares = reshaped(dy, (size,))
    dx = scattered(xp.zeros_like(shares), reshaped(holders, (size,)), shares, 0, "sum")
    return (reshaped(dx, x.shape),)


for _extreme in (_cumulative_max, _cumulative_min):
    _extreme.gradient(_to_the_holders)
    _extreme.batch = along_the_next(_extreme)


@Composite
def _cumulative_logsumexp(x: Array, axis: int) -> Array:
    return _running(_log_of_sum, kept_or(x != -math.inf, x, -math.inf), axis)  # no gradient there


def _checked(name: str, x: Array, axis: int) -> int:
    checked_dtype(name, "x", x, REAL)
    return checked_axis(name, x, axis)


@checks_for(_cumulative_max)
def cumulative_max(x: A, *, axis: int) -> A:
    """The largest value so far along `axis`. A NaN stays, and the last of equals has the gradient.

    >>> import numpy as np
    >>> cumulative_max(np.array([1, 3, 2, 4]), axis=0)
    array([1, 3, 3, 4])
    """
    return _cumulative_max(x, _checked("cumulative_max", x, axis))


@checks_for(_cumulative_min)
def cumulative_min(x: A, *, axis: int) -> A:
    """The least value so far along `axis`. A NaN stays, and the last of equals has the gradient.

    >>> import numpy as np
    >>> cumulative_min(np.array([3, 1, 2, 0]), axis=0)
    array([3, 1, 1, 0])
    """
    return _cumulative_min(x, _checked("cumulative_min", x, axis))


@checks_for(_cumulative_logsumexp)
def cumulative_logsumexp(x: A, *, axis: int) -> A:
    """`log(cumulative_sum(exp(x)))` along `axis`, without overflow. `-inf` has a gradient of 0.

    >>> import numpy as np
    >>> cumulative_logsumexp(np.array([-np.inf, 1000.0, 1000.0]), axis=0).round(4)
    array([     -inf, 1000.    , 1000.6931])
    """
    axis = _checked("cumulative_logsumexp", x, axis)
    return _cumulative_logsumexp(as_float(x), axis)
