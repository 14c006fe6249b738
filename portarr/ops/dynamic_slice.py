"""Reading and replacing a run of slices whose start is known only when the program runs."""

import numbers

from portarr.dispatch.arrays import common_backend, namespace
from portarr.dispatch.backend import A, Array
from portarr.dispatch.dtypes import DTYPES, INTEGER
from portarr.dispatch.interpreter import site_of
from portarr.dispatch.op import checks_for
from portarr.dispatch.registry import backend_of, find_backend
from portarr.errors import ArgumentTypeError
from portarr.ops.composite import Composite
from portarr.ops.lookup import OutOfRange, as_index, in_range, positions_of
from portarr.ops.operands import checked_axis, checked_dtype, integer, kept_or, misfit, reshaped
from portarr.ops.scatter import cast_to_fit, scattered


def _indices(name: str, x: Array, start: Array, size: int, axis: int) -> Array:
    """The `size` indices from `start` on. If they do not fit, and that cannot be seen in time to
    raise, each is the one past the end.
    """
    length = x.shape[axis]
    if size > length:
        raise misfit(name, f"{size} slices are more than axis {axis} holds", x=x)
    if isinstance(start, numbers.Integral) and not isinstance(start, bool):
        first = int(start) + length if int(start) < 0 else int(start)
        if not 0 <= first <= length - size:
            raise OutOfRange(f"{name}: {size} slices from start={start} leave an axis of {length}")
        origin = backend_of(x).full(x, (1,), site_of(x).integer, first)
        return origin + positions_of(size, origin)
    if not find_backend(start):
        raise ArgumentTypeError(f"{name}: start must be an int or a 0-d array, not {start!r}")
    signed = not checked_dtype(name, "start", start, INTEGER).startswith("u")
    common_backend(name, (x, start))
    if start.ndim:
        raise misfit(name, "start must be an int or a 0-d array", start=start)
    at = as_index(reshaped(start, (1,)))
    if signed:
        at = namespace(at).where((at < 0) & (at >= -length), at + length, at)
    what = f"{name}: for {size} slices of {length}, counted from the front, the start"
    at = in_range(at, range(length - size + 1), what)
    return kept_or((at >= 0) & (at <= length - size), at + positions_of(size, at), length)


@Composite
def _dynamic_slice(x: Array, index: Array, axis: int) -> Array:
    return namespace(x, index).take(x, index, axis=axis)


@checks_for(_dynamic_slice)
def dynamic_slice(x: A, start: A | int, size: int, *, axis: int = 0) -> A:
    """A copy of the `size` slices of `x` along `axis` from `start`, which may be a 0-d array.

    A negative start counts from the end. Slices that do not fit raise; they are never moved to fit.

    >>> import numpy as np
    >>> dynamic_slice(np.arange(5.0), np.array(1), 3)
    array([1., 2., 3.])
    """
    name = "dynamic_slice"
    checked_dtype(name, "x", x, DTYPES)
    axis, size = checked_axis(name, x, axis), integer(name, x, "size", size, 0)
    return _dynamic_slice(x, _indices(name, x, start, size, axis), axis)


@Composite
def _dynamic_update_slice(x: Array, values: Array, index: Array, axis: int) -> Array:
    return scattered(x, index, values, axis)


@checks_for(_dynamic_update_slice)
def dynamic_update_slice(x: A, values: A, start: A | int, *, axis: int = 0) -> A:
    """A copy of `x`, with `values` in place of the slices that `dynamic_slice` would read.

    >>> import numpy as np
    >>> dynamic_update_slice(np.zeros(4), np.array([1.0, 2.0]), np.array(1))
    array([0., 1., 2., 0.])
    """
    name = "dynamic_update_slice"
    old: Array = x
    new = cast_to_fit(name, values, checked_dtype(name, "x", x, DTYPES))
    common_backend(name, (x, values))
    axis = checked_axis(name, x, axis)
    across = [(*a.shape[:axis], *a.shape[axis + 1 :]) for a in (old, new)]
    if new.ndim != old.ndim or across[0] != across[1]:
        rule = f"values must have the shape of x, except along axis {axis}"
        raise misfit(name, rule, x=x, values=values)
    return _dynamic_update_slice(x, new, _indices(name, x, start, new.shape[axis], axis), axis)
