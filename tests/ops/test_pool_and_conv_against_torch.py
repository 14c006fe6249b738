"""Many seeded geometries: every route beside the plain loop, and the plain loop beside torch."""

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import portarr as pa
from portarr_conformance import assert_close
from portarr_conformance import oracles_windows as oracle
from portarr_conformance.checks import agrees
from portarr_conformance.oracles_windows import laid_out
from portarr_conformance.test_pool import check

# JAX compiles for each geometry, so it gets few.
COUNTS = [("numpy", 36), ("torch:cpu", 36), ("mlx", 24), ("array_api_strict", 24), ("jax:cpu:0", 4)]


@pytest.mark.parametrize(("name", "count"), COUNTS)
def test_pools(name, count):
    device, rng = pa.Device(name), np.random.default_rng(0)
    for case, (lengths, options) in enumerate(oracle.geometries(1, count)):
        options["ceil_mode"], last, include = (rng.random(3) < 0.5).tolist()
        given = case, lengths, oracle.sliding(lengths, **options), last
        check(device, "max", *given, **options)
        check(device, "avg", *given, count_include_pad=include, **options)
        if case % 4 == 3:
            check(device, "lp", *given, p=1.5, **options)
            size = rng.integers(1, 7, len(lengths)).tolist()
            for pool in ("adaptive_max", "adaptive_avg"):
                check(device, pool, case, lengths, oracle.adaptive(lengths, size), last, size=size)


@pytest.mark.parametrize(("name", "count"), COUNTS)
def test_conv(name, count):
    device, rng = pa.Device(name), np.random.default_rng(0)
    for lengths, options in oracle.geometries(2, count):
        groups, ins, outs = [(1, 3, 5), (2, 17, 18), (19, 1, 1), (3, 1, 2)][rng.integers(4)]
        out, last = map(len, oracle.sliding(lengths, **options)), bool(rng.integers(2))
        shapes = (2, groups * ins, *lengths), (groups * outs, ins, *options.pop("window"))
        x, w, dy = (rng.integers(-9, 9, s) / 8 for s in (*shapes, (2, groups * outs, *out)))
        y, dx, dw = oracle.conv(x, w, dy, groups=groups, **options)
        x, dy, y, dx = (laid_out(a, last).astype(np.float32) for a in (x, dy, y, dx))
        w, dw = w.astype(np.float32), dw.astype(np.float32)
        options |= {"groups": groups, "channels_last": last}
        agrees(device, pa.conv, y, x, w, **options)
        agrees(device, pa.conv_grad, (dx, dw), dy, x, w, **options)


def torch_answer(f, rng, *arrays):
    leaves = [torch.tensor(a, requires_grad=True) for a in arrays]
    y = f(*leaves)
    dy = rng.standard_normal(y.shape)
    return dy, (y, *torch.autograd.grad(y, leaves, torch.tensor(dy)))


@pytest.mark.parametrize("case", range(15))
def test_the_plain_loop_is_torch(case):
    rng, rank = np.random.default_rng(case), case % 3 + 1
    lengths, (window, stride, size) = (
        rng.integers(5, 9, rank),
        rng.integers(1, 4, (3, rank)).tolist(),
    )
    padding = [int(rng.integers(k // 2 + 1)) for k in window]
    ceil, include, dilation = bool(case % 2), case % 4 < 2, 1 + case % 5 // 3
    x = rng.uniform(0.5, 2, (2, 4, *lengths))
    ties = rng.choice([-np.inf, 0, 1, np.nan], x.shape, p=[0.5, 0.2, 0.2, 0.1])

    def same(kind, x, axes, name, *args, **settings):
        dy, expected = torch_answer(lambda x: getattr(F, f"{name}{rank}d")(x, *args), rng, x)
        assert_close(oracle.pool(kind, x, axes, dy, **settings), expected, note=name)

    axes = oracle.sliding(lengths, window, stride, padding, dilation, ceil)
    same("max", ties, axes, "max_pool", window, stride, padding, dilation, ceil)
    axes = oracle.sliding(lengths, window, stride, padding, 1, ceil)
    same(
        "avg",
        x,
        axes,
        "avg_pool",
        window,
        stride,
        padding,
        ceil,
        include,
        count_include_pad=include,
    )
    axes = oracle.sliding(lengths, window, stride, 0, 1, ceil)
    same("lp", x, axes, "lp_pool", 3, window[0] if rank == 1 else window, stride, ceil, p=3)
    same("max", ties, oracle.adaptive(lengths, size), "adaptive_max_pool", size)
    same("avg", x, oracle.adaptive(lengths, size), "adaptive_avg_pool", size)

    w, conv = rng.standard_normal((6, 2, *window)), getattr(F, f"conv{rank}d")
    dy, expected = torch_answer(
        lambda x, w: conv(x, w, None, stride, padding, dilation, 2), rng, x, w
    )
    pairs = list(zip(padding, padding, strict=True))
    assert_close(oracle.conv(x, w, dy, stride, pairs, [dilation] * rank, 2), expected)
