"""The GPU's benchmarks at their real sizes: each is lowered for CUDA and compiled, and not run.

PORTARR_BENCHMARKS="gpt2 resnet" takes those in place of the quick ones, and with `-s` prints what
each comes to.
"""

import collections
import os
import time

import numpy as np
import pytest

from benchmarks.gpu import LARGE
from portarr.compiler import compiled
from portarr.dispatch.device import resolve
from portarr.plugin import Kernels, host_dtype
from tests.cuda.emulator import Emulator, for_gpu

NAMES = os.environ.get("PORTARR_BENCHMARKS", "wave leapfrog forces").split()


class Planned(BaseException):
    """It carries a program out of its first call."""


def outside_kernels(program):
    for node in program.nodes:
        yield node
        for body in () if isinstance(node.primitive, Kernels) else node.programs:
            yield from outside_kernels(body)


@pytest.mark.parametrize("target", ["numpy", "torch:cpu"], indirect=True)
@pytest.mark.parametrize("name", NAMES)
def test_it_compiles_and_its_launches_fit(target, monkeypatch, name):
    sources, launches, sizes, prepared = set(), [], [0], compiled.prepared

    backend, place = resolve(target)

    def untouched(shape, dtype):
        return backend.from_host(np.empty(shape, host_dtype(dtype)), place)

    def empty(driver, like, shape, dtype):
        sizes.append((x := untouched(shape, dtype)).nbytes)
        return x

    def start(driver, source, kernel, blocks, threads, args, stream):
        sources.add(source)
        launches.append((blocks, threads, sum(x.nbytes for x in args)))

    def stop(*args):
        raise Planned(prepared(*args)[0].program)

    work = LARGE[name](str(target), False).ours
    monkeypatch.setattr(Emulator, "empty", empty)
    monkeypatch.setattr(Emulator, "start", start)
    begun = time.process_time()
    with monkeypatch.context() as patch, pytest.raises(Planned) as planned:
        patch.setattr(compiled, "prepared", stop)
        work()
    nodes = [*outside_kernels(*planned.value.args)]
    for node in (node for node in nodes if isinstance(node.primitive, Kernels)):
        node.primitive.function(*(untouched(*x.type) for x in node.args))
    lowered = time.process_time()
    assert all(for_gpu(source, "90") for source in sources)
    assert (np.max(launches, axis=0, initial=0) <= (2**31 - 1, 1024, 32764)).all()
    assert launches or name == "attention"
    print(f"\n{name} on {target}: {len(launches)} launches from {len(sources)} sources")
    print(f"{lowered - begun:.1f} s to lower, {time.process_time() - lowered:.1f} s in NVRTC")
    print(f"its largest arena or result has {max(sizes) / 1e6:.0f} MB")
    print(dict(collections.Counter(node.primitive.label for node in nodes)))
