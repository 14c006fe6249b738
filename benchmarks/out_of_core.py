"""Pooling an array four times the size of a Dask cluster's memory."""

import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import dask.array as da
import numpy as np
import psutil
from distributed import Client, LocalCluster

import portarr as pa
from benchmarks.harness import Row, show

WORKERS, LIMIT = 2, 600_000_000
SHAPE = 1, 1, 36_000, 36_000  # 5.2 GB of float32
CHUNKS = {"strips": (160, 36_000), "squares": (2400, 2400)}  # 23 MB each


def image(chunk: tuple[int, int]) -> Any:
    """The array, made in the workers. Making it is part of every contender's time."""
    return da.random.default_rng(0).random(SHAPE, dtype=np.float32, chunks=(1, 1, *chunk))


def _strided_maximum(x: Any) -> Any:
    """The quickest way in plain NumPy: one axis at a time. It drops a border of two."""
    x = np.maximum(np.maximum(x[..., 1:-3:2, :], x[..., 2:-2:2, :]), x[..., 3:-1:2, :])
    return np.maximum(np.maximum(x[..., 1:-3:2], x[..., 2:-2:2]), x[..., 3:-1:2])


def by_hand(x: Any) -> Any:
    """The same pool in Dask alone. It needs chunks whose sizes the stride divides."""
    bordered = da.overlap.overlap(x, depth={2: 2, 3: 2}, boundary={2: -np.inf, 3: -np.inf})
    halves = (1, 1, *(size // 2 for size in x.chunksize[2:]))
    return bordered.map_blocks(_strided_maximum, chunks=halves, meta=x)


def with_portarr(x: Any) -> Any:
    return pa.max_pool(x, 3, stride=2, padding=1)


def _measure(client: Client, pool: Callable[[Any], Any], x: Any) -> tuple[float, float, float]:
    """The seconds taken, the most memory that a worker held, and the sum of the result."""
    workers = [psutil.Process(pid) for pid in client.run(lambda: psutil.Process().pid).values()]
    done, peak = threading.Event(), 0

    def watch() -> None:
        nonlocal peak
        while not done.wait(0.02):
            peak = max(peak, *(worker.memory_info().rss for worker in workers))

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        start = time.perf_counter()
        total = float(pool(x).sum(dtype=np.float64).compute())
        return time.perf_counter() - start, peak, total
    finally:
        done.set()
        watcher.join()


def _rows(layout: str) -> Iterator[Row]:
    cluster = LocalCluster(
        n_workers=WORKERS,
        threads_per_worker=1,
        memory_limit=LIMIT,
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard_address": "127.0.0.1:0", "dashboard": False},
    )
    with cluster, Client(cluster) as client:
        x = image(CHUNKS[layout])
        for pool in (with_portarr, by_hand):
            pool(x.blocks[:, :, :2, :2]).sum().compute()
        ours, peak, total = _measure(client, with_portarr, x)
        theirs, _, expected = _measure(client, by_hand, x)
    np.testing.assert_allclose(total, expected, rtol=1e-12)
    work = f"max_pool 3×3, stride 2, of {x.nbytes / 1e9:.1f} GB in {layout}"
    yield Row(work, ours, "Dask's overlap and NumPy", theirs)
    yield Row(f"{work}: a worker's peak memory", peak, "its limit", LIMIT, target=1, unit="B")


def rows() -> Iterator[Row]:
    for layout in CHUNKS:
        yield from _rows(layout)


if __name__ == "__main__":
    show(rows())
