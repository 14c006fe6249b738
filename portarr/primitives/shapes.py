"""The primitives that make arrays, and that move or pick elements by position."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from portarr.dispatch.arrays import constant, dtype_of, from_host
from portarr.dispatch.backend import Array, Host
from portarr.dispatch.batches import spread_over, with_rank
from portarr.dispatch.interpreter import Site, Traced, Type, site_of, staging, type_of
from portarr.dispatch.primitive import Primitive, Pullbacks, entry
from portarr.dispatch.registry import backend_of
from portarr.primitives.elementwise import rounded

Shape: TypeAlias = tuple[int, ...]
Spans: TypeAlias = tuple[range, ...]
"""The elements that a slice takes along each axis, in rising order."""

# New arrays


def _on(site: Site, dtype: str) -> dict[str, Any]:
    return {"dtype": site.backend.dtype(dtype), "device": site.backend.native_device(site.place)}


full = entry(
    Primitive(
        "full",
        run=lambda xp, site, made, fill: xp.full(
            made.shape, rounded(fill, made.dtype), **_on(site, made.dtype)
        ),
        infer=lambda site, made, fill: made,
    )
)

arange = entry(
    Primitive(
        "arange",
        run=lambda xp, site, count, dtype: xp.arange(count, **_on(site, dtype)),
        infer=lambda site, count, dtype: Type((count,), dtype),
    )
)


class Literal:
    """Values that were computed on the host, as an argument that is no array."""

    def __init__(self, host: Host) -> None:
        self.host = host

    def _key(self) -> object:
        return self.host.shape, self.host.dtype, self.host.tobytes()

    def __eq__(self, other: object) -> bool:
        return type(other) is Literal and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())

    def __repr__(self) -> str:
        return np.array2string(self.host, threshold=6, edgeitems=2).replace("\n", "")


literal = entry(
    Primitive(
        "literal",
        run=lambda xp, site, values: from_host(values.host.copy(), *site),
        infer=lambda site, values: Type(values.host.shape, values.host.dtype.name),
    )
)


def full_on_device_of(like: Array, made: Type, fill: Any) -> Array:
    """`full` on the device of `like`; chunked or sharded as that is, if it is computed now."""
    if isinstance(like, Traced) and staging() is not None:
        return full(site_of(like), made, fill)
    while isinstance(like, Traced):
        like = like.held
    return backend_of(like).full(like, made.shape, made.dtype, rounded(fill, made.dtype))


def with_length(shape: Shape, axis: int, length: int) -> Shape:
    """`shape`, with another length along one axis."""
    return (*shape[:axis], length, *shape[axis + 1 :])


def _retyped(x: Array, shape: Sequence[int]) -> Type:
    return Type(tuple(shape), type_of(x).dtype)


# Views


def _reshape_pullbacks(y: Array, x: Array, shape: Shape) -> Pullbacks:
    old = type_of(x).shape
    return (lambda g: reshape(g, old),)


reshape: Primitive = entry(
    Primitive(
        "reshape",
        infer=_retyped,
        pullbacks=_reshape_pullbacks,
        batch=lambda size, mapped, x, shape: reshape(x, (size, *shape)),
        view=True,
    )
)


def inverse(order: Sequence[int]) -> tuple[int, ...]:
    """The permutation that undoes this one."""
    return tuple(sorted(range(len(order)), key=order.__getitem__))


def shifted(axes: Sequence[int]) -> tuple[int, ...]:
    """The axes of a batch that are these of each example."""
    return tuple(axis + 1 for axis in axes)


permute_dims: Primitive = entry(
    Primitive(
        "permute_dims",
        infer=lambda x, order: _retyped(x, [x.shape[axis] for axis in order]),
        pullbacks=lambda y, x, order: (lambda g: permute_dims(g, inverse(order)),),
        batch=lambda size, mapped, x, order: permute_dims(x, (0, *shifted(order))),
        view=True,
    )
)

broadcast_to: Primitive = entry(
    Primitive(
        "broadcast_to",
        infer=_retyped,
        pullbacks=lambda y, x, shape: (lambda g: g,),
        batch=lambda size, mapped, x, shape: broadcast_to(with_rank(x, len(shape)), (size, *shape)),
        view=True,
    )
)

flip: Primitive = entry(
    Primitive(
        "flip",
        run=lambda xp, x, axes: xp.flip(x, axis=axes),
        infer=lambda x, axes: type_of(x),
        pullbacks=lambda y, x, axes: (lambda g: flip(g, axes),),
        batch=lambda size, mapped, x, axes: flip(x, shifted(axes)),
        view=True,
    )
)


def key_of(spans: Spans) -> tuple[Any, ...]:
    """The index that takes these elements."""
    # The standard lets no bound lie beyond the axis, as an empty span's or a stepped one's might.
    return (*(slice(s.start, s[-1] + 1, s.step) if s else slice(0, 0) for s in spans), ...)


def along(shape: Shape, axis: int, span: range) -> Spans:
    """The spans that take everything, except along one axis."""
    return tuple(span if i == axis else range(n) for i, n in enumerate(shape))


@dataclass(frozen=True, slots=True)
class Patch:
    """A gradient that is zero outside some spans, so that a slice costs only its own size."""

    spans: Spans
    values: Array


part: Primitive = entry(
    Primitive(
        "part",
        run=lambda xp, x, spans: x[key_of(spans)],
        infer=lambda x, spans: _retyped(x, [*map(len, spans)]),
        pullbacks=lambda y, x, spans: (lambda g: Patch(spans, g),),
        batch=lambda size, mapped, x, spans: part(x, (range(size), *spans)),
        view=True,
    )
)

# Copies


def _woven(xp: Any, x: Array, values: Array, spans: Spans, axis: int = 0) -> Array:
    """`replace`, an axis at a time, for a library that cannot write."""
    if axis == len(spans):
        return values
    span, shape = spans[axis], tuple(x.shape)
    if span == range(shape[axis]):
        return _woven(xp, x, values, spans, axis + 1)
    inner = _woven(xp, part(x, along(shape, axis, span)), values, spans, axis + 1)
    if span.step == 1:
        before, after = (
            part(x, along(shape, axis, rest))
            for rest in (range(span.start), range(span.stop, shape[axis]))
        )
        return xp.concat([y for y in (before, inner, after) if y.shape[axis]], axis=axis)
    source = np.arange(shape[axis])
    source[np.array(span)] = shape[axis] + np.arange(len(span))
    return xp.take(xp.concat([x, inner], axis=axis), constant(source, x, "int32"), axis=axis)


def _replace(xp: Any, x: Array, values: Array, spans: Spans) -> Array:
    y = xp.astype(x, x.dtype, copy=True)
    if not all(spans):
        return y
    if not backend_of(x).mutable:
        return _woven(xp, y, values, spans)
    y[key_of(spans)] = values
    return y


def _replace_pullbacks(y: Array, x: Array, values: Array, spans: Spans) -> Pullbacks:
    made = type_of(values)
    return (lambda g: replace(g, full_on_device_of(g, made, 0), spans)), (lambda g: part(g, spans))


replace: Primitive = entry(
    Primitive(
        "replace",
        run=_replace,
        infer=lambda x, values, spans: type_of(x),
        pullbacks=_replace_pullbacks,
        batch=lambda size, mapped, *args: replace(
            *spread_over(size, mapped, args)[:2], (range(size), *args[2])
        ),
    )
)
"""`replace(x, values, spans)` is `x` with other values, of the spans' shape, in those spans."""


def _concat_type(axis: int, *arrays: Array) -> Type:
    length = sum(x.shape[axis] for x in arrays)
    return _retyped(arrays[0], with_length(arrays[0].shape, axis, length))


def _concat_pullbacks(y: Array, axis: int, *arrays: Array) -> Pullbacks:
    ends = itertools.accumulate((x.shape[axis] for x in arrays), initial=0)
    pieces = [along(type_of(y).shape, axis, range(*pair)) for pair in itertools.pairwise(ends)]
    return None, *(lambda g, spans=spans: part(g, spans) for spans in pieces)


concat: Primitive = entry(
    Primitive(
        "concat",
        run=lambda xp, axis, *arrays: xp.concat(list(arrays), axis=axis),
        infer=_concat_type,
        pullbacks=_concat_pullbacks,
        batch=lambda size, mapped, axis, *arrays: concat(
            axis + 1, *spread_over(size, mapped[1:], arrays)
        ),
    )
)


class Destination(NamedTuple):
    """Another place of the same backend."""

    place: str
    dtype: str


def _move_pullbacks(y: Array, x: Array, to: Destination) -> Pullbacks:
    back = Destination(site_of(x).place or "", dtype_of(x))
    return (lambda g: move(g, back),)


def _move_type(x: Array, to: Destination) -> Type:
    raise x.interpreter.refusal(
        f"an array cannot move to another device inside {x.interpreter.name}; move it outside"
    )


move: Primitive = entry(
    Primitive(
        "move",
        run=lambda xp, x, to: backend_of(x).move(x, *to),
        infer=_move_type,
        pullbacks=_move_pullbacks,
        batch=lambda size, mapped, x, to: move(x, to),
    )
)
