"""Matrix products against each backend's own, and what dispatch costs."""

import importlib
import timeit
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from array_api_compat import array_namespace

import portarr as pa
from benchmarks.harness import Row, compare, show
from portarr.plugin import backend_of

DEVICES = {"numpy": "numpy", "torch:cpu": "torch", "mlx": "mlx.core", "jax:cpu:0": "jax.numpy"}
Shape = tuple[int, ...]


def _pair(a: Shape, b: Shape, dtype: str = "float32") -> list[Any]:
    rng = np.random.default_rng(0)
    return [(4 * rng.standard_normal(shape)).astype(dtype) for shape in (a, b)]


def _finished(function: Callable[..., Any], *arrays: Any) -> Callable[[], Any]:
    wait = backend_of(arrays[0]).synchronize
    return lambda: wait([function(*arrays)])


def _against_own(
    what: str, a: Shape, b: Shape, target: float | None, dtype: str = "float32", on: str = "numpy"
) -> Row:
    arrays = pa.to_device(_pair(a, b, dtype), on)
    peers = {"its own @": _finished(lambda x, y: x @ y, *arrays)}
    work = f"batched_matmul, {what}, {a} @ {b}, {on}"
    return compare(work, _finished(pa.batched_matmul, *arrays), peers, target)


def _overhead(device: str) -> Row:
    """The best of many runs: the difference of two medians would be mostly noise."""
    a, b = pa.to_device(_pair((2, 2), (2, 2)), device)
    names = {"a": a, "b": b, "ours": pa.matmul, "array_namespace": array_namespace}
    names["own"] = importlib.import_module(DEVICES[device]).matmul
    calls = "own(a, b)", "ours(a, b)", "array_namespace(a, b); own(a, b)"
    timers = [timeit.Timer(call, globals=names) for call in calls]
    runs = [[timer.timeit(200) / 200 for timer in timers] for _ in range(100)]
    own, ours, theirs = np.min(runs, axis=0).tolist()
    work = f"dispatch overhead on a 2×2 matmul, {device}"
    return Row(work, max(ours - own, 0), "array_namespace", theirs - own, 0.33)


def rows() -> Iterator[Row]:
    yield from map(_overhead, DEVICES)
    for device in DEVICES:
        for a, b in (
            ((32, 64, 64), (32, 64, 64)),
            ((96, 128, 32), (96, 32, 128)),
            ((4, 256, 256), (4, 256, 256)),
        ):
            yield _against_own("ordinary", a, b, 1.1, on=device)
    for n in (2, 3, 4):
        yield _against_own("tiny", (100_000, n, n), (100_000, n, n), 0.5)
    yield _against_own("tiny", (100_000, 3, 3), (100_000, 3, 3), None, on="torch:cpu")
    for a, b in ((8, 128, 128), (8, 128, 128)), ((1, 256, 256), (1, 256, 256)):
        yield _against_own("float16", a, b, 0.04, "float16")
    yield _against_own("int32", (4, 128, 128), (4, 128, 128), None, "int32")
    for batch, shared in (
        ((512, 4, 256), (256, 256)),
        ((2048, 1, 128), (128, 64)),
        ((64, 16, 384), (384, 384)),
    ):
        yield _against_own("shared matrix", batch, shared, 0.67)


if __name__ == "__main__":
    show(rows())
