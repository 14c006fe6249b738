"""The example plugin. The kit checks its answers; these check that it is the example it claims."""

import ast
import importlib
from pathlib import Path

import numpy as np
import pytest

import portarr as pa
import portarr_toygpu
import toygpu
from portarr.dispatch.op import built_in

HOST = np.ones((2, 2), np.float32)


def test_it_has_no_float64():
    with pytest.warns(pa.PrecisionWarning):
        x = pa.to_device(np.ones(2), "toygpu")
    assert x.dtype == (toygpu.arange(2) / 2).dtype == np.float32
    for wide in (lambda: toygpu.upload(np.ones(2)), lambda: toygpu.astype(x, np.dtype("float64"))):
        with pytest.raises(TypeError, match="no float64"):
            wide()


@pytest.mark.parametrize(
    "read", [np.asarray, np.exp, lambda x: x + HOST, lambda x: HOST @ x, lambda x: x * HOST[0, 0]]
)
def test_nothing_crosses_to_or_from_the_host_unasked(read):
    with pytest.raises(TypeError):
        read(pa.to_device(HOST, "toygpu"))


def test_its_two_devices_do_not_mix():
    a, b = (pa.to_device(HOST, f"toygpu:{index}") for index in (0, 1))
    with pytest.raises(ValueError, match="two devices"):
        toygpu.add(a, b)
    with pytest.raises(pa.DeviceError, match="toygpu:0 and on toygpu:1"):
        pa.matmul(a, b)


def test_its_one_route_is_a_native_product():
    x = pa.to_device(HOST, "toygpu")
    assert pa.explain(pa.matmul, x, x).kind == "native"
    assert "gemm takes" in pa.explain(pa.matmul, x[None], x).reason
    assert [name for name, op in built_in.items() if op.candidates.get("toygpu")] == ["matmul"]


def test_the_manual_quotes_its_routes():
    manual = (Path(__file__).parents[2] / "docs/writing-a-backend.md").read_text()
    quoted = manual.partition("```py\n")[2].partition("```")[0]
    assert quoted and quoted in Path(portarr_toygpu.__file__).with_name("routes.py").read_text()


def test_it_imports_public_names_only():
    imports = [
        node
        for path in Path(portarr_toygpu.__file__).parent.glob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.ImportFrom) and node.module.startswith("portarr")
    ]
    assert imports
    for node in imports:
        assert node.module in ("portarr", "portarr.plugin")
        public = importlib.import_module(node.module).__all__
        assert {alias.name for alias in node.names} <= set(public)


def test_it_replays_a_program_on_either_device_with_its_own_route():
    @pa.compile
    def f(x, a):
        xp = pa.namespace(x)
        return pa.scan(lambda c, _: (pa.matmul(c, x) * a + xp.ones(2), None), x, length=2)[0]

    for device in "toygpu:0", "toygpu:1":
        with pa.record() as calls:
            y = f(pa.to_device(HOST, device), 3.0)
        assert pa.device_of(y) == pa.Device(device)
        assert [call.kind for call in calls if call.op == "matmul"] == ["native"]
        np.testing.assert_array_equal(pa.to_device(y, "numpy"), 43 * HOST)
