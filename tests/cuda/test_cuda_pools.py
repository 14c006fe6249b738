"""The pooling kernels, against torch in float64."""

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import portarr as pa
from portarr.plugin import dtype_of, host_dtype
from portarr_conformance import assert_close
from portarr_ext.cuda import geometry


def check(on, name, oracle, x, size, last=False, dy_dtype=None, **options):
    leaf = torch.tensor(x.astype(np.float64), requires_grad=True)
    y = oracle(leaf)
    dy = np.random.default_rng(1).integers(-8, 8, y.shape).astype(dy_dtype or x.dtype)
    y.backward(torch.tensor(dy.astype(np.float64)))
    arrays = x, dy, y.detach().numpy(), leaf.grad.numpy()
    x, dy, y, dx = (np.moveaxis(a, 1, -1) if last else a for a in arrays)
    note = f"{name} {x.shape} {size} {last} {options}"
    found = getattr(pa, name)(on(x), size, channels_last=last, **options)
    assert_close(found, y, note=note)
    gradient = getattr(pa, f"{name}_grad")(on(dy), on(x), size, channels_last=last, **options)
    assert_close(gradient, dx, note=note)
    assert dtype_of(found) == dtype_of(gradient) == x.dtype.name


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_random_windows_match_torch(on, rank):
    rng = np.random.default_rng(rank)

    def pick(low, high):
        return tuple(int(n) for n in rng.integers(low, high, rank))

    def torch_pool(name, *args):
        return lambda x: getattr(F, f"{name}{rank}d")(x, *args)

    for _ in range(25):
        # Few distinct values, so that maxima tie.
        x = rng.integers(1, 5, (2, 3, *pick(7, 10))).astype(np.float32)
        size, stride, dilation, out = pick(1, 5), pick(1, 4), pick(1, 3), pick(1, 12)
        padding = tuple(int(rng.integers(n // 2 + 1)) for n in size)
        ceil, count, last = (bool(flag) for flag in rng.integers(2, size=3))
        options = {"stride": stride, "padding": padding, "ceil_mode": ceil}
        oracle = torch_pool("max_pool", size, stride, padding, dilation, ceil)
        check(on, "max_pool", oracle, x, size, last, dilation=dilation, **options)
        oracle = torch_pool("avg_pool", size, stride, padding, ceil, count)
        check(on, "avg_pool", oracle, x, size, last, count_include_pad=count, **options)
        for name in ("adaptive_max_pool", "adaptive_avg_pool"):
            check(on, name, torch_pool(name, out), x, out, last)


def test_lp_pool_matches_torch(on):
    x = np.random.default_rng(0).uniform(0.5, 2, (2, 3, 7, 8)).astype(np.float32)
    check(on, "lp_pool", lambda x: F.lp_pool2d(x, 3, 3, 2), x, 3, stride=2, p=3)


def test_a_dilated_average_with_lopsided_padding(on):
    x = np.random.default_rng(0).normal(size=(2, 3, 9)).astype(np.float32)

    def oracle(x):
        return F.conv1d(F.pad(x, (1, 2)), x.new_ones(3, 1, 3) / 3, stride=2, dilation=3, groups=3)

    check(on, "avg_pool", oracle, x, 3, stride=2, dilation=3, padding=[(1, 2)])


@pytest.mark.parametrize(
    ("dtype", "dy_dtype"),
    [("float16", None), ("bfloat16", None), ("float64", None), ("float16", "float32")],
)
def test_other_floating_dtypes(on, dtype, dy_dtype):
    x = np.random.default_rng(0).normal(size=(2, 3, 7, 8)).astype(host_dtype(dtype))
    check(on, "max_pool", lambda x: F.max_pool2d(x, 3, 2), x, 3, stride=2, dy_dtype=dy_dtype)
    check(on, "avg_pool", lambda x: F.avg_pool2d(x, 3, 2), x, 3, stride=2, dy_dtype=dy_dtype)


def test_half_precision_accumulates_in_float32(on):
    x = np.ones((1, 1, 40, 40), host_dtype("bfloat16"))
    assert_close(pa.adaptive_avg_pool(on(x), 1), np.ones((1, 1, 1, 1)), rtol=0, atol=0)


def test_maxima_keep_nan_and_minus_infinity(on):
    x = np.array([[[1, np.nan, 3, -np.inf, -np.inf, -np.inf, np.nan, 0, np.nan]]], np.float32)
    check(on, "max_pool", lambda x: F.max_pool1d(x, 3), x, 3)


@pytest.mark.parametrize("dtype", ["int8", "int64", "uint64", "bool"])
def test_integer_maxima_are_exact_and_never_the_padding(on, dtype):
    low, high = (0, 1) if dtype == "bool" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    x = np.array([[[low, high - 1, high, low + 1]]], dtype)
    y = pa.to_device(pa.max_pool(on(x), 2, padding=1), "numpy")
    assert y.dtype == dtype and y.tolist() == [[[low, high, low + 1]]]
    only_padding = pa.max_pool(on(x[..., 2:3]), 2, padding=1, dilation=2)
    assert pa.to_device(only_padding, "numpy").tolist() == [[[low]]]


def test_an_empty_batch(on):
    x = on(np.ones((0, 3, 4), np.float32))
    y = pa.max_pool(x, 2)
    assert y.shape == (0, 3, 2) and pa.max_pool_grad(y, x, 2).shape == x.shape


def test_64_bit_indices(on, monkeypatch):
    monkeypatch.setattr(geometry, "NARROW", 0)
    x = np.random.default_rng(0).normal(size=(2, 3, 7, 8)).astype(np.float32)
    check(on, "max_pool", lambda x: F.max_pool2d(x, 3, 2, 1), x, 3, stride=2, padding=1)
    check(on, "adaptive_avg_pool", lambda x: F.adaptive_avg_pool2d(x, 5), x, 5, last=True)


def test_an_array_past_32_bits_is_read_to_its_end(emulator):
    x = np.zeros((1, 1, 2**31 + 2**20), np.int8)  # its pages stay untouched, bar the last
    x[0, 0, -(2**20)] = 7
    assert pa.max_pool(x, 2, stride=2**20)[0, 0, -2:].tolist() == [0, 7]
