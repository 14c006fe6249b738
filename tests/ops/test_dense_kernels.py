"""The host kernels on inputs that are large, untidy or extreme, and life without them."""

import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
import torch

import portarr as pa
from portarr_conformance import assert_close
from portarr_conformance import oracles_network as oracle
from portarr_conformance.checks import normal
from portarr_ext.host.runtime import script

CALLS = {
    "matmul": lambda x: pa.matmul(x, x),
    "batched_matmul": lambda x: pa.batched_matmul(x, x, x, transpose_a=True, alpha=2),
    "linear": lambda x: pa.linear(x, x[0], x[0, 0]),
    "relu": pa.relu,
    "gelu": pa.gelu,
    "softmax": pa.softmax,
    "log_softmax": lambda x: pa.log_softmax(x, 0),
    "layer_norm": lambda x: pa.layer_norm(x, x[0, 0], x[0, 1]),
    "embedding": lambda x: pa.embedding(x[0], np.array([2, 0], ">i2")),
    "cross_entropy": lambda x: pa.cross_entropy(x, np.ones(x.shape[:-1], ">i8")),
    "attention": lambda x: pa.attention(x, x, x, mask=x),
}


def _unaligned(x):
    return np.frombuffer(b"\0" + x.tobytes(), x.dtype, offset=1).reshape(x.shape)


@pytest.mark.parametrize("name", CALLS)
def test_an_untidy_array_gives_what_a_tidy_one_does(name):
    x = normal(1100, 3, 3)  # enough for the kernel of tiny products
    for untidy in (
        x.astype(">f4"),
        np.asfortranarray(x),
        x[::-1, :, ::-1],
        np.broadcast_to(x[0, 0], x.shape),
        _unaligned(x),
    ):
        expected = CALLS[name](np.array(untidy, np.float32, order="C"))
        assert_close(CALLS[name](untidy), expected, check_dtype=True)


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
def test_a_numpy_matrix_is_an_array_with_two_axes():
    x = normal(3, 3)
    m = np.matrix(x)
    assert_close(pa.attention(m, m, m, mask=m), pa.attention(x, x, x, mask=x))
    assert_close(pa.matmul(m, x[0]), x @ x[0])
    assert_close(pa.linear(x[0], m), x @ x[0])


def test_work_that_is_shared_among_threads():
    x, w = normal(700, 400), normal(400, 400)
    assert pa.explain(pa.linear, np.tile(x, (64, 1)), w).kind == "kernel"
    assert_close(pa.linear(x, w, w[0]), x.astype(float) @ w.T + w[0], atol=2e-4)
    assert_close(pa.gelu(x), torch.nn.functional.gelu(torch.from_numpy(x).double()))
    for axis in (0, 1):
        wide = x.reshape(100, -1)
        assert_close(pa.log_softmax(wide, axis), oracle.log_softmax(wide, axis))

    def loss(arrays):
        y = pa.layer_norm(*arrays)
        return (y * y).sum() + pa.cross_entropy(y, y * y, reduction="sum") / 100

    arrays = [x, w[0], w[1]]
    expected = pa.value_and_grad(loss)(pa.to_device(arrays, "torch:cpu", dtype="float64"))
    assert_close(pa.value_and_grad(loss)(arrays), expected, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("seed", range(6))
def test_large_linear_layers_of_any_size_and_layout(seed, tiles, monkeypatch):
    monkeypatch.setattr("portarr_ext.host.runtime.cores.count", lambda: 2)
    rng = np.random.default_rng(seed)
    m, n, k = rng.integers((700, 64, 400), (1700, 900, 900))
    x, w, bias = normal(m, k), normal(n, k)[::-1], normal(2 * n)[::2]
    expected = x.astype(float) @ w.T + bias
    assert pa.explain(pa.linear, x, w, bias).kind == "kernel"
    for layout in (np.asarray, np.asfortranarray, _unaligned):
        assert_close(pa.linear(layout(x), layout(w), bias), expected, atol=1e-3)


@pytest.mark.parametrize("seed", range(12))
def test_attention_of_many_queries(seed, tiles):
    rng = np.random.default_rng(seed)
    queries, keys, dim, width = rng.integers((8, 1, 1, 1), (600, 600, 40, 40))
    q, k, v = normal(2, queries, 4, dim), normal(1, 2, keys, dim), normal(2, 2, keys, width)
    q, v, causal = q.swapaxes(1, 2), v[::-1], seed % 2 == 1
    added = rng.normal(size=(2, 1, 1, keys)).astype(np.float32)
    added[1], added[0, ..., ::3] = -np.inf, -np.inf  # the second sequence sees nothing
    mask = [None, added, added > -np.inf][seed % 3]
    expected = oracle.attention(q, k, v, True if mask is None else mask, causal)
    assert_close(pa.attention(q, k, v, mask=mask, causal=causal), expected)

    q[0, 1, 5], expected[0, 1, 5] = np.nan, np.nan
    assert_close(pa.attention(q, k, v, mask=mask, causal=causal), expected)


def test_long_rows_of_softmax_with_infinities():
    x = normal(4, 203)
    x[0, ::2], x[1, 200], x[2], x[3, 7] = -np.inf, np.nan, -np.inf, np.inf
    for ours, theirs in (pa.softmax, torch.softmax), (pa.log_softmax, torch.log_softmax):
        assert_close(ours(x), theirs(torch.from_numpy(x), -1))


@pytest.mark.parametrize("rows", [1, 50])
def test_attention_over_many_tasks(rows):
    q, k = normal(2, 5, 6, 50, 8), normal(2, 5, 3, 60, 8)
    mask = normal(1, 5, 1, rows, 60) > 0
    exact = pa.to_device((q, k, k, mask), "torch:cpu", dtype="float64")
    expected = torch.nn.functional.scaled_dot_product_attention(*exact, enable_gqa=True)
    assert_close(pa.attention(q, k, k, mask=mask), expected)


def test_a_very_long_row_keeps_its_precision():
    x = normal(3_000_000) * 0.01 + 7
    assert_close(pa.softmax(x), np.exp(oracle.log_softmax(x)), atol=0)
    assert_close(pa.layer_norm(x), oracle.layer_norm(x))


@pytest.mark.parametrize("offset", [0, 1, 1e3, 1e6, 1e20])
def test_layer_norm_at_any_distance_from_zero(offset):
    x = (normal(3, 100, dtype="float64") * max(1, offset / 1e5) + offset).astype(np.float32)
    assert_close(pa.layer_norm(x), oracle.layer_norm(x))


def test_a_long_sequence_never_has_its_whole_score_matrix():
    q = normal(1, 4096, 8)
    step = pa.value_and_grad(lambda q: pa.attention(q, q, q, causal=True).sum())
    step(q)
    script.release()
    tracemalloc.start()
    step(q)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4096 * 4096 * 4 / 6


@pytest.mark.parametrize(
    ("dtype", "most"), [("int8", 127), ("int32", 2**20), ("int64", 2**31), ("uint64", 2**63)]
)
def test_integer_products_through_blas_are_exact(dtype, most):
    a = np.random.default_rng(0).integers(most // 2, most, (2, 40, 40), dtype)
    assert_close(pa.matmul(a, a[0]), a @ a[0], check_dtype=True)


def test_integer_products_on_a_torch_device_that_has_none():
    from portarr_ext.standard import integer_matmul

    a = torch.randint(-(2**30), 2**30, (3, 1, 300, 70), dtype=torch.int32)
    b = a.permute(1, 0, 3, 2)
    assert_close(integer_matmul(a, b), a @ b, check_dtype=True)
    assert pa.matmul(a.to("meta"), b.to("meta")).shape == (3, 3, 300, 300)


def test_torch_takes_the_kernel_only_where_it_need_not_see_the_work():
    a = torch.from_numpy(normal(2000, 2, 2))
    assert pa.explain(pa.matmul, a, a).kind == "kernel"
    assert_close(torch.vmap(pa.matmul)(a[None], a[None])[0], a @ a)
    with torch.autograd.forward_ad.dual_level():
        y = pa.matmul(torch.autograd.forward_ad.make_dual(a, a), a)
        assert_close(torch.autograd.forward_ad.unpack_dual(y).tangent, a @ a)
    assert pa.matmul(a.requires_grad_(), a).grad_fn is not None
    assert "autograd" in pa.explain(pa.matmul, a, a).reason


def test_torch_takes_the_kernels_that_beat_its_own():
    x = torch.from_numpy(normal(2**15, 10))
    with pa.record() as calls:
        found = [pa.softmax(x), pa.gelu(x, True), pa.gelu(x), pa.relu(x.numpy())]
    gelu = torch.nn.functional.gelu
    assert_close(found, [x.softmax(-1), gelu(x, approximate="tanh"), gelu(x), x.relu()])
    assert [call.kind for call in calls] == ["kernel", "kernel", "native", "kernel"]


def test_torch_compile_may_be_the_first_call_of_a_process():
    code = """
import torch, portarr as pa
def f(x, w):
    return pa.attention(*[pa.linear(pa.matmul(x, x), w)[None]] * 3, mask=x > 0, causal=True)
x, w = torch.randn(3, 3), torch.nn.Parameter(torch.randn(4, 3, dtype=torch.float64))
y = torch.compile(f, fullgraph=True, dynamic=True, backend="eager")(x, w)
assert torch.allclose(y, f(x, w))
"""
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("first", [(3,), (2, 3), (4, 2, 3)])
@pytest.mark.parametrize("second", [(3,), (3, 5), (4, 3, 5)])
def test_integer_products_off_the_cpu_have_the_standards_shapes(first, second):
    a, b = (torch.ones(shape, dtype=torch.int32, device="meta") for shape in (first, second))
    y = pa.namespace(a).matmul(a, b)
    assert (y.shape, y.dtype) == ((np.ones(first) @ np.ones(second)).shape, torch.int32)
