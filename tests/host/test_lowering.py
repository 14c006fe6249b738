"""What a program's kernels spare it: passes, copies and Python."""

import tracemalloc

import ml_dtypes
import numpy as np
import pytest
import torch
import torch.nn.functional as F

import portarr as pa
from portarr import optim
from portarr_conformance import assert_close
from portarr_conformance.checks import normal
from portarr_ext.host.runtime import script
from portarr_ext.host.target import HostTarget


@pytest.fixture
def calls(monkeypatch):
    """The kernels of each script that is built."""
    found, real = [], HostTarget.built

    def built(target, placed, given):
        found.append([*map(script.call_of, placed.steps)])
        return real(target, placed, given)

    monkeypatch.setattr(HostTarget, "built", built)
    return found


def peak(f, *args):
    f(*args)
    script.release()
    tracemalloc.start()
    f(*args)
    most = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return most


@pytest.mark.parametrize("device", ["numpy", "torch:cpu"])
def test_bias_activation_and_residual_go_with_the_product(device, calls):
    arrays = normal(50, 64), normal(64, 64), normal(64)
    f = pa.compile(lambda x, w, bias: x + pa.gelu(pa.linear(x, w, bias)))
    x, w, bias = pa.to_device(arrays, "torch:cpu", dtype="float64")
    assert_close(f(*pa.to_device(arrays, device)), x + F.gelu(F.linear(x, w, bias)), atol=1e-4)
    ((only,),) = calls
    assert only.frame.epilogue is not None


def test_a_constant_weight_is_packed_once(calls):
    x, w = normal(50, 200), normal(128, 200)
    closed, given = pa.compile(lambda x: pa.linear(x, w)), pa.compile(pa.linear)
    for y in closed(x), given(x, w):
        assert_close(y, x.astype(float) @ w.T, atol=1e-4)
    assert [own[0].frame.tile.b for own in calls] == ["none", "turn"]


@pytest.mark.parametrize("rows", [1, 20])
def test_bfloat16_weights_are_not_widened_to_a_copy(rows):
    x, w = (normal(n, 1024).astype(ml_dtypes.bfloat16) for n in (rows, 2048))
    f = pa.compile(pa.linear)
    assert_close(f(x, w), x.astype(float) @ w.astype(float).T, rtol=1e-2, atol=1e-2)
    assert peak(f, x, w) < w.nbytes


def test_views_are_read_where_they_lie_and_reductions_fused(calls):
    def f(x, row):
        xp = pa.namespace(x)
        y = xp.exp(x.T[::2] * row)
        return xp.sum(y / xp.max(y, axis=0), axis=0)

    x, row = normal(600, 2000)[::-1, 1::2], normal(600)
    assert_close(pa.compile(f)(x, row), f(x.astype(float), row), rtol=1e-4)
    assert len(calls[0]) == 1
    assert peak(pa.compile(f), x, row) < x.nbytes / 2


def test_a_loop_and_its_gradient_are_one_native_call():
    def loss(w, x):
        xp = pa.namespace(x)
        return xp.sum(pa.scan(lambda h, _: (h + xp.tanh(h @ w) / 50, None), x, length=50)[0])

    arrays, compiled = (normal(4, 4), normal(16, 4)), pa.compile(pa.value_and_grad(loss))
    assert [node.primitive.name for node in compiled.program(*arrays).nodes] == ["host_kernels"]
    expected = pa.value_and_grad(loss)(*pa.to_device(arrays, "torch:cpu", dtype="float64"))
    assert_close(compiled(*arrays), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("seed", range(6))
def test_products_of_any_size_layout_and_dtype(seed, tiles):
    r = np.random.default_rng(seed)
    dtype = [np.float32, np.float64, np.float16][seed % 3]
    (m, n), k = r.integers(1, 150, 2), r.integers(1, 700)
    a, b = normal(2, m, k).astype(dtype), normal(k, n).astype(dtype)
    expected, atol = a.astype(float) @ b.astype(float), 100 * np.finfo(dtype).eps * k**0.5
    for layout in (np.asarray, np.asfortranarray, lambda x: np.repeat(x, 2, -1)[..., ::2]):
        assert_close(pa.compile(pa.matmul)(layout(a), layout(b)), expected, atol=atol)


@pytest.mark.parametrize("last", [False, True])
def test_a_large_batch_is_convolved_in_parts(last, monkeypatch):
    monkeypatch.setattr("portarr_ext.lowering.rules.conv._AT_ONCE", 700)
    x, w, dy = normal(11, 3, 10, 11), normal(5, 3, 3, 3), normal(11, 5, 5, 6)
    given = [own.requires_grad_() for own in pa.to_device([x, w], "torch:cpu", dtype="float64")]
    y = F.conv2d(*given, None, 2, 1)
    dx, dw = torch.autograd.grad(y, given, torch.from_numpy(dy))
    if last:
        x, dy, y, dx = (np.moveaxis(own, 1, -1) for own in (x, dy, y.detach().numpy(), dx.numpy()))
    options = {"stride": 2, "padding": 1, "channels_last": last}
    found = pa.conv(x, w, **options), *pa.conv_grad(dy, x, w, **options)
    assert_close(found, (y, dx, dw), atol=1e-4)


@pytest.mark.parametrize("device", ["numpy", "torch:cpu"])
@pytest.mark.parametrize("rule", ["Adafactor", "Muon"])
def test_rules_that_are_not_elementwise_step_as_kernels(rule, device):
    start, grads = normal(20, 12), normal(3, 20, 12)
    expected = torch.nn.Parameter(torch.tensor(start))
    theirs, x = getattr(torch.optim, rule)([expected]), pa.to_device(start, device)
    state = optim.setup(getattr(optim, rule)(), x)
    for dx in grads:
        expected.grad = torch.tensor(dx)
        theirs.step()
        with pa.strict():
            state, x = optim.update(state, x, pa.to_device(dx, device))
    assert_close(x, expected.detach(), atol=5e-5)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_half_precision_is_rounded_once_even_if_it_is_widened_again(dtype):
    def f(x):
        xp = pa.namespace(x)
        half = xp.astype(x, xp.float16)
        return half, xp.astype(half, xp.float32), xp.nextafter(half, half + 4)

    x = np.array([1.0001, 1e5, 1e-9, 1 + 2**-11 + 2**-40, 65519.9999999, 2**-25 + 2**-60], dtype)
    assert_close(pa.compile(f)(x), f(x), rtol=0, atol=0, check_dtype=True)


def test_an_inverse_root_at_zero_and_infinity():
    x = np.array([-0.0, -np.inf, 4, -4])
    assert_close(pa.compile(lambda x: x**-0.5)(x), [np.inf, 0, 0.5, np.nan])


def test_an_operation_that_has_no_route_on_torch_stays_in_the_run(calls):
    table, ids = torch.tensor(normal(4, 5)), torch.tensor([2, 0, 2])
    with pa.strict():
        found = pa.compile(pa.value_and_grad(lambda w, ids: pa.embedding(w, ids).sum()))(table, ids)
    assert len(calls) == 1
    assert_close(found[1], np.outer([1, 0, 2, 0], np.ones(5)))
