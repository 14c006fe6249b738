"""Working memory, loaded code and the disk cache do not grow with the number of signatures."""

import gc
import os
import tracemalloc
import weakref

import numpy as np

import portarr as pa
from portarr_conformance import assert_close
from portarr_ext.host.llvm import jit, store
from portarr_ext.host.runtime import script


def test_signatures_share_their_working_memory(monkeypatch):
    monkeypatch.setattr(script, "_MOST_KEPT", 1 << 20)
    f = pa.compile(lambda x, w: pa.namespace(x).sum(pa.gelu(x @ w) @ w.T))
    x, w = np.ones((1100, 8), np.float32), np.ones((8, 2048), np.float32)

    def held(lengths):
        for length in lengths:
            assert_close(f(x[:length], w), length * 8 * 8 * 2048, rtol=1e-3)
        return tracemalloc.get_traced_memory()[0]

    script.release()
    f(x[:4], w)
    tracemalloc.start()
    try:
        one, many = held([1100]), held(range(1000, 1100, 20))
        f = None
        gc.collect()
        assert held([]) < one / 2
    finally:
        tracemalloc.stop()
    assert x.nbytes * 256 < one and many < 1.5 * one


def test_code_is_freed_with_its_last_user(monkeypatch):
    monkeypatch.setattr(jit, "_EACH_ENGINE", 1)
    monkeypatch.setattr(compiler := jit._compiler(), "_latest", compiler._engine())
    first, second = (
        compiler.loaded(f'define i64 @"{jit._NAME}"() {{ ret i64 {n} }}') for n in (1, 2)
    )
    engine = weakref.ref(first.engine)
    assert engine() is not second.engine
    compiler._latest = second.engine
    monkeypatch.undo()
    del first
    assert engine() is None


def test_the_disk_cache_keeps_what_was_used_last(tmp_path, monkeypatch):
    paths = [tmp_path / f"portarr_{i}.kernel" for i in range(21)]
    for i, path in enumerate(paths[:20]):
        store.write(path, bytes(1000))
        os.utime(path, (i, i))
    (tmp_path / "another.txt").write_bytes(bytes(50_000))
    monkeypatch.setattr(store, "MOST_BYTES", 10_000)
    monkeypatch.setattr(store, "TRIM_EVERY", 1)
    assert store.read(paths[0]) == bytes(1000)
    store.write(paths[20], bytes(1000))
    assert {*tmp_path.iterdir()} == {tmp_path / "another.txt", paths[0], *paths[15:]}
