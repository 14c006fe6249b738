"""`interp`, and the straight line between two values that `quantile` shares with it."""

import math
import numbers

import numpy as np

from portarr.dispatch.arrays import as_array, astype, common_backend, dtype_of, namespace
from portarr.dispatch.backend import A, Array
from portarr.dispatch.calls import lifted
from portarr.dispatch.dtypes import FLOATING, promote, wide_dtype
from portarr.dispatch.interpreter import site_of
from portarr.dispatch.op import checks_for
from portarr.dispatch.registry import backend_of, find_backend
from portarr.ops.composite import Composite
from portarr.ops.operands import (
    REAL,
    all_of,
    as_float,
    checked_dtype,
    kept_or,
    misfit,
    narrowed,
    real_number,
    require,
    reshaped,
    widened,
)


def between(low: Array, high: Array, share: Array) -> Array:
    """The value that lies a `share`, from 0 to 1, of the way from `low` to `high`.

    It is exact at both ends and for equal values, and never overflows. An end that has no weight
    may be infinite or NaN.
    """
    xp = namespace(low, high, share)
    finite = all_of(xp.isfinite(low), xp.isfinite(high))
    start, end = kept_or(finite, low, 0), kept_or(finite, high, 0)
    early = share < 0.5
    from_nearer = xp.where(early, share, share - 1)
    line = xp.where(early, start, end) + (end * 0.5 - start * 0.5) * (from_nearer * 2)
    first, last = xp.where(share == 1, high, low), xp.where(share == 0, low, high)
    return xp.where(finite, line, first * 0.5 + last * 0.5)


def _share(x: Array, left: Array, right: Array) -> Array:
    """How far `x` is on the way between two knots, from 0 to 1. They may be equal or infinite."""
    xp = namespace(x)
    start, end = left * 0.5, right * 0.5  # halves, whose differences cannot overflow
    sloped = all_of(left <= x, x <= right, start < end, xp.isfinite(start), xp.isfinite(end))
    start, end = kept_or(sloped, start, 0), kept_or(sloped, end, 1)
    share = (kept_or(sloped, x, 0) * 0.5 - start) / (end - start)
    past = xp.logical_or(x >= right, all_of(left == -math.inf, x > left))
    return xp.where(sloped, share, narrowed(past, x))


def _share_of_integers(x: Array, left: Array, right: Array) -> Array:
    """`_share` in float32, for integers whose differences it holds better than their values."""
    xp = namespace(x)

    def from_left(at: Array) -> Array:
        halves = astype(at // 2 - left // 2, "float32")  # which cannot overflow
        return halves * 2 + (astype(at % 2, "float32") - astype(left % 2, "float32"))

    share = from_left(xp.maximum(x, left)) / kept_or(left < right, from_left(right), 1)
    return kept_or(x < right, share, 1)


@Composite
def _interp(x: Array, xs: Array, ys: Array) -> Array:
    """`x` has one axis, and the dtype of `xs`. Neither they nor `ys` are in half precision."""
    x, xs, ys = lifted([x, xs, ys])
    xp = namespace(x)
    if xs.shape[0] == 1:
        xs, ys = xp.concat([xs, xs]), xp.concat([ys, ys])
    ordered = as_array(xp.all(xs[:-1] <= xs[1:]))
    require(ordered, "interp: xs must not decrease or hold NaN; sort xs, and ys with it")
    left = xp.searchsorted(xs[1:-1], x, side="right")
    right = left + 1
    share_of = _share if dtype_of(x) in FLOATING else _share_of_integers
    share = narrowed(share_of(x, xp.take(xs, left), xp.take(xs, right)), ys)
    y = between(xp.take(ys, left), xp.take(ys, right), share)
    return kept_or(all_of(ordered, x == x), y, math.nan)


def _is_int_of(dtype: str, x: object) -> bool:
    return type(x) is int and np.iinfo(dtype).min <= x <= np.iinfo(dtype).max


@checks_for(_interp)
def interp(x: A | float, xs: A, ys: A) -> A:
    """The values at `x` of the straight lines that join the points `(xs, ys)`.

    `xs` must not decrease. Beyond its ends the result is the first or the last of `ys`.

    >>> import numpy as np
    >>> interp(np.array([-1.0, 0.5, 2.0]), np.array([0.0, 1.0, 3.0]), np.array([0.0, 10.0, 0.0]))
    array([0., 5., 5.])
    """
    name = "interp"
    knots: Array = xs
    values: Array = ys
    given = {"xs": xs} if isinstance(x, numbers.Real) or not find_backend(x) else {"x": x, "xs": xs}
    of_places = [checked_dtype(name, *item, REAL) for item in given.items()]
    floats = [d for d in (*of_places, checked_dtype(name, "ys", ys, REAL)) if d in FLOATING]
    common_backend(name, (*given.values(), ys))
    if knots.ndim != 1 or not knots.shape[0] or tuple(knots.shape) != tuple(values.shape):
        raise misfit(name, "xs and ys need one axis, and one length of at least 1", xs=xs, ys=ys)
    dtype = promote(*floats) if floats else dtype_of(as_float(ys))
    # Integer places, such as timestamps, may need more digits than the values do.
    whole, exact = FLOATING.isdisjoint(of_places), wide_dtype(dtype)
    if whole and "float64" in site_of(xs).dtypes:
        exact = "float64"
    elif whole and (common := promote(*of_places)) in site_of(xs).dtypes & {"int32", "int64"}:
        exact = common if "x" in given or _is_int_of(common, x) else exact
    if "x" in given:
        at = astype(x, exact)
    else:
        at = backend_of(xs).full(
            xs, (), exact, real_number(name, "x", x) if exact in FLOATING else x
        )
    places, values = reshaped(at, (math.prod(at.shape),)), widened(astype(values, dtype))
    return reshaped(astype(_interp(places, astype(knots, exact), values), dtype), at.shape)
