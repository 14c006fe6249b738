"""`quantile` and `median`, by sorting."""

import math
import numbers
from collections.abc import Sequence
from typing import TypeAlias

from portarr.dispatch.arrays import as_array, astype, common_backend, dtype_of, namespace
from portarr.dispatch.backend import A, Array
from portarr.dispatch.calls import lifted
from portarr.dispatch.dtypes import promote
from portarr.dispatch.escapes import may_have_gradient
from portarr.dispatch.interpreter import site_of
from portarr.dispatch.op import checks_for
from portarr.dispatch.registry import backend_of, find_backend
from portarr.errors import ArgumentError
from portarr.ops.composite import Composite
from portarr.ops.interp import between
from portarr.ops.operands import (
    REAL,
    all_of,
    as_float,
    checked_axes,
    checked_dtype,
    flag,
    kept_or,
    narrowed,
    real_number,
    require,
    reshaped,
    widened,
)

Axes: TypeAlias = int | Sequence[int] | None
_RANGE = "quantile: q must be from 0 to 1, so divide a percentage by 100"


@Composite
def _quantile(rows: Array, ranks: Array, shares: Array) -> Array:
    """For each row, the values that lie `shares` of the way from those of `ranks` to the next."""
    rows, ranks, shares = lifted([rows, ranks, shares])
    xp, last = namespace(rows), rows.shape[1] - 1
    # Only a gradient can tell equal values apart, and a stable sort is many times slower.
    ordered = xp.sort(rows, axis=1, stable=may_have_gradient(rows))
    following = kept_or(ranks < last, ranks + 1, last)
    y = between(xp.take(ordered, ranks, axis=1), xp.take(ordered, following, axis=1), shares)
    top = ordered[:, last:]  # NaN sorts last
    return kept_or(all_of(top == top, shares == shares), y, math.nan)


def _places_of_numbers(q: list[float], rows: Array) -> tuple[Array, Array]:
    """The ranks and shares for `_quantile`, worked out in Python's floats."""
    if wrong := [one for one in q if not 0 <= one <= 1]:
        raise ArgumentError(f"{_RANGE}; got {wrong[0]}")
    places = [one * max(rows.shape[1] - 1, 0) for one in q]
    backend = backend_of(rows)
    xp, device = backend.xp, backend.device_argument(rows)
    index = backend.dtype(site_of(rows).integer)
    ranks = xp.asarray([int(place) for place in places], dtype=index, device=device)
    return ranks, xp.asarray([place % 1 for place in places], dtype=rows.dtype, device=device)


def _places_of_array(q: Array, rows: Array) -> tuple[Array, Array]:
    """The ranks and shares for `_quantile`. The share is NaN for a wrong `q` that is not read."""
    q, last = reshaped(q, (math.prod(q.shape),)), max(rows.shape[1] - 1, 0)
    q = astype(q, promote(dtype_of(q), dtype_of(rows)))
    valid = (q >= 0) & (q <= 1)
    require(valid, _RANGE)
    places = kept_or(valid, q, 0) * float(last)
    ranks = astype(places, site_of(rows).integer)
    shares = narrowed(places - narrowed(ranks, places), rows)
    return kept_or(q != 1, ranks, last), kept_or(valid, shares, math.nan)  # floats round `last`


def _quantiles(name: str, x: Array, q: Array, axis: Axes, keepdims: bool) -> Array:
    checked_dtype(name, "x", x, REAL)
    axes, keepdims = checked_axes(name, x, axis), flag(name, "keepdims", keepdims)
    x, shape = as_float(as_array(x)), tuple(x.shape)
    others = [i for i in range(len(shape)) if i not in axes]
    kept = [1 if i in axes else n for i, n in enumerate(shape) if keepdims or i in others]
    turned = namespace(x).permute_dims(x, (*others, *axes)) if shape else x
    rows = reshaped(widened(turned), (math.prod(kept), math.prod([shape[i] for i in axes])))
    if isinstance(q, numbers.Real) or not find_backend(q):
        listed = isinstance(q, list | tuple)
        result = (len(q), *kept) if listed else (*kept,)
        given = [real_number(name, "q", one) for one in (q if listed else [q])]
        places = _places_of_numbers(given, rows)
    else:
        checked_dtype(name, "q", q, REAL)
        common_backend(name, (x, q))
        result, places = (*q.shape, *kept), _places_of_array(q, rows)
    if 0 in shape or 0 in result:
        return backend_of(x).full(x, result, dtype_of(x), math.nan)
    y = narrowed(_quantile(rows, *places), x)
    return reshaped(namespace(y).permute_dims(y, (1, 0)), result)


@checks_for(_quantile)
def quantile(
    x: A, q: A | float | Sequence[float], axis: Axes = None, *, keepdims: bool = False
) -> A:
    """The value below which lies a share `q` of `x`, over an axis, several, or all.

    It is linear between the two nearest elements. The axes of `q` come first in the result.
    A NaN among the elements gives NaN, as does an empty axis.

    >>> import numpy as np
    >>> quantile(np.array([4.0, 0.0, 1.0]), [0.25, 1.0])
    array([0.5, 4. ])
    """
    return _quantiles("quantile", x, q, axis, keepdims)


@checks_for(_quantile)
def median(x: A, axis: Axes = None, *, keepdims: bool = False) -> A:
    """The middle value over an axis, several, or all; of an even number, the mean of two.

    >>> import numpy as np
    >>> median(np.array([[9.0, 1.0, 2.0, 3.0], [0.0, 0.0, 0.0, np.inf]]), 1)
    array([2.5, 0. ])
    """
    return _quantiles("median", x, 0.5, axis, keepdims)
