"""The pytest plugin: `--device`, the `device` fixture and the closing table.

pytest loads it in every project that has portarr installed. So it imports nothing of portarr, and
yields to a project that has its own `--device` or `device`.
"""

from collections.abc import Generator
from typing import TYPE_CHECKING, Any

import pytest

from portarr_conformance import table

if TYPE_CHECKING:
    from portarr import Device

OPTION = "--portarr-device"


class DeviceFixture:
    """The `device` fixture, as a plugin of its own so that it can be left out."""

    @pytest.fixture
    def device(self, request: pytest.FixtureRequest, portarr_device: "Device") -> "Device":
        """Each portarr device under test. One that is absent fails the test."""
        return type(portarr_device)(getattr(request, "param", portarr_device))


@pytest.fixture
def portarr_device(request: pytest.FixtureRequest) -> "Device":
    """`device`, for projects in which that name means something else."""
    import portarr

    return portarr.Device(getattr(request, "param", "numpy"))


def pytest_addoption(parser: pytest.Parser, pluginmanager: pytest.PytestPluginManager) -> None:
    parser.addoption(
        OPTION,
        action="append",
        metavar="DEVICE",
        help="a portarr device to test; may be repeated. Also spelt --device, if that is free",
    )
    parser.addini("portarr_devices", "the devices to test when no --device is given", type="args")
    # A later fixture hides an earlier one, so only the plugins before this one need a thought.
    if not any(hasattr(plugin, "device") for plugin in pluginmanager.get_plugins()):
        pluginmanager.register(DeviceFixture(), "portarr-device")


@pytest.hookimpl(wrapper=True)
def pytest_load_initial_conftests(args: list[str], parser: pytest.Parser) -> Generator[None]:
    """Read `--device` as ours if, once conftests are loaded, nobody else has declared it."""
    yield
    if any(map(_is_device, args)):
        known, unknown = parser.parse_known_and_unknown_args(args)
        kit = any(name.startswith("portarr_conformance") for name in known.file_or_dir)
        if kit or any(map(_is_device, unknown)):
            args[:] = [OPTION + a.removeprefix("--device") if _is_device(a) else a for a in args]


def _is_device(arg: str) -> bool:
    return arg.partition("=")[0] == "--device"


def chosen_devices(config: pytest.Config) -> list[str]:
    """The devices that the command line names, or else the configuration."""
    return list(dict.fromkeys(config.getoption(OPTION) or config.getini("portarr_devices")))


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "portarr_device" not in metafunc.fixturenames:
        return
    for mark in metafunc.definition.iter_markers("parametrize"):
        names = mark.args[0] if mark.args else mark.kwargs["argnames"]
        names = names.replace(",", " ").split() if isinstance(names, str) else names
        if not {"device", "portarr_device"}.isdisjoint(names):
            return
    if devices := chosen_devices(metafunc.config):
        metafunc.parametrize("portarr_device", devices, indirect=True)


def pytest_terminal_summary(terminalreporter: Any) -> None:
    reports = [report for group in terminalreporter.stats.values() for report in group]
    for device, lines in table.tables(reports):
        terminalreporter.section(f"portarr conformance: {device}")
        for line in lines:
            terminalreporter.line(line)
