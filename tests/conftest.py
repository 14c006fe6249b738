import signal

import pytest

from portarr.dispatch.cache import Plans
from portarr_ext.host.llvm.jit import Cpu


@pytest.fixture(autouse=True, scope="session")
def ctrl_c_raises():
    """A shell's background job starts with Ctrl-C ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.fixture(params=[(16, 32), (32, 16), (64, 32)], ids=["NEON", "AVX2", "AVX-512"])
def tiles(request, monkeypatch):
    """Kernels shaped for each kind of CPU. Any can run them all."""
    size, registers = request.param
    monkeypatch.setattr(Cpu, "lanes", lambda _, dtype: size // (8 if dtype == "float64" else 4))
    monkeypatch.setattr(Cpu, "registers", registers)
    # Or a call would find the plan that an earlier test made for another CPU.
    get, add = Plans.get, Plans.add
    monkeypatch.setattr(Plans, "get", lambda own, key: get(own, (size, key)))
    monkeypatch.setattr(Plans, "add", lambda own, key, plan: add(own, (size, key), plan))
