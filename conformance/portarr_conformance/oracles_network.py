"""The network operations in plain float64 NumPy, and a way to hold every route to them."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import portarr as pa
from portarr.plugin import Host, dtype_of, host_dtype
from portarr_conformance import assert_close, each_route


def normal(*shape: int, dtype: str = "float32", seed: int = 0) -> Host:
    return np.random.default_rng((seed, *shape)).standard_normal(shape).astype(host_dtype(dtype))


def routes_in_use(function: Callable[..., Any], device: str) -> Iterator[str]:
    """`each_route`, less a generic body that only declined calls reach: it has run for those.

    Only NumPy's routes can be missing altogether, and a compiling backend is slow at generic code.
    """
    for turn, route in enumerate(each_route(function, device)):
        if not turn or route != "generic route" or device == "numpy":
            yield route


def holds(
    device: str,
    function: Callable[..., Any],
    expected: Any,
    *args: Any,
    dtype: str | None = None,
    atol: float | None = None,
    **options: Any,
) -> None:
    """Every route gives `expected` on `device`, in `dtype` (by default the first argument's)."""
    moved, options = pa.to_device((args, options), device, copy=True)
    for route in routes_in_use(function, device):
        with np.errstate(all="ignore"):
            result = function(*moved, **options)
            assert_close(result, expected, atol=atol, note=route)
        assert dtype_of(result) == (dtype or dtype_of(args[0])), route
        assert pa.device_of(result) == device, route
    assert_close(moved, args, rtol=0, atol=0, note="an input was changed")


def gelu(x: Host, approximate: bool = False) -> Host:
    x = x.astype(np.float64)
    if approximate:
        return x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2
    return np.asarray(x * np.vectorize(math.erfc, otypes="d")(-x / math.sqrt(2)) / 2)


def log_softmax(x: Host, axis: int = -1) -> Host:
    x = x.astype(np.float64)
    with np.errstate(invalid="ignore"):
        x = x - x.max(axis, keepdims=True)
        return x - np.logaddexp.reduce(x, axis, keepdims=True)


def layer_norm(x: Host, weight: Any = 1, bias: Any = 0, eps: float = 1e-5) -> Host:
    x, weight, bias = (np.asarray(a).astype(np.float64) for a in (x, weight, bias))
    unit = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + eps)
    return unit * weight + bias


def attention(
    q: Host, k: Host, v: Host, mask: Any = True, causal: bool = False, scale: float | None = None
) -> Host:
    """One query at a time, over the keys that it sees."""
    batch = np.broadcast_shapes(q.shape[:-3], k.shape[:-3])
    q, k, v = (np.broadcast_to(x.astype(np.float64), batch + x.shape[-3:]) for x in (q, k, v))
    terms = np.where(mask, 0, -np.inf) if np.asarray(mask).dtype == bool else mask
    terms = np.broadcast_to(terms.astype(np.float64), (*q.shape[:-1], k.shape[-2]))
    y = np.zeros((*q.shape[:-1], v.shape[-1]))
    for index in np.ndindex(q.shape[:-1]):
        *outer, head, row = index
        group = (*outer, head * k.shape[-3] // q.shape[-3])
        seen = terms[index] > -np.inf
        seen[row + 1 :] &= not causal
        scores = k[group][seen] @ q[index] * (q.shape[-1] ** -0.5 if scale is None else scale)
        if seen.any():
            y[index] = np.exp(log_softmax(scores + terms[index][seen])) @ v[group][seen]
    return y
