"""Dask's arrays, whose chunks are NumPy's."""

import sys
import threading
from collections.abc import Mapping, Sequence
from typing import Any

import dask.array as da
import dask.threaded
import numpy as np
from dask.array.utils import meta_from_array
from dask.base import get_scheduler

from portarr.plugin import DTYPES, Array, Backend, Host, host_dtype
from portarr_ext.dask import namespace
from portarr_ext.standard import WITH_NUMPYS_HALVES


def _holds_numbers(x: Array) -> bool:
    return x.dtype.name in DTYPES


class DaskBackend(Backend):
    protocol = 1
    name = "dask"
    array_types = (da.Array,)
    xp = namespace
    composed = namespace.COMPOSED
    composed_for_half = WITH_NUMPYS_HALVES
    routes = "portarr_ext.dask.routes"
    mutable = False
    is_array = staticmethod(_holds_numbers)

    def special(self, x: Array) -> str | None:
        chunk = type(meta_from_array(x))
        return None if chunk is np.ndarray else f"a Dask array of {chunk.__name__} chunks"

    def concrete(self, x: Array) -> bool:
        return False

    def devices(self) -> Mapping[str, Any]:
        return {"": "cpu"}

    def place(self, x: Array) -> str:
        return ""

    def device_argument(self, x: Array) -> Any:
        return None

    def dtypes(self, place: str) -> frozenset[str]:
        return DTYPES

    def dtype(self, name: str) -> Any:
        return host_dtype(name)

    def full(self, like: Array, shape: tuple[int, ...], dtype: str, fill: Any) -> Array:
        value = 0 if fill is None else fill
        if shape == like.shape:  # which may be unknown
            return da.full_like(like, value, dtype=host_dtype(dtype))
        # Axes are matched from the last, as broadcasting will match them.
        old = dict(enumerate(like.chunks, len(shape) - like.ndim))
        chunks = [old[i] if i in old and sum(old[i]) == n else "auto" for i, n in enumerate(shape)]
        return da.full(shape, value, dtype=host_dtype(dtype), chunks=chunks if all(shape) else -1)

    def shares_host(self, place: str) -> bool:
        return False  # `compute` and `from_array` both copy

    def to_host(self, x: Array) -> Host:
        # Once Python is exiting, the pool of Dask's default scheduler takes no work.
        exiting = not threading.main_thread().is_alive()
        inline = exiting and get_scheduler(collections=[x]) is dask.threaded.get
        return np.asarray(x.compute(scheduler="sync" if inline else None))

    def from_host(self, host: Host, place: str) -> Array:
        # With no name, Dask would hash the data to make one.
        return da.from_array(host, chunks="auto" if host.size else -1, name=False)

    def move(self, x: Array, place: str, dtype: str) -> Array:
        return x.astype(host_dtype(dtype)).copy()

    def arrange(self, x: Array, like: Array) -> Array:
        return x.rechunk(like.chunks)

    def synchronize(self, arrays: Sequence[Array]) -> None:
        """Wait for the chunks that a cluster is computing. What is lazy stays lazy."""
        if distributed := sys.modules.get("distributed"):
            layers = {name: layer for x in arrays for name, layer in x.dask.layers.items()}
            stored = [dict(layer) for layer in layers.values() if layer.is_materialized()]
            if futures := distributed.futures_of(stored):
                distributed.wait(futures)
