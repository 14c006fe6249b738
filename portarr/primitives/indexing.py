"""The primitives that pick elements by arrays. Their inverse is the operation `scatter`."""

import math
from collections.abc import Sequence
from typing import Any, NoReturn

from portarr.dispatch.backend import Array
from portarr.dispatch.batches import merged, parted
from portarr.dispatch.interpreter import Type, type_of
from portarr.dispatch.primitive import Primitive, Pullbacks, entry
from portarr.dispatch.registry import backend_of
from portarr.ops.lookup import into_one_table, summed_by_id
from portarr.primitives.shapes import inverse, permute_dims, reshape, with_length


def _take_type(x: Array, index: Array, axis: int) -> Type:
    shape, dtype = type_of(x)
    return Type(with_length(shape, axis, index.shape[0]), dtype)


def _take_pullbacks(y: Array, x: Array, index: Array, axis: int) -> Pullbacks:
    shape = type_of(x).shape
    order = (axis, *(i for i in range(len(shape)) if i != axis))
    turned = tuple(shape[i] for i in order)

    def pull(g: Array) -> Array:
        rows = reshape(permute_dims(g, order), (index.shape[0], math.prod(turned[1:])))
        total = summed_by_id(rows, index, shape[axis])
        return permute_dims(reshape(total, turned), inverse(order))

    return (pull,)


def _take_batch(size: int, mapped: Sequence[bool], x: Array, index: Array, axis: int) -> Array:
    if not mapped[1]:
        return take(x, index, axis + 1)
    count = index.shape[1]
    if mapped[0]:
        x, index = merged(x, axis), into_one_table(index, x.shape[axis + 1])
    return parted(take(x, merged(index), axis), size, count, axis)


take: Primitive = entry(
    Primitive(
        "take",
        run=lambda xp, x, index, axis: xp.take(x, index, axis=axis),
        infer=_take_type,
        pullbacks=_take_pullbacks,
        batch=_take_batch,
    )
)
"""`take(x, index, axis)`, for one axis of indices from 0 up. One past the end gives NaN."""


def _depends_on_values(x: Array, *rest: Any) -> NoReturn:
    raise x.interpreter.refusal(
        f"a shape that depends on values, as that of x[mask], nonzero or unique does, cannot be "
        f"known inside {x.interpreter.name}; keep the shape, with xp.where(mask, x, 0)"
    )


def _nonzero(xp: Any, x: Array, dtype: str) -> tuple[Array, ...]:
    return tuple(xp.astype(i, backend_of(x).dtype(dtype), copy=False) for i in xp.nonzero(x))


nonzero = entry(Primitive("nonzero", run=_nonzero, infer=_depends_on_values))
