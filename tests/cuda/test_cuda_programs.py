"""Compiled functions whose regions are generated CUDA, against torch's own calls on the CPU."""

import functools

import numpy as np
import pytest
import torch

import portarr as pa
from benchmarks.by_hand import in_torch
from examples import digits
from portarr import optim
from portarr_conformance import assert_close
from portarr_ext.cuda import driver
from tests.cuda.conftest import GPUS
from tests.cuda.emulator import Emulator
from tests.host.test_complex import drawn, in_kernels
from tests.host.test_programs import PAD_MODES, check_pads, inputs, program

pytestmark = pytest.mark.parametrize("target", ["numpy", "torch:cpu", *GPUS], indirect=True)
X, BIAS = (np.random.default_rng(0).standard_normal(shape, np.float32) for shape in ((40, 70), 70))


def kernels(calls):
    return [call.op for call in calls if call.reason == "a run of CUDA kernels"]


def test_a_region_is_one_kernel_for_any_float_and_any_layout(target):
    f = pa.compile(lambda x, bias, a: pa.namespace(x).tanh(x * a + bias) * (x > 0) - x)
    x, bias = pa.to_device((X, BIAS), target)
    for given, a in (x, 0.5), (x, -2.0), (pa.to_device(X.T.copy(), target).T, 3.0):
        with pa.record() as calls:
            assert_close(f(given, bias, a), np.tanh(X * a + BIAS) * (X > 0) - X, atol=1e-6)
        assert len(kernels(calls)) == 1, calls
    assert_close(x, X)


def test_complex_arrays(target):
    def f(z, w):
        return pa.scan(lambda z, w: (z * w / (z + 2j), pa.namespace(z).sum(z)), z, w)

    args = drawn(40, dtype=np.complex64), drawn(2, 40, dtype=np.complex64)
    assert_close(in_kernels(f, *pa.to_device(args, target)), f(*args), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("rows", [2, 9])
def test_weights_of_four_bits(target, rows):
    def f(x, q, scale):
        xp = pa.namespace(x)
        whole = xp.astype(xp.stack([q & 15, q >> 4], axis=-1), x.dtype) - 8
        return x @ (xp.reshape(whole, (40, 70)) * scale).T

    q = np.random.default_rng(0).integers(0, 256, (40, 35), np.uint8)
    args = X[:rows].copy(), q, BIAS
    exact = f(X[:rows].astype(float), q, BIAS)
    assert_close(pa.compile(f)(*pa.to_device(args, target)), exact, atol=1e-3)


def test_the_gradient_of_a_scan(target):
    def loss(params, x):
        (w1, b1, w2), xp = params, pa.namespace(x)
        x, _ = pa.scan(lambda x, _: (x + xp.tanh(x @ w1 + b1) @ w2 / 3, None), x, length=3)
        return xp.sum(x * x)

    args = [X[:4] / 2, BIAS, X[4:8].T / 8], X[:, :4] / 2
    with pa.record() as calls:
        found = pa.compile(pa.value_and_grad(loss))(*pa.to_device(args, target))[1]
    assert kernels(calls)
    expected = in_torch.ode_gradient(*pa.to_device(args, "torch:cpu"), 3)
    assert_close(found, [*expected], rtol=1e-4, atol=1e-3)


def test_training_steps(target):
    run, batch = digits.new_run(target), [x[:4] for x in digits.dataset()[0]]
    rule = functools.partial(torch.optim.Adam, lr=digits.LR)
    theirs = in_torch.step(
        in_torch.digits_loss, rule, digits.new_run("numpy").params, batch, "cpu", None
    )
    descend = pa.compile(digits.descend.__wrapped__)
    for _ in range(3):
        with pa.record() as calls:
            run.params, run.state, value = descend(
                run.params, run.state, *pa.to_device(batch, target)
            )
        assert kernels(calls)
        assert_close(value, theirs(), rtol=1e-3)


@pytest.mark.parametrize("seed", range(3))
def test_seeded_programs(target, seed):
    f, arrays = program(seed), inputs(seed)
    found = pa.compile(f)(*pa.to_device(arrays, target))
    assert_close(found, f(*arrays), rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_reductions_are_fused_with_what_feeds_and_follows_them(target, emulator, dtype):
    def f(x, bias):
        xp = pa.namespace(x)
        y = pa.rms_norm(x[::-1] * bias)
        return (
            y,
            xp.max(x.T + 1, axis=1),
            xp.argmax(x, axis=1),
            xp.sum(x > 0),
            xp.any(x > 2, axis=0),
        )

    arrays = pa.to_device((X, BIAS), "numpy", dtype=dtype)
    wide = [x.astype(float) for x in arrays]
    y = wide[0][::-1] * wide[1]
    y = y / np.sqrt((y * y).mean(1, keepdims=True) + 1e-6)
    x = wide[0]
    expected = y, (x.T + 1).max(1), x.argmax(1), np.array((x > 0).sum()), (x > 2).any(0)
    assert_close(
        pa.compile(f)(*pa.to_device(arrays, target)),
        expected,
        atol=1e-5 if dtype == "float32" else 0.06,
    )
    assert sum(name != "upload" for _, name, _ in emulator.launches) <= len(expected)


def test_a_draw_inside_a_reduction(target):
    def f(x, key):
        return pa.namespace(x).sum(pa.dropout(x, 0.5, key), axis=1)

    x, key = pa.to_device((X, pa.random.key(1)), target)
    assert_close(pa.compile(f)(x, key), f(X, pa.random.key(1)), atol=1e-5)


@pytest.mark.parametrize("mode", PAD_MODES)
def test_seeded_pads(target, mode):
    check_pads(target, mode, range(4))


def test_an_old_gpu_has_kernels_only_for_groups_and_says_why(target, monkeypatch):
    monkeypatch.setattr(Emulator, "capability", lambda self, gpu: 61)
    monkeypatch.setattr(driver, "_capability", lambda gpu: 61)
    x, f = pa.to_device(np.float32([[1, 2], [3, 4]]), target), pa.compile(lambda x: (x * x).sum())
    with pa.record() as calls:
        assert float(f(x)) == 30
    assert "compute capability 7.0" in calls[0].reason and len(calls) == 1
    with pa.strict():
        assert_close(optim.update(optim.setup(optim.SGD(0.5), x), x, x)[1], x / 2)


def test_activations_that_torch_has_stay_in_the_run(target):
    f = pa.compile(lambda x: pa.sigmoid(pa.silu(2 * x)) + pa.log_sigmoid(pa.mish(x)))
    assert len(f.program(pa.to_device(X, target)).nodes) == 1
