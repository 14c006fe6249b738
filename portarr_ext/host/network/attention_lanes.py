"""Attention in one kernel whose lanes are queries, so that no sum or maximum crosses lanes."""

import functools
from typing import Any

import numpy as np

from portarr.plugin import Host
from portarr_ext.host import threads, tile
from portarr_ext.host.network.vectors import shared
from portarr_ext.host.simd_source import compiled, read_only, scratch

_FEWEST_QUERIES = 8
_GRAIN = 1 << 17  # vector multiplications that are worth waking a thread for

_SOURCE = """
RUN = 256  # keys whose weights stay in the first-level cache, and are summed by themselves

@numba.njit(error_model="numpy", fastmath={"contract"}, no_cpython_wrapper=True)
def exponentiate(x, count):
    # The shared one, on an array made from this pointer, is slower.
    widest()
    for j in range(count):
        x[j] = exp(x[j])


@helper
def weigh(scores, seen, terms, scale, diagonal):
    # Scores become weights that lack one factor, which is returned. Lane 0 sees keys to `diagonal`.
    zero, one, low = splat(T(0), LANES), splat(T(1), LANES), splat(T(-np.inf), LANES)
    top = low
    for j in range(seen):
        row = at(scores, j * LANES)
        s = multiply_add(load(row, LANES), splat(scale, LANES), splat(terms[j], LANES))
        if j > diagonal:
            s = where(within(j - diagonal, LANES, LANES), s, low)
        store(row, s)
        top = where(beats(s, top), s, top)
    top, mass = where(beats(top, low), top, zero), zero
    for first in range(0, seen, RUN):
        count, run, part = min(RUN, seen - first) * LANES, at(scores, first * LANES), zero
        for j in range(0, count, LANES):
            store(at(run, j), multiply_add(top, splat(T(-1), LANES), load(at(run, j), LANES)))
        exponentiate(run, count)
        for j in range(0, count, LANES):
            part = add(part, load(at(run, j), LANES))
        mass = add(mass, part)
    return where(beats(mass, zero), divide(one, mass), zero)


@helper
def count_up(table, count, step, room):
    for n in range(room):
        table[n] = min(n, count - 1) * step
    return at(table, room)


@kernel
def run(q, k, v, terms, y, floats, ints, plan, scale, start, stop):
    g = pointer(plan)
    heads, sharing, queries, keys, d, dv, causal = g[0], g[1], g[2], g[3], g[4], g[5], g[6]
    qs, ks, vs, ts, ys = at(g, 7), at(g, 10), at(g, 13), at(g, 16), at(g, 19)
    most, blocks, zero = max(keys, d, dv) + ROWS, -(-queries // LANES), splat(T(0), LANES)
    each = pointer(ints)
    lines = count_up(each, most, 1, most)
    k_rows = count_up(lines, most, LANES, most)
    v_rows = count_up(k_rows, keys, ks[2], most)
    v_columns = count_up(v_rows, keys, vs[2], most)
    lanes = count_up(v_columns, dv, 1, most)
    zeros = aligned(pointer(floats))
    store(zeros, zero)
    panel = at(zeros, LANES)
    sums = at(panel, d * LANES)
    scores = at(sums, (dv + ROWS) * LANES)
    yes, no = np.bool_(True), np.bool_(False)
    for task in range(start, stop):
        b, h, i = task // (blocks * heads), task // blocks % heads, task % blocks * LANES
        width = min(LANES, queries - i)
        seen = min(keys, i + width) if causal else keys
        count_up(lanes, width, qs[2], np.intp(LANES))
        move(panel, at(pointer(q), b * qs[0] + h * qs[1] + i * qs[2]), each, lanes, d, yes)
        a = at(pointer(k), b * ks[0] + h // sharing * ks[1])
        for r in range(0, seen, ROWS):
            multiply(a, at(k_rows, r), a, each, d, panel, scores, at(lines, r), zeros, yes)
        term = at(pointer(terms), b * ts[0] + h * ts[1])
        share = weigh(scores, seen, term, T(scale), i if causal else keys)
        a = at(pointer(v), b * vs[0] + h // sharing * vs[1])
        for j in range(0, seen, RUN):
            deep, weights = min(RUN, seen - j), at(scores, j * LANES)
            for r in range(0, dv, ROWS):
                rows, to = at(v_columns, r), at(lines, r)
                multiply(a, rows, a, at(v_rows, j), deep, weights, sums, to, zeros, j == 0)
        for j in range(0, dv * LANES, LANES):
            store(at(sums, j), multiply_add(load(at(sums, j), LANES), share, zero))
        count_up(lanes, width, ys[2], np.intp(LANES))
        move(sums, at(pointer(y), b * ys[0] + h * ys[1] + i * ys[2]), each, lanes, dv, no)
"""


def suits(q: Host, mask: Host | None) -> bool:
    return q.shape[-2] >= _FEWEST_QUERIES and (mask is None or mask.shape[-2] == 1)


@functools.cache
def _kernel(dtype: np.dtype[Any]) -> tuple[Any, int]:
    lanes = tile.width(dtype, 2 * tile.lanes_of(dtype))
    source = f"from {shared(dtype)} import exp, widest\n{tile.source(dtype)}{_SOURCE}"
    return compiled(source, dtype, lanes).run, lanes


def attend(q: Host, k: Host, v: Host, terms: Host, y: Host, causal: bool, scale: float) -> None:
    """Fill `y`. Each array has four axes, the last of them packed; `terms` is added to scores."""
    (batch, heads, queries, d), (_, groups, keys, dv) = q.shape, v.shape
    run, lanes = _kernel(q.dtype)
    sizes = [heads, heads // groups, queries, keys, d, dv, causal]
    steps = [step // x.itemsize for x in (q, k, v, terms, y) for step in x.strides[:3]]
    plan = np.array(sizes + steps, np.int64)
    # A kernel is compiled for each layout, so it is given only each array's first row.
    starts = [*(read_only(x[0, 0, 0]) for x in (q, k, v, terms)), y[0, 0, 0]]

    def work(start: int, stop: int) -> None:
        floats = scratch((1 + d + dv + keys + 2 * tile.ROWS) * lanes, q.dtype)
        ints = np.empty(5 * (max(keys, d, dv) + tile.ROWS) + lanes, np.int64)
        run(*starts, floats, ints, plan, scale, start, stop)

    tasks = batch * heads * -(-queries // lanes)
    threads.split(work, tasks, max(1, _GRAIN // (2 * (keys + 8) * (d + dv))))
