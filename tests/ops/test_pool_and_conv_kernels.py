"""The host kernels at sizes where they split their work, beside torch."""

import tracemalloc

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import portarr as pa
from portarr_conformance import assert_close, each_route


def normal(*shape, dtype=np.float32):
    return np.random.default_rng(0).standard_normal(shape).astype(dtype)


def beside_torch(theirs, forward, backward, *arrays, atol=1e-5, **options):
    leaves = [torch.tensor(a, requires_grad=True) for a in arrays]
    y = theirs(*leaves)
    dy = normal(*y.shape, dtype=arrays[0].dtype)
    assert pa.explain(forward, *arrays, **options).kind == "kernel"
    assert_close(forward(*arrays, **options), y, atol=atol, check_dtype=True)
    gradients = torch.autograd.grad(y, leaves, torch.tensor(dy))
    assert_close(pa.leaves(backward(dy, *arrays, **options)), list(gradients), atol=atol)


@pytest.mark.parametrize(
    ("shape", "window", "stride", "padding", "ceil_mode"),
    [
        ((2, 9, 81, 70), 3, 2, 1, True),  # rows forward, and overlapping bands back
        ((1, 2, 201, 183), 2, 2, 0, False),  # rows both ways, with a remainder
        ((1, 17, 9, 31, 33), 3, 3, 1, False),
    ],
)
def test_large_pools(shape, window, stride, padding, ceil_mode):
    x, rank = normal(*shape).round(), len(shape) - 2
    options = {"stride": stride, "padding": padding, "ceil_mode": ceil_mode}
    for kind in ("avg", "max"):
        theirs = getattr(F, f"{kind}_pool{rank}d")
        ours = getattr(pa, f"{kind}_pool"), getattr(pa, f"{kind}_pool_grad")
        beside_torch(
            lambda x, f=theirs: f(x, window, **options), *ours, x, window=window, **options
        )
        x[x < 0], x[x > 2] = -np.inf, np.nan


@pytest.mark.parametrize(
    ("shape", "window", "last"),
    [
        ((2, 3, 6, 70), (3, 2), False),
        ((1, 1, 40_003 * 3), (3,), False),
        ((2, 3, 4, 44), (2, 4), True),
        ((2, 2, 4, 3, 18), (2, 1, 2), True),
    ],
)
def test_windows_that_cover_their_input_once(shape, window, last, tiles):
    x, axis = normal(*shape).round(), -1 if last else 1
    for kind in ("avg", "max"):

        def theirs(x, kind=kind):
            pool = getattr(F, f"{kind}_pool{len(window)}d")
            # With channels last, torch sends the gradient of a 3-d window of -inf outside it.
            return pool(x.movedim(axis, 1).contiguous(), window).movedim(1, axis)

        ours = getattr(pa, f"{kind}_pool"), getattr(pa, f"{kind}_pool_grad")
        given = np.moveaxis(x, 1, axis).copy()
        beside_torch(theirs, *ours, given, window=window, channels_last=last)
        x[x < 0], x[x > 1] = -np.inf, np.nan


def test_bands_of_uneven_windows_with_channels_last():
    def theirs(x):
        return F.adaptive_max_pool2d(x.movedim(-1, 1), (37, 9)).movedim(1, -1)

    ours = pa.adaptive_max_pool, pa.adaptive_max_pool_grad
    beside_torch(theirs, *ours, normal(1, 100, 90, 19), size=(37, 9), channels_last=True)


def test_few_channels_last_in_float64():
    x = normal(1, 120, 120, 5, dtype=np.float64)
    assert_close(pa.avg_pool(x, 2, channels_last=True), x.reshape(1, 60, 2, 60, 2, 5).mean((2, 4)))


@pytest.mark.parametrize(("kind", "channels"), [("max", 3), ("avg", 3), ("max", 2), ("avg", 1)])
def test_large_images_with_their_few_channels_last(kind, channels):
    def theirs(x):
        return getattr(F, f"{kind}_pool2d")(x.movedim(-1, 1), 3, 2, 1).movedim(1, -1)

    ours = getattr(pa, f"{kind}_pool"), getattr(pa, f"{kind}_pool_grad")
    options = {"window": 3, "stride": 2, "padding": 1, "channels_last": True}
    beside_torch(theirs, *ours, normal(2, 190, 181, channels).round(), **options)


def test_booleans_and_bytes():
    x = np.array([[[0, 200, 0, 0, 0]]], np.uint8)
    for route in each_route(pa.max_pool, "numpy"):
        for a in (x, x > 0):
            assert_close(
                pa.max_pool(a, 2, ceil_mode=True), a[..., 1:4], check_dtype=True, note=route
            )


@pytest.mark.parametrize(
    ("x", "w", "stride", "dtype"),
    [
        ((3, 100, 20, 20), (20, 100, 3, 3), 1, np.float64),  # several blocks of rows and of depth
        ((5, 4, 500, 450), (2, 4, 3, 3), 9, np.float32),  # the batch in parts
    ],
)
def test_large_conv(x, w, stride, dtype):
    options = {"stride": stride, "padding": 1, "atol": 1e-9 if dtype is np.float64 else 2e-3}
    arrays = normal(*x, dtype=dtype), normal(*w, dtype=dtype)
    beside_torch(
        lambda x, w: F.conv2d(x, w, None, stride, 1), pa.conv, pa.conv_grad, *arrays, **options
    )


@pytest.mark.parametrize("last", [False, True])
def test_conv_in_the_widest_tiles(last, tiles):
    def theirs(x, w):
        y = F.conv2d(x.movedim(-1 if last else 1, 1), w, None, 2, 1, groups=2)
        return y.movedim(1, -1 if last else 1)

    x, w = normal(2, 9, 11, 120) if last else normal(2, 120, 9, 11), normal(230, 60, 3, 3)
    options = {"stride": 2, "padding": 1, "groups": 2, "channels_last": last}
    beside_torch(theirs, pa.conv, pa.conv_grad, x, w, atol=2e-4, **options)


def test_plain_torch_tensors_take_the_kernel_and_others_take_torch():
    x = torch.ones(1, 16, 4, 4)
    assert pa.explain(pa.max_pool, x, 2).kind == "kernel"
    assert pa.explain(pa.max_pool, x.clone().requires_grad_(), 2).kind == "native"
    assert pa.max_pool(x.to("meta"), 2).shape == (1, 16, 2, 2)
    stored_last = x.contiguous(memory_format=torch.channels_last)
    assert pa.max_pool(stored_last, 2).is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("function", [pa.max_pool, pa.conv])
def test_no_route_holds_a_window_sized_copy(function):
    x = normal(4, 8, 64, 64)
    second, options = (7, {"stride": 1}) if function is pa.max_pool else (normal(8, 8, 7, 7), {})
    for route in each_route(function, "numpy"):
        function(x, second, **options)
        tracemalloc.start()
        function(x, second, **options)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 7 * x.nbytes, route
