"""Softmax, and layer and RMS normalisation, a row at a time while it is in cache."""

import math

import numpy as np

from portarr.plugin import Host
from portarr_ext.host import threads
from portarr_ext.host.network.vectors import as_rows, compiled, grain, narrow, over_rows, wide

_LONG = 64  # a row that fills several of the widest vectors

_LONG_ROWS = """
@part()
def power(x, top):
    return exp(x - top)  # kept apart from "reassoc"

@part("reassoc")
def powers(x, top, y):
    whole = 0.0
    for first in range(0, len(x), RUN):
        s = ZERO
        for j in range(U(first), U(min(first + RUN, len(x)))):
            y[j] = p = power(x[j], top)
            s += p
        whole += s
    return whole

@entry(In(2), Out(2), Bool)
def run(x, y, log):
    widest()
    for i in range(len(x)):
        source, row = x[i], y[i]
        top = largest(source)
        finish(source, top, powers(source, top, row), row, log)
"""

# Short rows are exponentiated many at a time.
_SHORT_ROWS = """
@entry(In(2), Out(2), Bool)
def run(x, y, log):
    rows, n = x.shape
    step = max(1, 2048 // n)
    for first in range(0, rows, step):
        last = min(first + step, rows)
        for i in range(first, last):
            source, row = x[i], y[i]
            top = largest(source)
            for j in range(n):
                row[j] = source[j] - top
        exponentiate(y[first:last])
        for i in range(first, last):
            source, row = x[i], y[i]
            finish(source, largest(source) if log else ZERO, total(row), row, log)
"""

_FINISH = """
@part()
def finish(source, top, mass, row, log):
    if log:
        shift = F(math.log(mass))
        for j in range(len(row)):
            row[j] = source[j] - top - shift
    else:
        share = F(1 / mass)
        for j in range(len(row)):
            row[j] *= share
"""

# Along the middle axis, for a strip of the last one at a time.
_COLUMNS = """
@entry(In(3), Out(3), Out(1), Out(1, np.float64), Int, Int, Bool)
def run(x, y, top, mass, start, stop, log):
    widest()
    width = len(top)
    strips = (x.shape[2] + width - 1) // width
    for task in range(start, stop):
        p, first = task // strips, task % strips * width
        n = min(width, x.shape[2] - first)
        for j in range(n):
            top[j], mass[j] = -INF, 0.0
        for i in range(x.shape[1]):
            source = x[p, i, first:]
            for j in range(n):
                top[j] = source[j] if source[j] > top[j] else top[j]
        for i in range(x.shape[1]):
            source, row = x[p, i, first:], y[p, i, first:]
            for j in range(n):
                shifted = source[j] - top[j]
                power = exp(shifted)
                mass[j] += power
                row[j] = shifted if log else power
        for j in range(n):
            top[j] = math.log(mass[j]) if log else 1 / mass[j]
        for i in range(x.shape[1]):
            row = y[p, i, first:]
            for j in range(n):
                row[j] = row[j] - top[j] if log else row[j] * top[j]
"""

SOFTMAX_BACKWARD = """
@entry(In(2), In(2), Out(2), Bool)
def run(dy, y, dx, log):
    for i in range(len(y)):
        d, row, result = dy[i], y[i], dx[i]
        if log:
            pull = F(total(d))
            for j in range(len(row)):
                result[j] = d[j] - exp(row[j]) * pull
        else:
            pull = F(dot(d, row))
            for j in range(len(row)):
                result[j] = row[j] * (d[j] - pull)
"""

SPREAD = """
@part()
def less(x, y):
    return x - y  # kept apart, so that "reassoc" cannot move it across a sum

@part("reassoc")
def spread(x, guess):
    first_moment = second_moment = 0.0
    for first in range(0, len(x), RUN):
        s = squares = ZERO
        for j in range(U(first), U(min(first + RUN, len(x)))):
            d = less(x[j], guess)
            s += d
            squares += d * d
        first_moment += s
        second_moment += squares
    return first_moment, second_moment
"""

_MOMENTS = f"""{SPREAD}
CENTRED = True

@part()
def moments(x, share, eps):
    # The mean, as a guess and its error, and one over the deviation. share is 1 / len(x). One pass
    # is enough unless the guess is so far off that the variance would be lost in the subtraction.
    guess = error = squares = 0.0
    for _ in range(3):
        guess = np.float64(F(guess + error))
        error, squares = spread(x, F(guess))
        error, squares = error * share, squares * share
        if 2 * error * error <= squares < INF:
            break
    return F(guess), F(error), ONE / np.sqrt(F(abs(squares - error * error) + eps))
"""

_ABOUT_ZERO = """
CENTRED = False

@part()
def moments(x, share, eps):
    return ZERO, ZERO, ONE / np.sqrt(F(dot(x, x) * share + eps))
"""

_LAYER_NORM = """
@entry(In(2), Out(2), In(1), In(1), numba.float64)
def run(x, y, weight, bias, eps):
    widest()
    share = 1 / x.shape[1]
    for i in range(len(x)):
        source, row = x[i], y[i]
        guess, error, scale = moments(source, share, eps)
        for j in range(len(row)):
            row[j] = (source[j] - guess - error) * scale * weight[j] + bias[j]
"""

_LAYER_NORM_BACKWARD = """
@entry(In(2), In(2), Out(2), In(1), Out(1), Out(2, np.float64), numba.float64)
def run(dy, x, dx, weight, unit, sums, eps):
    widest()
    n, dweight, dbias = len(unit), sums[0], sums[1]
    for i in range(len(x)):
        d, source, row = dy[i], x[i], dx[i]
        guess, error, scale = moments(source, 1 / n, eps)
        for j in range(n):
            unit[j] = (source[j] - guess - error) * scale
            row[j] = d[j] * weight[j]
        for j in range(n):
            dweight[j] += d[j] * unit[j]
            dbias[j] += d[j]
        mean, along = F(total(row) / n) if CENTRED else ZERO, F(dot(row, unit) / n)
        for j in range(n):
            row[j] = (row[j] - mean - unit[j] * along) * scale
"""

_STRIP = 1024


def _down_columns(x: Host, axis: int, log: bool) -> Host:
    cube = wide(x).reshape(math.prod(x.shape[:axis]), x.shape[axis], -1)
    y, run = np.empty_like(cube), compiled(_COLUMNS, cube.dtype)
    width = min(_STRIP, cube.shape[2])

    def work(start: int, stop: int) -> None:
        run(cube, y, np.empty(width, y.dtype), np.empty(width), start, stop, log)

    strips = len(cube) * -(-cube.shape[2] // width)
    threads.split(work, strips, grain(width * cube.shape[1]))
    return narrow(y.reshape(x.shape), x)


def _along_rows(source: str, arrays: tuple[Host, ...], axis: int, log: bool) -> Host:
    turned = [x.swapaxes(axis, -1) for x in arrays]
    rows = [as_rows(x) for x in turned]
    y = np.empty_like(rows[0])
    over_rows(compiled(source, y.dtype), (*rows, y), log)
    return narrow(y.reshape(turned[0].shape), arrays[0]).swapaxes(axis, -1)


def softmax(x: Host, axis: int, log: bool = False) -> Host:
    if x.size and math.prod(x.shape[axis + 1 :]) >= 8:
        return _down_columns(x, axis, log)
    rows = _LONG_ROWS if x.shape[axis] >= _LONG else _SHORT_ROWS
    return _along_rows(_FINISH + rows, (x,), axis, log)


def log_softmax(x: Host, axis: int) -> Host:
    return softmax(x, axis, True)


def softmax_grad(dy: Host, y: Host, axis: int) -> Host:
    return _along_rows(SOFTMAX_BACKWARD, (dy, y), axis, False)


def log_softmax_grad(dy: Host, y: Host, axis: int) -> Host:
    return _along_rows(SOFTMAX_BACKWARD, (dy, y), axis, True)


def _or_filled(vector: Host | None, fill: int, rows: Host) -> Host:
    return np.full(rows.shape[1], fill, rows.dtype) if vector is None else wide(vector)


def layer_norm(
    x: Host, weight: Host | None, bias: Host | None, eps: float, moments: str = _MOMENTS
) -> Host:
    rows = as_rows(x)
    y, affine = np.empty_like(rows), (_or_filled(weight, 1, rows), _or_filled(bias, 0, rows))
    over_rows(compiled(moments + _LAYER_NORM, y.dtype), (rows, y), *affine, eps, cost=2 / 3)
    return narrow(y.reshape(x.shape), x)


def layer_norm_grad(
    dy: Host, x: Host, weight: Host | None, eps: float, moments: str = _MOMENTS
) -> tuple[Host, Host, Host]:
    drows, rows = as_rows(dy), as_rows(x)
    dx, gain, n = np.empty_like(rows), _or_filled(weight, 1, rows), rows.shape[1]
    run = compiled(moments + _LAYER_NORM_BACKWARD, dx.dtype)
    parts: dict[int, Host] = {}

    def work(i: int, j: int) -> None:
        parts[i] = np.zeros((2, n))
        run(drows[i:j], rows[i:j], dx[i:j], gain, np.empty_like(gain), parts[i], eps)

    threads.split(work, len(rows), grain(n))
    dweight, dbias = np.sum([parts[i] for i in sorted(parts)], axis=0)
    return narrow(dx.reshape(x.shape), x), narrow(dweight, x), narrow(dbias, x)


def rms_norm(x: Host, weight: Host | None, eps: float) -> Host:
    return layer_norm(x, weight, None, eps, _ABOUT_ZERO)


def rms_norm_grad(dy: Host, x: Host, weight: Host | None, eps: float) -> tuple[Host, ...]:
    return layer_norm_grad(dy, x, weight, eps, _ABOUT_ZERO)[:2]
