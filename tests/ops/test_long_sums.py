"""Gradients that add up many terms."""

import numpy as np
import pytest

import portarr as pa
from portarr.ops.lookup import _order
from portarr_conformance import assert_close


def gradient(f, x, *rest):
    return pa.value_and_grad(lambda x: pa.namespace(x).sum(f(x, *rest)))(x)[1]


@pytest.mark.parametrize("device", ["torch:cpu", "mlx", "jax:cpu:0"])
def test_native_autodiff_sums_half_precision_in_float32(device):
    rows = np.tile(np.float32([1, -1]), (4096, 1))
    x, ids = pa.to_device((rows, np.zeros(4096, np.int32)), device, dtype="bfloat16")
    assert_close(gradient(pa.embedding, x[:1], ids), [[4096, 4096]])
    assert_close(gradient(lambda weight: pa.layer_norm(x, weight), x[0]), [4096, -4096])


def test_the_gradient_of_log_softmax_does_not_magnify_a_rounded_result():
    x = pa.to_device(np.zeros(5000, np.float16), "toygpu")
    assert_close(gradient(pa.log_softmax, x), np.zeros(5000), atol=1e-5)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32"])
def test_embedding_gradients_need_no_64_bit_integers(dtype):
    ids = np.random.default_rng(0).integers(0, 100, 300).astype(dtype)
    arrays = pa.to_device((np.ones((300, 1), np.float32), ids), "array_api_strict:no_x64")
    assert_close(gradient(pa.embedding, *arrays), np.bincount(ids, minlength=300)[:, None])


def test_ids_too_large_to_sort_in_one_pass():
    ids = np.random.default_rng(0).integers(0, 2**31, 70_000, np.int32)
    ids[::7] = ids[0]
    assert np.array_equal(_order(ids, 2**31), np.argsort(ids, kind="stable"))
