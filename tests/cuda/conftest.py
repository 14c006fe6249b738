import pytest

import portarr as pa
from portarr.plugin import operation_of
from portarr_ext import numpy as numpy_extension
from portarr_ext.cuda.operations import routes
from tests.cuda.emulator import Emulator, Toolchain


@pytest.fixture(scope="session")
def toolchain(tmp_path_factory):
    return Toolchain(tmp_path_factory.mktemp("kernels"))


@pytest.fixture
def emulator(toolchain, monkeypatch):
    """CuPy's routes in place of NumPy's own, running on the CPU."""
    numpy_extension.backend.load_routes()
    driver = Emulator(numpy_extension.backend, toolchain)
    for function, run, kind, declines in routes(driver):
        operation = operation_of(function)
        monkeypatch.setitem(operation.candidates, "numpy", [])
        operation.register("numpy", kind=kind, declines=declines)(run)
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
