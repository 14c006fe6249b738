"""`bincount`, as a scatter into zeros."""

import math

from portarr.dispatch.arrays import astype, common_backend, dtype_of, namespace
from portarr.dispatch.backend import A, Array
from portarr.dispatch.calls import lifted
from portarr.dispatch.dtypes import DTYPES, INEXACT, INTEGER
from portarr.dispatch.interpreter import site_of
from portarr.dispatch.op import checks_for
from portarr.dispatch.registry import backend_of
from portarr.ops.composite import Composite
from portarr.ops.lookup import checked_ids
from portarr.ops.operands import checked_dtype, integer, kept_or, misfit
from portarr.ops.scatter import scattered


@Composite
def _bincount(ids: Array, weights: Array, length: int) -> Array:
    ids, weights = lifted([ids, weights])
    xp, dtype = namespace(ids), dtype_of(weights)
    zeros = backend_of(weights).full(weights, (length,), dtype, 0)
    totals = scattered(zeros, ids, weights, 0, "sum")
    if backend_of(ids).concrete(ids):
        return totals
    # Integers that `scattered` spoils could wrap around as they are added, to a plausible count.
    spoilt = math.nan if dtype in INEXACT else int(xp.iinfo(weights.dtype).max)
    return kept_or(xp.all((ids >= 0) & (ids < length)), totals, spoilt)


@checks_for(_bincount)
def bincount(ids: A, weights: A | None = None, *, length: int) -> A:
    """For each id below `length`, how often it is among `ids`, or the sum of its `weights`.

    An id out of range raises, a negative one included.

    >>> import numpy as np
    >>> bincount(np.array([2, 0, 2]), length=4)
    array([1, 0, 2, 0])
    """
    name = "bincount"
    places: Array = ids
    values: Array = weights
    checked_dtype(name, "ids", ids, INTEGER)
    dtype = "bool" if weights is None else checked_dtype(name, "weights", weights, DTYPES)
    common_backend(name, (ids, weights))
    if places.ndim != 1 or (weights is not None and tuple(values.shape) != tuple(places.shape)):
        rule = "ids must have one axis, and weights the same shape"
        raise misfit(name, rule, ids=ids, weights=weights)
    length, counting = integer(name, ids, "length", length, 0), site_of(ids).integer
    if weights is None:
        one = backend_of(ids).full(ids, (), counting, 1)
        values = namespace(one).broadcast_to(one, tuple(places.shape))
    elif dtype in ("bool", "int8", "int16", "int32", "uint8", "uint16"):
        values = astype(weights, counting)
    return _bincount(checked_ids(name, "ids", ids, length), values, length)
