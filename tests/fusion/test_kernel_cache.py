"""No state of the kernel cache changes a result or stops a computation."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from portarr.fusion.table import stages
from portarr_ext.host import jit
from portarr_ext.host.fusion.llvm import lanes

ROOT = Path(__file__).parents[2]

START = """
import os, sys, threading, numpy as np, portarr as pa
from portarr import optim

def step():
    x = np.ones(1 << 20, np.float32)
    with pa.strict():
        optim.update(optim.setup(optim.SGD(0.25), x), x, 2 * x, inplace=True)
    return (x == 0.5).all()

def compilations():
    modules = [module for name, module in sys.modules.items() if name.startswith("portarr_kernel")]
    return sum(len(module.run.stats.cache_misses) for module in modules if hasattr(module, "run"))
"""


def start(script, folder, **settings):
    environment = os.environ | {"PORTARR_CACHE_DIR": str(folder), **settings}
    command = [sys.executable, "-c", START + script]
    return subprocess.Popen(command, env=environment, cwd=folder.parent, stdout=-1, stderr=-1)


def finish(process):
    try:
        printed, errors = process.communicate(timeout=120)
    finally:
        process.kill()
    assert process.returncode == 0 and b"Traceback" not in errors, errors.decode()
    return [*map(int, printed.split())]


def test_processes_share_the_cache_fork_and_honour_the_thread_limit(tmp_path):
    script = """
assert step()
print(compilations(), threading.active_count(), flush=True)
if not os.fork():
    os._exit(not step())
assert os.wait()[1] == 0
"""
    folder = tmp_path / "cache"
    assert max(finish(one)[0] for one in [start(script, folder), start(script, folder)]) > 0
    assert finish(start(script, folder, OMP_NUM_THREADS="1")) == [0, 1]


def test_an_edit_to_whatever_a_kernel_imports_compiles_it_again(tmp_path):
    for package in ("portarr", "portarr_ext"):
        shutil.copytree(ROOT / package, tmp_path / package)
    script = """
assert pa.__file__.startswith(os.getcwd())
y = pa.fuse(lambda xp, x: (x - xp.min(x)) / xp.max(x))(np.array([2.0, 4.0]))
assert y.tolist() == [0, 0.5]
print(compilations())
"""
    folder = tmp_path / "cache"
    assert finish(start(script, folder)) > [0]
    # One that the source names, and one that it reaches only through others.
    for shaper in (stages, lanes.store):
        file = tmp_path / f"{shaper.__module__.replace('.', '/')}.py"
        file.write_text(file.read_text() + "EDITED = True\n")
        assert finish(start(script, folder)) > [0]


def test_a_process_that_outlives_an_upgrade_leaves_no_kernel_of_the_old_code(tmp_path):
    for package in ("portarr", "portarr_ext"):
        shutil.copytree(ROOT / package, tmp_path / package)
    (shaper := tmp_path / "portarr" / "shaper.py").write_text("FACTOR = 2")
    script = """
import pathlib, portarr.shaper
{}
from portarr_ext.host import jit
print(jit.load("from portarr.shaper import FACTOR\\nrun = kernel(lambda x: FACTOR * x)").run(1))
"""
    upgrade = f"pathlib.Path({str(shaper)!r}).write_text('FACTOR = 30')"
    assert finish(start(script.format(upgrade), tmp_path / "cache")) == [2]
    assert finish(start(script.format(""), tmp_path / "cache")) == [30]


@pytest.fixture
def double(tmp_path, monkeypatch):
    """Loads a kernel as a new process would, checks it, and says whether it had to be compiled."""
    monkeypatch.setenv("PORTARR_CACHE_DIR", str(tmp_path / "cache"))

    def compiles(factor=2):
        module = jit.load.__wrapped__(f"@kernel\ndef run(x):\n    return {factor} * x")
        del sys.modules[module.__name__]
        with monkeypatch.context() as patch:
            patch.setitem(sys.modules, module.__name__, module)
            assert module.run(21) == 21 * factor
        return bool(module.run.stats.cache_misses)

    return compiles


def test_a_damaged_entry_is_compiled_again_and_mended(double, tmp_path):
    assert double(3)
    (other,) = (tmp_path / "cache").iterdir()
    assert double() and not double()
    (entry,) = set(other.parent.iterdir()) - {other}
    whole = entry.read_bytes()
    for damaged in (b"", whole[:-9], whole[:999] + bytes(512) + whole[1511:], other.read_bytes()):
        entry.write_bytes(damaged)
        assert double() and not double()
    entry.unlink()
    entry.mkdir()
    assert double() and set(other.parent.iterdir()) == {entry, other}


def test_a_cache_that_cannot_be_made_is_done_without(double, tmp_path):
    (tmp_path / "cache").touch()
    assert double() and double()


def test_a_cache_that_cannot_be_written_is_read(double, monkeypatch):
    def refuse(path, data):
        raise PermissionError(path)  # as file modes would, for any user but root

    assert double()
    monkeypatch.setattr(Path, "write_bytes", refuse)
    assert not double() and double(3) and double(3)


def test_a_fork_while_another_thread_imports_or_compiles(tmp_path):
    script = """
import signal, time
threading.Thread(target=step).start()
for sign in ("portarr_ext.numpy.routes", "numba", "portarr_ext.host.fusion.llvm.loops", "compile"):
    if sign == "compile":
        from numba.core.compiler_lock import global_compiler_lock as lock
        threading.Thread(target=pa.softmax, args=[np.ones(3)]).start()
        while lock._lock.acquire(blocking=False):
            lock._lock.release()
            time.sleep(0.001)
    while sign != "compile" and sign not in sys.modules:
        time.sleep(0.001)
    if not os.fork():
        signal.alarm(100)
        os._exit(not step())
print(*(os.wait()[1] for _ in range(4)))
"""
    assert finish(start(script, tmp_path / "cache")) == [0] * 4


def test_numba_alone_is_enough(tmp_path):
    script = """
sys.modules.update(platformdirs=None, threadpoolctl=None)
x = np.ones((512, 256), np.float32)
assert step() and (pa.linear(x, x) == 256).all()
"""
    home = tmp_path / "home"
    finish(start(script, home, PORTARR_CACHE_DIR="", HOME=str(home), XDG_CACHE_HOME=str(home)))
    assert list(home.rglob("portarr/*.kernel"))


@pytest.mark.parametrize(
    ("fault", "remedy"),
    [
        ("sys.modules['numba'] = None", "portarr[fast]"),
        ("import numba; numba.__version__ = '0.60.0'", "upgrade numba"),
        ("os.environ['NUMBA_DISABLE_JIT'] = '1'", "NUMBA_DISABLE_JIT"),
    ],
)
def test_the_first_large_call_that_loses_a_kernel_warns(tmp_path, fault, remedy):
    script = f"""
{fault}
import warnings
small, large = np.ones(2), np.ones((512, 512))
with warnings.catch_warnings(record=True) as caught, pa.record() as calls:
    warnings.simplefilter("always")
    assert pa.softmax(small).tolist() == [0.5, 0.5]
    optim.update(optim.setup(optim.SGD(), small), small, small)
    assert all(call.kind == "generic" and {remedy!r} in call.reason for call in calls)
    pa.matmul(large, large)  # which would take no kernel anyway
    assert not caught
    pa.softmax(large), pa.gelu(large)
(warning,) = caught
assert warning.category is pa.PortarrWarning and {remedy!r} in str(warning.message)
"""
    finish(start(script, tmp_path / "cache"))


@pytest.mark.parametrize(("setting", "remedy"), [("TMPDIR", "set TMPDIR"), ("PATH", "g++")])
def test_mlx_steps_where_it_cannot_build_a_kernel(tmp_path, setting, remedy):
    script = f"""
import mlx.core as mx
mx.set_default_device(mx.cpu)
x = mx.ones(1 << 18)
with pa.record() as calls:
    assert mx.all(optim.update(optim.setup(optim.SGD(0.25), x), x, 2 * x)[1] == 0.5)
assert calls[0].kind == "native" and {remedy!r} in calls[0].reason
"""
    (file := tmp_path / "file").touch()
    finish(start(script, tmp_path / "cache", **{setting: str(file)}))
