"""Arguments and dtypes that some backend takes in a way of its own."""

import numpy as np
import pytest
import torch

import portarr as pa
from portarr import optim
from portarr.plugin import backend_of
from portarr_conformance import assert_close


@pytest.mark.parametrize("device", ["numpy", "torch:cpu"])
def test_integers_alone_give_the_librarys_default_float(device):
    t = pa.to_device(np.array([1_700_000_001]), device)
    f = lambda t: t * 1.0 - 1.7e9  # noqa: E731
    assert_close(pa.compile(f)(t), f(t), check_dtype=True)
    assert device != "numpy" or f(t) == 1


def test_the_namespace_of_a_numpy_scalar():
    assert pa.namespace((x := np.ones(2)).sum()) is pa.namespace(x)
    assert pa.namespace(x.sum(), t := torch.ones(2)) is pa.namespace(t)


@pytest.mark.parametrize("dtype", ["uint16", "uint32", "uint64"])
@pytest.mark.parametrize("name", ["flip", "tril", "triu"])
def test_torch_moves_wide_unsigned_integers(dtype, name):
    x = np.array([[1, 2], [3, np.iinfo(dtype).max]], dtype)
    t = pa.to_device(x, "torch")
    assert_close(getattr(pa.namespace(t), name)(t), getattr(np, name)(x), check_dtype=True)


@pytest.mark.parametrize("run", [lambda f: f, pa.compile], ids=["plain", "compiled"])
@pytest.mark.parametrize("device", ["numpy", "torch:cpu", "mlx", "jax:cpu:0"])
def test_a_range_of_floats_is_numpys(device, run):
    f = run(lambda x: pa.namespace(x).arange(0.1, 700, 0.07, dtype=x.dtype))
    assert_close(f(pa.to_device(np.ones(1, np.float32), device)), np.arange(0.1, 700, 0.07))


@pytest.mark.parametrize("device", ["numpy", "mlx", "jax:cpu:0"])
def test_the_mean_of_integers_does_not_overflow(device):
    x = pa.to_device(np.full(4, 2**30, np.int32), device)
    assert_close(pa.namespace(x).mean(x), 2.0**30)


def test_a_function_that_a_library_lacks_in_half_precision(monkeypatch):
    x = np.float16([2048, 1, 1, 1, 1])
    primitive = pa.primitives.reductions.cumulative_sum
    monkeypatch.setattr(backend_of(x), "lacks_half", {"cumulative_sum": ["float16"]})
    expected = np.cumsum(x, dtype=float).astype(np.float16)
    assert_close(primitive(x, 0), expected, rtol=0, atol=0, check_dtype=True)


@pytest.mark.parametrize("device", ["numpy", "torch:cpu", "mlx", "jax:cpu:0"])
@pytest.mark.parametrize(("dtype", "edit"), [("float16", 2.0**-10), ("bfloat16", 2.0**-8)])
def test_mixed_precision_keeps_the_smallest_edits(device, dtype, edit):
    x, zeros = pa.to_device((np.ones(3), np.zeros(3)), device, dtype=dtype)
    state = optim.setup(optim.MixedPrecision(optim.SGD(1.0)), x)
    for _ in range(100):
        state, x = optim.update(state, x - edit, zeros)
    assert_close(x, [1 - 100 * edit] * 3, rtol=0, atol=0)
