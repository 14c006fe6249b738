"""The plugin as other projects meet it: in a pytest of their own, in their own folder."""

import re

import pytest

OWN_OPTION = """
    import pytest

    def pytest_addoption(parser):
        parser.addoption("--device")

    @pytest.fixture
    def device(request):
        return "their " + request.config.getoption("--device")
"""
OWN_HOOK = """
    def pytest_addoption(parser):
        parser.addoption("--device")

    def pytest_generate_tests(metafunc):
        metafunc.parametrize("device", ["their " + metafunc.config.getoption("--device")])
"""
THEIR_TEST = """
    import sys

    def test_it(device):
        assert device == "their phone"
        assert not {"numpy", "portarr"} & sys.modules.keys()
"""


@pytest.mark.parametrize(
    ("args", "files"),
    [
        ([], {"conftest": OWN_OPTION}),
        ([], {"conftest": OWN_HOOK}),
        (["-p", "theirs"], {"theirs": OWN_OPTION}),
    ],
    ids=["fixture", "hook", "plugin"],
)
def test_a_project_keeps_its_own_device_and_imports_nothing(run, args, files):
    code, output = run("--device", "phone", *args, test_theirs=THEIR_TEST, **files)
    assert code == 0 and "1 passed" in output and "portarr" not in output, output


LIBRARY_TEST = """
    import pytest
    import portarr as pa

    def test_each(device):
        assert isinstance(device, pa.Device)
        print("got", device)

    @pytest.mark.parametrize("device", ["toygpu:1"], indirect=True)
    def test_chosen(device):
        assert device.backend == "toygpu"

    @pytest.mark.parametrize("device_count", [2])
    def test_similar_name(device, device_count):
        assert device_count == 2
"""


def test_a_library_gets_each_device_and_an_absent_one_fails(run):
    code, output = run(
        "-s",
        "--device",
        "toygpu",
        "--device=nowhere",
        test_library=LIBRARY_TEST,
        conftest=NO_FRAMEWORKS,
    )
    assert code == 1 and "3 passed, 2 errors" in output, output
    assert "got toygpu:0" in output and "there is no device 'nowhere'" in output


def test_devices_come_from_the_configuration_or_are_numpy(run):
    assert "got numpy" in run("-s", test_library=LIBRARY_TEST)[1]
    assert "got toygpu:1" in run("-s", "-o", "portarr_devices=toygpu:1")[1]


NO_FRAMEWORKS = """
    import sys
    sys.modules.update(dict.fromkeys("torch jax mlx cupy dask optax array_api_strict".split()))
"""


def test_the_kit_runs_from_any_folder_without_torch_or_jax_and_ends_with_a_table(run):
    args = "-p", "bare", "--pyargs", "portarr_conformance", "--device", "toygpu"
    code, output = run(*args, "-k", "test_take or matmul", bare=NO_FRAMEWORKS, conftest=OWN_OPTION)
    assert code == 0, output
    table = output.partition("portarr conformance: toygpu:0")[2]
    assert re.search(r"^namespace +\d+ passed$", table, re.M), output
    assert re.search(r"^operation +native +kernel +generic$", table, re.M), output
    assert re.search(r"^matmul +\d+ passed +- +\d+ passed$", table, re.M), output
