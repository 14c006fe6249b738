import os
import signal
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import portarr as pa
from portarr_conformance.checks import normal
from portarr_ext.host.runtime import cores, threads


def _loss(params, x):
    y = pa.max_pool(pa.relu(pa.conv(x, params["conv"], padding=1)), 2)
    y = pa.layer_norm(pa.linear(y.reshape(6, 4, 96, 48), params["dense"]))
    return (pa.attention(y, y, y, causal=True) ** 2).mean()


def _arrays():
    return {"conv": normal(32, 5, 3, 3), "dense": normal(40, 48)}, normal(6, 5, 48, 48)


def _bytes(tree):
    return [x.tobytes() for x in pa.leaves(tree)]


def test_results_do_not_depend_on_the_number_of_threads(monkeypatch):
    found, arrays = [], _arrays()
    for count in (1, 2, 3, 7):
        monkeypatch.setattr(cores, "count", lambda count=count: count)
        monkeypatch.setattr(cores, "allowed", lambda count=count: count)
        found.append(_bytes(pa.compile(pa.value_and_grad(_loss))(*arrays)))
    assert found[1:] == found[:1] * 3
    assert threads.team(os.getpid()).size >= 7


def test_callers_in_several_threads_share_one_program():
    step, (params, x) = pa.compile(pa.value_and_grad(_loss)), _arrays()
    inputs = [x * (1 + i % 3) for i in range(12)]
    expected = [_bytes(step(params, own)) for own in inputs[:3]]
    with ThreadPoolExecutor(4) as pool:
        assert [*pool.map(lambda own: _bytes(step(params, own)), inputs)] == expected * 4


def test_no_thread_keeps_an_array_alive():
    x = normal(1 << 20)
    x, y = weakref.ref(x), weakref.ref(pa.gelu(x))
    assert x() is y() is None


def test_ctrl_c_ends_a_loop_that_would_never_end():
    count = pa.compile(lambda x, end: pa.while_loop(lambda x: x != end, lambda x: x + 2, x))
    assert count(np.array(0), np.array(4)) == 4
    threading.Timer(0.05, signal.raise_signal, [signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        count(np.array(0), np.array(-1))
    assert count(np.array(0), np.array(6)) == 6


def test_the_first_use_of_threads_may_come_as_python_exits():
    script = """
import atexit, numpy as np, portarr as pa
atexit.register(lambda: print(pa.softmax(np.zeros((1024, 1024))).sum()))
"""
    assert float(subprocess.check_output([sys.executable, "-c", script], timeout=60)) == 1024


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("columns", [48, 96, 192])
def test_work_after_a_product_keeps_to_its_tasks_columns(columns, dtype, tiles, monkeypatch):
    def narrowest_tasks(a, columns, tile, cycles, whole_rows):
        return a.shape[1], tile.columns

    monkeypatch.setattr("portarr_ext.host.contract._task", narrowest_tasks)
    a, b, c = (normal(*shape).astype(dtype) for shape in ((24, 7), (7, columns), (24, columns)))
    rows = np.full((25, columns), 7, dtype)  # the result is put in all but the last
    monkeypatch.setattr(
        "portarr_ext.numpy.host.NumpyMemory.allocator", lambda *_: lambda like: [rows[:24]]
    )
    y = pa.compile(lambda a, b, c: pa.namespace(c).tanh(a @ b) + c)(a, b, c)
    assert np.allclose(y, np.tanh(a @ b) + c, atol=1e-4) and (rows[24] == 7).all()
