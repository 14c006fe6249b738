"""A library that portarr cannot use gets one clear error, and harms no other."""

import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

from portarr_ext.floors import FLOORS

REFUSED = """
import numpy as np, portarr as pa, pytest
from portarr import optim

def refused(name, x, other, remedy):
    host = np.ones(2, np.float32)
    for use in (
        lambda: pa.relu(x),
        lambda: pa.to_device({"w": x}, "numpy"),
        lambda: pa.to_device(host, name),
        lambda: optim.setup(optim.SGD(), [x]),
    ):
        with pytest.raises(pa.DeviceError, match=remedy):
            use()
    assert pa.to_device({"w": host, "other": other}, "toygpu")["other"] == other
    assert name not in [device.backend for device in pa.devices()]
"""


def test_a_library_below_its_floor():
    script = """
import cupy, dask.array, jax, mlx.core, torch
memory = cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(64, 8, None, 0), 0)
cases = [
    ("torch", torch, "2.5.1+cu124", torch.ones(2), torch.float32),
    ("jax", jax, "0.7.2", jax.numpy.ones(2), jax.devices()[0]),
    ("mlx", mlx.core, "0.9.0.dev1", mlx.core.ones(2), mlx.core.float32),
    ("dask", dask, "2025.9.1", dask.array.ones(2), dask.sizeof.sizeof),
    ("cupy", cupy, "13.5.1", cupy.ndarray(2, "f", memory), cupy.add),
]
for _, library, version, *_ in cases:
    library.__version__ = version
for name, _, _, x, other in cases:
    refused(name, x, other, f"^portarr needs {name} .*; upgrade {name}$")
for use in (
    lambda: pa.Device(torch.device("cpu")),
    lambda: optim.as_torch(optim.SGD(), []),
    lambda: pa.leaves(torch.nn.Linear(1, 1)),
):
    with pytest.raises(pa.DeviceError, match="upgrade torch"):
        use()
"""
    subprocess.run([sys.executable, "-c", REFUSED + script], check=True)


def test_dask_with_query_planning():
    script = """
import sys, dask.array
sys.modules.update(torch=None, jax=None, cupy=None)  # slow to import
refused("dask", dask.array.ones(2), dask.sizeof.sizeof, "set array.query-planning to False")
"""
    environment = os.environ | {"DASK_ARRAY__QUERY_PLANNING": "True"}
    subprocess.run([sys.executable, "-c", REFUSED + script], env=environment, check=True)


def test_the_extras_ask_for_the_floors():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    for name, floor in FLOORS.items():
        extra = project["optional-dependencies"]["fast" if name == "llvmlite" else name]
        asked = {*re.findall(rf"{name}\S*>=([\d.]+)", " ".join(extra))}
        assert asked == {floor}, name
