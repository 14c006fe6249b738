"""`resize` and its gradient, an axis at a time, on as many planes as stay in cache."""

import math

import numpy as np

from portarr.ops.resize import Stretch, in_turn, sources
from portarr.plugin import Host
from portarr_ext.host import threads
from portarr_ext.host.network.vectors import compiled, grain, narrow, wide

_BLOCK = 1 << 17  # elements

_FORWARD = """
@entry(In(3), In(2, np.uint32), In(2), Out(3))
def run(x, index, weights, y):
    first, second, near, far = index[0], index[-1], weights[0], weights[-1]
    size, width = y.shape[1:]
    for p in range(len(x)):
        if width == 1 and len(index) == 1:
            for o in range(size):
                y[p, o, 0] = x[p, first[o], 0]
        elif width == 1:
            for o in range(size):
                y[p, o, 0] = x[p, first[o], 0] * near[o] + x[p, second[o], 0] * far[o]
        else:
            for o in range(size):
                row, a, b, s, t = y[p, o], x[p, first[o]], x[p, second[o]], near[o], far[o]
                if len(index) == 1:
                    for j in range(width):
                        row[j] = a[j]
                else:
                    for j in range(width):
                        row[j] = a[j] * s + b[j] * t
"""

_BACKWARD = """
@entry(In(3), In(2, np.uint32), In(2), Out(3))
def run(dy, index, weights, dx):
    size, width = dy.shape[1:]
    flat = dx.flat
    for j in range(dx.size):
        flat[j] = ZERO
    for p in range(len(dy)):
        for tap in range(len(index)):
            places, shares = index[tap], weights[tap]
            if width == 1:
                for o in range(size):
                    dx[p, places[o], 0] += dy[p, o, 0] * shares[o]
            else:
                for o in range(size):
                    row, source, share = dx[p, places[o]], dy[p, o], shares[o]
                    for j in range(width):
                        row[j] += source[j] * share
"""


def _stretched(source: str, x: Host, steps: list[Stretch], lengths: list[int]) -> Host:
    """`x` after the kernel has brought each step's axis to its new length."""
    if not steps:
        return x.copy()
    whole, shapes = wide(x), [x.shape]
    for one, length in zip(steps, lengths, strict=True):
        shapes.append((*shapes[-1][: one.axis], length, *shapes[-1][x.ndim + one.axis + 1 :]))
    y, lead = np.empty(shapes[-1], whole.dtype), min(one.axis for one in steps)
    if not y.size:
        return narrow(y, x)
    planes, results = (a.reshape(-1, *a.shape[lead:]) for a in (whole, y))
    run, largest = compiled(source, y.dtype), max(math.prod(own[lead:]) for own in shapes)
    taps = [(i.astype(np.uint32), w.astype(y.dtype)) for i, w in map(sources, steps)]

    def work(start: int, stop: int) -> None:
        for first in range(start, stop, count := max(1, _BLOCK // largest)):
            part, final = (a[first : min(first + count, stop)] for a in (planes, results))
            for one, tap, shape in zip(steps, taps, shapes[1:], strict=True):
                new = final if one is steps[-1] else np.empty((len(part), *shape[lead:]), y.dtype)
                width = math.prod(shape[x.ndim + one.axis + 1 :])
                before, after = (a.reshape(-1, a.shape[one.axis], width) for a in (part, new))
                run(before, *tap, after)
                part = new

    threads.split(work, len(planes), grain(largest / 2))
    return narrow(y, x)


def resize(x: Host, stretches: tuple[Stretch, ...]) -> Host:
    steps = in_turn(stretches)
    return _stretched(_FORWARD, x, steps, [one.size for one in steps])


def resize_grad(dy: Host, stretches: tuple[Stretch, ...]) -> Host:
    steps = in_turn(stretches)[::-1]
    return _stretched(_BACKWARD, dy, steps, [one.length for one in steps])
