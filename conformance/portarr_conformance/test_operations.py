"""The calls of the table against their oracles, on every route; and writes in place."""

import numpy as np
import pytest

import portarr as pa
from portarr.plugin import FLOATING, HALF, backend_of, dtype_of, host_dtype
from portarr_conformance import assert_close, oracles_operations
from portarr_conformance.cases_operations import CALLS
from portarr_conformance.checks import each_result, normal


def in_dtype(tree, dtype):
    """The tree with its floating arrays in that dtype."""
    with np.errstate(over="ignore"):
        return pa.fmap(
            lambda x: x.astype(host_dtype(dtype)) if dtype_of(x) in FLOATING else x, tree
        )


def expected(call):
    args, options = in_dtype((call.args, call.options), "float64")
    with np.errstate(all="ignore"):
        return getattr(oracles_operations, call.name)(*args, **options)


def check(call, device, **tolerance):
    wanted = expected(call)
    for result, note in each_result(device, getattr(pa, call.name), call.args, call.options):
        assert_close(result, wanted, **{"atol": call.atol, **tolerance}, note=note)
        assert dtype_of(pa.leaves(result)[0]) == dtype_of(pa.leaves(call.args)[0]), note


@pytest.mark.parametrize("call", CALLS, ids=lambda call: call.name)
def test_a_call_gives_the_oracles_answer(device, call):
    check(call, device)


def test_half_precision_accumulates_in_float32(device):
    for name in sorted(HALF & device.dtypes):
        x = np.tile(np.array([[0], [512]], host_dtype(name)), (2048, 1))
        ones, index = np.ones((4096, 1), x.dtype), np.zeros(4096, np.int32)
        x, ones, index = pa.to_device((x, ones, index), device)
        for result, wanted in [
            (pa.rms_norm(x.T)[0, 1:2], [2**0.5]),
            (pa.batch_norm_train(x, ones[0, :], ones[0, :])[0][1, :], [1]),
            (pa.scatter(x[:1, :], index, ones, reduce="sum"), [[4096]]),
        ]:
            assert_close(result, np.float64(wanted), note=name)
            assert dtype_of(result) == name


@pytest.mark.parametrize("wrong", [-1, 3])
def test_scatter_raises_for_an_index_out_of_range(device, wrong):
    x, index = pa.to_device((normal(3), np.int32([0, wrong, 1])), device)
    if backend_of(index).concrete(index):
        with pytest.raises(pa.ArgumentError, match=rf"scatter: index .* {wrong}\b"):
            pa.scatter(x, index, x)
    else:
        assert np.isnan(pa.to_device(pa.scatter(x, index, x), "numpy")).any()


def test_equal_maxima_share_the_gradient_of_scatter(device):
    x, values, index = pa.to_device(
        (np.float32([5, 1]), np.float32([5, 5, 0]), np.int32([0, 0, 1])), device
    )

    def loss(pair):
        return pa.namespace(*pair).sum(pa.scatter(pair[0], index, pair[1], reduce="max"))

    assert_close(pa.value_and_grad(loss)((x, values))[1], ([1 / 3, 1], [1 / 3, 1 / 3, 0]))


@pytest.mark.parametrize("transform", [lambda f: f, pa.compile], ids=["eager", "compiled"])
def test_a_cache_is_written_in_place_and_read_from_an_offset(device, transform):
    @transform
    def step(cache, token, position):
        cache = pa.scatter(cache, position[None], token, axis=1, inplace=True)
        return cache, pa.attention(token, cache, cache, causal=True, offset=position)

    tokens = normal(2, 3, 4)
    whole = oracles_operations.attention(tokens, tokens, tokens, causal=True, offset=0)
    cache = pa.to_device(np.zeros((2, 5, 4), np.float32), device, copy=True)
    for i in range(3):
        cache, y = step(cache, *pa.to_device((tokens[:, i : i + 1], np.array(i, np.int32)), device))
        assert_close(y, whole[:, i : i + 1])
    assert_close(cache[:, :3, :], tokens)


def test_running_statistics_get_no_gradient(device):
    def loss(tree):
        x, mean, var = tree
        results = pa.batch_norm(x, mean, var), *pa.batch_norm_train(x, mean, var)[1:]
        return sum(pa.namespace(y).sum(y) for y in results)

    tree = pa.to_device((normal(3, 2), normal(2), np.float32([4, 4])), device)
    assert_close(pa.value_and_grad(loss)(tree)[1], (np.full((3, 2), 0.5), [0, 0], [0, 0]))
