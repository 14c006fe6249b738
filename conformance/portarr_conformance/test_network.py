"""Activations, normalisation, ids and attention, on every route."""

import numpy as np
import pytest

import portarr as pa
from portarr.plugin import HALF, backend_of, dtype_of, host_dtype
from portarr_conformance import assert_close
from portarr_conformance import oracles_network as oracle
from portarr_conformance.checks import holds, normal, routes_in_use

INF, NAN = np.inf, np.nan


def test_relu(device):
    holds(device, pa.relu, [0, 0, 2, NAN, 0, INF], np.float32([-1, 0, 2, NAN, -INF, INF]))
    holds(device, pa.relu, [0, 2**24 + 1], np.int32([-1, 2**24 + 1]))
    holds(device, pa.relu, np.array(0), np.array(-3, np.float32))


@pytest.mark.parametrize("approximate", [False, True])
def test_gelu(device, approximate):
    x = np.float32([*np.linspace(-12, 12, 193), 1e-20, -1e30, 1e30, NAN])
    holds(device, pa.gelu, oracle.gelu(x, approximate), x, approximate=approximate, atol=1e-6)


@pytest.mark.parametrize("axis", [-1, 1])
def test_softmax_and_its_logarithm(device, axis):
    x = normal(2, 5, 37) * 5
    x[0] += 1000
    x[1, 0], x[1, 1, 3], x[1, 2, 5], x[1, 3, 7] = -INF, -INF, NAN, INF
    logs = oracle.log_softmax(x, axis)
    holds(device, pa.softmax, np.exp(logs), x, axis=axis, atol=1e-7)
    holds(device, pa.log_softmax, logs, x, axis=axis)


def test_layer_norm(device):
    x, weight, bias = normal(4, 37), normal(37), normal(37, seed=1)
    x[1], x[2, 5] = 3, NAN
    holds(device, pa.layer_norm, oracle.layer_norm(x, weight, bias, 0.1), x, weight, bias, eps=0.1)


def test_layer_norm_keeps_its_variance_far_from_zero(device):
    x = normal(4, 37) + 1000
    holds(device, pa.layer_norm, oracle.layer_norm(x), x, atol=5e-4)


@pytest.mark.parametrize("shape", [(0, 3), (3, 0)])
def test_empty_arrays(device, shape):
    for function in (pa.softmax, pa.log_softmax, pa.layer_norm):
        holds(device, function, np.zeros(shape), normal(*shape))


def test_half_precision_accumulates_in_float32(device):
    for name in sorted(HALF & device.dtypes):
        x = np.tile(np.array([[0, 512]], host_dtype(name)), 4096)
        for function, args, expected in [
            (pa.softmax, (x,), np.exp(oracle.log_softmax(x))),
            (pa.layer_norm, (x,), oracle.layer_norm(x)),
            (pa.cross_entropy, (x, np.int32([1])), np.log(4096)),
        ]:
            result = function(*pa.to_device(args, device))
            assert_close(result, expected, atol=1e-30, note=f"{function.__name__} of {name}")
            assert dtype_of(result) == name


def test_embedding(device):
    table = normal(5, 3)
    for ids in (np.int32([[4, 0], [4, 2]]), np.array(3, np.uint8), np.zeros((2, 0), np.int32)):
        holds(device, pa.embedding, table[ids], table, ids)


def test_cross_entropy(device):
    logits, ids = normal(2, 3, 5) * 30, np.int32([[0, 4, 2], [1, 1, 3]])
    weights = np.abs(normal(2, 3, 5, seed=1))
    soft = -(oracle.log_softmax(logits) * weights).sum(-1)
    holds(device, pa.cross_entropy, soft.sum(), logits, weights, reduction="sum")
    logits[0, 0, 1] = -INF
    losses = -np.take_along_axis(oracle.log_softmax(logits), ids[..., None], -1)[..., 0]
    holds(device, pa.cross_entropy, losses, logits, ids, reduction="none")
    holds(device, pa.cross_entropy, losses.mean(), logits, ids)


@pytest.mark.parametrize("wrong", [-1, -100, 3])
def test_an_id_out_of_range_raises(device, wrong):
    x, ids = pa.to_device((normal(3, 3), np.int32([0, wrong, 2])), device)
    if not backend_of(ids).concrete(ids):
        pytest.skip(f"values on {device} cannot be read")
    for function in (pa.embedding, pa.cross_entropy):
        with pytest.raises(pa.ArgumentError, match=rf"{function.__name__}: .* id {wrong}\b"):
            function(x, ids)


_SEEN = normal(2, 1, 3, 5) > -0.5
_SEEN[0, 0, 1] = False
_ADDED = np.where(_SEEN, normal(2, 4, 3, 5), -np.float32(INF))


@pytest.mark.parametrize(
    "options",
    [{}, {"causal": True}, {"mask": _SEEN}, {"mask": _ADDED, "causal": True, "scale": 2.0}],
    ids=["plain", "causal", "boolean", "added and causal"],
)
def test_attention_with_fewer_key_heads_and_more_keys(device, options):
    q, k, v = normal(2, 4, 3, 8), normal(1, 2, 5, 8), normal(1, 2, 5, 6)
    holds(device, pa.attention, oracle.attention(q, k, v, **options), q, k, v, **options)


@pytest.mark.parametrize("mask", [[[True, True], [False, False]], [[0, 0], [-INF, -INF]]])
def test_a_fully_masked_row_gives_zeros_and_finite_gradients(device, mask):
    mask = np.array(mask, None if mask[0][0] is True else np.float32)
    x, moved = pa.to_device((normal(1, 2, 4), mask), device)

    def loss(x):
        y = pa.attention(x, x, x, mask=moved)
        return pa.namespace(y).sum(y), y

    for route in routes_in_use(pa.attention, device):
        (_, y), dx = pa.to_device(pa.value_and_grad(loss, has_aux=True)(x), "numpy")
        assert_close(y, oracle.attention(*[normal(1, 2, 4)] * 3, mask), note=route)
        assert not y[0, 1].any() and np.isfinite(dx).all() and dx.any(), route


def test_attention_keeps_the_nan_of_a_query(device):
    q, k = normal(1, 2, 4), normal(1, 2, 4, seed=1)
    q[0, 1, 0] = NAN
    holds(device, pa.attention, oracle.attention(q, k, k), q, k, k)


def test_attention_to_no_keys_gives_zeros(device):
    holds(
        device, pa.attention, np.zeros((1, 2, 3)), normal(1, 2, 4), normal(1, 0, 4), normal(1, 0, 3)
    )


def test_shapes_that_do_not_fit_name_the_operation(device):
    x, other, ids = pa.to_device((normal(3, 2, 4), normal(2, 2, 4), np.int32([0])), device)
    for name, args, options in [
        ("softmax", (x, 3), {}),
        ("layer_norm", (x, other), {}),
        ("embedding", (x, ids), {}),
        ("cross_entropy", (x, ids), {}),
        ("attention", (x, other, other), {}),
        ("attention", (x, x, x), {"mask": x}),
    ]:
        with pytest.raises(pa.ArgumentError, match=rf"^{name}: .*\(3, 2, 4\)"):
            getattr(pa, name)(*args, **options)
