"""`top_k`. A route finds only the indices, along the last axis, for a `k` of at least 1."""

from portarr.dispatch.arrays import astype, namespace
from portarr.dispatch.backend import A, Array
from portarr.dispatch.batches import leading
from portarr.dispatch.interpreter import site_of
from portarr.dispatch.op import Op, checks_for
from portarr.dispatch.registry import backend_of
from portarr.ops.operands import REAL, checked_axis, checked_dtype, integer, misfit, widened


@Op
def _top_k(x: Array, k: int) -> Array:
    # Libraries differ in what a descending sort does with NaN and with equals.
    xp, length = namespace(x), x.shape[-1]
    order = xp.argsort(xp.flip(widened(x), axis=-1), axis=-1, stable=True)
    return (length - 1) - astype(xp.flip(order[..., length - k :], axis=-1), site_of(x).integer)


_top_k.gradient(lambda dy, y, x, k: ())  # so that the tape takes a route to its integers
_top_k.batch = leading(_top_k)


@checks_for(_top_k)
def top_k(x: A, k: int, *, axis: int = -1) -> tuple[A, A]:
    """The `k` largest values along `axis`, largest first, and their indices.

    The first of equals comes first, and NaN counts as the largest.

    >>> import numpy as np
    >>> top_k(np.array([1.0, 7.0, 3.0, 7.0]), 3)
    (array([7., 7., 3.]), array([1, 3, 2]))
    """
    checked_dtype("top_k", "x", x, REAL)
    axis, k = checked_axis("top_k", x, axis), integer("top_k", x, "k", k, 0)
    xp = namespace(x)
    rows: Array = xp.moveaxis(x, axis, -1)
    if k > rows.shape[-1]:
        raise misfit("top_k", f"k={k} is more than axis {axis} holds", x=x)
    if not k or 0 in rows.shape:
        values = rows[..., :k]
        indices = backend_of(x).full(x, tuple(values.shape), site_of(x).integer, 0)
    else:
        indices = _top_k(rows, k)
        values = xp.take_along_axis(rows, indices, axis=-1)
    return xp.moveaxis(values, -1, axis), xp.moveaxis(indices, -1, axis)
