"""matmul, batched_matmul and linear, on every route."""

import numpy as np
import pytest

import portarr as pa
from portarr.plugin import HALF, backend_of, host_dtype
from portarr_conformance import assert_close, each_route
from portarr_conformance.checks import holds, needs, normal


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((3,), (3,)),
        ((3,), (2, 3, 4)),
        ((2, 1, 5, 3), (4, 3, 2)),
        ((4, 2, 3), (1, 1, 3, 5)),
        ((2, 0), (0, 3)),
        ((0, 2, 3), (3, 2)),
        ((1500, 2, 3), (1500, 3, 4)),
    ],
)
def test_matmul(device, left, right):
    a, b = normal(*left), normal(*right, seed=1)
    holds(device, pa.matmul, a.astype(float) @ b, a, b)


def test_integer_products_are_exact_and_wrap(device):
    holds(device, pa.matmul, [[2**24 + 1]], np.int32([[2**24 + 1]]), np.int32([[1]]))
    holds(device, pa.linear, [[2**24 + 3]], np.int32([[2**24 + 1]]), np.int32([[1]]), np.int32([2]))
    for dtype in sorted({"int8", "uint32"} & device.dtypes):
        a = np.random.default_rng(0).integers(100, np.iinfo(dtype).max, (2, 3, 3), dtype)
        y = pa.batched_matmul(*[pa.to_device(a, device)] * 3, alpha=3, beta=2.0)
        assert_close(y, 3 * a @ a + 2 * a, check_dtype=True)


def test_complex_products(device):
    needs(device, "complex64")
    a = normal(2, 3, 3) + 1j * normal(2, 3, 3, seed=1)
    expected = 2j * a.astype(complex).mT @ a + a
    holds(device, pa.batched_matmul, expected, a, a, a, transpose_a=True, alpha=2j)


def test_half_precision_accumulates_in_float32(device):
    for dtype in sorted(HALF & device.dtypes):
        ones = np.ones((2, 4096), host_dtype(dtype))
        holds(device, pa.matmul, np.full((2, 2), 4096), ones, ones.T.copy())
        holds(device, pa.linear, np.full((2, 2), 4096), ones, ones, np.zeros(2, ones.dtype))
        # The product alone is beyond float16.
        options = {"transpose_b": True, "alpha": 2**-12}
        holds(device, pa.batched_matmul, np.full((2, 2), 64), ones * 8, ones * 8, **options)


def test_mixed_dtypes_promote_and_scalars_do_not(device):
    a = normal(3, 3)
    holds(
        device,
        pa.batched_matmul,
        a @ a / 2 + 2 * a,
        a,
        a,
        a,
        alpha=np.float64(0.5),
        beta=np.int64(2),
    )
    holds(device, pa.matmul, a, np.eye(3, dtype=np.int32), a, dtype="float32")
    for other, wider in (("float16", "float32"), ("float64", "float64")):
        if other in device.dtypes:
            b = a.astype(other)
            holds(device, pa.linear, a.astype(float) @ b.T, a, b, dtype=wider)


def test_batched_matmul_transposes_scales_and_broadcasts(device):
    a, b, c = normal(2, 1, 4, 3), normal(3, 5, 4), normal(2, 1, 1, 1, 5)
    expected = -0.5 * a.astype(float).mT @ b.mT + 3 * c
    options = {"transpose_a": True, "transpose_b": True, "alpha": -0.5, "beta": 3}
    holds(device, pa.batched_matmul, expected, a, b, c, **options)


def test_batched_matmul_keeps_nan_except_in_an_unread_c(device):
    a, nan = normal(2, 3, 3), np.full((2, 3, 3), np.nan, np.float32)
    holds(device, pa.batched_matmul, a @ a, a, a, nan, beta=0)
    holds(device, pa.batched_matmul, nan, a, a, nan, beta=1e-30)
    holds(device, pa.batched_matmul, nan, nan, a, a, alpha=0)


def test_batched_matmul_never_reads_out_which_may_overlap(device):
    host = normal(2, 3, 3)
    square = host.astype(float) @ host
    for route in each_route(pa.batched_matmul, device):
        a, b, c = (pa.to_device(host, device, copy=True) for _ in range(3))
        nan = pa.similar(a, fill=np.nan)
        if not backend_of(a).mutable:
            with pytest.raises(pa.ArgumentTypeError, match="drop out"):
                pa.batched_matmul(a, b, out=c)
            continue
        assert pa.batched_matmul(a, b, nan, beta=0, out=nan) is nan
        assert pa.batched_matmul(a, b, c, alpha=2, beta=3, out=c) is c
        assert pa.batched_matmul(a, b, out=a) is a
        assert_close([nan, c, a], [square, 2 * square + 3 * host, square], note=route)


@pytest.mark.parametrize("shape", [(4,), (2, 3, 4), (0, 4)])
def test_linear(device, shape):
    x, w, bias = normal(*shape), normal(5, 4), normal(5)
    holds(device, pa.linear, x.astype(float) @ w.T + bias, x, w, bias)


def test_shapes_that_do_not_fit_name_the_operation(device):
    a, b, c = pa.to_device((normal(2, 3), normal(2, 3, 4), normal(3, 4, 3)), device)
    for name, args in [
        ("matmul", (a, a)),
        ("matmul", (b, c)),
        ("batched_matmul", (a, a)),
        ("batched_matmul", (a, b, a)),
        ("linear", (b, a)),
        ("linear", (a, a, a)),
    ]:
        with pytest.raises(pa.ArgumentError, match=rf"^{name}: .*\(2, 3"):
            getattr(pa, name)(*args)
