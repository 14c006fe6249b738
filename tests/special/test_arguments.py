"""What the special functions take, and `xp.special`."""

import math

import numpy as np
import pytest
import scipy.special
import torch

import portarr as pa
from portarr.special import betaln, gammaln, polygamma, xlogy


def test_numbers_alone_give_a_number_and_cause_no_capture():
    assert type(gammaln(5)) is float and gammaln(5) == pytest.approx(math.log(24))
    calls = []

    @pa.compile
    def scaled(x, a):
        calls.append(a)
        return xlogy(a, x) + gammaln(a)

    for a in (2.5, 3.5):
        assert scaled(np.array([2.0]), a) == pytest.approx(a * math.log(2) + math.lgamma(a))
    assert len(calls) == 1


@pytest.mark.parametrize(
    ("x", "y", "dtype"),
    [
        (np.float32([1, 2]), 3.0, "float32"),
        (np.float32([1, 2]), np.float64(3), "float32"),
        (np.float32([1, 2]), np.array([[3], [4]]), "float32"),
        (np.float32([1, 2]), [3, 4], "float32"),
        (np.float32([1, 2]), [3.0, 4.0], "float32"),
        (np.float16([1, 2]), 3, "float16"),
        (np.float32(2), 3, "float32"),
        (np.array([1, 2]), 3, "float64"),
        (np.array([True, False]), np.array(3.0), "float64"),
        ([1, 2], np.arange(1.0, 5)[::-2], "float64"),
        (np.zeros((0, 2)), 3, "float64"),
    ],
)
def test_arguments_broadcast_and_promote(x, y, dtype):
    found, expected = xlogy(x, y=y), np.asarray(x, float) * np.log(np.asarray(y, float))
    assert found.dtype == dtype and found.shape == expected.shape
    np.testing.assert_allclose(found, expected, rtol=4 * np.finfo(dtype).eps)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: gammaln(np.ones(2, complex)), "gammaln: x is complex128"),
        (lambda: betaln(np.ones(2), 1j), "betaln: b is complex"),
        (lambda: gammaln("2"), "gammaln: x must be an array"),
        (lambda: betaln(np.ones(2)), r"betaln\(a, b\): missing"),
        (lambda: betaln(np.ones(2), np.ones(3)), "betaln cannot broadcast"),
        (lambda: betaln(np.ones(2), torch.ones(2)), "to_device"),
        (lambda: polygamma(-1, np.ones(2)), "n must be a whole number"),
        (lambda: polygamma(0.5, np.ones(2)), "n must be a whole number"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(pa.PortarrError, match=message):
        call()


def test_a_library_keeps_its_further_names():
    special = pa.namespace(torch.ones(1)).special
    assert special.gammaln is gammaln and special.airy_ai is torch.special.airy_ai


def test_a_fused_function_may_call_them_and_stays_one_kernel():
    @pa.fuse
    def log_poisson(xp, k, rate):
        return xp.special.xlogy(k, rate) - rate - xp.special.gammaln(k + 1)

    k = np.arange(4.0)
    assert pa.explain(log_poisson, k, 2.0).kind == "kernel"
    np.testing.assert_allclose(log_poisson(k, 2.0), k * math.log(2) - 2 - np.log([1, 1, 2, 6]))
    slopes = pa.value_and_grad(lambda k: pa.namespace(k).sum(log_poisson(k, 2.0)))(k)[1]
    np.testing.assert_allclose(slopes, math.log(2) - scipy.special.psi(k + 1))


def test_numbers_and_lists_keep_the_digits_that_the_result_needs():
    found = xlogy([0.1, 0.7], torch.tensor([3.0, 3.0], dtype=torch.float64))
    np.testing.assert_allclose(found, np.array([0.1, 0.7]) * math.log(3), rtol=1e-15)
    x = np.float16([1.125])
    for count in (100_000, [1e5], np.array([100_000])):  # which float16 cannot hold
        assert xlogy(count, x) == np.float16(1e5 * math.log(1.125))


def test_a_compiled_formula_is_no_fallback_on_mlx():
    pytest.importorskip("mlx.core")
    x = pa.to_device(np.float32([5]), "mlx")
    with pa.strict():
        assert float(pa.compile(gammaln)(x)[0]) == pytest.approx(math.log(24))
