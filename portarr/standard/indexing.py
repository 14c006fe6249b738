"""`x[key]`, `x[key] = values`, and the standard's functions that take indices. Keys are NumPy's."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from portarr.dispatch.backend import Array
from portarr.dispatch.dtypes import INTEGER
from portarr.dispatch.interpreter import Site, site_of, type_of
from portarr.dispatch.registry import find_backend
from portarr.errors import ArgumentError, ArgumentTypeError
from portarr.ops.lookup import OutOfRange, in_range
from portarr.ops.scatter import scattered
from portarr.primitives import elementwise as each
from portarr.primitives import indexing, shapes
from portarr.standard.elementwise import truth, where
from portarr.standard.manipulation import broadcast_to, flat, with_axis
from portarr.standard.operands import (
    SCALARS,
    as_operand,
    cast,
    copy,
    filled,
    from_python,
    standard,
)


@standard
def nonzero(x: Array, /) -> tuple[Array, ...]:
    if not x.ndim:
        raise ArgumentError("nonzero needs an array with at least one axis")
    return indexing.nonzero(truth(x), site_of(x).integer)


def _index_array(site: Site, index: Any) -> Array:
    backend = find_backend(index)
    if backend is None or (isinstance(index, np.ndarray) and backend is not site.backend):
        index = from_python(site, index, site.integer if np.size(index) == 0 else None)
    if type_of(index).dtype not in INTEGER | {"bool"}:
        raise OutOfRange(f"an index must hold integers or booleans, not {type_of(index).dtype}")
    return index


def _offsets(indices: Sequence[Array], lengths: Sequence[int], trusted: int = 0) -> Array:
    """Indices for several axes as indices for all of them in a row, where a wrong one is the end.

    The first `trusted` indices are known to be in range.
    """
    dtype = site_of(indices[-1]).integer
    terms, checks = [], []
    for axis, (index, length) in enumerate(zip(indices, lengths, strict=True)):
        if axis >= trusted:
            index = cast(in_range(index, range(-length, length), "an array holds the index"), dtype)
            checks += [each.greater_equal(index, -length), each.less(index, length)]
            index = each.where(each.less(index, 0), each.add(index, length), index)
        step = math.prod(lengths[axis + 1 :])
        terms.append(index if step == 1 else each.multiply(index, step))
    valid = functools.reduce(each.logical_and, checks)
    return each.where(valid, functools.reduce(each.add, terms), math.prod(lengths))


def _taken(x: Array, offsets: Array, axis: int) -> Array:
    y = indexing.take(x, flat(offsets), axis)
    shape = (*x.shape[:axis], *offsets.shape, *x.shape[axis + 1 :])
    return y if offsets.ndim == 1 else shapes.reshape(y, shape)


@standard
def take(x: Array, indices: Any, /, axis: int | None = None) -> Array:
    x, axis = with_axis(x, axis)
    return _taken(x, _offsets([_integers(x, indices)], [x.shape[axis]]), axis)


def _integers(x: Array, indices: Any) -> Array:
    indices = _index_array(site_of(x), indices)
    if type_of(indices).dtype == "bool":
        raise ArgumentTypeError("indices must be integers, not booleans; use x[mask]")
    return indices


@standard
def take_along_axis(x: Array, indices: Array, /, axis: int | None = -1) -> Array:
    x, axis = with_axis(x, axis)
    indices, site = _integers(x, indices), site_of(x)
    if indices.ndim != x.ndim:
        raise ArgumentError(
            f"take_along_axis needs indices with as many axes as x; got x {tuple(x.shape)}, "
            f"indices {tuple(indices.shape)}"
        )
    others = [i for i in range(x.ndim) if i != axis]
    lines = [
        shapes.reshape(
            shapes.arange(site, x.shape[i], site.integer),
            tuple(x.shape[i] if j == i else 1 for j in range(x.ndim)),
        )
        for i in others
    ]
    turned = shapes.permute_dims(x, (*others, axis))
    return _taken(flat(turned), _offsets([*lines, indices], turned.shape, len(others)), 0)


class Selection:
    """What a key picks of an array: first by slices, and then by arrays from what they leave."""

    def __init__(self, x: Array, key: Any) -> None:
        self.spans: list[range] = []
        self.reversed: list[int] = []
        """The axes along which a slice runs backwards."""
        self.sliced: list[int] = []
        """The shape that the slices leave."""
        self.arrays: dict[int, Array] = {}
        """The index arrays, by their axis in that shape."""
        self.apart = False
        """Whether a slice stands between integers or arrays. Their axes then come first."""
        parts = [_part(x, part) for part in (key if isinstance(key, tuple) else (key,))]
        self.scalar = len(parts) == x.ndim and all(type(part) is int for part in parts)
        self._read(x, parts)

    def _read(self, x: Array, parts: list[Any]) -> None:
        shape, used = tuple(x.shape), sum(map(_axes_used, parts))
        if used > len(shape) or sum(part is ... for part in parts) > 1:
            raise OutOfRange(f"a key for {used} axes, or two ellipses, cannot index shape {shape}")
        picking = [i for i, part in enumerate(parts) if type(part) is int or find_backend(part)]
        self.apart = bool(picking) and picking[-1] - picking[0] >= len(picking)
        for part in parts if any(part is ... for part in parts) else (*parts, ...):
            axis = len(self.spans)
            if part is None:
                self.sliced.append(1)
            elif part is ...:
                for length in shape[axis : axis + len(shape) - used]:
                    self._slice(range(length))
            elif isinstance(part, slice):
                self._slice(range(shape[axis])[part])
            elif type(part) is int:
                if not -shape[axis] <= part < shape[axis]:
                    raise OutOfRange(f"index {part} is out of range for axis {axis} of {shape}")
                self.spans.append(range(part % shape[axis], part % shape[axis] + 1))
            elif type_of(part).dtype != "bool":
                self.arrays[len(self.sliced)] = part
                self._slice(range(shape[axis]))
            elif not part.ndim:
                self.arrays[len(self.sliced)] = nonzero(flat(part))[0]
                self.sliced.append(1)
            elif tuple(part.shape) == shape[axis : axis + part.ndim]:
                for index, length in zip(nonzero(part), part.shape, strict=True):
                    self.arrays[len(self.sliced)] = index
                    self._slice(range(length))
            else:
                raise OutOfRange(f"a mask of shape {tuple(part.shape)} does not fit shape {shape}")

    def _slice(self, span: range) -> None:
        if span.step < 0 and len(span) > 1:
            self.reversed.append(len(self.spans))
        span = span[::-1] if span.step < 0 else span
        self.spans.append(
            range(span[0], span[-1] + 1, span.step if span[1:] else 1) if span else range(0)
        )
        self.sliced.append(len(span))

    def _flipped(self, x: Array) -> Array:
        return shapes.flip(x, tuple(self.reversed)) if self.reversed else x

    def _by_slices(self, x: Array) -> Array:
        whole = all(len(span) == n for span, n in zip(self.spans, x.shape, strict=True))
        y = self._flipped(x if whole else shapes.part(x, tuple(self.spans)))
        shape = tuple(self.sliced)
        return y if y is not x and tuple(y.shape) == shape else shapes.reshape(y, shape)

    def _in_a_row(self, x: Array) -> tuple[Array, Array, int, tuple[int, ...]]:
        """The sliced array with the axes that arrays index merged into one, the offsets along that
        axis, its position, and the order into which the axes were permuted first."""
        picked, y = list(self.arrays), self._by_slices(x)
        axis = 0 if self.apart else picked[0]
        rest = [i for i in range(y.ndim) if i not in picked]
        order = (*rest[:axis], *picked, *rest[axis:])
        lengths, others = [y.shape[i] for i in picked], [y.shape[i] for i in rest]
        y = shapes.reshape(
            shapes.permute_dims(y, order), (*others[:axis], math.prod(lengths), *others[axis:])
        )
        return y, _offsets(list(self.arrays.values()), lengths), axis, order

    def of(self, x: Array) -> Array:
        """`x[key]`."""
        if self.arrays:
            return _taken(*self._in_a_row(x)[:3])
        return copy(self._by_slices(x)) if self.scalar else self._by_slices(x)

    def replaced(self, x: Array, values: Array) -> Array:
        """`x` as it would be after `x[key] = values`."""
        if self.arrays:
            y, offsets, axis, order = self._in_a_row(x)
            before, after = y.shape[:axis], y.shape[axis + 1 :]
            values = _fitted(values, (*before, *offsets.shape, *after))
            values = shapes.reshape(values, (*before, math.prod(offsets.shape), *after))
            y = scattered(y, flat(offsets), values, axis)
            y = shapes.reshape(y, tuple(self.sliced[i] for i in order))
            values = shapes.permute_dims(y, shapes.inverse(order))
        values = shapes.reshape(_fitted(values, tuple(self.sliced)), (*map(len, self.spans),))
        return shapes.replace(x, self._flipped(values), tuple(self.spans))


def _part(x: Array, part: Any) -> Any:
    if part is None or part is ... or isinstance(part, slice):
        return part
    if isinstance(part, int | np.integer) and not isinstance(part, bool):
        return operator.index(part)
    if isinstance(part, float | str):
        raise OutOfRange(f"an index must be an integer, a slice or an array, not {part!r}")
    return _index_array(site_of(x), part)


def _axes_used(part: Any) -> int:
    if part is None or part is ...:
        return 0
    return part.ndim if find_backend(part) and type_of(part).dtype == "bool" else 1


def _fitted(values: Array, shape: tuple[int, ...]) -> Array:
    extra = values.ndim - len(shape)
    if extra > 0 and math.prod(values.shape[:extra]) == 1:
        values = shapes.reshape(values, tuple(values.shape[extra:]))
    return broadcast_to(values, shape)


def assigned(x: Array, key: Any, values: Any) -> Array:
    """`x` as it would be after `x[key] = values`."""
    values, dtype = as_operand(values, site_of(x)), type_of(x).dtype
    values = filled(x, (), dtype, values) if type(values) in SCALARS else cast(values, dtype)
    mask = key[0] if isinstance(key, tuple) and len(key) == 1 else key
    if find_backend(mask) and type_of(mask).dtype == "bool" and mask.ndim <= x.ndim:
        # Where every chosen slice gets the same values, their number need not be known.
        rest = tuple(x.shape[mask.ndim :])
        same = values.ndim <= len(rest) or math.prod(values.shape[: values.ndim - len(rest)]) == 1
        if same and tuple(mask.shape) == tuple(x.shape[: mask.ndim]):
            mask = shapes.reshape(_index_array(site_of(x), mask), (*mask.shape, *(1,) * len(rest)))
            return where(mask, _fitted(values, rest), x)
    return Selection(x, key).replaced(x, values)
