"""The pools as operations on checked arguments. Generic bodies take one spatial axis at a time."""

import functools
import math
import operator
from collections.abc import Iterable
from typing import Any

import numpy as np

from portarr.dispatch.arrays import astype, dtype_of, namespace
from portarr.dispatch.backend import Array, Host
from portarr.dispatch.batches import folding
from portarr.dispatch.dtypes import FLOATING
from portarr.dispatch.interpreter import Type, type_of
from portarr.dispatch.op import Op
from portarr.ops.composite import Composite
from portarr.ops.operands import widened
from portarr.ops.pad import _pad
from portarr.ops.taps import constant_along, keep, matched, pick, pick_runs, readers, runs_of_taps
from portarr.ops.window import Axis, Window


def lowest(dtype: str) -> float:
    """The maximum of a window that holds only padding."""
    if dtype in FLOATING:
        return -math.inf
    return False if dtype == "bool" else int(np.iinfo(dtype).min)


def _total(terms: Iterable[Array]) -> Array:
    return functools.reduce(operator.add, terms)


def _padded(x: Array, position: int, axis: Axis, mode: str) -> Array:
    """`x` with all the padding that windows read along one axis. Each tap is then a slice."""
    widths = [(0, 0)] * x.ndim
    widths[position] = axis.before, max(axis.reach, 0)
    return _pad.generic(x, tuple(widths), mode, 0)


def _block(axis: Axis) -> int:
    """For long windows that mostly overlap, the length of the blocks that they share; else 0."""
    overlap = axis.size > 64 and axis.stride <= 8 and axis.dilation == 1 and not axis.uneven
    return math.isqrt(axis.size) if overlap and axis.out > 8 else 0


def _best_of_run(arrays: list[Array], position: int, index: Host) -> list[Array]:
    """What each array holds where the first has its maximum, in a run of taps of each window."""
    if index.shape[1] == 1:
        return [pick(a, position, index[:, 0]) for a in arrays]
    xp, axis = namespace(*arrays), position + 1
    runs = [pick_runs(a, position, index) for a in arrays]
    taps = constant_along(np.arange(index.shape[1]), runs[0], axis, "int32")
    dtype = dtype_of(runs[0])
    first = xp.argmax(
        astype(runs[0], "int8") if dtype == "bool" else runs[0], axis=axis, keepdims=True
    )
    best = astype(first, "int32")
    if dtype in FLOATING:
        last_nan = xp.max(xp.where(xp.isnan(runs[0]), taps, -1), axis=axis, keepdims=True)
        best = xp.where(last_nan < 0, best, last_nan)
    whole = (xp.broadcast_to(run, runs[0].shape) for run in runs)
    return [xp.squeeze(xp.take_along_axis(run, best, axis=axis), axis=axis) for run in whole]


def _sum_of_run(x: Array, position: int, index: Host) -> Array:
    if index.shape[1] == 1:
        return pick(x, position, index[:, 0])
    return namespace(x).sum(pick_runs(x, position, index), axis=position + 1)


def _scan(x: Array, position: int, axis: Axis, *riders: Array) -> list[Array]:
    """The maxima along one axis, then what each rider holds at the elements that were chosen.

    As in torch, the first of equal maxima is chosen, or the last NaN. Taking the axes last to
    first keeps that order over the whole window.
    """
    xp, dtype = namespace(x), dtype_of(x)
    arrays, has_elements = [x, *riders], axis.extents()[1] > 0
    if axis.overruns and axis.dilation == 1:  # a window that reaches past an edge holds that edge
        arrays, axis = [_padded(a, position, axis, "edge") for a in arrays], axis.in_padded
    if block := _block(axis):  # each is long enough for the last to end where its window does
        size = block + axis.size % block
        count = axis.length - size + 1
        arrays = _scan(arrays[0], position, Axis(axis.length, count, size), *arrays[1:])
        axis = Axis(count, axis.out, axis.size // block, axis.stride, block)
    first, held = axis.extents()
    # A short window reads its last element again.
    indices = (
        first[:, None] + np.clip(held[:, None] - 1, 0, run) * axis.dilation
        for run in runs_of_taps(axis)
    )
    runs = (_best_of_run(arrays, position, index) for index in indices)
    chosen = next(runs)
    for taps in runs if axis.size > 1 else [chosen]:  # a round, so that no view is returned
        new, best = taps[0], chosen[0]
        better = new if dtype == "bool" else new > best
        if dtype in FLOATING:
            better = better | xp.isnan(new)
        chosen = [xp.where(better, tap, old) for tap, old in zip(taps, chosen, strict=True)]
    fills = [lowest(dtype), *[0] * len(riders)]
    return [keep(a, position, has_elements, fill) for a, fill in zip(chosen, fills, strict=True)]


def _at_maxima(x: Array, window: Window, *riders: Array) -> list[Array]:
    """The windows' maxima, then each rider's values at those elements."""
    arrays = [x, *riders]
    for position, axis in reversed(window.placed()):
        arrays = _scan(arrays[0], position, axis, *arrays[1:])
    return arrays


@Op
def max_pool(x: Array, window: Window) -> Array:
    # Widened because autodiff sums the gradient in the dtype that the taps have.
    return astype(_at_maxima(widened(x), window)[0], dtype_of(x))


@Op
def max_pool_grad(dy: Array, x: Array, window: Window) -> Array:
    xp, steps, best = namespace(x), [], x
    for position, axis in reversed(window.placed()):
        index = constant_along(np.arange(axis.length), x, position, "int32")
        index = xp.reshape(index, (1,) * position + tuple(index.shape))
        best, chosen = _scan(best, position, axis, index)
        steps.append((position, axis, index, chosen))
    dx = matched(dy, x)
    for position, axis, index, chosen in reversed(steps):
        parts = ((pick(chosen, position, o), pick(dx, position, o)) for o in readers(axis))
        dx = _total(xp.where(at == index, part, xp.zeros_like(part)) for at, part in parts)
    return astype(dx, dtype_of(x))


def _divided(y: Array, window: Window, count_include_pad: bool) -> Array:
    """Each window's sum in `y`, divided by the number of elements that count towards it."""
    factors = [(at, axis.divisors(count_include_pad)) for at, axis in window.placed()]
    if all((factor == factor[0]).all() for _, factor in factors):
        return y / math.prod(float(factor[0]) for _, factor in factors)
    parts = (constant_along(factor, y, position, dtype_of(y)) for position, factor in factors)
    return y / functools.reduce(operator.mul, parts)


def _sums(x: Array, position: int, axis: Axis) -> Array:
    """The sum of each window along one axis."""
    if axis.overruns:
        x, axis = _padded(x, position, axis, "constant"), axis.in_padded
    if block := _block(axis):
        (whole, rest), count = divmod(axis.size, block), axis.length - block + 1
        blocks = _sums(x, position, Axis(axis.length, count, block))
        y = _sums(blocks, position, Axis(count, axis.out, whole, axis.stride, block))
        tail = axis._replace(size=rest, before=-whole * block)
        return y + _sums(x, position, tail) if rest else y
    first, held = (column[:, None] for column in axis.extents())
    indices = (np.where(k < held, first + k * axis.dilation, -1) for k in runs_of_taps(axis))
    return _total(_sum_of_run(x, position, index) for index in indices)


@Op
def avg_pool(x: Array, window: Window, count_include_pad: bool) -> Array:
    y = widened(x)
    for position, axis in window.placed():
        y = _sums(y, position, axis)
    return astype(_divided(y, window, count_include_pad), dtype_of(x))


@Op
def avg_pool_grad(dy: Array, x: Array, window: Window, count_include_pad: bool) -> Array:
    dx = _divided(matched(dy, x), window, count_include_pad)
    for position, axis in reversed(window.placed()):
        dx = _total(pick(dx, position, index) for index in readers(axis))
    return astype(dx, dtype_of(x))


@Op
def adaptive_max_pool(x: Array, window: Window) -> Array:
    return max_pool.generic(x, window)


@Op
def adaptive_max_pool_grad(dy: Array, x: Array, window: Window) -> Array:
    return max_pool_grad.generic(dy, x, window)


@Op
def adaptive_avg_pool(x: Array, window: Window) -> Array:
    return avg_pool.generic(x, window, True)


@Op
def adaptive_avg_pool_grad(dy: Array, x: Array, window: Window) -> Array:
    return avg_pool_grad.generic(dy, x, window, True)


def _power_sum(x: Array, window: Window, p: float) -> Array:
    # torch scales the average back up, so a window that overhangs counts as a whole one.
    return avg_pool(x**p, window, True) * float(math.prod(window.size))


def _root(total: Array, power: float) -> Array:
    """`total ** power`; where `total` is zero, so are the result and its gradient."""
    xp = namespace(total)
    zero = total == 0
    return xp.where(zero, xp.zeros_like(total), xp.where(zero, xp.ones_like(total), total) ** power)


@Composite
def lp_pool(x: Array, window: Window, p: float) -> Array:
    if math.isinf(p):
        sign = 1 if p > 0 else -1
        return sign * max_pool(sign * namespace(x).sign(x) * x, window)
    return astype(_root(_power_sum(widened(x), window, p), 1 / p), dtype_of(x))


@Composite
def lp_pool_grad(dy: Array, x: Array, window: Window, p: float) -> Array:
    xp = namespace(x)
    if math.isinf(p):
        return xp.sign(x) * max_pool_grad(dy, xp.abs(x) if p > 0 else -xp.abs(x), window)
    wide = widened(x)
    slope = _root(_power_sum(wide, window, p), 1 / p - 1) * float(math.prod(window.size))
    dx = avg_pool_grad(matched(dy, x) * slope, wide, window, True)
    return astype(dx * (wide if p == 2 else wide ** (p - 1)), dtype_of(x))


def _add_rules(pool: Op[..., Array], grad: Op[..., Array], linear: bool) -> None:
    """Give a pool and its gradient function their rules for types, gradients and batches.

    The gradient function can be a layer too: that of a maximum unpools, and that of an average,
    which is `linear`, upsamples.
    """

    @grad.gradient
    def rule(g: Array, dx: Array, dy: Array, x: Array, window: Window, *options: bool) -> Any:
        of_dy = pool(g, window, *options) if linear else _at_maxima(x, window, g)[1]
        return of_dy, lambda: namespace(x).zeros_like(x)

    pool.gradient(lambda dy, y, *args: (grad(dy, *args),))
    pool.infer = lambda x, window, *_: Type(window.result_shape(tuple(x.shape)), dtype_of(x))
    grad.infer = lambda dy, x, *_: type_of(x)
    pool.batch, grad.batch = folding(pool), folding(grad)


_add_rules(max_pool, max_pool_grad, linear=False)
_add_rules(avg_pool, avg_pool_grad, linear=True)
_add_rules(adaptive_max_pool, adaptive_max_pool_grad, linear=False)
_add_rules(adaptive_avg_pool, adaptive_avg_pool_grad, linear=True)
