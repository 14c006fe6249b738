"""From the contenders' measurements to the rows of a table."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from benchmarks.gpu import KERNELS
from benchmarks.gpu.contender import Facts, difference
from benchmarks.gpu.processes import Processes
from benchmarks.harness import Row

COMPILER = "torch.compile"
"""The peer whose first call is the one to beat."""


class Failure(NamedTuple):
    work: str
    reason: str

    def __str__(self) -> str:
        return f"| {self.work} | failed: {self.reason} | | | |"


def rows(name: str, devices: Sequence[str], processes: Processes) -> Iterator[Row | Failure]:
    """All that is measured under one name."""
    ours = {x: processes.measure(name, x, twice=name not in KERNELS) for x in devices}
    yield from _failures(name, ours)
    if name in KERNELS:
        yield from (Row(**x) for facts in ours.values() for x in facts.values() if type(x) is dict)
        return
    ours = {device: facts for device, facts in ours.items() if "first" in facts}
    if not ours:
        return
    # A peer's process builds our arrays too. On CuPy they are in no peer's count of memory.
    beside = "numpy" if processes.toy else "cupy:0"
    names = next(iter(ours.values()))["workload"]["peers"]
    peers = {x: processes.measure(name, beside, x, twice=x == COMPILER) for x in names}
    yield from _failures(name, peers)
    for device, facts in ours.items():
        yield from compared(device, facts, peers)


def _failures(name: str, contenders: Mapping[str, Facts]) -> Iterator[Failure]:
    for label, facts in contenders.items():
        if "failure" in facts:
            yield Failure(f"{name}, {label}", facts["failure"])


def compared(device: str, ours: Facts, peers: Mapping[str, Facts]) -> Iterator[Row | Failure]:
    """The rows of one device. A peer counts only if it gave portarr's results on three calls."""
    workload, agreeing = ours["workload"], {}
    title = f"{workload['name']}, {device}"
    for name, theirs in peers.items():
        if "results" in ours and "results" in theirs:
            if (apart := difference(ours["results"], theirs["results"])) <= workload["tolerance"]:
                agreeing[name] = theirs
            else:
                yield Failure(title, f"its results differ from those of {name} by {apart:.2g}")
    rivals = {name: facts for name, facts in agreeing.items() if name not in workload["beside"]}
    # A target is against the fastest of all its peers.
    whole = all("seconds" in rivals.get(x, ()) for x in peers if x not in workload["beside"])
    compiler = {name: facts for name, facts in agreeing.items() if name == COMPILER}
    yield from _least(title, ours, "seconds", rivals, workload["target"] if whole else None)
    yield from _least(f"first call, cold, {title}", ours, "first", compiler, 1.0)
    yield from _least(f"first call, warm, {title}", ours, "warm", compiler)
    if compiler and "warm" in ours:
        cold = compiler[COMPILER]["first"]
        yield Row(f"first call, warm, {title}", ours["warm"], f"{COMPILER}, cold", cold, 0.25)
    yield from _least(f"peak memory, {title}", ours, "memory", rivals, unit="B")


def _least(
    title: str,
    ours: Facts,
    key: str,
    peers: Mapping[str, Facts],
    target: float | None = None,
    unit: str = "s",
) -> Iterator[Row]:
    """Our figure beside the least of the peers', or beside itself if they have none."""
    if key in ours:
        theirs = [(facts[key], name) for name, facts in peers.items() if key in facts]
        best, name = min(theirs, default=(ours[key], "itself"))
        yield Row(title, ours[key], name, best, target if theirs else None, unit)
