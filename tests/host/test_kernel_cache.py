"""No state of the kernel cache changes a result or stops a computation."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from portarr_ext.host.llvm import jit
from portarr_ext.host.runtime.driver import native

START = """
import os, sys, threading, numpy as np, portarr as pa
from portarr import optim

def step():
    x = np.ones(1 << 20, np.float32)
    with pa.strict():
        optim.update(optim.setup(optim.SGD(0.25), x), x, 2 * x, inplace=True)
    return (x == 0.5).all()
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
from portarr_ext.host.runtime.threads import team
print(team(os.getpid()).size, flush=True)
if os.name == "posix":
    if not os.fork():
        os._exit(not step())
    assert os.wait()[1] == 0
"""
    folder = tmp_path / "cache"
    for one in [start(script, folder), start(script, folder)]:
        finish(one)
    written = {path: path.stat().st_mtime_ns for path in folder.iterdir()}
    assert finish(start(script, folder, OMP_NUM_THREADS="1")) == [1]
    assert written and written == {path: path.stat().st_mtime_ns for path in folder.iterdir()}


@pytest.fixture
def double(tmp_path, monkeypatch):
    """Loads a kernel as a new process would, checks it, and says whether it had to be compiled."""
    monkeypatch.setenv("PORTARR_CACHE_DIR", str(tmp_path / "cache"))

    engines = []

    def compiles(factor=2):
        engines.append(compiler := jit._Compiler())
        made, real = [], compiler._object
        compiler._object = lambda text: made.append(text) or real(text)
        monkeypatch.setattr(jit, "_compiler", lambda: compiler)
        assert native(jit.compiled(lambda code, x: code.leave(x * factor), 1), 1)(21) == 21 * factor
        return bool(made)

    return compiles


def test_a_damaged_entry_is_compiled_again_and_mended(double, tmp_path):
    assert double(3)
    (other,) = (tmp_path / "cache").iterdir()
    assert double() and not double()
    (entry,) = set(other.parent.iterdir()) - {other}
    whole = entry.read_bytes()
    for damaged in (b"", whole[:-9], whole[:99] + b"?" * 64 + whole[163:], other.read_bytes()):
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


@pytest.mark.skipif(os.name == "nt", reason="Windows has no fork")
def test_a_fork_while_another_thread_imports_or_compiles(tmp_path):
    script = """
import signal, time
threading.Thread(target=step).start()
for sign in ("portarr_ext.numpy.routes", "llvmlite", "llvmlite.binding.ffi", "compile"):
    if sign == "compile":
        from portarr_ext.host.llvm.jit import _lock as lock
        threading.Thread(target=lambda: [pa.gelu(np.ones(n)) for n in range(1, 40)]).start()
        while lock.acquire(blocking=False):
            lock.release()
            time.sleep(0.001)
    while sign != "compile" and sign not in sys.modules:
        time.sleep(0.001)
    if not os.fork():
        signal.alarm(100)
        os._exit(not step())
print(*(os.wait()[1] for _ in range(4)))
"""
    assert finish(start(script, tmp_path / "cache")) == [0] * 4


@pytest.mark.skipif(os.name == "nt", reason="Windows names that folder itself")
def test_the_cache_is_in_the_users_folder_by_default(tmp_path):
    script = "assert step()"
    home = tmp_path / "home"
    finish(start(script, home, PORTARR_CACHE_DIR="", HOME=str(home), XDG_CACHE_HOME=str(home)))
    assert list(home.rglob("portarr/*.kernel"))


@pytest.mark.parametrize(
    ("fault", "remedy"),
    [
        ("sys.modules['llvmlite'] = None", "portarr[fast]"),
        ("import llvmlite; llvmlite.__version__ = '0.44.0'", "upgrade llvmlite"),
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
