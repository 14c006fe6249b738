"""Draws under transformations, in any layout, and with wrong arguments."""

import tracemalloc

import dask
import dask.array as da
import jax
import mlx.core as mx
import numpy as np
import pytest
import torch

import portarr as pa
from portarr import random
from portarr_conformance import assert_close

KEY = random.key(5)
X = np.random.default_rng(0).standard_normal((6, 7, 40), np.float32)
EXACTLY = {"rtol": 0, "atol": 0, "check_dtype": True}


def dropped(x, rate=0.25, key=KEY):
    return np.where(random.bernoulli(key, x.shape, p=1 - rate), x * np.float32(1 / (1 - rate)), 0)


def test_a_draw_is_one_kernel_with_no_temporaries():
    x = np.ones(1 << 20, np.float32)
    for draw in (lambda: pa.dropout(x, 0.1, KEY), lambda: random.normal(KEY, x.shape)):
        with pa.record() as calls:
            draw()
        assert [call.kind for call in calls] == ["kernel"]
        tracemalloc.start()
        draw()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 1.05 * x.nbytes


def test_dropout_goes_by_position_and_not_by_memory():
    locked = np.broadcast_to(X[0, 0], (500, 40))
    for x in (X.T, X[::2, ::-1, 3:], locked, np.asfortranarray(X), X[0, 0, 0, ...]):
        assert_close(pa.dropout(x, 0.25, KEY), dropped(x), **EXACTLY)
    assert_close(pa.dropout(X, 0.25, np.repeat(KEY, 2)[::2]), dropped(X), **EXACTLY)


def test_dropout_at_the_ends_and_in_half_precision():
    assert_close(pa.dropout(X, 0, KEY), X, **EXACTLY)
    assert_close(pa.dropout(np.float32([np.inf, 1]), 1, KEY), np.float32([0, 0]), **EXACTLY)
    half = X.astype(np.float16)
    expected = dropped(half.astype(np.float32)).astype(np.float16)
    assert_close(pa.dropout(half, 0.25, KEY), expected, **EXACTLY)
    seen = torch.from_numpy(half).requires_grad_()
    assert_close(pa.dropout(seen, 0.25, random.key(5, "torch:cpu")), expected, **EXACTLY)


@pytest.mark.parametrize("chunks", [-1, (4, 3, 17), ((1, 0, 5), (7,), (39, 1))])
def test_dask_chunks_change_nothing(chunks):
    x, key = da.from_array(X, chunks), random.key(5, "dask")
    for f in (pa.dropout, pa.compile(pa.dropout)):
        y = f(x, 0.25, key)
        assert y.chunks == x.chunks
        assert_close(y, dropped(X), **EXACTLY)


def test_a_large_dask_draw_is_lazy_and_in_chunks():
    y = random.normal(random.key(5, "dask"), (40_000, 50_000))
    assert y.npartitions > 50
    with dask.config.set({"array.chunk-size": "2kB"}):
        y = random.normal(random.key(5, "dask"), X.shape)
    assert y.npartitions > 1
    assert_close(y, random.normal(KEY, X.shape), **EXACTLY)


def test_new_keys_and_floats_are_no_new_capture():
    def noisy(x, key, step, rate, bound):
        first, second, third = random.split(random.fold_in(key, step), 3)
        noise = random.truncated_normal(second, x.shape, low=-bound, high=bound)
        return pa.dropout(x, rate, first), noise, random.uniform(third, 5, high=bound)

    compiled = pa.compile(noisy)
    calls = [(X, random.key(i), np.array(i), 0.1 + i / 10, 1.0 + i) for i in range(3)]
    programs = {compiled.program(*args) for args in calls}
    assert len(programs) == 1
    for args in calls:
        assert_close(compiled(*args), noisy(*args), **EXACTLY)
    with pytest.raises(pa.ArgumentError, match="rate must be from 0 to 1"):
        compiled(*calls[0][:3], 1.5, 1.0)


def test_a_scan_carries_a_key():
    def step(key, _):
        key, own = random.split(key)
        return key, random.normal(own, 3)

    def walk(key):
        return pa.scan(step, key, length=4)[1]

    assert_close(pa.compile(walk)(KEY), walk(KEY), **EXACTLY)
    assert len(np.unique(walk(KEY))) == 12


def test_batches_of_keys_of_arrays_and_of_both():
    keys = random.fold_in(KEY, np.arange(6))
    own = np.stack([dropped(x, key=key) for x, key in zip(X, keys, strict=True)])

    def f(x, key):
        return pa.dropout(x, 0.25, key)

    assert_close(pa.vmap(f)(X, keys), own, **EXACTLY)
    assert_close(pa.compile(pa.vmap(f))(X, keys), own, **EXACTLY)
    assert_close(pa.vmap(f, (0, None))(X, KEY), np.stack([*map(dropped, X)]), **EXACTLY)
    twice = pa.vmap(pa.vmap(f))(X.reshape(2, 3, 7, 40), keys.reshape(2, 3, 2))
    assert_close(twice, own.reshape(2, 3, 7, 40), **EXACTLY)
    grad = pa.value_and_grad(lambda x: pa.vmap(f, (None, 0))(x, keys).sum())(X[0])[1]
    assert_close(grad, (own != 0).sum(0) / 0.75)
    assert_close(pa.vmap(random.fold_in, (None, 0))(KEY, np.arange(6)), keys, **EXACTLY)
    picks = np.stack([*map(random.categorical, keys, X)])
    assert_close(pa.vmap(random.categorical)(keys, X), picks, **EXACTLY)


def test_gradients():
    def loss(x, key):
        return (pa.dropout(x, 0.25, key) ** 2).sum()

    expected = dropped(2 * dropped(X))
    assert_close(pa.compile(pa.value_and_grad(loss))(X, KEY)[1], expected)
    slope = pa.jvp(lambda x: pa.value_and_grad(loss)(x, KEY)[1], X, X)[1]
    assert_close(slope, expected)

    def total(bounds):
        return random.uniform(KEY, 100, low=bounds[0], high=bounds[1]).sum()

    share = random.uniform(KEY, 100).sum()
    assert_close(pa.value_and_grad(total)(np.float32([-1, 3]))[1], [100 - share, share])
    picked = pa.value_and_grad(lambda x: (x * random.categorical(KEY, x)).sum())(X[0, 0])[1]
    assert_close(picked, np.full(40, random.categorical(KEY, X[0, 0])))


def test_each_librarys_own_transformations():
    def parts(x, key):
        return pa.dropout(x, 0.25, key), random.uniform(key, x.shape, low=-1.3, high=2.9)

    expected = parts(X, KEY)
    traced = torch.compile(parts, backend="eager", fullgraph=True)
    for device, jitted in (("torch:cpu", traced), ("jax", jax.jit(parts))):
        assert_close(jitted(*pa.to_device((X, KEY), device)), expected, **EXACTLY)
    for device, vmap in (("torch:cpu", torch.vmap), ("mlx", mx.vmap)):
        found = vmap(parts)(*pa.to_device((X[None], KEY[None]), device))
        assert_close([y[0] for y in found], [*expected], **EXACTLY)


def test_autograd_leaves_the_mask_to_a_kernel():
    x = torch.from_numpy(X).requires_grad_()
    with pa.strict():
        pa.dropout(x, 0.25, random.key(5, "torch:cpu")).sum().backward()
    assert_close(x.grad, dropped(np.ones_like(X)), **EXACTLY)


def test_a_key_is_saved_and_moved_like_any_array(tmp_path):
    pa.save(tmp_path / "run.safetensors", {"keys": random.split(KEY)})
    _, key = pa.load(tmp_path / "run.safetensors", device="mlx")["keys"]
    assert_close(
        random.uniform(key, [2, 3]), random.uniform(random.split(KEY)[1], (2, 3)), **EXACTLY
    )


def test_a_row_with_no_choice_is_out_of_range_where_it_cannot_raise():
    logits, key = pa.to_device(
        (np.float32([[-np.inf] * 2, [0, np.nan], [0, -np.inf]]), KEY), "dask"
    )
    assert_close(random.categorical(key, logits), [2, 2, 0])


WRONG, MISTYPED = pa.ArgumentError, pa.ArgumentTypeError
MISTAKES = [
    (lambda: random.key(1.5), MISTYPED, "seed must be an int"),
    (lambda: random.key(2**64), WRONG, "seed must be from"),
    (lambda: random.key(0, "gpu"), pa.DeviceError, "no device 'gpu'"),
    (lambda: random.normal(0, 3), MISTYPED, r"key must be an array, not int; make one with"),
    (lambda: random.normal(random.split(KEY), 3), MISTYPED, "one of the keys that split"),
    (lambda: random.normal(KEY.astype("float32"), 3), MISTYPED, "key must be int32"),
    (lambda: random.normal(np.stack([KEY] * 3), 3), WRONG, "many keys with portarr.vmap"),
    (lambda: random.normal(jax.random.key(0), 3), MISTYPED, "key_data"),
    (lambda: random.normal(KEY, (2.0, 3)), MISTYPED, "shape must be an int or"),
    (lambda: random.normal(KEY, -1), WRONG, "no negative size"),
    (lambda: random.normal(KEY, (2**16, 2**15)), WRONG, "draw it in parts"),
    (lambda: random.normal(KEY, 3, dtype="int32"), MISTYPED, "real floating"),
    (lambda: random.normal(random.key(0, "toygpu"), 3, dtype=float), MISTYPED, "has no float64"),
    (lambda: random.split(KEY, -1), WRONG, "n must be from 0"),
    (lambda: random.fold_in(KEY, 0.5), MISTYPED, "i must be an int"),
    (lambda: random.fold_in(KEY, np.ones(2)), MISTYPED, "i is float64"),
    (lambda: random.uniform(KEY, 3, low=2), WRONG, "low must be at most high"),
    (lambda: random.uniform(KEY, 3, high=1e6, dtype="float16"), WRONG, "high must be finite"),
    (lambda: random.uniform(KEY, 3, low=np.zeros(2)), WRONG, "does not broadcast"),
    (lambda: random.truncated_normal(KEY, 3, low=2), WRONG, "low must be below high"),
    (lambda: random.truncated_normal(KEY, 3, high=np.nan), WRONG, "low must be below high"),
    (lambda: random.truncated_normal(KEY, 3, low=11, high=12), WRONG, "at most 10"),
    (lambda: random.bernoulli(KEY, 3, p=np.nan), WRONG, "p must be from 0 to 1"),
    (lambda: random.bernoulli(KEY, 3, p=torch.ones(3)), pa.DeviceError, "to_device"),
    (lambda: random.randint(KEY, 3, high=0), WRONG, "high must be above low"),
    (lambda: random.randint(KEY, 2, high=np.array([1, 0])), WRONG, "high must be above low"),
    (lambda: random.randint(KEY, 3, high=2**31 + 1), WRONG, "high must be from"),
    (lambda: random.randint(KEY, 3, high=np.array(2**40)), WRONG, "high holds the bound"),
    (lambda: random.categorical(KEY, np.full((2, 3), -np.inf)), WRONG, "all -inf or holds NaN"),
    (lambda: random.categorical(KEY, np.ones((2, 0))), WRONG, "no choices"),
    (lambda: random.categorical(KEY, X, axis=3), WRONG, "axis must be from -3 to 2"),
    (lambda: random.permutation(KEY, X), MISTYPED, "n must be an int"),
    (lambda: pa.dropout(X, -0.1, KEY), WRONG, "rate must be from 0 to 1"),
    (lambda: pa.dropout(X, KEY, 0.1), MISTYPED, "key must be an array"),
    (lambda: pa.dropout(np.arange(3), 0.1, KEY), MISTYPED, "x is int64"),
    (lambda: pa.dropout(torch.ones(3), 0.1, KEY), pa.DeviceError, "to_device"),
]


@pytest.mark.parametrize(("call", "error", "message"), MISTAKES, ids=[m[2] for m in MISTAKES])
def test_mistakes(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("as_arrays", [("low",), ("high",), ("low", "high")])
def test_randint_takes_bounds_of_no_axes(as_arrays):
    bounds = {"low": -3, "high": 9}
    arrays = {name: np.array(bounds[name]) for name in as_arrays}
    found = random.randint(KEY, 50, **bounds | arrays)
    assert_close(found, random.randint(KEY, 50, **bounds), **EXACTLY)
