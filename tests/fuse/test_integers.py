"""int32 in kernels, against eager NumPy."""

import numpy as np
import pytest

import portarr as pa
from portarr_conformance import assert_close
from tests.fuse.integers import integer_grid, on_integers

EXACTLY = {"rtol": 0, "atol": 0, "check_dtype": True}


@pytest.mark.parametrize("device", ["numpy", "torch:cpu", "jax", "dask"])
def test_every_operation_on_awkward_values(device):
    host = integer_grid()
    with pa.strict():
        found = pa.fuse(on_integers)(*pa.to_device(host, device))
    assert_close(found, on_integers(np, *host), **EXACTLY)


@pytest.mark.parametrize(
    ("f", "kind"),
    [
        (lambda xp, a: a // 3, "kernel"),
        (lambda xp, a: a - xp.max(a), "kernel"),
        (lambda xp, a: xp.astype(a, xp.int64) << 20, "kernel"),
        (lambda xp, a: a / 3 > 5592405.5, "generic"),
    ],
)
def test_no_integer_is_rounded_to_float32(f, kind):
    a = np.int32([2**24 + 1, -7])
    assert pa.explain(pa.fuse(f), a).kind == kind
    assert_close(pa.fuse(f)(a), f(np, a), **EXACTLY)


def test_a_number_that_int32_cannot_hold_compares_by_its_value_and_raises_in_arithmetic():
    below, plus, a = pa.fuse(lambda xp, a, n: a < n), pa.fuse(lambda xp, a, n: a + n), np.int32([5])
    assert [below(a, n).item() for n in (6, 2**32, 5, -(2**40))] == [True, True, False, False]
    assert plus(a, 1) == 6
    with pytest.raises((OverflowError, pa.ArgumentError)):
        plus(a, 2**32)


def test_gradients_and_batches_pass_by_integers():
    f = pa.fuse(lambda xp, x, n: x * (n * 3 & 7))
    x, n = np.ones((2, 3), np.float32), np.arange(6, dtype=np.int32).reshape(2, 3)
    expected = (n * 3 & 7).astype(np.float32)
    with pa.strict():
        assert_close(pa.value_and_grad(lambda x: f(x, n).sum())(x)[1], expected, **EXACTLY)
        assert_close(pa.vmap(f)(x, n), expected, **EXACTLY)


def hashed(ids, salt, x):
    xp = pa.namespace(ids)
    mixed = (ids ^ salt) * 0x2C1B3C6D
    mixed = (mixed ^ (mixed >> 15)) & 0xFFFF
    return mixed, xp.tanh(xp.astype(mixed, xp.float32) * x) * x + x


def large():
    ids = np.arange(300 * 256, dtype=np.int32).reshape(300, 256)
    return ids, ids[:, :1] * 977, np.full(ids.shape, 1e-4, np.float32)


def test_a_program_fuses_integers_with_their_neighbours():
    args, compiled = large(), pa.compile(hashed)
    assert len(compiled.program(*args).nodes) == 1
    found, expected = compiled(*args), hashed(*args)
    assert_close(found[0], expected[0], **EXACTLY)
    assert_close(found[1], expected[1], check_dtype=True)
