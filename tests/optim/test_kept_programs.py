"""The programs that `update` keeps serve only the steps that they are right for."""

import dataclasses
import gc
import random
import weakref

import jax
import numpy as np
import pytest

import portarr as pa
from portarr import optim
from portarr_conformance import assert_close


@dataclasses.dataclass
class Plateau:
    rate: float

    def __call__(self, t):
        return self.rate


@pytest.mark.parametrize("update", [optim.update, pa.compile(optim.update)])
def test_equal_schedules_that_can_change_stay_apart(update):
    x, first, second = np.ones(1), Plateau(0.5), Plateau(0.5)
    states = [optim.setup(optim.SGD(schedule), x) for schedule in (first, second)]
    assert [update(state, x, x.copy())[1] for state in states] == [0.5, 0.5]
    first.rate = 0.25
    assert [update(state, x, x.copy())[1] for state in states] == [0.75, 0.5]


def test_a_schedule_is_freed_with_its_state():
    x, schedule = np.ones(1), Plateau(0.5)
    optim.update(optim.setup(optim.SGD(schedule), x), x, x)
    reference = weakref.ref(schedule)
    del schedule
    gc.collect()
    assert reference() is None


def test_a_parameter_that_moves_to_another_device_is_still_fused():
    params = pa.to_device([np.ones(2, "f4"), np.ones(2, "f4")], "jax:cpu:0")
    state, params = optim.update(optim.setup(optim.SGD(0.5), params), params, params)
    params[1] = jax.device_put(params[1], jax.devices("cpu")[1])
    with pa.strict():
        assert_close(optim.update(state, params, params)[1], [[0.25] * 2] * 2)


def test_a_skipped_parameter_keeps_a_state_that_it_shares():
    params, shared = {"a": np.ones(2), "b": np.ones(2)}, np.zeros(2)
    state = pa.fmap(lambda _: shared, optim.setup(optim.Momentum(), params))
    state, _ = optim.update(state, params, {"a": np.ones(2), "b": None}, inplace=True)
    assert [leaf["state"].tolist() for leaf in state.leaves.values()] == [[1, 1], [0, 0]]


def test_gradients_that_are_skipped_at_random_need_few_programs():
    chance, params = random.Random(0), [np.zeros(1 + n) for n in range(12)]
    state, taken = optim.setup(optim.SGD(optim.Constant(1.0)), params), np.zeros(12)
    for _ in range(30):
        grads = [np.ones_like(x) if chance.random() < 0.7 else None for x in params]
        state, params = optim.update(state, params, grads, inplace=True)
        taken += [dx is not None for dx in grads]
    assert [-x[-1] for x in params] == taken.tolist()
    assert state._layout.programs.count <= 8 + len(params)
