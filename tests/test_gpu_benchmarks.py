"""The GPU's benchmarks at toy sizes, where `torch.compile` leaves its function as it is."""

import pytest
import torch

from benchmarks.gpu import KERNELS, LARGE, report, timing
from benchmarks.gpu.contender import measured
from benchmarks.gpu.processes import Processes
from benchmarks.harness import Row


class InThisProcess(Processes):
    def _run(self, caches, name, device, peer, first_only=False):
        facts = measured(name, device, peer, self.toy, bool(first_only))
        return {key: value for part in facts for key, value in part.items()}


@pytest.fixture(autouse=True)
def quickly(monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda f, **options: f)
    monkeypatch.setattr(timing, "ROUNDS", 1)
    monkeypatch.setattr(timing, "QUEUED", 1)


@pytest.mark.parametrize("name", [name for name in LARGE if name != "llama-1"])
def test_every_peer_gives_our_results(name):
    rows = [*report.rows(name, ["numpy"], InThisProcess(toy=True, limit=0))]
    assert [type(row) for row in rows] == [Row] * 5, rows
    assert [row.target is not None for row in rows] == [True, True, False, True, False]
    assert all(row.peer != "itself" for row in rows)


@pytest.mark.parametrize("name", KERNELS)
def test_the_rows_of_single_kernels(name):
    rows = [*report.rows(name, ["numpy"], InThisProcess(toy=True, limit=0))]
    assert len(rows) >= 6 and all(row.ratio > 0 for row in rows)


@pytest.mark.parametrize("results", [[1.0, 2.1], [1.0, float("nan")], [1.0]])
def test_a_peer_with_other_results_is_a_failure_and_no_target_is_met(results):
    workload = {"name": "a sum", "tolerance": 1e-3, "beside": [], "target": 1.0}
    ours = {"workload": workload, "results": [1.0, 2.0], "seconds": 1.0}
    peers = {"right": ours | {"seconds": 4.0}, "wrong": {"results": results, "seconds": 2.0}}
    failure, row = report.compared("numpy", ours, peers)
    assert "wrong" in failure.reason and (row.peer, row.target) == ("right", None)


def test_a_process_that_takes_too_long_is_a_failure_and_is_not_kept(tmp_path):
    (row,) = report.rows("forces", ["numpy"], Processes(True, 0.01, tmp_path))
    assert "over 0.01 s" in str(row) and not [*tmp_path.iterdir()]


def test_what_was_kept_is_not_measured_again(tmp_path):
    first = [*report.rows("forces", ["numpy"], InThisProcess(True, 0, tmp_path))]
    assert [*report.rows("forces", ["numpy"], Processes(True, 0, tmp_path))] == first
