import inspect
import threading

import numpy as np
import pytest
import torch

import portarr as pa
from portarr.__main__ import main


@pytest.fixture
def double():
    ran = []

    @pa.op
    def double(x, *others):
        ran.append("generic")
        return x + x

    @double.register("torch", declines=lambda x, *_: "it is a scalar" if x.ndim == 0 else None)
    def native(x, *others):
        ran.append("native")
        return 2 * x

    double.ran = ran
    return double


def test_a_route_is_taken_or_declines_with_its_reason(double):
    taken, declined = (pa.explain(double, torch.ones(shape)) for shape in (1, ()))
    assert (taken.backend, taken.kind, declined.kind) == ("torch", "native", "generic")
    assert "it is a scalar" in declined.reason
    assert double.ran == []
    assert [float(double(x).sum()) for x in (torch.ones(1), torch.ones(()), np.ones(1))] == [2] * 3
    assert double.ran == ["native", "generic", "generic"]


def test_the_latest_route_goes_first(double):
    double.register("torch", kind="kernel")(lambda x: 7)
    assert (double(torch.ones(1)), pa.explain(double, torch.ones(1)).kind) == (7, "kernel")


def test_record_nests_names_the_caller_and_ignores_other_threads(double):
    with pa.record() as outer:
        double(np.ones(1))
        with pa.record() as inner:
            double(torch.ones(1))
            line = inspect.currentframe().f_lineno - 1
            thread = threading.Thread(target=double, args=(np.ones(1),))
            thread.start()
            thread.join()
    double(np.ones(1))
    assert [call.kind for call in outer] == ["generic", "native"]
    assert [(call.op, call.file, call.line) for call in inner] == [("double", __file__, line)]


def test_strict_refuses_before_running_and_ends_with_its_block(double):
    with pytest.raises(pa.FallbackError, match=r"double.*numpy"), pa.strict():
        double(torch.ones(1))
        double(np.ones(1))
    double(np.ones(1))
    assert double.ran == ["native", "generic"]


def test_two_devices_in_one_call(double):
    for other, name in ((np.ones(1), "numpy"), ([torch.ones(1, device="meta")], "torch:meta")):
        with pytest.raises(pa.DeviceError, match=f"torch:cpu and on {name}.*to_device"):
            double(torch.ones(1), other)
    with pytest.raises(pa.ArgumentTypeError, match="no array"):
        double([1.0])


def test_explain_runs_nothing_that_is_not_an_operation():
    with pytest.raises(pa.ArgumentTypeError, match="record"):
        pa.explain(pytest.fail, "ran")


def test_the_command_prints_devices_by_operations(capsys):
    main()
    header, *rows = (line.split() for line in capsys.readouterr().out.splitlines())
    table = {row[0]: dict(zip(header, row, strict=False)) for row in rows if row}
    assert "kernel" in table["max_pool"]["numpy"]
    assert "native" in table["matmul"]["jax:cpu:0"]


@pytest.mark.parametrize(
    ("backend", "package"), [("toygpu", "portarr_toygpu"), ("numpy", "portarr_ext")]
)
def test_a_users_route_goes_before_one_that_a_backend_loads_later(double, backend, package):
    def late(x):
        return "the backend's"

    late.__module__ = f"{package}.routes"
    double.register(backend)(lambda x: "the user's")
    double.register(backend)(late)
    assert double(pa.to_device(np.ones(1, np.float32), backend)) == "the user's"
