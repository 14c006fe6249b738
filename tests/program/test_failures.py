"""After an error or Ctrl-C in a compiled step, its state is wholly old or wholly new."""

import os
import signal
import threading

import numpy as np
import pytest

import portarr as pa
from portarr import optim
from portarr.dispatch.cache import cached_property
from portarr_conformance import assert_close


def start(device):
    params = pa.to_device({"w": np.float32([2, 3])}, device)
    return optim.setup(optim.Momentum(1.0, 0.5), params), params


def assert_whole(state, params, steps):
    assert state.leaves["w"]["step"] == steps
    assert_close((params["w"], *pa.leaves(state)), ([2 - steps, 3 - steps], [steps] * 2))


@pytest.mark.parametrize("device", ["numpy", "torch:cpu"])
@pytest.mark.parametrize("needs_the_step", [False, True])
def test_a_failure_after_the_update(device, needs_the_step):
    @pa.compile
    def step(state, params, sign):
        xp = pa.namespace(sign)
        state, params = optim.update(state, params, pa.fmap(xp.ones_like, params), inplace=True)
        size = params["w"][1] if needs_the_step else 1.0
        return state, params, xp.linalg.cholesky(sign * size)

    state, params = start(device)
    with pytest.raises(Exception, match=r"positive.definite"):
        step(state, params, pa.to_device(np.float32([[-1]]), device))
    assert_whole(state, params, 0)
    kept = params["w"]
    state, params, _ = step(state, params, pa.to_device(np.float32([[1]]), device))
    assert_whole(state, params, 1)
    assert params["w"] is kept


@pytest.mark.parametrize("device", ["numpy", "torch:cpu"])
def test_ctrl_c_ends_an_endless_loop_beside_an_update(device):
    @pa.compile
    def step(state, params, x):
        ones = pa.fmap(pa.namespace(x).ones_like, params)
        stepped = optim.update(state, params, ones, inplace=True)
        return *stepped, pa.while_loop(lambda x: x > 0, lambda x: x * 1.5, x)

    step(*start(device), pa.to_device(np.zeros((), np.float32), device))
    state, params = start(device)
    threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        step(state, params, pa.to_device(np.ones((), np.float32), device))
    assert_whole(state, params, 0)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_fork_while_another_thread_computes_an_attribute():
    inside, forked = threading.Event(), threading.Event()

    class Slow:
        @cached_property
        def value(self):
            inside.set()
            return threading.current_thread() is not thread or forked.wait()

    (thread := threading.Thread(target=lambda: Slow().value)).start()
    inside.wait()
    if not (child := os.fork()):
        signal.alarm(10)
        os._exit(not Slow().value)
    forked.set()
    assert os.waitpid(child, 0)[1] == 0
