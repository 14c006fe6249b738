"""The pytest plugin: `--device` and the `device` fixture."""

import pytest

import portarr as pa


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--device", action="append", help="a portarr device to test; may be repeated")
    parser.addini("portarr_devices", "the devices to test when no --device is given", type="args")


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    marks = metafunc.definition.iter_markers("parametrize")
    if "device" in metafunc.fixturenames and not any("device" in mark.args[0] for mark in marks):
        config = metafunc.config
        names = config.getoption("--device") or config.getini("portarr_devices") or ["numpy"]
        metafunc.parametrize("device", names, indirect=True)


@pytest.fixture
def device(request: pytest.FixtureRequest) -> pa.Device:
    """Each device under test. One that is absent fails the test."""
    return pa.Device(request.param)
