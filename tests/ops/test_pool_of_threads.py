import subprocess
import sys
import threading
import weakref

import numpy as np
import pytest
from threadpoolctl import threadpool_info

from portarr_ext.host import threads


@pytest.fixture(autouse=True)
def three_threads(monkeypatch):
    monkeypatch.setattr(threads, "count", lambda: 3)


@pytest.mark.parametrize(("size", "grain"), [(0, 1), (1, 1), (100, 1), (100, 33), (100, 51)])
def test_parts_cover_the_range_once(size, grain):
    seen = []
    threads.split(lambda start, stop: seen.extend(range(start, stop)), size, grain)
    assert sorted(seen) == list(range(size))


def test_an_error_in_another_thread_reaches_the_caller():
    failed, caller = threading.Event(), threading.current_thread()

    def work(start, stop):
        if threading.current_thread() is not caller:
            failed.set()
            raise KeyError(start)
        failed.wait(10)

    with pytest.raises(KeyError):
        threads.split(work, 2)


def test_no_thread_keeps_the_work_alive():
    both, x = threading.Barrier(3, timeout=10), np.ones(1)
    gone = threading.Event()
    weakref.finalize(x, gone.set)
    threads.split(lambda start, stop, x=x: both.wait(), 3)
    del x
    assert gone.wait(10)


def test_work_is_not_kept_alive_behind_another_callers():
    everyone, x = threading.Barrier(4, timeout=10), np.ones(1)

    def occupy(start, stop):
        everyone.wait()
        everyone.wait()

    other = threading.Thread(target=threads.split, args=(occupy, 3))
    other.start()
    everyone.wait()
    threads.split(lambda start, stop, x=x: None, 3)
    x = weakref.ref(x)
    kept = x()
    everyone.wait()
    other.join()
    assert kept is None


def test_the_first_use_may_come_as_python_exits():
    script = """
import os
from portarr_ext.host import threads
class Last:
    def __del__(self, split=threads.split, write=os.write):
        split(lambda start, stop: write(1, b"." * (stop - start)), 8)
last = Last()
"""
    assert subprocess.check_output([sys.executable, "-c", script], timeout=60) == b"." * 8


def test_blas_is_held_to_one_thread_and_restored():
    def counts():
        found = threadpool_info()
        return [pool["num_threads"] for pool in found if "numpy" in pool["filepath"]]

    before, seen = counts(), []
    threads.split(lambda *_: seen.append(counts()), 2, blas=True)
    assert (seen, counts()) == ([[1] * len(before)] * 2, before)
