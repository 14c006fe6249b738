"""The example plugin. The kit checks its answers; these check that it is the example it claims."""

from pathlib import Path

import numpy as np
import pytest

import portarr as pa
import portarr_toygpu
import toygpu
from portarr import optim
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


def test_the_manual_quotes_it():
    manual = (Path(__file__).parents[2] / "docs/writing-a-backend.md").read_text()
    source = "".join(x.read_text() for x in Path(portarr_toygpu.__file__).parent.glob("*.py"))
    quoted = [block.partition("```")[0] for block in manual.split("```py\n")[1:]]
    assert quoted and all(block in source for block in quoted)


def test_its_runner_fuses_programs_and_steps():
    x = pa.to_device(3 * HOST, "toygpu")
    f = pa.compile(lambda x: pa.namespace(x).sqrt(x * x + 16) / 2)
    assert [node.primitive.name for node in f.program(x).nodes] == ["toy_kernel"]
    np.testing.assert_array_equal(pa.to_device(f(x), "numpy"), 2.5 * HOST)
    state = optim.setup(optim.Momentum(lr=0.5), x)
    assert pa.explain(optim.update, state, x, x).kind == "kernel"
    np.testing.assert_array_equal(pa.to_device(optim.update(state, x, x)[1], "numpy"), 1.5 * HOST)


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
