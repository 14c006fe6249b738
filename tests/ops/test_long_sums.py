"""Values and gradients that add up many terms."""

import numpy as np
import pytest

import portarr as pa
from portarr.ops.lookup import _order
from portarr.plugin import operation_of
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


@pytest.mark.parametrize("run", [lambda f: f, pa.compile], ids=["plain", "compiled"])
@pytest.mark.parametrize("device", ["numpy", "torch:cpu", "mlx", "jax:cpu:0"])
def test_millions_of_terms_lose_no_digits(device, run):
    first = 0 if "torch" in device else np.int64(0)  # which array-api-compat refuses

    def f(x):
        xp, count = pa.namespace(x), x.shape[0]
        ids, line = xp.zeros(count, dtype=xp.int32), xp.reshape(x, (-1,))
        return (
            *(xp.mean(x), xp.mean(x, axis=first)[0], xp.sum(x, axis=0)[0] / count),
            *(xp.cumulative_sum(x, axis=0)[-1, 0] / count, xp.cumulative_sum(line)[-1] / 2 / count),
            xp.linalg.vector_norm(x, axis=0)[0] / count**0.5,
            *(xp.vecdot(line, line) * 5 / count, xp.sum(x[:-7], axis=0)[0] / (count - 7)),
            *(pa.softmax(x, 0)[0, 0] * count / 10, pa.rms_norm(line, eps=0)[0] / 10),
            pa.scatter(x[:1], ids, x, reduce="sum")[0, 0] / count,
            pa.adaptive_avg_pool(xp.reshape(x, (1, 1, 128, 128, 256)), 1)[0, 0, 0, 0, 0],
        )

    x = pa.to_device(np.full((1 << 21, 2), 0.1, np.float32), device)
    assert_close(run(f)(x), (0.1,) * 12, rtol=1e-4, atol=0)


@pytest.mark.parametrize("pool", [pa.adaptive_avg_pool, pa.adaptive_max_pool])
def test_a_large_window_is_not_unrolled(pool):
    x = np.random.default_rng(0).random((1, 2, 48_000), np.float32)
    generic = pa.compile(lambda x: operation_of(pool).generic(x, window))
    *_, call = pa.compile(lambda x: pool(x, 1)).program(x).everywhere()
    window = call.args[1]
    assert len(generic.program(x).nodes) < 50
    expected = x.mean(2, float) if pool is pa.adaptive_avg_pool else x.max(2)
    assert_close([pool(x, 1), generic(x)], [expected[..., None]] * 2)
