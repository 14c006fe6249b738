"""Complex arrays in kernels, against NumPy's own functions."""

import itertools

import numpy as np
import pytest
import torch

import portarr as pa
from portarr_conformance import assert_close

DTYPES = np.complex64, np.complex128


def drawn(*shape, dtype=np.complex128, seed=0):
    parts = np.random.default_rng([seed, *shape]).standard_normal((2, *shape))
    return np.asarray(parts[0] + 1j * parts[1], dtype)


def in_kernels(f, *args):
    """The results of `f`, which must be one run of kernels when it is compiled."""
    f = pa.compile(f)
    views = {"reshape", "part", "permute_dims", "flip"}
    names = [node.primitive.name for node in f.program(*args).nodes]
    assert [name for name in names if name not in views] in (["host_kernels"], ["CUDA_kernels"])
    return f(*args)


def edges(dtype, extremes=True):
    """Each pair of some special real numbers, as a complex one."""
    limits = np.finfo(dtype)
    most = float(np.log(limits.max))
    sizes = [0, 1, 2.5, np.inf]
    if extremes:
        sizes += [limits.max, limits.smallest_subnormal * 3, 1e-20, most + 0.25, 2 * most + 5]
    parts = [*sizes, *(-float(x) for x in sizes), np.nan]
    return np.array([*itertools.product(parts, parts)], limits.dtype).view(dtype)[:, 0]


def assert_same_parts(found, expected, ulps=4, zeros=True):
    """Each part is close by itself, and each zero has its sign where `zeros` is true."""
    assert found.dtype == expected.dtype
    limits = np.finfo(expected.dtype)
    for a, b in (found.real, expected.real), (found.imag, expected.imag):
        np.testing.assert_allclose(a, b, ulps * limits.eps, 2 * limits.smallest_subnormal)
        signed = (b == 0) & zeros
        np.testing.assert_array_equal(np.signbit(a[signed]), np.signbit(b[signed]))


FUNCTIONS = "abs", "sign", "conj", "round", "exp", "log", "sqrt", "sin", "cos", "sinh", "cosh"


@pytest.mark.parametrize("dtype", DTYPES)
def test_functions_at_the_edges(dtype):
    z = np.concatenate([edges(dtype), drawn(100, dtype=dtype), 1 + drawn(50, dtype=dtype) / 1000])
    results = in_kernels(lambda z: [getattr(pa.namespace(z), name)(z) for name in FUNCTIONS], z)
    for name, found in zip(FUNCTIONS, results, strict=True):
        with np.errstate(all="ignore"):
            expected = getattr(np, name)(z)
        # C99 leaves open the sign of a zero that comes of an angle which is not finite.
        signed = np.isfinite(z.imag) if name == "exp" else ~np.isnan(expected)
        # Near the unit circle, a logarithm's real part is accurate only beside its whole size.
        assert_same_parts(found, expected, 100 if name == "log" else 6, signed)
        finite = np.isfinite(expected) & (np.abs(expected) > 1e-30)
        assert_close(found[finite], expected[finite], rtol=6 * np.finfo(dtype).eps, atol=0)


@pytest.mark.parametrize("dtype", DTYPES)
def test_arithmetic_at_the_edges(dtype):
    def f(z, w):
        powers = (z**n for n in (2, 3, 5, -2))
        return (
            z + 0j,
            z + complex(0, -0.0),
            z + w,
            z - w,
            z * w,
            z * w.real,
            z * 2,
            -z,
            *powers,
            z == w,
            z != w,
        )

    z = edges(dtype, extremes=False)
    with np.errstate(all="ignore"):
        expected = f(z[:, None], z)
    found = in_kernels(f, z[:, None], z)
    for a, b in zip(found[:-2], expected[:-2], strict=True):
        assert_same_parts(a, b)
    np.testing.assert_array_equal(found[-2:], expected[-2:])


@pytest.mark.parametrize("dtype", DTYPES)
def test_division_overflows_only_where_numpys_does(dtype):
    z = edges(dtype)
    with np.errstate(all="ignore"):
        assert_same_parts(in_kernels(lambda z, w: z / w, z[:, None], z), z[:, None] / z)


def moved_about(z, w, index):
    xp = pa.namespace(z)
    product = z * xp.conj(w)
    written = xp.asarray(product, copy=True)
    written[1:3, ::2] = w[::2] * 1j
    return (
        xp.reshape(product.T, (-1,))[::-3] + 1,
        xp.concat([z, xp.flip(product, axis=1)]),
        written,
        xp.take(product, index, axis=1),
        pa.scatter(z, index[:2], product[:, :2], axis=1, reduce="sum"),
        pa.pad(product, [(1, 0), (0, 2)], value=3),
        xp.where(z.real > 0, product, 2j),
        product - xp.mean(product, axis=1, keepdims=True),
        xp.sum(product),
        xp.astype(product, xp.complex128) * xp.asarray(np.arange(z.shape[1]) * 1j),
        product @ z.T,
        pa.linear(product, z, w[: z.shape[0]]),
        xp.vecdot(z, w),
    )


@pytest.mark.parametrize("device", ["numpy", "torch:cpu"])
def test_views_copies_sums_and_products(device):
    z, w = drawn(19, 10, dtype=np.complex64).T[::-2], drawn(19, dtype=np.complex64)
    index = np.array([3, 0, 3])
    args = pa.to_device((z, w, index), device)
    assert_close(in_kernels(moved_about, *args), moved_about(z, w, index), rtol=1e-5, atol=1e-4)


def test_a_tensor_that_is_lazily_conjugated():
    z = torch.from_numpy(drawn(4, 6))
    f = pa.compile(lambda z: z * 2 + 1j)
    for given in z, z.conj(), z.conj().T, z.conj()[::2]:
        assert_close(f(given), given * 2 + 1j)


def looped(z, steps):
    xp = pa.namespace(z)

    def step(z, w):
        z = pa.cond(w.real[0] > 0, lambda z: z * w, lambda z: xp.conj(z) + w, z)
        return z / xp.abs(z), z[::2]

    z, path = pa.scan(step, z, steps)
    z = pa.while_loop(lambda z: xp.abs(z[0]) < 9, lambda z: z * (1.5 + 1j), z, max_steps=20)
    return xp.sum(xp.abs(z + 1)) + xp.sum(xp.exp(path).imag)


def test_loops_branches_and_their_gradients():
    args = drawn(11), drawn(6, 11)
    z, steps = tensors = [torch.from_numpy(x).requires_grad_() for x in args]
    total = 0
    for w in steps:
        z = z * w if w.real[0] > 0 else z.conj() + w
        total, z = total + z[::2].exp().imag.sum(), z / z.abs()
    total = total + (z * (1.5 + 1j) ** 4 + 1).abs().sum()
    found = in_kernels(pa.value_and_grad(lambda args: looped(*args)), [*args])
    assert_close(found, (total.detach(), [*torch.autograd.grad(total, tensors)]), rtol=1e-10)


def test_a_loop_around_functions_that_stay_with_the_library():
    def step(z, w):
        xp = pa.namespace(z)
        return xp.asin(z[::-1] * w) + xp.fft.fft(w) / 9, xp.tan(w.imag * 1j)

    args = drawn(17), drawn(4, 17)
    found = in_kernels(lambda z, steps: pa.scan(step, z, steps), *args)
    assert_close(found, pa.scan(step, *args), rtol=1e-10)


def test_repeated_layers():
    def f(z, w):
        for _ in range(8):
            z = (z @ w) * 0.25j + pa.namespace(z).conj(z)
        return z

    args = drawn(3, 9), drawn(9, 9)
    assert_close(in_kernels(f, *args), f(*args), rtol=1e-10)
