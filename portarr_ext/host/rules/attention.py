"""Attention: its generic body for one key head at a time, whose scores stay in a thread's cache."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from portarr.ops.attention import attended, attended_grad
from portarr_ext.host.kernels import control
from portarr_ext.host.kernels.nest import Loop
from portarr_ext.host.runtime import driver, threads
from portarr_ext.host.runtime.frames import Call, Kernel
from portarr_ext.host.runtime.script import Script
from portarr_ext.host.target import HOST
from portarr_ext.lowering.lower import Lowering
from portarr_ext.lowering.memory import aligned
from portarr_ext.lowering.views import Buffer, View

_QUERIES = 96
"""Of a head that are taken at a time; half as many if they have thousands of keys."""
_FEW = 1 << 14
"""The most scores for which the whole batch is taken together."""


def _each(
    lowering: Lowering,
    f: Callable[..., Sequence[View]],
    rank: int,
    inputs: Sequence[View],
    results: Sequence[View],
) -> None:
    """Fill `results` with `f(lowering, *slices)` for each index of the first `rank` axes."""
    inner, operands = Lowering(HOST), [*inputs, *results]
    slices = [View(Buffer(x.source.dtype, 0), x.dtype, x.axes[rank:]) for x in operands]
    given = [x.source for x in slices]
    with threads.alone():
        for y, target in zip(f(inner, *slices[: len(inputs)]), slices[len(inputs) :], strict=True):
            inner.store(y, target)
        body = Script(inner.placed(given[: len(inputs)], given[len(inputs) :]), given)
    sizes = results[0].shape[:rank]
    loops = [Loop(size, [x.strides[i] for x in operands]) for i, size in enumerate(sizes)]
    arena_at = aligned(8 * body.slots)
    scratch_at = arena_at + body.arena
    frame = control.Each(
        int(driver.address()),
        body.entries,
        len(body.entries),
        operands,
        loops,
        arena_at,
        scratch_at,
    )
    count = math.prod(sizes)
    task = max(1, count // (8 * threads.worth(cycles := count * body.cycles))), 1
    call = Call(control.each, frame, (count, 1), task, cycles, scratch_at + body.scratch, body)
    lowering.add(Kernel(inputs, results, call))


def _by_head(
    lowering: Lowering,
    body: Callable[..., Any],
    arrays: Sequence[View],
    mask: View | None,
    options: tuple[bool, float],
    like: Sequence[View],
) -> Sequence[View]:
    """`body` of arrays that end with `q, k, v`. Its results have the types of `like`."""
    q, k = arrays[-3:-1]
    batch, heads = q.shape[:-3], k.shape[-3]

    def run(lowering: Lowering, *given: View) -> Sequence[View]:
        arguments = given if mask else (*given, None)
        found = lowering.traced(body, *arguments, *options, _QUERIES // (1 + (k.shape[-2] > 2048)))
        return [found] if type(found) is View else found

    given = [*arrays, mask] if mask else arrays
    if math.prod(q.shape[:-1]) * k.shape[-2] <= _FEW or math.prod(batch) * heads == 1:
        return run(lowering, *given)

    def split(x: View) -> View:
        x = x.broadcast((*batch, heads if x.shape[-3] == 1 else x.shape[-3], *x.shape[-2:]))
        return x.split(len(batch), x.shape[-3] // heads)

    # Laid out as their arguments are, so that heads that were split by a view are joined by one.
    inputs = [lowering.plain(x) for x in given]
    results = [View.new(x.dtype, x.shape, [*lowering.order(x)[:-1], 0]) for x in like]
    _each(lowering, run, len(batch) + 1, [*map(split, inputs)], [*map(split, results)])
    return results


@HOST.rules.add("attention")
def attention(lowering: Lowering, q: View, k: View, v: View, mask: Any, *options: Any) -> View:
    stored = lowering.stored(q)
    like = stored._replace(axes=(*stored.axes[:-1], v.axes[-1]))
    return _by_head(lowering, attended, [q, k, v], mask, options, [like])[0]


@HOST.rules.add("attention_grad")
def attention_grad(
    lowering: Lowering, dy: View, q: View, k: View, v: View, mask: Any, *options: Any
) -> Sequence[View]:
    return tuple(_by_head(lowering, attended_grad, [dy, q, k, v], mask, options, [q, k, v]))
