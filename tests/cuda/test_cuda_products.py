"""Products, convolution and attention on cuBLAS, against NumPy and torch in float64."""

from contextlib import nullcontext

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import portarr as pa
from portarr.plugin import attention_grad, dtype_of, host_dtype
from portarr_conformance import assert_close
from portarr_ext.cuda import attention, conv, rules
from tests.cuda.conftest import GPUS

FLOATS = ["float16", "bfloat16", "float32", "float64"]
LAYOUTS = [
    lambda x: x,
    lambda x: x.swapaxes(-1, -2).copy().swapaxes(-1, -2),
    lambda x: x.swapaxes(0, -2).copy().swapaxes(0, -2),
    lambda x: x[..., ::-1, :].copy()[..., ::-1, :],
    lambda x: x.repeat(2, -1)[..., ::2],
    lambda x: x.repeat(2, -2)[..., ::2, :],
]


def draw(rng, shape, dtype="float32"):
    """Eighths, which every dtype holds exactly."""
    return (rng.integers(-8, 9, shape) / 8).astype(host_dtype(dtype))


def exact(x):
    return torch.tensor(x.astype(np.float64), requires_grad=True)


def test_any_layout_and_broadcast(on):
    rng = np.random.default_rng(0)
    batches = [(), (1,), (3,), (2, 3), (2, 1), (1, 3)]
    for _ in range(300):
        m, k, n = rng.integers(1, 4, 3)
        first, second, third = (batches[i] for i in rng.integers(6, size=3))
        a, b, c = draw(rng, (*first, m, k)), draw(rng, (*second, k, n)), draw(rng, (*third, 1, n))
        left, right = (LAYOUTS[rng.integers(6)](on(x)) for x in (a, b))
        assert_close(pa.matmul(left, right), a @ b)
        assert_close(pa.batched_matmul(left, right, on(c), alpha=2, beta=-3), 2 * a @ b - 3 * c)


@pytest.mark.parametrize("dtype", [*FLOATS, "complex64", "complex128"])
def test_every_dtype(on, dtype):
    rng = np.random.default_rng(0)
    x, w, bias = (draw(rng, shape, dtype) for shape in ((2, 3, 4), (5, 4), (5,)))
    alpha = 2j if dtype.startswith("complex") else 2
    wide = "complex128" if dtype.startswith("complex") else "float64"
    product = x.astype(wide) @ w.T.astype(wide)
    y = pa.linear(*on((x, w, bias)))
    assert dtype_of(y) == dtype
    assert_close(y, product + bias.astype(wide))
    assert_close(pa.batched_matmul(on(x), on(w), transpose_b=True, alpha=alpha), alpha * product)


def test_out_is_never_read_and_may_be_an_operand(on):
    a = draw(np.random.default_rng(0), (2, 3, 3))
    x, nan = on(a.copy()), on(np.full_like(a, np.nan))
    assert pa.batched_matmul(x, x, nan, beta=0, out=nan) is nan
    assert_close(nan, a @ a)
    assert pa.batched_matmul(x, x, nan, out=x) is x
    assert_close(x, 2 * a @ a)


def test_transposed_and_broadcast_operands_are_not_copied(emulator):
    a, b = np.ones((4, 3, 2), np.float32), np.ones((5, 3), np.float32)
    pa.batched_matmul(a, b, transpose_a=True, transpose_b=True)
    pa.linear(a, b.T[:2].T)
    assert emulator.products == [(b.ctypes.data, a.ctypes.data, count) for count in (4, 1)]


def test_what_cublas_cannot_do_is_declined(emulator):
    x = np.ones((2, 2))
    assert "integer" in pa.explain(pa.matmul, x.astype(int), x.astype(int)).reason
    assert_close(pa.matmul(x[:, :0], x[:0]), np.zeros((2, 2)))
    assert "NaN" in pa.explain(pa.batched_matmul, x, x, alpha=0).reason
    assert "32-bit" in pa.explain(pa.matmul, np.broadcast_to(x[0], (2**31, 2)), x).reason


def check_conv(on, rng, rank, dtype):
    def pick(low, high):
        return tuple(int(n) for n in rng.integers(low, high, rank))

    groups, last = int(rng.integers(1, 4)), bool(rng.integers(2))
    x = draw(rng, (3, 2 * groups, *pick(5, 8)), dtype)
    w, bias = draw(rng, (3 * groups, 2, *pick(1, 4)), dtype), draw(rng, 3 * groups, dtype)
    options = {"stride": pick(1, 4), "padding": pick(0, 4), "dilation": pick(1, 3)}
    leaves = [exact(a) for a in (x, w, bias)]
    y = getattr(F, f"conv{rank}d")(*leaves, groups=groups, **options)
    dy = draw(rng, y.shape, dtype)
    y.backward(exact(dy))
    arrays = x, dy, y.detach().numpy(), leaves[0].grad.numpy()
    x, dy, y, dx = (np.moveaxis(a, 1, -1) if last else a for a in arrays)
    options |= {"groups": groups, "channels_last": last}
    found = pa.conv(*on((x, w, bias)), **options), *pa.conv_grad(*on((dy, x, w)), **options)
    assert_close(found, (y, dx, leaves[1].grad.numpy()), note=str(options))
    assert {dtype_of(a) for a in found} == {dtype}


@pytest.mark.parametrize(
    ("rank", "dtype"), [(1, "float64"), (2, "float32"), (3, "float32"), (2, "bfloat16")]
)
def test_random_convolutions_match_torch(on, rank, dtype):
    rng = np.random.default_rng(rank)
    for _ in range(12):
        check_conv(on, rng, rank, dtype)


def test_a_convolution_in_parts(on, monkeypatch):
    monkeypatch.setattr(conv, "COLUMNS", 1)
    check_conv(on, np.random.default_rng(0), 2, "float32")


@pytest.mark.parametrize("dtype", FLOATS)
def test_softmax_on_any_axis(on, dtype):
    x = draw(np.random.default_rng(0), (2, 300), dtype)
    x[0, :2], x[1, 5] = (1000, -np.inf), -np.inf
    for rows, axis in ((x, 1), (x[:, :3], 0)):
        assert_close(pa.softmax(on(rows), axis), exact(rows).softmax(axis).detach().numpy())
        assert_close(pa.log_softmax(on(rows), axis), exact(rows).log_softmax(axis).detach().numpy())


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("scores", [attention.SCORES, 160])
def test_attention_with_masks_and_shared_heads(on, dtype, scores, monkeypatch):
    monkeypatch.setattr(attention, "SCORES", scores)
    rng = np.random.default_rng(0)
    q, k, v = (draw(rng, s, dtype) for s in ((2, 4, 5, 3), (2, 2, 7, 3), (2, 2, 7, 6)))
    hidden = rng.random((2, 1, 5, 7)) < 0.7
    hidden[1, 0, 3] = False
    for mask, causal in ((None, True), (hidden, False), (draw(rng, (4, 1, 7), dtype), False)):
        given = mask if mask is None else torch.tensor(mask) if mask is hidden else exact(mask)
        y = F.scaled_dot_product_attention(
            *map(exact, (q, k, v)), given, is_causal=causal, enable_gqa=True
        )
        found = pa.attention(*on((q, k, v)), mask=on(mask), causal=causal)
        assert dtype_of(found) == dtype
        assert_close(found, y.detach().numpy())


@pytest.mark.parametrize("target", ["numpy", "torch:cpu", *GPUS], indirect=True)
@pytest.mark.parametrize("mode", [nullcontext, torch.inference_mode])
def test_a_large_attention_s_gradient_is_one_call_of_its_route(target, monkeypatch, mode):
    monkeypatch.setattr(attention, "SCORES", 160)
    monkeypatch.setattr(rules, "_MOST_ELEMENTS", 0)
    rng = np.random.default_rng(0)
    q, k, dy = (draw(rng, (2, heads, n, 8), "float32") for heads, n in ((4, 5), (2, 7), (4, 5)))
    hidden = rng.random((2, 1, 5, 7)) < 0.7
    hidden[1, 0, 3] = False
    added = draw(rng, (1, 4, 1, 7), "float32")
    for mask, causal in ((None, True), (hidden, False), (added, False)):
        leaves = [*map(exact, (q, k, k))]
        given = None if mask is None else torch.tensor(mask) if mask is hidden else exact(mask)
        y = F.scaled_dot_product_attention(*leaves, given, is_causal=causal, enable_gqa=True)
        with mode(), pa.record() as calls:
            args = pa.to_device((dy, q, k, k, mask), target)
            found = pa.compile(lambda *args: attention_grad(*args, 8**-0.5))(*args, causal)
        assert [x.kind for x in calls if x.op == "attention_grad"] == ["native"]
        assert_close(found, torch.autograd.grad(y, leaves, exact(dy)), atol=1e-5)
