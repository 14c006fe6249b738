"""A signal that comes anywhere in a step leaves the caller with whole steps only."""

import contextlib
import inspect
import signal
import sys
import threading

import numpy as np
import pytest
import torch

import portarr as pa
from portarr import optim
from portarr.dispatch.interpreter import current
from portarr_conformance import assert_close


@contextlib.contextmanager
def signalled(number, call):
    """Send a real signal as the optimiser's own code makes that call, counted from 0."""
    calls = []

    def count(frame, event, arg):
        # Python ignores what is raised as it closes a generator.
        plain = event == "call" and not frame.f_code.co_flags & inspect.CO_GENERATOR
        if plain and frame.f_globals.get("__name__", "").startswith("portarr"):
            calls.append(None)
            if len(calls) == call + 1:
                sys.setprofile(None)
                signal.raise_signal(number)

    sys.setprofile(count)
    try:
        yield calls
    finally:
        sys.setprofile(None)


def start(device, container):
    arrays = {name: np.zeros(2, np.float32) for name in "ab"}
    params = pa.to_device(arrays, device.removesuffix(", read-only"))
    if device.endswith("read-only"):
        params["b"].flags.writeable = False
    params = container(params)
    # With gradients of 1, each parameter and its state tell how many steps they have taken.
    rules = {("a" if container is dict else "0"): optim.Momentum(1, 1), "*": optim.Momentum(2, 1)}
    return optim.setup(rules, params), params, pa.fmap(lambda x: x + 1, params)


def steps_taken(state, params):
    (steps,) = {leaf["step"] for leaf in state.leaves.values()}
    assert_close(pa.leaves(state), [[steps] * 2] * 2)
    assert_close(pa.leaves(params), [[-lr * steps * (steps + 1) / 2] * 2 for lr in (1, 2)])
    return steps


def as_tuple(params):
    return tuple(params.values())


@pytest.mark.parametrize("container", [dict, as_tuple])
@pytest.mark.parametrize("device", ["numpy", "numpy, read-only", "torch", "mlx", "jax"])
def test_ctrl_c_anywhere_in_a_step(device, container):
    def run(call):
        state, params, grads = start(device, container)
        with contextlib.suppress(KeyboardInterrupt), signalled(signal.SIGINT, call) as calls:
            state, params = optim.update(state, params, grads, inplace=True)
            sys.setprofile(None)
            assert not 0 <= call < len(calls), "the interrupt was lost"
        return len(calls), steps_taken(state, params)

    run(-1)
    total = run(-1)[0]
    assert {run(call)[1] for call in range(total - 1, 0, -total // 40)} == {0, 1}
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_a_handler_that_saves_sees_whole_steps_of_as_torch():
    xs = [torch.nn.Parameter(torch.zeros(2)) for _ in range(2)]
    optimizer = optim.as_torch(optim.SGD(1.0), [{"params": xs[:1]}, {"params": xs[1:], "lr": 2}])
    for x in xs:
        x.grad = torch.ones(2)
    seen = []

    def look(number, frame):
        counts = {optimizer.state[x]["step"] for x in xs}
        seen.append(counts | {-xs[0][0].item(), -xs[1][0].item() / 2})

    optimizer.step()
    before = signal.signal(signal.SIGTERM, look)
    try:
        with signalled(signal.SIGTERM, -1) as calls:
            optimizer.step()
        points = range(len(calls) - 1, 0, -len(calls) // 40)
        for call in points:
            with signalled(signal.SIGTERM, call):
                optimizer.step()
        assert signal.getsignal(signal.SIGTERM) is look
    finally:
        signal.signal(signal.SIGTERM, before)
    assert len(seen) == len(points)
    assert all(len(counts) == 1 for counts in seen)


def test_a_step_in_another_thread():
    state, params, grads = start("numpy", dict)
    thread = threading.Thread(target=lambda: optim.update(state, params, grads, inplace=True))
    thread.start()
    thread.join()
    assert steps_taken(state, params) == 1


@pytest.mark.parametrize("transform", [pa.value_and_grad, pa.vmap, pa.compile])
def test_ctrl_c_leaves_no_transformation_open(transform):
    def run(call):
        with contextlib.suppress(KeyboardInterrupt), signalled(signal.SIGINT, call) as calls:
            f = transform(lambda x: x.sum())
            getattr(f, "program", f)(np.ones(2))
        return len(calls)

    run(-1)
    for call in range(run(-1)):
        run(call)
        assert current.get() is None
