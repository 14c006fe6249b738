"""Plugins installed as pip would leave them, sound and unsound."""

import sys

import numpy as np
import pytest

import portarr as pa
from portarr.__main__ import main
from portarr.dispatch import registry

SOUND = """
from portarr.plugin import Backend

class Acme(Backend):
    protocol = 1
    name = "acme"
    array_types = ()

    def devices(self):
        return {"0": "the first"}

backend = Acme()
"""


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Installs a package that claims a backend's name, beside NumPy's and toygpu's alone."""
    found = registry.entry_points
    wanted = {"numpy", "toygpu", "acme"}
    monkeypatch.setattr(
        registry, "entry_points", lambda group: [e for e in found(group=group) if e.name in wanted]
    )
    known, modules = dict(registry.loaded), []

    def install(package, source, name="acme"):
        module = package.replace("-", "_")
        modules.append(module)
        (tmp_path / f"{module}.py").write_text(source)
        info = tmp_path / f"{module}-1.0.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {package}\nVersion: 1.0\n")
        (info / "entry_points.txt").write_text(f"[portarr.backends]\n{name} = {module}:backend\n")
        monkeypatch.syspath_prepend(tmp_path)
        registry.advertised.cache_clear()
        registry.loaded.pop(name, None)

    yield install
    registry.advertised.cache_clear()
    registry.loaded.pop("acme", None)
    registry.loaded.update(known)
    for module in (*modules, "acme"):
        sys.modules.pop(module, None)


def assert_others_work():
    @pa.op
    def double(x):
        return x + x

    class Unseen:
        w = None

    tree = Unseen()
    tree.w = np.ones(2, np.float32)
    assert pa.to_device(double(pa.to_device(tree, "toygpu").w), "numpy").tolist() == [2, 2]
    assert {"numpy", "toygpu:0"} <= set(pa.devices())
    assert pa.best_device().backend != "acme"


def test_a_plugin_is_imported_only_when_it_is_needed(install):
    install("portarr-acme", SOUND)
    pa.to_device({"w": np.ones(2, np.float32)}, "toygpu")
    assert "portarr_acme" not in sys.modules
    assert pa.Device("ACME") == "acme:0"
    assert "acme:0" in pa.devices()


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("raise RuntimeError('no driver')", "RuntimeError: no driver"),
        ("import acme_runtime", "acme_runtime"),
        ("def (", "SyntaxError"),
        ("", "no attribute 'backend'"),
        (SOUND.replace("protocol = 1", "protocol = 2"), "protocol 2 .* protocol 1"),
        (SOUND.replace("protocol = 1", ""), "protocol None"),
        (SOUND.replace("Acme()", "Acme"), "Backend instance"),
        (SOUND.replace('"acme"', '"other"'), "name is 'acme'"),
    ],
    ids=["raises", "lacks", "syntax", "empty", "newer", "unversioned", "class", "misnamed"],
)
def test_a_broken_plugin_is_named_when_needed_and_disturbs_no_other(install, source, message):
    install("portarr-acme", source)
    for _ in range(2):
        assert_others_work()
        with pytest.raises(pa.DeviceError, match=f"portarr-acme.*{message}"):
            pa.to_device(np.ones(2), "acme:0")


def test_a_plugin_whose_driver_fails_disturbs_no_other(install):
    install(
        "portarr-acme", SOUND.replace('return {"0": "the first"}', "raise OSError('no driver')")
    )
    assert_others_work()
    with pytest.raises(pa.DeviceError, match=r"acme.*no driver"):
        pa.Device("acme")


def test_a_plugin_that_cannot_tell_its_arrays_disturbs_no_other(install):
    install("portarr-acme", SOUND.replace("array_types = ()", "array_types = None"))
    pa.Device("acme")
    assert_others_work()


def test_a_plugin_whose_routes_fail_to_import_is_named(install):
    source = """
import portarr_toygpu, toygpu

class Array(toygpu.Array):
    pass

class Acme(portarr_toygpu.ToyBackend):
    name = "acme"
    array_types = (Array,)
    routes = "portarr_acme_routes"

    def place(self, x):
        return "0"

backend = Acme()
"""
    install("portarr-acme", source)
    pa.Device("acme")
    with pytest.raises(pa.DeviceError, match=r"acme.*portarr_acme_routes"):
        registry.loaded["acme"].load_routes()
    assert_others_work()


def test_an_array_of_a_broken_plugin_is_not_left_behind(install, tmp_path):
    install("portarr-acme", "raise RuntimeError('no driver')")
    (tmp_path / "acme.py").write_text("class Array: pass")
    import acme

    with pytest.raises(pa.DeviceError, match=r"portarr-acme.*no driver"):
        pa.to_device({"w": acme.Array()}, "numpy")


def test_rivals_for_a_name_are_both_reported(install, capsys):
    install("portarr-acme", SOUND)
    install("acme-extras", SOUND)
    with pytest.raises(pa.DeviceError, match="both claim") as caught:
        pa.Device("acme")
    assert_others_work()
    main()
    for report in (str(caught.value), capsys.readouterr().out):
        assert "portarr-acme" in report and "acme-extras" in report


def test_a_rival_does_not_silently_replace_an_installed_backend(install):
    install("portarr-acme", SOUND.replace('"acme"', '"toygpu"'), name="toygpu")
    with pytest.raises(pa.DeviceError, match=r"(?=.*portarr-toygpu)(?=.*portarr-acme)"):
        pa.Device("toygpu")
