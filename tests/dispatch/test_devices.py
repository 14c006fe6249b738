import pickle
import subprocess
import sys

import array_api_strict
import jax
import mlx.core as mx
import numpy as np
import pytest
import torch

import portarr as pa


def test_spellings():
    for given, full in [
        (" Torch : CPU ", "torch:cpu"),
        ("torch", "torch:cpu"),
        ("torch:cpu:0", "torch:cpu"),
        (torch.device("meta"), "torch:meta"),
        ("jax", "jax:cpu:0"),
        ("jax:cpu", "jax:cpu:0"),
        (jax.devices()[1], "jax:cpu:1"),
        (mx.cpu, "mlx"),
        (mx.default_device(), "mlx"),
        ("array_api_strict:CPU_DEVICE", "array_api_strict"),
        (array_api_strict.Device("device1"), "array_api_strict:device1"),
    ]:
        assert str(pa.Device(given)) == full


def test_every_device_parses_back_hashes_and_pickles():
    found = pa.devices()
    assert {"numpy", "torch:cpu", "torch:meta", "mlx", "jax:cpu:1", "dask"} <= set(found)
    assert [pa.Device(str(d)) for d in found] == pickle.loads(pickle.dumps(found)) == found
    assert pa.best_device() != "torch:meta"


@pytest.mark.parametrize(
    "absent",
    ["torch:cuda:99", "cupy:99", "jax:cpu:9", "numpy:gpu", "nonesuch", "", "os", "a.b", "cpu"],
)
def test_an_absent_device_raises_with_those_that_exist(absent):
    with pytest.raises(pa.DeviceError, match=r"Devices here: .*torch:cpu"):
        pa.to_device(np.ones(1), absent)


def test_cuda_alone_gets_the_full_spellings():
    with pytest.raises(pa.DeviceError, match=r"torch:cuda:0.*cupy:0"):
        pa.Device("cuda")
    with pytest.raises(pa.DeviceError, match="no device"):
        pa.Device(torch.device("cuda:99"))


@pytest.mark.parametrize("wrong", [None, 0, np.ones(1), {"w": 1}])
def test_what_is_no_device_at_all(wrong):
    with pytest.raises(pa.ArgumentTypeError, match="device must be"):
        pa.Device(wrong)


def test_backends_load_on_first_sight_and_no_sooner():
    script = """
import sys, numpy as np, portarr as pa
def loaded():
    return sorted({"torch", "jax", "mlx", "cupy", "dask", "llvmlite"} & set(sys.modules))
assert loaded() == []
pa.to_device({"w": np.ones(2), "f": print}, "numpy", dtype="float32")
assert loaded() == []
import mlx.core as mx
assert pa.device_of(mx.ones(1)) == "mlx" and loaded() == ["mlx"]
import array_api_strict as xp
assert pa.device_of(xp.ones(1, device=xp.Device("device1"))) == "array_api_strict:device1"
assert loaded() == ["mlx"]
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_jax_without_its_cpu_platform():
    script = """
import os
os.environ["JAX_PLATFORMS"] = "other"
import numpy as np, portarr as pa
from jax._src import xla_bridge
xla_bridge.register_backend_factory("other", xla_bridge.make_cpu_client)
assert pa.to_device(np.ones(2, np.float32), "jax").tolist() == [1, 1]
"""
    subprocess.run([sys.executable, "-c", script], check=True)
