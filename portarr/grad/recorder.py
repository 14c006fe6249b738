"""The backend of the stand-ins: it runs each call on the real arrays, and adds a node for it."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from portarr.dispatch.backend import PROTOCOL, Array, Backend, Host, Wrapper
from portarr.dispatch.device import array_device, device_at
from portarr.dispatch.dtypes import COMPLEX, FLOATING
from portarr.dispatch.registry import by_type, find_backend
from portarr.errors import DeviceError, GradientError
from portarr.grad.graph import Node, Pull
from portarr.grad.recording import Recording
from portarr.grad.standin import ON_PURPOSE, StandIn, stand_in_class


def stand_ins(values: Iterable[Any]) -> list[StandIn]:
    """The stand-ins among `values`, and in the lists and tuples among them."""
    found = []
    for x in values:
        if isinstance(x, StandIn):
            found.append(x)
        elif type(x) in (list, tuple):
            found += stand_ins(x)
    return found


def primal(x: Any) -> Any:
    """`x` with the real array in place of each stand-in."""
    if isinstance(x, StandIn):
        return x.primal
    return type(x)(map(primal, x)) if type(x) in (list, tuple) else x


def recording_of(parents: Sequence[StandIn]) -> Recording:
    """The recording that these stand-ins belong to, which must be one and still open."""
    current: Recording = parents[0].tape_run
    for x in parents:
        if x.tape_run is not current or not current.open:
            raise GradientError(
                "an array from another call of value_and_grad has escaped its tape; return it "
                "with has_aux=True, or keep portarr.stop_gradient(x) instead"
            )
    return current


class Recorder(Wrapper):
    """Makes the stand-ins for the arrays of `inner`, and answers for them as `inner` would."""

    protocol = PROTOCOL
    mutable = False

    def __init__(self, inner: Backend) -> None:
        super().__init__()
        # Not the same name: what is registered under that one reads the arrays' memory.
        self.inner, self.name = inner, f"taped {inner.name}"
        self.cls = stand_in_class(self, inner.array_types[0])
        self.array_types = (self.cls,)
        by_type[self.cls] = self

    def wrap(self, x: Array, node: Node, current: Recording) -> StandIn:
        new = object.__new__(self.cls)
        new.primal, new.tape_node, new.tape_run = x, node, current
        return new

    def record(
        self, name: str, y: Any, parents: tuple[Node, ...], pull: Pull, current: Recording
    ) -> Any:
        """The stand-in for `y`, a result of `name`; `y` itself if it cannot have a gradient."""
        backend = find_backend(y)
        if backend is not self.inner:
            if isinstance(y, StandIn):
                raise GradientError(f"{name} used an array on the tape that was not its argument")
            if backend is not None:
                raise DeviceError(
                    f"{name} mixed arrays on {self.inner.name} and on {array_device(y)}; bring "
                    "them together with to_device"
                )
            if stand_ins([y]) or isinstance(y, int | str | None):
                return y
            raise GradientError(
                f"{name} returned a {type(y).__name__}, which the tape cannot follow; return an "
                "array or a tuple of them"
            )
        dtype = self.followed_dtype(y, name)
        if dtype not in FLOATING:
            return y
        return self.wrap(y, Node(parents, pull, y.shape, dtype), current)

    def followed_dtype(self, x: Array, source: str) -> str:
        """The dtype of `x`, unless the rules would be wrong for such an array."""
        dtype = self.inner.dtype_name(x)
        odd = "a np.matrix" if isinstance(x, np.matrix) else self.inner.special(x)
        if odd or dtype in COMPLEX:
            raise GradientError(
                f"{source} gave {odd or dtype}, and the tape, which serves {self.inner.name}, "
                f"follows only plain arrays of real dtypes; convert it, or {ON_PURPOSE}"
            )
        return dtype

    def unwrap(self, x: Array) -> Array:
        return x.primal

    def transfer(
        self, x: Array, target: Backend, place: str, dtype: str, copy: bool | None
    ) -> Array:
        inner, here = self.inner, self.place(x) or ""
        if target is not inner:
            raise DeviceError(
                f"is on the tape, and would lose its gradient on {device_at(target, place)}; "
                f"{ON_PURPOSE}"
            )
        have = self.dtype_name(x)
        if here == place and have == dtype:
            return x
        moved, current = inner.move(x.primal, place, dtype), recording_of([x])
        return self.record(
            "to_device", moved, (x.tape_node,), lambda g: [inner.move(g, here, have)], current
        )

    def to_host(self, x: Array) -> Host:
        return x.__array__()

    def concrete(self, x: Array) -> bool:
        return False

    def devices(self) -> Mapping[str, Any]:
        return self.inner.devices()

    def place(self, x: Array) -> str | None:
        return self.inner.place(x.primal)

    def device_argument(self, x: Array) -> Any:
        return self.inner.device_argument(x.primal)

    def dtypes(self, place: str) -> frozenset[str]:
        return self.inner.dtypes(place)

    def dtype(self, name: str) -> Any:
        return self.inner.dtype(name)

    def dtype_name(self, x: Array) -> str:
        return x.tape_node.dtype

    def full(self, like: Array, shape: tuple[int, ...], dtype: str, fill: Any) -> Array:
        return self.inner.full(like.primal, shape, dtype, fill)
