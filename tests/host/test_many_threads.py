"""Many threads at once. `make test-newest` runs these without the GIL too."""

import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import portarr as pa
from portarr import optim
from portarr_conformance import assert_close

THREADS = 12


@pytest.fixture(autouse=True)
def switching_often():
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(before)
    if os.environ.get("PYTHON_GIL") == "0":
        assert not sys._is_gil_enabled()


def together(work):
    """Each thread's result, given its number. They start at the same moment."""
    start = threading.Barrier(THREADS)
    with ThreadPoolExecutor(THREADS) as pool:
        return [*pool.map(lambda number: (start.wait(), work(number))[1], range(THREADS))]


def test_one_function_is_captured_for_many_shapes_and_settings():
    local = threading.local()

    @pa.compile
    def scaled(x):
        return pa.namespace(x).sum(x * x, axis=0) * local.scale

    def work(number):
        for turn in range(30):
            local.scale = 1 + number % 2
            x = np.full((2, 50_000) if turn % 5 == 0 else (3, 3), number, np.float64)
            assert (scaled(x) == len(x) * number**2 * local.scale).all()
        return number

    assert together(work) == [*range(THREADS)]


def _loss(params, x):
    return (pa.layer_norm(pa.gelu(pa.linear(x, params["w"]))) * x).mean()


def _step(state, params, x):
    return optim.update(state, params, pa.value_and_grad(_loss)(params, x)[1], inplace=True)


@pytest.mark.parametrize("run", [lambda f: f, pa.compile], ids=["plain", "compiled"])
def test_each_thread_trains_as_it_would_alone(run):
    def train(step, number):
        random = np.random.default_rng(number)
        params = {"w": random.standard_normal((48, 48))}
        state = optim.setup(optim.Adam(0.01 * (1 + number)), params)
        for _ in range(15):
            state, params = step(state, params, random.standard_normal((256, 48)))
        return params

    shared = run(_step)
    found = together(lambda number: train(shared, number))
    assert_close(found, [train(_step, number) for number in range(THREADS)], rtol=1e-7, atol=1e-9)


def test_watchers_and_transformations_belong_to_their_threads():
    def work(number):
        x = np.full((4, 3), float(number))
        for _ in range(20):
            batched = pa.vmap(pa.value_and_grad(lambda row: (row * row).sum()))
            assert_close(batched(x), (np.full(4, 3.0 * number**2), 2 * x))
            route = pa.explain(*((pa.softmax, x) if number % 2 else (pa.relu, x)))
            assert route.op == ("softmax" if number % 2 else "relu")
        return number

    assert together(work) == [*range(THREADS)]


def test_a_capture_sees_every_read_while_another_thread_runs_the_same_code():
    settings, turn, done = {"scale": 2.0}, threading.Lock(), threading.Lock()
    turn.acquire(), done.acquire()

    def scale(waits):
        if waits:
            turn.release(), done.acquire(timeout=1)
        return settings["scale"]

    other = threading.Thread(target=lambda: (turn.acquire(), scale(False), done.release()))
    other.start()
    f = pa.compile(lambda x: x * scale(True))
    assert f(np.ones(1)) == 2
    other.join()
    settings["scale"] = 3.0
    assert f(np.ones(1)) == 3
