"""`pad`. A route gets `(before, after)` for each axis, and a `value` that the dtype holds."""

from typing import Any, Literal, TypeAlias

import numpy as np

from portarr.dispatch.arrays import constant, dtype_of, namespace
from portarr.dispatch.backend import A, Array
from portarr.dispatch.dtypes import DTYPES, FLOATING, host_dtype, number_for
from portarr.dispatch.op import Op, checks_for
from portarr.dispatch.registry import backend_of
from portarr.errors import ArgumentError
from portarr.ops.operands import checked_dtype, integer, misfit, one_of
from portarr.ops.resize import Stretch, resize_grad, sources
from portarr.ops.window_checks import is_listed

Widths: TypeAlias = tuple[tuple[int, int], ...]


def _stretches(x: Array, widths: Widths, mode: str) -> tuple[Stretch, ...]:
    return tuple(
        Stretch(axis - x.ndim, length, before + length + after, mode, before)
        for axis, (length, (before, after)) in enumerate(zip(x.shape, widths, strict=True))
        if before or after
    )


def _border(x: Array, one: Stretch, part: range, value: Any) -> Array:
    axis = x.ndim + one.axis
    if one.mode == "constant":
        shape = (*x.shape[:axis], len(part), *x.shape[axis + 1 :])
        return backend_of(x).full(x, shape, dtype_of(x), value)
    index = sources(one)[0][0, part.start : part.stop]
    return namespace(x).take(x, constant(index, x, "int32"), axis=axis)


@Op
def _pad(x: Array, widths: Widths, mode: str, value: Any) -> Array:
    xp, y = namespace(x), x
    for one in _stretches(x, widths, mode):
        sides = range(one.before), range(one.before + one.length, one.size)
        before, after = ([_border(y, one, side, value)] if side else [] for side in sides)
        y = xp.concat([*before, y, *after], axis=x.ndim + one.axis)
    return xp.astype(x, x.dtype, copy=True) if y is x else y


@_pad.gradient
def _pad_rule(dy: Array, y: Array, x: Array, widths: Widths, mode: str, value: Any) -> tuple[Array]:
    if mode != "constant":
        return (resize_grad(dy, _stretches(x, widths, mode)),)
    spans = (slice(before, before + n) for (before, _), n in zip(widths, x.shape, strict=True))
    return (dy[(*spans, ...)],)


_pad.batch = lambda size, mapped, x, widths, *how: _pad(x, ((0, 0), *widths), *how)


def _checked_widths(x: Array, widths: Any) -> Widths:
    rows = widths if is_listed(widths) and all(map(is_listed, widths)) else [widths]
    pairs = [list(row) if is_listed(row) else [row] for row in rows]
    if len(pairs) not in (1, x.ndim) or any(len(pair) not in (1, 2) for pair in pairs):
        rule = (
            f"widths must be an int, (before, after), or such a pair for each axis, not {widths!r}"
        )
        raise misfit("pad", rule, x=x)
    sides = [[integer("pad", x, "widths", pair[i], 0) for i in (0, -1)] for pair in pairs]
    return tuple([(before, after) for before, after in sides]) * (x.ndim if len(pairs) == 1 else 1)


def _checked_value(value: Any, dtype: str) -> Any:
    number = number_for("pad: value", value, dtype)
    if dtype not in FLOATING or abs(number) <= 6e4:
        return number
    with np.errstate(over="ignore"):  # some libraries refuse a number that overflows
        return float(np.array(number, host_dtype(dtype)))


@checks_for(_pad)
def pad(
    x: A,
    widths: Any,
    *,
    mode: Literal["constant", "reflect", "edge", "wrap"] = "constant",
    value: complex = 0,
) -> A:
    """`x` with more elements at the ends of its axes, as by `numpy.pad`.

    `widths` is an int, `(before, after)`, or such a pair for each axis.

    >>> pad(np.array([1, 2, 3]), (2, 1), mode="reflect")
    array([3, 2, 1, 2, 3, 2])
    """
    value = _checked_value(value, checked_dtype("pad", "x", x, DTYPES))
    pairs = _checked_widths(x, widths)
    if one_of("pad", "mode", mode, ("constant", "reflect", "edge", "wrap")) != "constant":
        if value:
            raise ArgumentError(f"pad: value needs mode='constant', not {mode!r}")
        if not all(one.length for one in _stretches(x, pairs, mode)):
            raise misfit("pad", f"mode={mode!r} cannot extend an empty axis; use a constant", x=x)
    return _pad(x, pairs, mode, value)
