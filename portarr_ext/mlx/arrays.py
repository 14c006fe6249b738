"""MLX's arrays. Its CPU and GPU share one memory, so it has one device."""

from collections.abc import Hashable, Mapping, Sequence
from contextlib import AbstractContextManager
from operator import attrgetter
from typing import Any

import mlx.core as mx
import numpy as np

from portarr.dispatch.escapes import is_differentiating
from portarr.plugin import DTYPES, Array, Backend, Host, NodeKind, host_dtype
from portarr_ext.mlx import namespace, nodes, operators
from portarr_ext.mlx.evaluation import evaluate, start


def on_gpu() -> bool:
    """Whether operations run on the GPU by default."""
    return bool(mx.default_device().type == mx.gpu)


def _started(x: Array) -> Array:
    """`x`, fit for any thread: only the one that made a pending array can evaluate it."""
    start([x])
    return x


class MlxBackend(Backend):
    protocol = 1
    name = "mlx"
    array_types = (mx.array,)
    xp = namespace
    integer = "int32"
    composed = namespace.COMPOSED
    routes = "portarr_ext.mlx.routes"
    signature = attrgetter("__class__", "dtype", "shape")

    def node_kind(self, cls: type) -> NodeKind | None:
        return nodes.kind_of(cls)

    def may_have_gradient(self, x: Array) -> bool:
        return is_differentiating(self)

    def adds_in_order(self, function: str, x: Array, axes: Sequence[int]) -> bool:
        return not on_gpu()

    def devices(self) -> Mapping[str, Any]:
        return {"": mx.default_device()}

    def parse(self, device: Any) -> str | None:
        if isinstance(device, str):
            return "" if device in ("", "gpu" if on_gpu() else "cpu") else None
        if isinstance(device, mx.DeviceType):
            device = mx.Device(device)
        return "" if isinstance(device, mx.Device) and device == mx.default_device() else None

    def place(self, x: Array) -> str:
        return ""

    def device_argument(self, x: Array) -> Any:
        return None

    def speed(self, place: str) -> int:
        return 15 if on_gpu() else 1

    def dtypes(self, place: str) -> frozenset[str]:
        # float64 works only on the CPU (docs/src/python/data_types.rst in MLX).
        return DTYPES - ({"complex128", "float64"} if on_gpu() else {"complex128"})

    def adopts_host(self, place: str) -> bool:
        return False

    def to_host(self, x: Array) -> Host:
        evaluate([x])  # raises for a traced array, where the buffer protocol would abort
        if x.dtype == mx.bfloat16:
            return np.asarray(x.view(mx.uint16)).view(host_dtype("bfloat16"))
        return np.asarray(x)

    def from_host(self, host: Host, place: str) -> Array:
        if host.dtype.name == "bfloat16":
            return _started(mx.array(host.view(np.uint16)).view(mx.bfloat16))
        return mx.array(host, dtype=self.dtype(host.dtype.name))  # float64 narrows if not named

    def convert_host(self, host: Host, place: str, dtype: str) -> Array:
        # MLX adopts no memory, but lends its own: NumPy writes straight into the new array.
        x = mx.contiguous(mx.zeros(host.shape, self.dtype(dtype)))
        with np.errstate(over="ignore", invalid="ignore"):
            np.copyto(self.to_host(x), host, casting="unsafe")
        return x

    def move(self, x: Array, place: str, dtype: str) -> Array:
        if x.dtype == mx.float64 and on_gpu():
            # Any GPU operation on float64 raises, a cast too (the constructor in mlx/array.cpp).
            return _started(x.astype(self.dtype(dtype), stream=mx.cpu))
        # A new handle is a copy: MLX never writes to memory that another handle can see.
        return _started(mx.array(x).astype(self.dtype(dtype)))

    def revision(self, x: Array) -> Hashable:
        try:
            return super().revision(x)
        except ValueError:  # it is being traced, and is like no other
            return object()

    def random_state(self, generator: Any = None) -> Hashable:
        if generator is not None:
            return None
        try:
            return tuple(mx.random.state[0].tolist())
        except ValueError:  # inside an mx.compile that follows it
            return None

    def modes(self) -> Any:
        return on_gpu()

    def recorder(self, arrays: Sequence[Array]) -> str | None:
        try:
            evaluate(arrays)  # MLX has no other way to ask, and its error is the same for both
        except ValueError:
            return "mx.compile or mx.vmap"
        return None

    def giving_way(self, stand_in: type) -> AbstractContextManager[Any]:
        return operators.giving_way(stand_in)

    def synchronize(self, arrays: Sequence[Array]) -> None:
        evaluate(arrays)
