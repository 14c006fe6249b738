"""GELU, ReLU and their gradients, each in one pass."""

import functools
import math
from typing import Any

import numpy as np

from portarr.ops.activations import TAIL_SCALE, TANH_CUBIC, TANH_SCALE, tail_polynomial
from portarr.plugin import Host
from portarr_ext.host.network.vectors import compiled, horner, narrow, over_rows, wide

# Each gives gelu(x) / x, and x times its derivative.
_EXACT = """
@part()
def gate(x):
    t = F({scale}) / (F({scale}) + abs(x))
    centred = t - F(0.5)
    bell = exp_times(x * x, -0.5)
    tail = {fit} * t * bell
    return tail if x < ZERO else ONE - tail, x * bell * F({density})
"""

_TANH = f"""
@part()
def gate(x):
    x = F(40) if x > F(40) else F(-40) if x < F(-40) else x
    square = x * x
    e = exp(-abs(x) * (square * F({TANH_CUBIC * TANH_SCALE}) + F({TANH_SCALE})))
    upper = ONE / (ONE + e)
    slope = square * F({3 * TANH_CUBIC * TANH_SCALE}) + F({TANH_SCALE})
    return e * upper if x < ZERO else upper, x * e * upper * upper * slope
"""

_FORWARD = """
@entry(In(1), Out(1))
def run(x, y):
    widest()
    for j in range(len(x)):
        y[j] = x[j] * gate(x[j])[0]
"""

_BACKWARD = """
@entry(In(1), In(1), Out(1))
def run(dy, x, dx):
    widest()
    for j in range(len(x)):
        value, slope = gate(x[j])
        dx[j] = dy[j] * (value + slope)
"""

_RELU_BACKWARD = """
@entry(In(1), In(1), Out(1))
def run(dy, y, dx):
    for j in range(len(y)):
        d = dy[j]
        dx[j] = ZERO if y[j] <= ZERO else d
"""


@functools.cache
def _gelu_source(loop: str, approximate: bool, double: bool) -> str:
    if approximate:
        return _TANH + loop
    fit = horner(tail_polynomial("float64" if double else "float32"), "centred")
    density = 1 / math.sqrt(2 * math.pi)
    return _EXACT.format(scale=TAIL_SCALE, fit=fit, density=density) + loop


def _elementwise(source: str, *arrays: Host, cost: float = 1) -> Host:
    flat = [wide(x).reshape(-1) for x in arrays]
    y: Any = np.empty_like(flat[0])
    over_rows(compiled(source, y.dtype), (*flat, y), cost=cost)
    return narrow(y.reshape(arrays[0].shape), arrays[0])


def gelu(x: Host, approximate: bool) -> Host:
    return _elementwise(_gelu_source(_FORWARD, approximate, x.itemsize == 8), x)


def gelu_grad(dy: Host, x: Host, approximate: bool) -> Host:
    return _elementwise(_gelu_source(_BACKWARD, approximate, x.itemsize == 8), dy, x)


def relu_grad(dy: Host, y: Host) -> Host:
    return _elementwise(_RELU_BACKWARD, dy, y, cost=1 / 4)


def relu(x: Host) -> Host:
    return relu_grad(x, x)
