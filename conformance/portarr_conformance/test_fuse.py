"""`@fuse`, by the backend's runner and by a plan of its calls."""

import numpy as np
import pytest

import portarr as pa
from portarr.plugin import dtype_of
from portarr_conformance import assert_close
from portarr_conformance.runners import each_runner


@pa.fuse
def gate(xp, x, bias, scale=1.0):
    y = scale * (x + bias)
    return xp.where(y > 0, y, xp.expm1(y)), y > 0


def plain_gate(x, bias, scale):
    y = scale * (x.astype(np.float64) + bias)
    return np.where(y > 0, y, np.expm1(y)), y > 0


@pytest.mark.parametrize(
    "shapes", [[(3, 4), (3, 4)], [(2, 3, 4), (4,)], [(3, 1), (1, 4)], [(), ()], [(0, 4), (4,)]]
)
def test_arguments_broadcast(device, shapes):
    rng = np.random.default_rng(0)
    host = [np.array(rng.normal(size=shape), np.float32) for shape in shapes]
    for route in each_runner(device):
        y, positive = gate(*pa.to_device(host, device), scale=np.float64(0.5))
        assert_close((y, positive), plain_gate(*host, 0.5), note=route)
        assert (dtype_of(y), dtype_of(positive), pa.device_of(y)) == ("float32", "bool", device)


UNARY = (
    *("abs", "negative", "sign", "sqrt", "floor", "ceil", "trunc", "round", "exp", "expm1", "log"),
    *("log1p", "log2", "log10", "sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh"),
    *("tanh", "asinh", "acosh", "atanh"),
)
BINARY = (
    *("add", "subtract", "multiply", "divide", "pow", "maximum", "minimum", "atan2", "hypot"),
    *("copysign", "remainder"),
)
COMPARISONS = "equal", "not_equal", "less", "less_equal", "greater", "greater_equal"


def every_node(xp, a, b):
    p, q = a > 0.5, b > 0.5
    return (
        *(getattr(xp, name)(a + 1 if name == "acosh" else a) for name in UNARY),
        *(getattr(xp, name)(a, -b if name != "pow" else b) for name in BINARY),
        *(getattr(xp, name)(a, b) for name in COMPARISONS),
        *(getattr(xp, name)(p, q) for name in ("logical_and", "logical_or", "logical_xor")),
        *(getattr(xp, name)(a) * b for name in ("sum", "max", "min")),
        xp.where(xp.logical_not(p), a, b),
        xp.full_like(a, 2.0),
    )


def test_each_runner_spells_every_node(device):
    host = np.float32([[0.125, 0.75, 0.375, 0.875], [0.75, 0.75, 0.25, 0.125]])
    for route in each_runner(device):
        found = pa.fuse(every_node)(*pa.to_device([*host], device))
        assert_close(found, every_node(np, *host.astype(np.float64)), note=route)


def test_half_precision_is_computed_in_float32(device):
    mean_square = pa.fuse(lambda xp, a, b: xp.sqrt((a * a + b * b) / 2))
    for half in {"float16", "bfloat16"} & device.dtypes:
        x = pa.to_device(np.array([512.0, 2.0**-14]), device, dtype=half)
        for route in each_runner(device):
            assert_close(mean_square(x, x), x, rtol=0, atol=0, check_dtype=True, note=route)


def test_nan_passes_through_comparing_functions(device):
    f = pa.fuse(lambda xp, a, b: (xp.maximum(a, b), xp.minimum(a, b), xp.sign(a), xp.clip(b, 0, 1)))
    a, b = np.float32([[np.nan, 1, -np.inf, 0], [2, np.nan, 3, np.inf]])
    expected = np.maximum(a, b), np.minimum(a, b), np.sign(a), np.clip(b, 0, 1)
    for route in each_runner(device):
        assert_close(f(*pa.to_device((a, b), device)), expected, note=route)


def test_integers_stay_exact_and_wrap(device):
    def mixed(xp, x, by):
        return xp.where(x > 0, x * by, (x >> 3) ^ (x << 7))

    x, by = np.int32([2**24 + 1, 2**31 - 1, -5, -(2**31)]), 2**24 + 3
    for route in each_runner(device):
        y = pa.fuse(mixed)(pa.to_device(x, device), by)
        assert_close(y, mixed(np, x, by), rtol=0, atol=0, check_dtype=True, note=route)


def test_other_integers_run_eagerly_and_stay_as_they_are(device):
    double, x = pa.fuse(lambda xp, x: 2 * x), pa.to_device(np.int16([2**13 + 1]), device)
    assert "int16" in pa.explain(double, x).reason
    assert_close(double(x), np.int16([2**14 + 2]), check_dtype=True)


def test_it_stays_differentiable(device):
    x, bias = pa.to_device([np.float32([[1, -1], [2, -2]]), np.float32([0, 0])], device)

    def loss(bias):
        y = gate(x, bias, 2.0)[0]
        return pa.namespace(y).sum(y)

    tails = np.exp(-2) + np.exp(-4)
    assert_close(pa.value_and_grad(loss)(bias), (4 + tails, [4, 2 * tails]))
    assert_close(loss(bias), 4 + tails)


def test_shapes_that_do_not_broadcast_raise(device):
    with pytest.raises(pa.ArgumentError, match=r"gate cannot broadcast shapes \(2,\) and \(3,\)"):
        gate(*pa.to_device([np.ones(2, np.float32), np.ones(3, np.float32)], device))
