"""A user's install, with no extras, works outside the checkout."""

import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PIP = [sys.executable, "-m", "pip", "--quiet"]

PROGRAM = """
import sys, numpy as np, portarr as pa
from portarr import optim
assert pa.__file__.startswith(sys.prefix)
assert pa.devices() == ["numpy"]
x = np.arange(16, dtype=np.float32).reshape(1, 1, 4, 4)
assert pa.max_pool(x, 2).ravel().tolist() == [5, 7, 13, 15]
loss, grad = pa.value_and_grad(lambda x: pa.namespace(x).sum(pa.conv(x, x)))(x)
state = optim.setup(optim.SGD(lr=0.25), x)
assert np.array_equal(optim.update(state, x, grad)[1], x / 2)
for route in (pa.explain(pa.max_pool, x, 2), pa.explain(optim.update, state, x, x)):
    assert route.kind == "generic" and "portarr[fast]" in route.reason, route
pa.save("x.safetensors", x)
assert np.array_equal(pa.load("x.safetensors"), x)
try:
    pa.to_device(x, "torch")
except pa.DeviceError as error:
    print(error)
"""


def wheel(folder):
    subprocess.run([*PIP, "wheel", "--no-deps", "--wheel-dir", folder, ROOT], check=True)
    (file,) = folder.glob("*.whl")
    assert "portarr/py.typed" in zipfile.ZipFile(file).namelist()
    return file


@pytest.mark.parametrize("source", [wheel, lambda _: f"git+{ROOT.as_uri()}"], ids=["wheel", "git"])
def test_install_with_no_extras(source, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "env"], check=True)
    python = tmp_path / "env/bin/python"
    install = [*PIP, "--python", python, "install", "--no-compile", source(tmp_path)]
    subprocess.run(install, check=True)
    for command, expected in ((["-c", PROGRAM], "portarr[torch]"), (["-m", "portarr"], "max_pool")):
        isolated = [python, "-I", *command]  # from PYTHONPATH, which may lead to the source
        run = subprocess.run(isolated, cwd=tmp_path, capture_output=True, text=True)
        assert run.returncode == 0, run.stderr
        assert expected in run.stdout
