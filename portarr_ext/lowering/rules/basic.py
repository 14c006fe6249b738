"""The primitives that are views, regions or copies on any target."""

import functools
from collections.abc import Sequence
from typing import Any

from ml_dtypes import finfo

from portarr import namespace
from portarr.ops.scatter import COMBINE
from portarr.plugin import COMPLEX, HALF, Array, host_dtype, wide_dtype
from portarr.primitives.elementwise import POWERS, rounded
from portarr_ext.lowering import outer
from portarr_ext.lowering.axes import merged
from portarr_ext.lowering.lower import Lowering
from portarr_ext.lowering.table import SHARED
from portarr_ext.lowering.views import Counting, Number, View

# Views

SHARED.add("full")(lambda lowering, site, made, fill: View.number(fill, made.dtype, made.shape))
SHARED.add("literal")(lambda lowering, site, values: View.constant(values.host))
SHARED.add("reshape")(Lowering.reshaped)
SHARED.add("part")(Lowering.part)
SHARED.add("permute_dims")(lambda lowering, x, order: x.permuted(order))
SHARED.add("broadcast_to")(lambda lowering, x, shape: x.broadcast(shape))
SHARED.add("flip")(lambda lowering, x, axes: lowering.movable(x).flipped(axes))
SHARED.add("astype")(Lowering.astype)
SHARED.add("materialise")(Lowering.materialised)
for _name in ("stop_gradient", "real", "conj"):
    SHARED.add(_name)(lambda lowering, x: x)
SHARED.add("imag")(lambda lowering, x: View.number(0, x.dtype, x.shape))


def counting(shape: Sequence[int], axis: int, dtype: str) -> View:
    """Each element's position along an axis."""
    return View.of(Counting, dtype, shape, [int(i == axis) for i in range(len(shape))])


@SHARED.add("arange")
def _arange(lowering: Lowering, site: Any, count: int, dtype: str) -> View:
    return lowering.astype(counting([count], 0, "int32" if dtype == "int32" else "int64"), dtype)


# Arithmetic


@SHARED.add("pow")
def power(lowering: Lowering, a: Any, b: Any) -> View:
    if type(b) is not View and b == 0:
        return View.number(1, a.dtype, a.shape)
    if type(b) is View or b not in POWERS:
        return lowering.each("pow", a, b)
    y = lowering.traced(POWERS[b], _wide(lowering, a), loose=lowering.loose)
    return lowering.astype(y, a.dtype)


def _near_next(a: Array, b: Array, dtype: str) -> Array:
    """Return a float32 that rounds to the next number of a half dtype, from `a` towards `b`."""
    xp, limits = namespace(a), finfo(host_dtype(dtype))
    # This is between five eighths and five quarters of the gap on either side.
    step = xp.maximum(xp.abs(a) * (0.625 * float(limits.eps)), float(limits.smallest_subnormal))
    moved = xp.where(xp.isinf(a), float(limits.max), xp.where(a < b, a + step, a - step))
    moved = xp.where(a == 0, moved, xp.copysign(moved, a))
    return xp.where((a < b) | (a > b), moved, xp.where(a == b, b, a + b))


@SHARED.add("nextafter")
def _nextafter(lowering: Lowering, *args: Any) -> View:
    dtype = next(x.dtype for x in args if type(x) is View)
    if dtype not in HALF:
        return lowering.each("nextafter", *args)
    views = (x if type(x) is View else View.number(rounded(x, dtype), dtype) for x in args)
    near = lowering.traced(_near_next, *(_wide(lowering, x) for x in views), dtype, loose=False)
    return lowering.astype(near, dtype)


def _wide(lowering: Lowering, x: View) -> View:
    return lowering.astype(x, wide_dtype(x.dtype))


def _reduce(op: str, lowering: Lowering, x: View, axes: Sequence[int] | None) -> View:
    along = range(len(x.axes)) if axes is None else axes
    return lowering.astype(lowering.reduce(op, _wide(lowering, x), along), x.dtype)


for _name in ("sum", "max", "min"):
    SHARED.add(_name)(functools.partial(_reduce, _name))


@SHARED.add("any")
def _any(lowering: Lowering, x: View, axes: Sequence[int] | None) -> View:
    return _reduce("max", lowering, lowering.astype(x, "bool"), axes)


def _first_extreme(op: str, lowering: Lowering, x: View, axis: int, dtype: str) -> View:
    best = _reduce(op, lowering, x := lowering.materialised(x), [axis])
    best = best._replace(axes=(*best.axes[:axis], (), *best.axes[axis:]))
    same, nan = (
        lowering.apply(test, "bool", x, y) for test, y in (("equal", best), ("not_equal", x))
    )
    found = lowering.apply("logical_or", "bool", same, nan)
    places = lowering.each("where", found, counting(x.shape, axis, dtype), x.shape[axis])
    return lowering.reduce("min", places, [axis])


for _name in ("max", "min"):
    SHARED.add(f"arg{_name}")(functools.partial(_first_extreme, _name))


# Copies


def _stays_outer(shape: Sequence[int], axis: int, arrays: Sequence[View]) -> bool:
    """Whether an array of these slices is better a choice among them than a copy."""
    fits = 1 < shape[axis] <= outer.SHORT and arrays[0].dtype not in COMPLEX
    return fits and any(map(outer.is_outer, arrays)) and outer.is_made_of(shape, arrays)


def _with_slice(lowering: Lowering, x: View, new: View, axis: int, at: int) -> View:
    here = lowering.each("equal", counting(x.shape, axis, "int32"), at, gives="bool")
    return lowering.each("where", here, new, x)


@SHARED.add("concat")
def _concat(lowering: Lowering, axis: int, *arrays: View) -> View:
    shape, start = [*arrays[0].shape], 0
    shape[axis] = sum(x.shape[axis] for x in arrays)
    if shape[axis] == len(arrays) and _stays_outer(shape, axis, arrays):
        y = arrays[0].broadcast(shape)
        for at, x in enumerate(arrays[1:], 1):
            y = _with_slice(lowering, y, x, axis, at)
        return y
    largest = max(arrays, key=lambda x: (type(x.source) is not Number, x.size))
    y = View.new(largest.dtype, shape, lowering.order(largest))
    for x in arrays:
        lowering.store(x, y.along(axis, range(start, start := start + x.shape[axis])))
    return y


@SHARED.add("replace")
def _replace(lowering: Lowering, x: View, values: View, spans: Sequence[range]) -> View:
    cut = [i for i, span in enumerate(spans) if len(span) < x.shape[i]]
    if [len(spans[i]) for i in cut] == [1] and _stays_outer(x.shape, cut[0], [x, values]):
        return _with_slice(lowering, x, values, cut[0], spans[cut[0]][0])
    y = lowering.tidy(x)
    lowering.store(values, y.part(spans), over=True)
    return y


def _indexed(lowering: Lowering, x: View, index: View, axis: int) -> tuple[View, View]:
    """The first slice of `x` for each index, and the offset of that index's own slice."""
    index = lowering.astype(index, "int64")
    # A program has checked its indices. Any other must still stay in the array's memory.
    index = lowering.each("minimum", lowering.each("maximum", index, 0), x.shape[axis] - 1)
    at = lowering.each("multiply", index, x.strides[axis])
    repeated = merged([(index.size, 0)])
    first = x._replace(axes=(*x.axes[:axis], repeated, *x.axes[axis + 1 :]))
    return first, at._replace(axes=(*at.axes, *[()] * (len(x.axes) - 1 - axis)))


@SHARED.add("take")
def take(lowering: Lowering, x: View, index: View, axis: int) -> View:
    x = lowering.stored(x)
    x = x if len(x.axes[axis]) <= 1 else lowering.tidy(x)
    return lowering.gathered(*_indexed(lowering, x, index, axis))


@SHARED.add("scatter")
def scatter(
    lowering: Lowering, x: View, index: View, values: View, axis: int, reduce: str, spare: bool
) -> View:
    y = lowering.tidy(x if reduce == "set" else _wide(lowering, x))
    target, at = _indexed(lowering, y, index, axis)
    lowering.scatter(lowering.astype(values, y.dtype), target, at, COMBINE.get(reduce))
    return lowering.astype(y, x.dtype)


@SHARED.add("embedding_grad", lambda dy, ids, count: count > 0)
def _embedding_grad(lowering: Lowering, dy: View, ids: View, count: int) -> View:
    rows, index = (
        lowering.reshaped(dy, (ids.size, dy.shape[-1])),
        lowering.reshaped(ids, [ids.size]),
    )
    zeros = View.number(0, dy.dtype, (count, dy.shape[-1]))
    return lowering.target.rules.lowers["scatter"](lowering, zeros, index, rows, 0, "sum", False)
