"""Pools and their gradients, on every route."""

import numpy as np
import pytest

import portarr as pa
from portarr.plugin import HALF, host_dtype
from portarr_conformance import oracles_windows as oracle
from portarr_conformance.checks import agrees
from portarr_conformance.oracles_windows import laid_out

NAN, INF = np.nan, np.inf


def row(*values, dtype="float32"):
    return np.array([[values]], host_dtype(dtype))


def check(device, name, seed, lengths, axes, last, **options):
    rng, kind = np.random.default_rng(seed), name.removeprefix("adaptive_")
    shape = (2, (3, 17)[seed % 2], *lengths)
    if kind == "max":  # ties, and windows of nothing but -inf
        x = rng.choice([-INF, 0, 1, NAN], shape, p=[0.55, 0.2, 0.2, 0.05])
    else:
        x = rng.uniform(0.5, 2, shape)
    dy = rng.standard_normal((*shape[:2], *map(len, axes)))
    settings = {key: options[key] for key in options.keys() & {"p", "count_include_pad"}}
    arrays = (x, dy, *oracle.pool(kind, x, axes, dy, **settings))
    x, dy, y, dx = (laid_out(a, last).astype(np.float32) for a in arrays)
    agrees(device, getattr(pa, f"{name}_pool"), y, x, channels_last=last, **options)
    agrees(device, getattr(pa, f"{name}_pool_grad"), dx, dy, x, channels_last=last, **options)


@pytest.mark.parametrize("case", range(3))
@pytest.mark.parametrize("name", ["max", "avg"])
def test_random_geometries(device, name, case):
    lengths, options = list(oracle.geometries(len(name) + ord(name[0]), 3))[case]
    options["ceil_mode"] = case != 1
    axes = oracle.sliding(lengths, **options)
    if name == "avg":
        options["count_include_pad"] = case != 1
    check(device, name, case, lengths, axes, case == 1, **options)


@pytest.mark.parametrize(("window", "stride"), [(70, 3), (81, 1)])
@pytest.mark.parametrize("name", ["max", "avg"])
def test_long_windows_that_overlap(device, name, window, stride):
    options = {"window": window, "stride": stride, "padding": [(75, 4)], "ceil_mode": True}
    check(device, name, 0, (90,), oracle.sliding((90,), **options), False, **options)


def test_lp_pool(device):
    options = {"window": 3, "stride": 2, "padding": "same"}
    check(device, "lp", 0, (6,), oracle.sliding((6,), **options), False, p=3, **options)
    agrees(device, pa.lp_pool, row(5, 0), row(3, -4, 0, 0), 2)
    agrees(device, pa.lp_pool_grad, row(0.6, -0.8, 0, 0), row(1, 1), row(3, -4, 0, 0), 2)
    agrees(device, pa.lp_pool, row(4, 0), row(3, -4, 0, 0), 2, p=INF)


@pytest.mark.parametrize("name", ["adaptive_max", "adaptive_avg"])
def test_adaptive_pools(device, name):
    check(device, name, 1, (7, 2), oracle.adaptive((7, 2), (4, 3)), "max" in name, size=(4, 3))


def test_ceil_mode_drops_a_window_beyond_the_input_and_does_not_count_the_overhang(device):
    agrees(device, pa.max_pool, row(1, 3), row(1, 2, 3, 4), 1, stride=2, ceil_mode=True)
    agrees(device, pa.avg_pool, row(3, 6), row(2, 4, 6), 2, ceil_mode=True)


def test_a_maximum_propagates_nan(device):
    agrees(device, pa.max_pool, row(NAN, NAN, -INF), row(1, NAN, NAN, 1, -INF, -INF), 2)


def test_the_first_of_equal_maxima_takes_the_gradient(device):
    agrees(device, pa.max_pool_grad, row(1, 0), row(1), row(5, 5), 2)
    agrees(device, pa.max_pool_grad, row(1, 0), row(1), row(-INF, -INF), 3, padding=[(1, 0)])


def test_padding_never_wins_a_maximum_of_integers(device):
    x = row(-5, -7, -128, dtype="int8")
    agrees(device, pa.max_pool, row(-5, -7, dtype="int8"), x, 2, padding=1)


def test_half_precision_accumulates_in_float32(device):
    for dtype in sorted(HALF & device.dtypes):
        large = row(*[4e4] * 4, dtype=dtype)  # their sum is beyond float16
        agrees(device, pa.avg_pool, large[..., :1], large, 4)
        # 2048 + 1 is 2048 in both.
        dy, x = row(2048, 1, -2048, dtype=dtype), row(1, dtype=dtype)
        agrees(device, pa.max_pool_grad, x, dy, x, 3, stride=1, padding=2)


def test_a_gradient_has_the_dtype_of_x(device):
    for dtype in sorted({"float64", "float16"} & device.dtypes):
        agrees(device, pa.max_pool_grad, row(0, 3), row(3, dtype=dtype), row(1, 2), 2)
        agrees(device, pa.avg_pool_grad, row(2, 2), row(4, dtype=dtype), row(1, 2), 2)


def test_an_empty_batch(device):
    x = np.zeros((0, 2, 4), np.float32)
    agrees(device, pa.max_pool, x[..., :2], x, 2)
    agrees(device, pa.avg_pool_grad, x, x[..., :2], x, 2)


@pytest.mark.parametrize(
    "options", [{"window": 5}, {"window": 0}, {"window": 2, "stride": -1}, {"window": (2, 2)}]
)
def test_a_window_that_does_not_fit_raises(device, options):
    x = pa.to_device(row(1, 2, 3, 4), device)
    for pool in (pa.max_pool, pa.avg_pool, pa.lp_pool):
        with pytest.raises(pa.ArgumentError, match=rf"{pool.__name__}.*\(1, 1, 4\)"):
            pool(x, **options)
