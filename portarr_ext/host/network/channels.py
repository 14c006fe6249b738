"""The passes of batch and group normalisation. Channels first, a row is one channel's space."""

from typing import Any

import numpy as np

from portarr.plugin import Host
from portarr_ext.host.network.normalise import SPREAD
from portarr_ext.host.network.vectors import compiled, narrow, over_rows, wide

_MOMENTS_FIRST = f"""{SPREAD}
@entry(In(2), Out(1), Out(1))
def run(x, mean, var):
    widest()
    n = x.shape[1]
    for i in range(len(x)):
        guess = F(total(x[i]) / n)
        error, squares = spread(x[i], guess)
        mean[i], var[i] = guess + error / n, abs(squares - error * error / n) / n
"""

_MOMENTS_LAST = """
@entry(In(3), Out(2, np.float64), Out(2, np.float64))
def run(x, means, variances):
    widest()
    n = x.shape[1]
    for i in range(len(x)):
        mean, var = means[i], variances[i]
        for s in range(n):
            row = x[i, s]
            for j in range(len(row)):
                mean[j] += row[j]
        for j in range(len(mean)):
            mean[j] /= n
        for s in range(n):
            row = x[i, s]
            for j in range(len(row)):
                var[j] += (row[j] - mean[j]) * (row[j] - mean[j])
        for j in range(len(var)):
            var[j] /= n
"""

_AFFINE_FIRST = """
@entry(In(2), In(1), In(1), In(1), Out(2))
def run(x, centres, scales, shifts, y):
    widest()
    for i in range(len(x)):
        source, row, centre, scale, shift = x[i], y[i], centres[i], scales[i], shifts[i]
        for j in range(len(row)):
            row[j] = (source[j] - centre) * scale + shift
"""

_AFFINE_LAST = """
@entry(In(3), In(2), In(2), In(2), Out(3))
def run(x, centres, scales, shifts, y):
    for i in range(len(x)):
        centre, scale, shift = centres[i], scales[i], shifts[i]
        for s in range(x.shape[1]):
            source, row = x[i, s], y[i, s]
            for j in range(len(row)):
                row[j] = (source[j] - centre[j]) * scale[j] + shift[j]
"""

_SUMS_FIRST = f"""{SPREAD}
@part("reassoc")
def sums(dy, x, centre):
    plain = weighted = 0.0
    for first in range(0, len(x), RUN):
        s = products = ZERO
        for j in range(U(first), U(min(first + RUN, len(x)))):
            s += dy[j]
            products += dy[j] * less(x[j], centre)
        plain += s
        weighted += products
    return plain, weighted

@entry(In(2), In(2), In(1), Out(1), Out(1))
def run(dy, x, centres, plain, weighted):
    widest()
    for i in range(len(x)):
        plain[i], weighted[i] = sums(dy[i], x[i], centres[i])
"""

_SUMS_LAST = """
@entry(In(3), In(3), In(2), Out(2, np.float64), Out(2, np.float64))
def run(dy, x, centres, totals, products):
    widest()
    for i in range(len(x)):
        centre, plain, weighted = centres[i], totals[i], products[i]
        for s in range(x.shape[1]):
            d, row = dy[i, s], x[i, s]
            for j in range(len(row)):
                plain[j] += d[j]
                weighted[j] += d[j] * (row[j] - centre[j])
"""


def _run(source: str, last: bool, inputs: tuple[Host, ...], outputs: tuple[Host, ...]) -> None:
    arrays = (*map(wide, inputs), *outputs)
    rows = arrays if last else tuple(x.reshape(-1, *x.shape[2:]) for x in arrays)
    over_rows(compiled(source, rows[0].dtype), rows, cost=1 / 4)


def _dtype(x: Host) -> Any:
    return np.float64 if x.itemsize == 8 else np.float32


def _pair(source: str, last: bool, x: Host, *others: Host) -> tuple[Host, Host]:
    pair = np.zeros((2, len(x), x.shape[2 if last else 1]), np.float64 if last else _dtype(x))
    _run(source, last, (x, *others), tuple(pair))
    return pair[0].astype(_dtype(x)), pair[1].astype(_dtype(x))


def moments(x: Host, last: bool) -> tuple[Host, Host]:
    return _pair(_MOMENTS_LAST if last else _MOMENTS_FIRST, last, x)


def sums(dy: Host, x: Host, centre: Host, last: bool) -> tuple[Host, Host]:
    return _pair(_SUMS_LAST if last else _SUMS_FIRST, last, dy, x, centre)


def affine(x: Host, centre: Host, scale: Host, shift: Host, last: bool) -> Host:
    y = np.empty(x.shape, _dtype(x))
    _run(_AFFINE_LAST if last else _AFFINE_FIRST, last, (x, centre, scale, shift), (y,))
    return narrow(y, x)
