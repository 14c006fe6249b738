"""Fourier transforms, running sums and sorts in kernels, against SciPy and NumPy."""

import ml_dtypes
import numpy as np
import pytest
import scipy.fft
import torch

import portarr as pa
from portarr_conformance import assert_close
from tests.host.test_complex import drawn, in_kernels


def assert_within_ulps(found, expected, ulps):
    error = np.linalg.norm((found - expected).ravel()) / np.linalg.norm(expected.ravel())
    assert found.shape == expected.shape and error <= ulps * np.finfo(found.dtype).eps


@pytest.mark.parametrize(
    ("shape", "axis", "dtype"),
    [
        ((1,), 0, np.complex64),
        ((45,), 0, np.complex128),
        ((2, 1000), 1, np.complex64),
        ((4096,), 0, np.complex128),
        ((11, 26), 1, np.complex64),
        ((3, 77, 21), 1, np.complex128),
        ((256, 200), 0, np.complex64),
    ],
)
def test_transforms_are_right_to_the_last_places(shape, axis, dtype):
    def f(z):
        fft = pa.namespace(z).fft
        return fft.fft(z, axis=axis), fft.ifft(z, axis=axis)

    z = drawn(*shape, dtype=dtype)
    for found, exact in zip(in_kernels(f, z), (scipy.fft.fft, scipy.fft.ifft), strict=True):
        assert_within_ulps(found, exact(z.astype(np.clongdouble), axis=axis), 3)


@pytest.mark.parametrize("norm", ["backward", "ortho", "forward"])
def test_real_transforms_of_several_axes_and_their_gradient(norm):
    def loss(x, fft):
        spectrum = fft.rfftn(x, (6, 16), norm=norm)
        y = fft.irfftn(spectrum * spectrum, (6, 15), norm=norm)
        return (y * x[:, :6, :15]).sum()

    x = drawn(2, 7, 15).real
    expected = loss(tensor := torch.tensor(x, requires_grad=True), torch.fft)
    found = in_kernels(pa.value_and_grad(lambda x: loss(x, pa.namespace(x).fft)), x)
    assert_close(found, (expected.detach(), *torch.autograd.grad(expected, tensor)), rtol=1e-9)


@pytest.mark.parametrize("n", [2, 7, 12])
@pytest.mark.parametrize("ignored", [1e30, np.nan])
def test_an_inverse_real_transform_ignores_what_no_real_signal_has(n, ignored):
    z = drawn(n // 2 + 1, 3)
    z.imag[[0, 0 if n % 2 else -1]] = ignored
    found = in_kernels(lambda z: pa.namespace(z).fft.irfft(z, n, axis=0), z)
    assert_within_ulps(found, scipy.fft.irfft(z, n, axis=0), 3)


def test_a_length_with_a_large_factor():
    z = drawn(34)
    assert_within_ulps(
        pa.compile(lambda z: pa.namespace(z).fft.fft(z) * 2)(z), 2 * np.fft.fft(z), 3
    )


def with_ties(shape, dtype):
    rng = np.random.default_rng(shape)
    if np.issubdtype(dtype, np.integer):
        limits = np.iinfo(dtype)
        return rng.choice(rng.integers(limits.min, limits.max, 40, dtype, endpoint=True), shape)
    odd = [0.0, -0.0, np.inf, -np.inf, np.nan, -np.nan]
    return rng.choice([*rng.standard_normal(60), *odd], shape).astype(dtype)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, ml_dtypes.bfloat16, np.uint64, np.int8])
def test_sorts_are_stable_with_nan_last(dtype):
    for length in (*range(1, 11), 31, 32, 33, 64, 65, 100, 130, 1000):
        x = with_ties((3, length), dtype)
        x[0, 5:] = np.sort(x[0, 5:])
        wide = x.astype(np.float32) if dtype is ml_dtypes.bfloat16 else x
        found = in_kernels(lambda x: pa.namespace(x).argsort(x, axis=1), x)
        np.testing.assert_array_equal(found, np.argsort(wide, axis=1, stable=True))


def test_a_descending_sort_along_the_first_axis():
    x = with_ties((70, 3), np.float32)
    found = in_kernels(lambda x: pa.namespace(x).sort(x, axis=0, descending=True), x)
    np.testing.assert_array_equal(found, np.sort(x, axis=0)[::-1])


@pytest.mark.parametrize("dtype", [np.float32, np.int64])
@pytest.mark.parametrize("axis", [0, 2])
def test_running_sums_and_products_are_numpys(axis, dtype):
    def f(x):
        xp = pa.namespace(x)
        running = xp.cumulative_sum(x, axis=axis), xp.cumulative_prod(x, axis=axis)
        return *running, xp.prod(x, axis=axis), xp.prod(x, axis=(0, 2))

    x = with_ties((3, 7, 9), dtype)
    with np.errstate(all="ignore"):
        expected = x.cumsum(axis), x.cumprod(axis), x.prod(axis), x.prod((0, 2))
    found = in_kernels(f, x)
    np.testing.assert_array_equal(found[:2], expected[:2])
    assert_close(found[2:], expected[2:])


@pytest.mark.parametrize("device", ["numpy", "torch:cpu"])
def test_running_extremes_and_their_gradients(device):
    def loss(x, dy):
        y = pa.cumulative_max(x * 0.1 + x * x, axis=1) - pa.cumulative_min(x, axis=0)
        return pa.namespace(x).sum(y * dy)

    x, dy = with_ties((6, 40), np.float32), drawn(6, 40, dtype=np.complex64).real
    with pa.record() as calls:
        found = pa.cumulative_max(pa.to_device(x, device), axis=1)
    assert [call.kind for call in calls] == ["kernel"]
    np.testing.assert_array_equal(found, np.maximum.accumulate(x, axis=1))

    tensor = torch.tensor(x := np.nan_to_num(x, posinf=3, neginf=-3), requires_grad=True)
    y = (tensor * 0.1 + tensor * tensor).cummax(1)[0] - tensor.cummin(0)[0]
    (expected,) = torch.autograd.grad((y * torch.tensor(dy)).sum(), tensor)
    for f in (gradient := pa.value_and_grad(loss), pa.compile(gradient)):
        assert_close(f(*pa.to_device((x, dy), device))[1], expected, rtol=1e-5, atol=1e-5)


def test_a_long_loop_of_short_lines():
    def step(z, _):
        xp = pa.namespace(z)
        z = xp.fft.ifft(
            xp.fft.fft(z) * xp.exp(1j * xp.cumulative_sum(xp.sort(z.real), axis=1) / 50)
        )
        return z, xp.argsort(z.imag)

    z = drawn(2, 12)
    found = in_kernels(lambda z: pa.scan(step, z, length=40), z)
    assert_close(found, pa.scan(step, z, length=40), rtol=1e-8)


def test_a_long_running_sum_does_not_drift():
    x = np.full(100_000, 0.1, np.float32)
    found = in_kernels(lambda x: pa.namespace(x).cumulative_sum(x), x)
    np.testing.assert_array_equal(found, x.cumsum(dtype=np.float64).astype(np.float32))
