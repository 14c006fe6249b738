"""The backend of the stand-ins, which answers for them as their own library's would."""

from collections.abc import Hashable, Mapping
from contextlib import suppress
from typing import Any

from portarr.dispatch.backend import PROTOCOL, Array, Backend, Host, Wrapper
from portarr.dispatch.device import device_at
from portarr.dispatch.interpreter import Site, site_of
from portarr.dispatch.registry import by_type
from portarr.errors import DeviceError
from portarr.primitives import shapes
from portarr.standard import operands
from portarr.standard.constants import Constants, is_constant
from portarr.standard.creation import moved
from portarr.standard.namespace import Namespace
from portarr.standard.standin import StandIn
from portarr.transfer.array import move


class StandIns(Wrapper):
    protocol = PROTOCOL
    mutable = False

    def __init__(self, inner: Backend) -> None:
        super().__init__()
        # Not the same name: what is registered under that one reads the arrays' memory.
        self.inner, self.name = inner, f"traced {inner.name}"
        self.array_types = (_class_for(self),)
        self.constants = Constants(self)
        self.xp = Namespace(self)
        by_type[self.array_types[0]] = self

    def lift(self, x: Array) -> Array:
        return self.constants.lift(x)

    def constant(self, host: Host, like: Array) -> Array:
        return self.lift(shapes.literal(site_of(like), shapes.Literal(host)))

    def full(self, like: Array, shape: tuple[int, ...], dtype: str, fill: Any) -> Array:
        return self.lift(operands.filled(like, tuple(shape), dtype, 0 if fill is None else fill))

    def transfer(
        self, x: Array, target: Backend, place: str, dtype: str, copy: bool | None
    ) -> Array:
        if target is self.inner:
            y = moved(operands.cast(x, dtype), Site(target, place))
            return operands.copy(x) if copy and y is x else y
        if is_constant(x):
            return move(x.held, target, place, dtype, copy)
        raise DeviceError(x.interpreter.stranded(device_at(target, place)))

    def to_host(self, x: Array) -> Host:
        return x.__array__()

    def concrete(self, x: Array) -> bool:
        return is_constant(x) and self.inner.concrete(x.held)

    def trains(self, x: Array) -> bool:
        return not x.frozen

    def revision(self, x: Array) -> Hashable:
        return self.inner.revision(x.held) if is_constant(x) else id(x.held)

    def devices(self) -> Mapping[str, Any]:
        return self.inner.devices()

    def place(self, x: Array) -> str | None:
        return x.interpreter.place(x)

    def device_argument(self, x: Array) -> Any:
        place = self.place(x)
        return None if place is None else device_at(self.inner, place)

    def dtypes(self, place: str) -> frozenset[str]:
        return self.inner.dtypes(place)

    def dtype(self, name: str) -> Any:
        return self.inner.dtype(name)

    def dtype_name(self, x: Array) -> str:
        return x.type.dtype


class _Stranger:
    def __array_ufunc__(self, *args: Any, **options: Any) -> None:
        """A library that is built on NumPy would reach this with its own host arrays."""

    def __rmul__(self, other: Any) -> "_Stranger":
        return self


def _gives_way(backend: Backend) -> bool:
    """Whether `array * x` asks an `x` that the library does not know."""
    if getattr(backend.array_types[0], "__array_ufunc__", None) is not None:
        return True
    with suppress(Exception), backend.giving_way(_Stranger):
        return type(backend.xp.asarray(0) * _Stranger()) is _Stranger
    return False


def _class_for(stand_ins: StandIns) -> type[StandIn]:
    # Python asks `x` first if it is of a subclass, so that the library has no chance to raise.
    inner = stand_ins.inner
    bases: tuple[type, ...] = (StandIn,)
    if not _gives_way(inner):
        with suppress(TypeError):  # a compiled class may allow neither
            bases = type(object.__new__(type("", (StandIn, inner.array_types[0]), {}))).__bases__
    return type("StandIn", bases, {"stand_ins": stand_ins})


_made: dict[Backend, StandIns] = {}


def stand_ins_of(backend: Backend) -> StandIns:
    """The backend of the stand-ins for this one's arrays."""
    if isinstance(backend, StandIns):
        return backend
    if backend not in _made:
        _made.setdefault(backend, StandIns(backend))
    return _made[backend]
