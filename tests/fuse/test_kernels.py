"""Fused kernels against eager NumPy, and what cannot be one."""

import random

import ml_dtypes
import numpy as np
import pytest
import torch

import portarr as pa
from portarr_conformance import assert_close
from portarr_conformance.test_fuse import BINARY, COMPARISONS, UNARY
from portarr_ext.lowering.routine import Memory

EDGES = [0.0, -0.0, 1.0, -1.0, 0.5, 2.5, -3.5, np.inf, -np.inf, np.nan]
EXACT = ["add", "subtract", "multiply", "divide", "maximum", "minimum"]
EXACT_UNARY = ["abs", "negative", "sign", "sqrt", "floor", "ceil", "trunc", "round", "square"]


def random_function(seed):
    def f(xp, *arrays):
        rng, values = random.Random(seed), list(arrays)
        for _ in range(30):
            a, b, c = (rng.choice(values) for _ in range(3))
            number, kind = rng.choice(EDGES[2:7]), rng.random()
            if kind < 0.25:
                values.append(getattr(xp, rng.choice(EXACT_UNARY))(a))
            elif kind < 0.75:
                pair = rng.choice([(a, b), (a, b), (a, number), (number, b)])
                values.append(getattr(xp, rng.choice(EXACT))(*pair))
            else:
                test = getattr(xp, rng.choice(sorted(COMPARISONS)))(a, b)
                test = rng.choice([test, ~test, test & xp.isfinite(c), test ^ xp.isnan(c)])
                values.append(xp.where(test | xp.isinf(b), c, rng.choice([a, number])))
        return tuple(values[3::3])

    return f


@pytest.mark.parametrize("seed", range(10))
def test_random_graphs_round_exactly_as_numpy_does(seed):
    rng, f = np.random.default_rng(seed), random_function(seed)
    values = np.where(rng.random((3, 999)) < 0.4, rng.choice(EDGES, (3, 999)), rng.normal(size=999))
    arrays = list(values.astype(np.float64 if seed % 3 == 0 else np.float32))
    with np.errstate(all="ignore"):
        expected = f(np, *arrays)
    with pa.strict():
        assert_close(pa.fuse(f)(*arrays), expected, rtol=0, atol=0, check_dtype=True)


def every_function(xp, a, b):
    unary = [getattr(xp, name)(a) for name in sorted(UNARY)]
    powers = [abs(a) ** power for power in (2, 3, 4, 0.5, -0.5, -1, 1.7)]
    return [*unary, *(getattr(xp, name)(a, b) for name in sorted(BINARY)), *powers, 2.0**a]


@pytest.mark.parametrize(
    ("device", "dtype"),
    [("numpy", "float32"), ("numpy", "float64"), ("jax", "float32"), ("mlx", "float32")],
)
def test_every_function_on_edge_values(device, dtype):
    a, b = (grid.ravel() for grid in np.meshgrid(EDGES, EDGES))
    with np.errstate(all="ignore"):
        expected = every_function(np, a, b)
    with pa.strict():
        result = pa.fuse(every_function)(*pa.to_device([a, b], device, dtype=dtype))
    assert_close(result, expected)


def test_the_float32_series_are_good_to_a_few_last_places():
    def f(xp, x):
        return xp.exp(x), xp.expm1(x), xp.tanh(x), xp.log(x), xp.log1p(x)

    bits = np.random.default_rng(0).integers(0, 2**32, 200_000, np.uint32)
    x = np.concat([bits.view(np.float32), np.linspace(-110, 110, 200_001, dtype=np.float32)])
    with np.errstate(all="ignore"):
        expected = tuple(y.astype(np.float32) for y in f(np, x.astype(np.float64)))
    assert_close(pa.fuse(f)(x), expected, rtol=4 * 2**-23, atol=2e-45)


@pytest.mark.parametrize("half", [np.float16, ml_dtypes.bfloat16])
def test_every_half_is_loaded_and_rounded_exactly(half):
    x, scale = np.arange(2**16, dtype=np.uint16).view(half), pa.fuse(lambda xp, x, by: x * by)
    for by in (1.0, 1.5, 0.3, 1.001):
        with np.errstate(all="ignore"), pa.strict():
            expected = (x.astype(np.float32) * np.float32(by)).astype(half)
            assert_close(scale(x, by), expected, rtol=0, atol=0, check_dtype=True)


@pytest.mark.parametrize("size", [1, 17, 600_001])
def test_reductions_feed_later_passes(size):
    def f(xp, x):
        centred = x - xp.mean(x)
        spread = xp.linalg.vector_norm(centred) + xp.max(x) - xp.min(x) + 1
        return centred / spread, spread

    x = np.random.default_rng(0).standard_normal(size, np.float32)
    with pa.strict():
        assert_close(pa.fuse(f)(x), f(np, x.astype(np.float64)), atol=1e-7)
        x[size // 2] = np.nan
        assert np.isnan(pa.fuse(lambda xp, x: (xp.max(x), xp.min(x)))(x)).all()


def test_masks_and_mixed_dtypes_promote():
    f = pa.fuse(lambda xp, keep, a, b: 2 * keep * a + b)
    keep, a = np.array([True, False]), np.float16([1, 2])
    with pa.strict():
        assert_close(f(keep, a, np.array(0.1)), np.array([2.1, 0.1]), check_dtype=True)
        assert_close(f(keep, a, np.float64(0.5)), np.float16([2.5, 0.5]), check_dtype=True)


@pytest.mark.parametrize("device", ["numpy", "torch:cpu"])
def test_large_broadcast_and_sliced_arrays_are_read_where_they_lie(device, monkeypatch):
    def f(xp, x, bias, scale, shift):
        return x * scale + bias - shift, x > bias

    rng = np.random.default_rng(0)
    host = [rng.standard_normal(s, np.float32) for s in [(6, 90, 100), (70,), (3, 90, 1), ()]]
    x, *rest = pa.to_device(host, device)
    for memory in Memory.__subclasses__():
        monkeypatch.setattr(memory, "tidy", None)  # which would copy them
    with pa.strict():
        assert_close(pa.fuse(f)(x[::2, :, 5:75], *rest), f(np, host[0][::2, :, 5:75], *host[1:]))


TABLE = np.float32([1, 2])


@pytest.mark.parametrize(
    ("f", "reason", "expected"),
    [
        (lambda xp, x: x if xp.sum(x) > 0 else -x, "branches on an array's value", [3, 4]),
        (lambda xp, x: x * TABLE, "array that is not one of its arguments", [3, 8]),
        (lambda xp, x: x[::-1], "indexes", [4, 3]),
        (lambda xp, x: xp.cumulative_sum(x), "xp.cumulative_sum", [3, 7]),
        (lambda xp, x: np.square(x), "numpy.square", [9, 16]),
    ],
)
def test_what_cannot_be_traced_runs_eagerly(f, reason, expected):
    x = np.float32([3, 4])
    route = pa.explain(pa.fuse(f), x)
    assert route.kind == "generic" and reason in route.reason
    assert_close(pa.fuse(f)(x), expected)


def test_torchs_transforms_see_through_a_fused_function():
    f, x = pa.fuse(lambda xp, x, by: xp.maximum(x * x, by)), torch.tensor([1.0, 3.0])
    assert pa.explain(f, x, 2.0).kind == "kernel"
    assert torch.func.vmap(f, (0, None))(x, 2.0).tolist() == [2, 9]
    assert torch.func.jvp(lambda x: f(x, 2.0), (x,), (x,))[1].tolist() == [0, 18]
    assert torch.compile(lambda x: f(x, 2.0), backend="eager", fullgraph=True)(x).tolist() == [2, 9]
