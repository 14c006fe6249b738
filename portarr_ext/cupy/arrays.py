"""CuPy's arrays and devices."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import cupy
import numpy as np

from portarr.plugin import DTYPES, OPAQUE, Array, Backend, Host, NodeKind, host_dtype
from portarr_ext.cuda import exchange, user_graphs
from portarr_ext.cuda.driver import BETWEEN_CAPTURES
from portarr_ext.cupy import namespace
from portarr_ext.floors import older

_DTYPES = DTYPES - {"bfloat16"} if older(cupy, "14") else DTYPES


def _dense(x: Array) -> Array:
    """`x`, or the values of a sparse array."""
    return x if isinstance(x, cupy.ndarray) else x.data


class CupyBackend(Backend):
    protocol = 1
    name = "cupy"
    array_types = (cupy.ndarray,)
    xp = namespace
    composed = ("linalg.solve",)  # CuPy's does not broadcast
    composed_for_half = namespace.COMPOSED_FOR_HALF
    lacks_half = namespace.LACKS_HALF
    routes = "portarr_ext.cupy.routes"
    records_real_arrays = True

    def owns(self, cls: type) -> bool:
        sparse = sys.modules.get("cupyx.scipy.sparse")
        # `sparray` came with CuPy 14.2, and a module that is being imported has neither.
        bases = tuple(getattr(sparse, name, ()) for name in ("spmatrix", "sparray"))
        return issubclass(cls, bases) or super().owns(cls)

    def node_kind(self, cls: type) -> NodeKind | None:
        # Generators keep their state in arrays, which are no part of a user's data.
        return OPAQUE if str(cls.__module__).startswith(("cupy.cuda", "cupy.random")) else None

    def special(self, x: Array) -> str | None:
        return None if isinstance(x, cupy.ndarray) else "a sparse array (pass its .toarray())"

    def memory(self, x: Array) -> tuple[int, tuple[int, ...]] | None:
        return (x.data.ptr, x.strides) if isinstance(x, cupy.ndarray) else None

    def adds_in_order(self, function: str, x: Array, axes: Sequence[int]) -> bool:
        return False

    def devices(self) -> Mapping[str, Any]:
        try:
            count = cupy.cuda.runtime.getDeviceCount()
        except cupy.cuda.runtime.CUDARuntimeError:  # with no driver, CuPy 13's `is_available` too
            count = 0
        return {str(index): cupy.cuda.Device(index) for index in range(count)}

    def parse(self, device: Any) -> str | None:
        places = self.devices()
        if isinstance(device, cupy.cuda.Device):
            device = str(device.id)
        elif device == "" and places:
            device = str(cupy.cuda.runtime.getDevice())
        return device if isinstance(device, str) and device in places else None

    def place(self, x: Array) -> str:
        return str(_dense(x).data.device_id)

    def device_argument(self, x: Array) -> Any:
        return _dense(x).device

    def scope(self, x: Array) -> Any:
        # CuPy computes on the current device, wherever its operands are.
        return _dense(x).device

    def speed(self, place: str) -> int:
        return 25

    def dtypes(self, place: str) -> frozenset[str]:
        return _DTYPES

    def dtype(self, name: str) -> Any:
        return host_dtype(name)

    def shares_host(self, place: str) -> bool:
        return False

    def to_host(self, x: Array) -> Host:
        with x.device:  # `get` waits on the current device's stream
            return x.get(out=np.empty(x.shape, x.dtype))

    def from_host(self, host: Host, place: str) -> Array:
        with cupy.cuda.Device(int(place)):
            x = cupy.empty(host.shape, host.dtype)
            x.set(host)
            # Pinned memory is read late, and the caller may write to it as soon as we return.
            cupy.cuda.get_current_stream().synchronize()
        return x

    def move(self, x: Array, place: str, dtype: str) -> Array:
        target = cupy.cuda.Device(int(place))
        if not isinstance(x, cupy.ndarray):
            self.synchronize([x])
            with target:
                return x.copy().astype(host_dtype(dtype))
        with x.device:
            cast = x.astype(host_dtype(dtype), order="C", copy=x.device == target)
            if x.device == target:
                return cast
            # CuPy copies between GPUs on the target's stream alone, so each must await the other.
            here = cupy.cuda.get_current_stream()
            written = here.record()
            with target:
                there = cupy.cuda.get_current_stream()
                there.wait_event(written)
                moved = cast.copy()
                read = there.record()
            here.wait_event(read)
        return moved

    @contextmanager
    def lend(self, x: Array, packed: bool) -> Iterator[Array]:
        with x.device:  # `__dlpack__` orders the current device's stream
            # torch aborts the process on a negative stride.
            tidy = min(x.strides, default=0) >= 0
            if packed:
                tidy = x.flags.c_contiguous and x.data.ptr % exchange.ALIGNMENT == 0
            yield x if tidy else x.copy()

    def receive(
        self, x: Array, source: Backend, place: str, dtype: str, share: bool
    ) -> Array | None:
        if not exchange.on_cuda(x, source) or source.dtype_name(x) not in _DTYPES:
            return None
        return exchange.carry(x, source, self, place, dtype, share)

    def recorder(self, arrays: Sequence[Array]) -> str | None:
        return user_graphs.recorder()

    def synchronize(self, arrays: Sequence[Array]) -> None:
        for place in set(map(self.place, arrays)):
            with BETWEEN_CAPTURES:
                cupy.cuda.Device(int(place)).synchronize()
