"""Each test has a process of its own, whose helper threads are counted and timed from outside."""

import os
import subprocess
import sys

import pytest

from portarr_ext.host.runtime import cores

START = """
import os, time
import numpy as np, portarr as pa
from portarr_ext.host.runtime import cores, threads

x = np.ones((512, 512), np.float32)
f = pa.compile(lambda x: pa.softmax(pa.gelu(x)))

def helpers():
    assert np.allclose(f(x), 1 / 512)
    return threads.team(os.getpid()).size - 1

def others_share():
    "The CPU time of other threads during calls, as a fraction of the caller's."
    f(x), time.sleep(0.2)
    whole, mine = time.process_time(), time.thread_time()
    while time.thread_time() < mine + 0.3:
        f(x)
    return (time.process_time() - whole) / (time.thread_time() - mine) - 1
"""

pytestmark = pytest.mark.skipif(cores.count() < 2, reason="one core needs no limit")


def run(script, before=""):
    unlimited = {name: text for name, text in os.environ.items() if "NUM_THREADS" not in name}
    quiet = unlimited | {"OPENBLAS_THREAD_TIMEOUT": "4"}
    subprocess.run([sys.executable, "-c", before + START + script], check=True, env=quiet)


def test_threadpoolctl_before_and_after_compiling():
    run("""
from threadpoolctl import threadpool_limits
with threadpool_limits(1):
    assert helpers() == 0
assert helpers() > 0
for api in None, "portarr":
    with threadpool_limits(1, api):
        assert others_share() < 0.05
""")


def test_torchs_limit_holds_for_numpy_too_and_in_every_thread():
    pytest.importorskip("torch")
    run("""
import torch
from concurrent.futures import ThreadPoolExecutor
torch.set_num_threads(1)
assert helpers() == ThreadPoolExecutor().submit(helpers).result() == 0
torch.set_num_threads(2)
assert helpers() == 1
torch.set_num_threads(1)
x = torch.ones(512, 512)
assert others_share() < 0.05
""")


@pytest.mark.parametrize(
    ("membership", "files", "quotas"),
    [
        ("0::/", {"cpu.max": "150000 100000"}, [2]),
        ("0::/", {"cpu.max": "max 100000"}, []),
        ("0::/pod/app", {"pod/app/cpu.max": "max 100000", "pod/cpu.max": "50000 100000"}, [1]),
        ("0::/outside/the/container", {"cpu.max": "400000 100000"}, [4]),
        *(
            (
                "5:memory:/docker/a1\n4:cpu,cpuacct:/docker/a1",
                {"cpu,cpuacct/cpu.cfs_quota_us": quota, "cpu,cpuacct/cpu.cfs_period_us": "100000"},
                quotas,
            )
            for quota, quotas in [("300000", [3]), ("-1", [])]
        ),
    ],
)
def test_quotas_of_control_groups(membership, files, quotas, tmp_path, monkeypatch):
    for name, text in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(cores, "_GROUPS", tmp_path)
    monkeypatch.setattr(cores, "_MEMBERSHIP", tmp_path / "membership")
    assert [*cores._quotas()] == quotas


def test_a_containers_quota_that_changes(tmp_path):
    (tmp_path / "membership").write_text("0::/\n")
    run(f"""
from pathlib import Path
cores._GROUPS = Path({str(tmp_path)!r})
cores._MEMBERSHIP = cores._GROUPS / "membership"

def set_quota(text):
    (cores._GROUPS / "cpu.max").write_text(text)
    time.sleep(1)

set_quota("100000 100000")
assert helpers() == 0
set_quota("200000 100000")
f = pa.compile(lambda x: pa.softmax(pa.gelu(x)))
assert helpers() == 1
set_quota("50000 100000")
assert others_share() < 0.05
""")


@pytest.mark.skipif(sys.platform != "linux", reason="it reads the state of threads from /proc")
def test_helpers_beyond_a_lowered_limit_sleep():
    run("""
from pathlib import Path
cores.count = cores.allowed = lambda: 4
pa.compile(lambda x: x + 1)(x[0])
before = {*Path("/proc/self/task").iterdir()}
assert helpers() == 3
started = sorted({*Path("/proc/self/task").iterdir()} - before, key=lambda task: int(task.name))
nanoseconds = lambda: [int((task / "schedstat").read_text().split()[0]) for task in started]
cores.allowed = lambda: 2
for _ in range(500):
    f(x)
earlier = nanoseconds()
for _ in range(500):
    f(x)
assert sum(now > then for now, then in zip(nanoseconds(), earlier)) == 1
""")


def test_under_gevent():
    pytest.importorskip("gevent")
    run(
        """
assert helpers() > 0
assert [job.get() for job in [gevent.spawn(helpers) for _ in range(3)]] == [helpers()] * 3
""",
        before="import gevent.monkey; gevent.monkey.patch_all()",
    )


@pytest.mark.skipif(sys.platform == "darwin", reason="macOS counts its fast cores itself")
@pytest.mark.parametrize(
    ("capacities", "fast"), [([1024, 870, 870, 280, 280], 3), ([1024] * 4, 4), ([], 0)]
)
def test_efficiency_cores_are_left_out(capacities, fast, tmp_path, monkeypatch):
    for number, capacity in enumerate(capacities):
        (tmp_path / f"cpu{number}").mkdir()
        (tmp_path / f"cpu{number}" / "cpu_capacity").write_text(f"{capacity}\n")
    monkeypatch.setattr(cores, "_CPUS", tmp_path)
    assert cores._fast_cores.__wrapped__() == fast
