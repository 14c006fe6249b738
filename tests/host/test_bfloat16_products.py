"""Products of bfloat16, which some CPUs multiply in pairs. Small integers make every sum exact."""

import ml_dtypes
import numpy as np
import pytest
import torch

import portarr as pa


def integers(rng, *shape):
    return rng.integers(-3, 4, shape).astype(ml_dtypes.bfloat16)


def assert_rounds(found, exact):
    assert found.dtype == ml_dtypes.bfloat16
    np.testing.assert_array_equal(found.astype("f4"), exact.astype(found.dtype).astype("f4"))


LAYOUTS = [
    lambda x: x,
    lambda x: x.mT,
    lambda x: x[..., 1:, 1:],
    lambda x: x[..., ::2, ::3],
    lambda x: x[..., ::-1, :].mT,
]


@pytest.mark.parametrize("seed", range(25))
def test_any_layout_and_size(seed):
    rng, layouts = np.random.default_rng(seed), (LAYOUTS[seed % 5], LAYOUTS[seed // 5])
    rows, columns = rng.choice([3, 5, 8, 13, 30, 64, 71], 2)
    depth, batch = rng.choice([1, 2, 7, 32, 33, 100, 577, 1200]), rng.choice([1, 3])

    def operands(a, b):
        return layouts[0](a)[:, :rows, :depth], layouts[1](b)[:, :depth, :columns]

    size = 3 * max(rows, depth, columns) + 1
    a, b = integers(rng, batch, size, size), integers(rng, 1, size, size)
    exact = np.matmul(*(x.astype("f8") for x in operands(a, b)))
    assert_rounds(pa.compile(lambda a, b: pa.batched_matmul(*operands(a, b)))(a, b), exact)


@pytest.mark.parametrize("depth", [5, 33, 64])
def test_a_term_beyond_the_depth_is_never_used(depth):
    a, b = (np.full((20, 70), np.nan, ml_dtypes.bfloat16) for _ in "ab")
    a[:, :depth] = b[:, :depth] = 1
    a[0, depth - 1] = np.inf
    exact = np.full((20, 20), float(depth))
    exact[0] = np.inf
    assert_rounds(pa.compile(lambda a, b: pa.linear(a[:, :depth], b[:, :depth]))(a, b), exact)


def test_a_constant_matrix():
    rng = np.random.default_rng(0)
    x, w = integers(rng, 40, 98), integers(rng, 128, 98)
    constant = pa.compile(
        lambda x: pa.linear(x, pa.namespace(x).asarray(w.tolist(), dtype=x.dtype))
    )
    assert_rounds(constant(x), x.astype("f8") @ w.astype("f8").T)


@pytest.mark.parametrize(("channels", "stride"), [(3, 1), (4, 2), (32, 1)])
def test_a_convolution_and_its_gradients(channels, stride):
    rng = np.random.default_rng(channels)
    x, w = integers(rng, 2, channels, 11, 18), integers(rng, 20, channels, 3, 2)
    tensors = [torch.tensor(array.astype("f8"), requires_grad=True) for array in (x, w)]
    y = torch.nn.functional.conv2d(*tensors, stride=stride)
    dy = integers(rng, *y.shape)
    exact = y.detach(), *torch.autograd.grad(y, tensors, torch.tensor(dy.astype("f8")))

    @pa.compile
    def both_ways(x, w, dy):
        y, pull = pa.vjp(lambda pair: pa.conv(*pair, stride=stride), (x, w))
        return y, *pa.leaves(pull(dy))

    for found, wanted in zip(both_ways(x, w, dy), exact, strict=True):
        assert_rounds(found, wanted.numpy())
