"""conv and conv_grad, on every route."""

import numpy as np
import pytest

import portarr as pa
from portarr.plugin import HALF, host_dtype
from portarr_conformance import oracles_windows as oracle
from portarr_conformance.checks import agrees
from portarr_conformance.oracles_windows import laid_out


@pytest.mark.parametrize(
    ("case", "groups", "ins", "outs", "last"),
    [(0, 2, 3, 17, True), (1, 2, 1, 1, False), (2, 1, 5, 3, False)],
)
def test_random_geometries(device, case, groups, ins, outs, last):
    lengths, options = list(oracle.geometries(5, 3))[case]
    out = map(len, oracle.sliding(lengths, **options))
    shapes = (2, groups * ins, *lengths), (groups * outs, ins, *options.pop("window"))
    rng = np.random.default_rng(case)
    x, w, dy, bias = (
        rng.integers(-9, 9, s) / 8 for s in (*shapes, (2, groups * outs, *out), groups * outs)
    )
    y, dx, dw = oracle.conv(x, w, dy, groups=groups, **options)
    y += bias.reshape(-1, *[1] * len(lengths))
    x, dy, y, dx = (laid_out(a, last).astype(np.float32) for a in (x, dy, y, dx))
    w, bias, dw = (a.astype(np.float32) for a in (w, bias, dw))
    agrees(device, pa.conv, y, x, w, bias, groups=groups, channels_last=last, **options)
    agrees(device, pa.conv_grad, (dx, dw), dy, x, w, groups=groups, channels_last=last, **options)


def test_same_padding_puts_the_odd_element_last(device):
    x, w = np.float32([[[1, 2, 3]]]), np.float32([[[1, 10]]])
    agrees(device, pa.conv, np.float32([[[21, 32, 3]]]), x, w, padding="same")


def test_float32_keeps_all_its_bits(device):
    x = np.full((1, 16, 4), 1 + 2**-14, np.float32)
    agrees(device, pa.conv, x, x, np.eye(16, dtype=np.float32)[..., None])


def test_integers_are_exact(device):
    x, w = np.int32([[[2**24 + 1, 2]]]), np.int32([[[1, 1]]])
    agrees(device, pa.conv, np.int32([[[2**24 + 3]]]), x, w)


def test_half_precision_accumulates_in_float32(device):
    for dtype in sorted(HALF & device.dtypes):
        x, w = np.array([[[[2048, 1, -2048]]], [[[1, 1, 1]]]], host_dtype(dtype))
        agrees(device, pa.conv, w[..., :1], x, w)


def test_mixed_dtypes(device):
    x = np.float32([[[1, 2, 3]]])
    agrees(device, pa.conv, x, x.astype(np.uint8), x[..., :1])
    if "float16" in device.dtypes:
        w = np.float16([[[1]]])
        agrees(device, pa.conv, x, x, w)
        agrees(device, pa.conv_grad, (x, 14 * w), x.astype(np.float16), x, w)


def test_an_empty_batch(device):
    x, w = np.zeros((0, 1, 3), np.float32), np.ones((1, 1, 2), np.float32)
    agrees(device, pa.conv, x[..., :2], x, w)
    agrees(device, pa.conv_grad, (x, 0 * w), x[..., :2], x, w)


@pytest.mark.parametrize(
    ("w", "options"),
    [((2, 3, 2), {}), ((3, 1, 2), {"groups": 2}), ((2, 2, 5), {}), ((2, 2, 2), {"stride": 0})],
)
def test_shapes_that_do_not_fit_raise(device, w, options):
    x, w = pa.to_device((np.ones((1, 2, 4), np.float32), np.ones(w, np.float32)), device)
    with pytest.raises(pa.ArgumentError, match=r"conv.*\(1, 2, 4\)"):
        pa.conv(x, w, **options)
