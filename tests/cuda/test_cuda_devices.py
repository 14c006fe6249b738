"""The CuPy backend, and what only a GPU can show: streams, waiting and a second device."""

import os
import subprocess
import sys
from contextlib import nullcontext

import cupy
import cupyx.scipy.sparse
import numpy as np
import pytest
import torch
from torch.nn import functional as F

import portarr as pa
from portarr import optim
from portarr.plugin import host_dtype, operation_of
from portarr.program.runner import runners
from portarr_conformance import assert_close
from portarr_ext.cuda import products
from portarr_ext.cuda.operations import routes
from portarr_ext.cuda.runner import CupyRunner
from portarr_ext.cupy import backend, namespace
from tests.cuda.emulator import Emulator

NO_DEVICE = """
import portarr as pa
from portarr_ext.cupy import backend
backend.load_routes()
assert backend.devices() == {} and backend.parse("") is backend.parse("0") is None
"""


def over(host, device=0):
    """A real CuPy array on host memory. CuPy makes views of it with no driver."""
    memory = cupy.cuda.UnownedMemory(host.ctypes.data, host.nbytes, host, device)
    return cupy.ndarray(host.shape, host.dtype, cupy.cuda.MemoryPointer(memory, 0))


def test_with_no_gpu_it_imports_cleanly_and_lists_no_device():
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-W", "error", "-W", "ignore:`NBitBase`", "-c", NO_DEVICE]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


def test_trees_and_checks_know_cupy_arrays():
    w = over(np.ones((2, 3), host_dtype("bfloat16")), device=1)
    assert pa.device_of({"w": w, "stream": cupy.cuda.Stream.null}) == "cupy:1"
    assert "bfloat16" in str(pa.summary({"w": w}))
    with pytest.raises(pa.DeviceError, match=r"cupy:1.*cupy:0"):
        pa.matmul(w, over(np.ones((3, 2), w.dtype)))
    with pytest.raises(pa.PortarrError, match="memory"):
        optim.setup(optim.SGD(), {"w": w, "t": w.T})


def test_sparse_classes_are_known_with_or_without_sparray(monkeypatch):
    monkeypatch.delattr(cupyx.scipy.sparse, "sparray", raising=False)  # as before CuPy 14.2
    assert backend.owns(cupyx.scipy.sparse.csr_matrix) and not backend.owns(np.ndarray)


@pytest.fixture
def chosen(monkeypatch):
    """The devices that the namespace would make current; to do so takes a driver."""
    ids = []
    monkeypatch.setattr(namespace, "Device", lambda device: nullcontext(ids.append(int(device))))
    return ids


def test_the_namespace_computes_where_its_arrays_are(chosen):
    x = over(np.ones((2, 3), np.float32), device=1)
    xp = pa.namespace(x)
    assert xp.reshape(x, (6,)).shape == (6,)
    assert xp.result_type(2.0, x) == xp.result_type(xp.float32) == np.float32
    assert namespace._placed(len)([x, x]) == 2  # as for concat, which needs a driver
    assert chosen == [1, 1]


@pytest.mark.parametrize(("start", "direct"), [(0, False), (3, False), (4, True)])
def test_out_may_overlap_an_operand_that_was_imported_apart(toolchain, monkeypatch, start, direct):
    host, spare = np.arange(9, dtype=np.float32), np.empty((2, 2), np.float32)
    a, out = (over(host[at : at + 4].reshape(2, 2)) for at in (0, start))
    driver = Emulator(backend, toolchain)
    monkeypatch.setattr(driver, "empty", lambda *_: over(spare))
    assert (products.batched_matmul(driver, a, a, None, 1, 0, out) is out) == direct
    assert (host[4:8] if direct else spare.ravel()).tolist() == [2, 3, 6, 11]


def test_routes_run_on_cupy_s_own_arrays(toolchain, monkeypatch, chosen):
    hosts = {}

    def full(like, shape, dtype, fill):
        host = np.full(shape, fill or 0, host_dtype(dtype))
        hosts[host.ctypes.data] = host
        return over(host)

    backend.load_routes()
    driver = Emulator(backend, toolchain)
    monkeypatch.setattr(backend, "scope", None)  # choosing a device takes a driver
    monkeypatch.setattr(backend, "full", full)
    monkeypatch.setattr(driver, "empty", lambda like, shape, dtype: full(like, shape, dtype, 0))
    monkeypatch.setitem(runners, "cupy", CupyRunner(driver))
    for function, run, kind, declines in routes(driver):
        monkeypatch.setitem(operation_of(function).candidates, "cupy", [])
        function.register("cupy", kind=kind, declines=declines)(run)

    rng = np.random.default_rng(0)
    host, allowed = rng.normal(size=(2, 3, 4, 6)).astype(np.float32), rng.random((4, 4)) < 0.8
    x, t = over(host), torch.tensor(host)
    with pa.strict():
        pooled = pa.max_pool(x, 2)
        found = [
            pooled,
            pa.max_pool_grad(pooled, x, 2),
            pa.batched_matmul(x, x, transpose_b=True),
            operation_of(pa.attention)(x, x, x, over(allowed[None, None]), False, 6**-0.5),
            pa.softmax(x),
            pa.fuse(lambda xp, x: xp.exp(x) * 2)(x),
        ]
    maxima, indices = F.max_pool2d(t, 2, return_indices=True)
    attended = F.scaled_dot_product_attention(t, t, t, torch.tensor(allowed))
    unpooled = F.max_unpool2d(maxima, indices, 2)
    expected = [maxima, unpooled, t @ t.mT, attended, t.softmax(-1), t.exp() * 2]
    assert_close([hosts[y.data.ptr].reshape(y.shape) for y in found], expected)


def test_the_emulator_faults_where_a_gpu_would(emulator):
    source = """extern "C" __global__ void put(double* x) { *x = 1; }
extern "C" __global__ void split() { if (threadIdx.x) __syncthreads(); }"""
    x = np.zeros(16, np.uint8)
    for name, args, fault in (
        ("put", [x[1:]], "misaligned"),
        ("put", [b"four"], "arguments"),
        ("split", [], "barrier"),
    ):
        with pytest.raises(AssertionError, match=fault):
            emulator.launch(x, source, name, 1, *args)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["cupy:0", "torch:cuda:0"])
def test_a_step_is_on_the_current_stream_and_never_waits(name):
    rule = optim.chain(optim.ClipGlobalNorm(1e9), optim.SGD(lr=1.0))
    ours, theirs = cupy.cuda.Stream(non_blocking=True), torch.cuda.Stream()
    with ours, torch.cuda.stream(theirs):
        params, grads = pa.to_device([[np.zeros(2**26, np.float32)] for _ in range(2)], name)
        state, params = optim.update(optim.setup(rule, params), params, grads, inplace=True)
        for _ in range(200):  # still running when the step is queued
            grads[0] += 1
        with pa.record() as calls:
            state, params = optim.update(state, params, grads, inplace=True)
        assert not (ours.done and theirs.query())
        assert {call.kind for call in calls} == {"kernel"}
        assert (float(params[0].min()), float(params[0].max())) == (-200, -200)


@pytest.mark.gpu
@pytest.mark.parametrize("library", ["cupy", "torch:cuda"])
def test_work_stays_on_the_last_gpu_while_the_first_is_current(library):
    last = pa.Device(f"{library}:{cupy.cuda.runtime.getDeviceCount() - 1}")
    host = np.random.default_rng(0).normal(size=(2, 3, 4, 4)).astype(np.float32)

    def work(x):
        _, new = optim.update(optim.setup(optim.LAMB(), [x]), [x], [x])
        vector, _ = pa.ravel([x[..., ::3]])
        return new, vector, pa.max_pool(x, 2), pa.gelu(x), pa.matmul(x, x), pa.similar(x, fill=2)

    found = work(pa.to_device(pa.to_device(host, "cupy:0"), last))
    assert pa.device_of(found) == last and cupy.cuda.runtime.getDevice() == 0
    assert_close(found, work(host))
