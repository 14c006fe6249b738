"""On a real cluster, whose workers are processes that get their tasks pickled."""

import os
import sys

import dask.array as da
import numpy as np
import pytest
from distributed import Client, LocalCluster, futures_of

import portarr as pa
from portarr import optim
from portarr_conformance import assert_close

RNG = np.random.default_rng(0)


@pytest.fixture(scope="module")
def client():
    cluster = LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        processes=True,
        host="127.0.0.1",
        dashboard_address=None,
        # With no address, the scheduler still serves its health checks, on a fixed port.
        scheduler_kwargs={"dashboard_address": "127.0.0.1:0", "dashboard": False},
    )
    with cluster, Client(cluster) as client:
        assert os.getpid() not in client.run(os.getpid).values()
        yield client


def test_pools_run_host_kernels_in_the_workers(client):
    host = RNG.random((2, 3, 40, 41), np.float32)
    x = da.from_array(host, chunks=(1, 3, (13, 1, 26), (20, 21)))
    y = pa.max_pool(x, 3, stride=2, padding=1)
    padded = np.pad(host, [(0, 0), (0, 0), (1, 1), (1, 1)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (2, 3))[:, :, ::2, ::2]
    assert_close(y, windows.max(axis=(4, 5)))
    loaded = client.run(lambda: "llvmlite.binding" in sys.modules)
    assert any(loaded.values())


def test_products_conv_and_their_gradients(client):
    hosts = RNG.normal(size=(2, 2, 19)), RNG.normal(size=(3, 2, 4)), RNG.normal(size=(8, 5))

    def loss(arrays):
        x, w, m = arrays
        return (pa.matmul(pa.conv(x, w, stride=2), m) ** 2).sum()

    arrays = [da.from_array(host, chunks=(1, 2, 7)[-host.ndim :]) for host in hosts]
    assert_close(pa.value_and_grad(loss)(arrays), pa.value_and_grad(loss)(list(hosts)), rtol=1e-9)


def test_a_hundred_steps_keep_the_graph_small_and_the_chunks_in_the_workers(client):
    host = RNG.normal(size=(5, 4))
    w = da.from_array(host, chunks=((2, 3), 4))
    state, velocity, tasks = optim.setup(optim.Momentum(lr=0.01, momentum=0.9), w), 0, []
    for _ in range(100):
        state, w = optim.update(state, w, 2 * w)
        tasks.append(len(w.dask))
        velocity = 0.9 * velocity + 2 * host
        host = host - 0.01 * velocity
    assert max(tasks[50:]) <= max(tasks[:20]) < 200
    assert w.chunks == ((2, 3), (4,))
    assert futures_of(w) and all(future.done() for future in futures_of(pa.synchronize(w)))
    assert_close(w, host)
