"""Gradients where the obvious formula breaks down, and the order of `einsum`'s products."""

import tracemalloc

import numpy as np
import pytest

import portarr as pa
from portarr_conformance import assert_close

INF = np.inf
SLOPES = {
    "sigmoid": [0, 0.25, 0],
    "log_sigmoid": [1, 0.5, 0],
    "silu": [0, 0.5, 1],
    "softplus": [0, 0.5, 1],
    "mish": [0, 0.6, 1],
    "hardswish": [0, 0.5, 1],
    "erf": [0, 2 / np.pi**0.5, 0],
    "leaky_relu": [0.01, 0.01, 1],
    "elu": [0, 1, 1],
}


@pytest.fixture(params=["numpy", "torch:cpu", "mlx", "jax", "array_api_strict", "dask"])
def device(request):
    return request.param


@pytest.fixture(params=[lambda f: f, pa.compile], ids=["eager", "compiled"])
def differentiate(request, device):
    """The sum of a function's result, and its gradient with respect to the first array."""

    def run(f, x, *others):
        def total(*arrays):
            y = f(*arrays)
            return pa.namespace(y).sum(y)

        arrays = pa.to_device((np.float32(x), *others), device)
        return request.param(pa.value_and_grad(total))(*arrays)

    return run


def test_activations_have_their_slopes_far_out_and_at_zero(differentiate):
    def each(x):
        return pa.namespace(x).stack([getattr(pa, name)(x[i, :]) for i, name in enumerate(SLOPES)])

    assert_close(
        differentiate(each, [[-100, 0, 100]] * len(SLOPES))[1], np.array([*SLOPES.values()])
    )


def test_logsumexp_of_nothing_has_no_gradient(differentiate):
    def probabilities(x):
        return pa.namespace(x).exp(pa.logsumexp(x, 1))

    found = differentiate(probabilities, [[-INF, -INF], [0, -INF]])
    assert_close(found, (1, np.array([[0, 0], [1, 0]])))


def test_an_impossible_class_costs_nothing(differentiate):
    expected = np.log(2), np.array([[-0.5, 0, 0.5]])
    for target in np.float32([[1, 0, 0]]), np.int32([0]):
        assert_close(differentiate(pa.cross_entropy, [[0, -INF, 0]], target), expected)


@pytest.mark.parametrize("smoothing", [0, 0.5])
def test_an_ignored_row_has_no_part_in_the_loss(differentiate, smoothing):
    def loss(x, ids):
        return pa.cross_entropy(x, ids, ignore_index=-100, label_smoothing=smoothing)

    slope = (1 - smoothing) / 2
    found = differentiate(loss, [[0, 0], [-INF, 7]], np.int32([1, -100]))
    assert_close(found, (np.log(2), np.array([[slope, -slope], [0, 0]])))


def test_einsum_takes_the_cheap_product_first():
    a, b, v = np.ones((3000, 2)), np.ones((2, 3000)), np.ones(3000)
    pa.einsum("ij,jk,k", a[:2], b, v)
    tracemalloc.start()
    y = pa.einsum("ij,jk,k", a, b, v)
    most = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert_close(y, 6000 * v)
    assert most < 3000 * 3000  # an eighth of the product of the first two


@pytest.mark.parametrize("smoothing", [0, 1])
def test_only_the_ignored_id_may_be_out_of_range(smoothing):
    def loss(x, ids):
        return pa.cross_entropy(x, ids, ignore_index=-100, label_smoothing=smoothing)

    arrays = np.ones((2, 2), np.float32), np.int32([-100, -1])
    with pytest.raises(pa.ArgumentError, match="the id -1,"):
        loss(*arrays)
    assert np.isnan(pa.compile(loss)(*pa.to_device(arrays, "jax")))


@pytest.mark.parametrize("dtype", ["uint32", "uint64"])
@pytest.mark.parametrize("transform", [lambda f: f, pa.compile], ids=["eager", "compiled"])
def test_the_largest_unsigned_offset_sees_every_key(dtype, transform):
    def attend(q, v, offset):
        return pa.attention(q, q, v, causal=True, offset=offset)

    q, v = np.ones((1, 2, 4)), np.array([[[1.0], [3.0]]])
    assert_close(transform(attend)(q, v, np.array(np.iinfo(dtype).max, dtype)), [[[2], [2]]])
