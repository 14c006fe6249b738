import pytest

import portarr as pa
from portarr.dispatch.op import Op, built_in
from portarr.plugin import operation_of
from portarr.program.runner import runners
from portarr_ext import numpy as numpy_extension
from portarr_ext import torch as torch_extension
from portarr_ext.cuda import user_graphs
from portarr_ext.cuda.operations import routes
from portarr_ext.cuda.runner import CudaDevices, CupyRunner
from portarr_ext.numpy.routes import network
from portarr_ext.torch.routes import programs
from tests.cuda.emulator import Emulator, Toolchain

GPUS = [pytest.param(name, marks=pytest.mark.gpu) for name in ("cupy:0", "torch:cuda:0")]


@pytest.fixture(scope="session")
def toolchain(tmp_path_factory):
    return Toolchain(tmp_path_factory.mktemp("kernels"))


@pytest.fixture
def emulator(toolchain, monkeypatch):
    """CuPy's routes in place of NumPy's own, running on the CPU."""
    numpy_extension.backend.load_routes()
    driver = Emulator(numpy_extension.backend, toolchain)
    monkeypatch.setattr(user_graphs, "captured_streams", lambda: driver.captured_streams)
    inner = [x for x in vars(network).values() if isinstance(x, Op)]
    for operation in (*built_in.values(), *inner):
        monkeypatch.setitem(operation.candidates, "numpy", [])
    for function, run, kind, declines in routes(driver):
        operation_of(function).register("numpy", kind=kind, declines=declines)(run)
    yield driver
    driver.check_margins()


@pytest.fixture(params=["numpy", pytest.param("cupy:0", marks=pytest.mark.gpu)])
def on(request):
    """Puts a tree where CuPy's routes take it: on the emulator, or on a GPU."""
    if request.param == "numpy":
        request.getfixturevalue("emulator")
    device = pa.Device(request.param)
    with pa.strict():
        yield lambda tree: pa.to_device(tree, device)


@pytest.fixture(params=["numpy", "torch:cpu", "foreach", *GPUS])
def target(request, emulator, monkeypatch):
    """A device whose programs take CUDA kernels, or torch's fallback for them."""
    torch_extension.backend.load_routes()
    if request.param == "numpy":
        monkeypatch.setitem(runners, "numpy", CupyRunner(emulator))
    elif request.param in ("torch:cpu", "foreach"):
        driver = Emulator(torch_extension.backend, emulator.toolchain)
        driver.captured_streams = emulator.captured_streams
        monkeypatch.setitem(runners, "torch", runner := programs.TorchRunner(CudaDevices(driver)))
        runner.gpu_type, reason = "cpu", "CuPy is absent" if request.param == "foreach" else None
        monkeypatch.setattr(programs, "missing", lambda gpu: reason)
        return pa.Device("torch:cpu")
    return pa.Device(request.param)
