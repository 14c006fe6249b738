"""Whole training runs that go wrong, often in silence, when array code changes backend."""

import dataclasses
import inspect
import warnings

import numpy as np
import pytest

import portarr as pa
from portarr import optim
from portarr.plugin import backend_of, dtype_of
from portarr_conformance import assert_close, each_route
from portarr_conformance.checks import normal


@pytest.mark.parametrize(
    "rule",
    [
        optim.Nesterov(lr=np.float64(0.02), momentum=np.float64(0.5)),
        optim.Adam(lr=np.float64(1e-3), betas=np.array([0.5, 0.999]), eps=np.float64(1e-8)),
    ],
    ids=["Nesterov", "Adam"],
)
def test_float64_hyperparameters_do_not_widen_a_dense_layer(device, rule):
    x, y = pa.to_device([normal(32, 1024), normal(32, 2, seed=1)], device)
    params = {"w": pa.similar(x, (2, 1024), fill=0)}
    state = optim.setup(rule, params)
    for _ in range(12):
        error = pa.linear(x, params["w"]) - y
        state, params = optim.update(state, params, {"w": pa.matmul(error.T, x) / 32})
    assert {dtype_of(array) for array in pa.leaves((state, params))} == {"float32"}
    error, y = pa.to_device([error, y], "numpy")
    assert np.mean(error**2) < 0.05 * np.mean(y**2)


def test_float32_weights_meet_float64_images(device):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        images, target = pa.to_device([normal(4, 1, 8, 8).astype(float), np.eye(4, 10)], device)
    assert [w.category for w in caught] == [pa.PrecisionWarning] * ("float64" not in device.dtypes)
    params = {"conv": normal(16, 1, 2, 2, seed=1) / 2, "dense": normal(10, 144, seed=2) / 12}
    params = pa.to_device(params, device)
    state, xp, losses = optim.setup(optim.RMSprop(lr=1e-3), params), pa.namespace(images), []
    for _ in range(6):
        features = pa.adapt(pa.relu(pa.conv(images, params["conv"])), like=params)
        pooled = xp.reshape(pa.max_pool(features, 2), (4, 144))
        error = pa.linear(pooled, params["dense"]) - target
        dy = xp.reshape(pa.matmul(error, params["dense"]), (4, 16, 3, 3))
        dx = pa.max_pool_grad(dy, features, 2)
        assert (dtype_of(dy), dtype_of(dx)) == (dtype_of(images), "float32")
        _, dw = pa.conv_grad(xp.where(features > 0, dx, 0), images, params["conv"])
        grads = {"conv": dw, "dense": pa.matmul(error.T, pooled)}
        state, params = optim.update(state, params, grads)
        losses.append(float(xp.sum(error * error)))
    assert {dtype_of(array) for array in pa.leaves((state, params, dw))} == {"float32"}
    assert losses[-1] < losses[0] / 2


@dataclasses.dataclass
class TrainState:
    params: dict
    optimiser: object

    @classmethod
    def start(cls, device):
        params = pa.to_device({"layers": [{"weight": normal(3, 4)}]}, device)
        return cls(params, optim.setup(optim.Adam(lr=0.1), params))

    def step(self):
        grads = pa.fmap(lambda w: w * w, self.params)
        optimiser, params = optim.update(self.optimiser, self.params, grads)
        return TrainState(params, optimiser)


def test_an_unregistered_train_state_moves_whole(device):
    start = TrainState.start("numpy").step().step()
    moved = pa.to_device(start, device)
    assert [pa.device_of(x) for x in pa.leaves(moved)] == [device] * 3
    assert_close(moved.step().step().params, start.step().step().params)
    if device != "numpy":
        half_moved = TrainState(moved.params, start.optimiser)
        with pytest.raises(pa.DeviceError, match=r"layers\.0\.weight.*to_device"):
            half_moved.step()


def test_a_tied_array_has_one_state_and_takes_one_step(device):
    w = np.ones(3)
    params = pa.adapt({"embed": w, "head": w}, like=pa.to_device(normal(1), device))
    assert params["embed"] is params["head"]
    state = optim.setup(optim.Momentum(lr=0.1), params)
    assert len(pa.leaves(state)) == 1
    grads = {
        "embed": pa.similar(params["head"], fill=1),
        "head": pa.similar(params["head"], fill=2),
    }
    _, params = optim.update(state, params, grads)
    assert params["embed"] is params["head"]
    assert_close(params["head"], [0.7, 0.7, 0.7])


def test_attention_scores_never_read_what_they_overwrite(device):
    host = normal(2, 12, 5, 32), normal(2, 12, 7, 32, seed=1)
    expected = np.einsum("bhld,bhsd->bhls", *(x.astype(float) for x in host)) / 32**0.5
    q, k = pa.to_device(host, device)
    options = {"transpose_b": True, "alpha": 32**-0.5, "beta": 0}
    for route in each_route(pa.batched_matmul, device):
        c = pa.similar(q, expected.shape, fill=np.nan)
        with pa.record() as calls:
            scores = pa.batched_matmul(q, k, c, **options)
            line = inspect.currentframe().f_lineno - 1
        assert_close(scores, expected, note=route)
        assert (calls[0].op, calls[0].file, calls[0].line) == ("batched_matmul", __file__, line)
        if backend_of(q).mutable:
            assert pa.batched_matmul(q, k, out=c, **options) is c
            assert_close(c, expected, note=route)
    assert calls[0].kind == "generic"
