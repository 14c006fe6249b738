"""What portarr asks of an array library."""

import importlib
import logging  # noqa: F401  (so that a fork takes logging's lock only after it has waited)
import pkgutil
import types
import zlib
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeAlias, TypeVar

import numpy as np

from portarr.dispatch.constant_result import constant_result
from portarr.dispatch.dtypes import spell
from portarr.dispatch.forks import lock_that_forks_await
from portarr.dispatch.nodes import NodeKind
from portarr.errors import PluginError

Array: TypeAlias = Any
A = TypeVar("A")
"""An array's type in a public signature, so that a tensor in is a tensor out."""
Host: TypeAlias = np.ndarray[Any, Any]

PROTOCOL = 1

ACCUMULATING = (
    *("sum", "prod", "mean", "var", "std", "cumulative_sum", "cumulative_prod"),
    *("linalg.trace", "linalg.vector_norm", "linalg.matrix_norm"),
)
"""The standard's functions that must accumulate half precision in float32."""
LONG_SUM = 4096
"""The most float32 terms that may be added one after another. More would lose digits."""
LONG_PRODUCT = 32 * LONG_SUM
"""The same for a library's dot product, which keeps a total in each lane of several vectors."""

# A fork waits for routes that are being imported, or the child would wait for them for ever.
_importing = lock_that_forks_await()


class Backend:
    """An array library, as portarr sees it.

    The defaults serve any library that follows the array API standard, so a subclass sets
    `protocol`, `name`, `array_types` and `xp`, and overrides only what its library does
    otherwise. A *place* is the part of a device string after the backend's name: `"cuda:0"` in
    `"torch:cuda:0"`, and `""` in `"numpy"`.
    """

    protocol: int
    """The version of this interface that the subclass was written for: 1."""
    name: str
    array_types: tuple[type, ...]
    xp: Any
    """The array-API namespace."""
    composed: Collection[str] = ()
    """The functions that `xp` gets wrong, such as "linalg.vector_norm". `portarr.namespace` makes
    these, and any that `xp` lacks, out of simpler ones."""
    composed_for_half: Collection[str] = ACCUMULATING
    """The functions that `xp` gets wrong in half precision alone; see `composed`."""
    composed_for_gradients: Collection[str] = ()
    """The functions whose gradient alone the library gets wrong; see `may_have_gradient`."""
    lacks_half: Mapping[str, Collection[str]] = types.MappingProxyType({})
    """For each primitive that `xp` lacks in half precision, those dtypes. It runs in float32."""
    routes: str | None = None
    """A module that registers routes, or a package of them; imported on the first operation."""
    integer = "int64"
    """The dtype of indices, and of integers that are given no other; int32 where it is not held."""
    mutable = True
    """Whether arrays can be written in place."""
    records_real_arrays = False
    """Whether arrays that are made under its `recorder` outlive that, with no values yet."""
    is_array: Callable[[Array], bool] | None = None
    """A test of an array's dtype, where some of `array_types` do not hold numbers."""
    view_key: Callable[[Array], Hashable] | None = None
    """A quick key shared by arrays that may be one view of one memory; see `view_identity`."""
    signature: Callable[[Array], Hashable] | None = None
    """A quick key of an array's class, dtype, shape, place and all that `special` reads, or None.
    With it, a product of arrays like earlier ones is spared its checks and its choice of route."""
    lend: Callable[[Array, bool], AbstractContextManager[Array]] | None = None
    """`lend(x, packed)` gives `x`, or a copy, fit to cross DLPack; C-contiguous if `packed`."""
    scope: Callable[[Array], AbstractContextManager[Any]] | None = None
    """For a library whose global settings would upset array-API code: a context for portarr's work
    on `x`, such as one that makes its device the current one. A property may give None for now."""

    def __init__(self) -> None:
        self._dtype_names: dict[Any, str] = {}
        self._routes_loaded = False

    # Recognising

    def owns(self, cls: type) -> bool:
        """Whether instances of `cls` are this backend's arrays."""
        return issubclass(cls, self.array_types)

    def node_kind(self, cls: type) -> NodeKind | None:
        """How trees enter one of the library's own classes, if not as a plain object."""
        return None

    def view_identity(self, x: Array) -> Hashable:
        """A key that is equal for arrays that count as one. It is asked only if `view_key`s are."""
        return id(x)

    def special(self, x: Array) -> str | None:
        """What `x` is ("a sparse tensor") if its values alone do not carry its meaning."""
        return None

    def trains(self, x: Array) -> bool:
        """Whether `x` may train. An array that says of itself that it is frozen may not."""
        return True

    def set_trains(self, x: Array, trains: bool) -> None:
        """Make a parameter that was just loaded answer `trains` as the saved one did."""

    def concrete(self, x: Array) -> bool:
        """Whether the values of `x` can be read now: it is not traced, lazy or without data."""
        return True

    def may_have_gradient(self, x: Array) -> bool:
        """Whether the library's own autodiff may be following `x`."""
        return False

    def memory(self, x: Array) -> tuple[int, tuple[int, ...]] | None:
        """The address of a writable view's first element and its strides in bytes, if known.

        A device that hides its addresses may number each allocation from its own multiple of 2**64.
        """
        return None

    def adds_in_order(self, function: str, x: Array, axes: Sequence[int]) -> bool:
        """Whether `xp`'s "sum", or another function that adds, keeps one running total for these
        axes of `x`. If so, a long float32 sum is made in float64, where the device has that."""
        return True

    # Devices and dtypes

    def devices(self) -> Mapping[str, Any]:
        """Each usable place with the library's own device object, the default first."""
        info = self.xp.__array_namespace_info__()
        default = info.default_device()
        others = (device for device in info.devices() if device != default)
        return {"": default} | {_label(device): device for device in others}

    def parse(self, device: Any) -> str | None:
        """The place that a lower-case string or the library's own device object means, if any."""
        for place, native in self.devices().items():
            if isinstance(device, str):
                if device in (place, "", _label(native)):
                    return place
            elif type(device) is type(native) and device == native:
                return place
        return None

    def place(self, x: Array) -> str | None:
        """Where `x` is; None while it is traced and so may go with any place."""
        return self.parse(x.device)

    def device_argument(self, x: Array) -> Any:
        """What to give `xp`'s creation functions as `device=`, for an array beside `x`."""
        return x.device

    def native_device(self, place: str | None) -> Any:
        """What to give `xp`'s creation functions as `device=`, for an array at `place`."""
        if place is None:
            return None
        if place in (listed := self.devices()):
            return listed[place]
        return self.device_argument(self.from_host(np.zeros((), bool), place))

    def speed(self, place: str) -> int:
        """Rank for `best_device`: 0 is never chosen, 1 to 9 are CPUs, 10 and up accelerators."""
        return 0

    def holds_values(self, place: str) -> bool:
        """Whether arrays at this place have values, and not only shapes and dtypes."""
        return True

    def dtypes(self, place: str) -> frozenset[str]:
        """The names of the dtypes that this place holds."""
        return frozenset(self.xp.__array_namespace_info__().dtypes(device=self.devices()[place]))

    def dtype(self, name: str) -> Any:
        """The library's own dtype of that name."""
        return getattr(self.xp, name)

    def dtype_name(self, x: Array) -> str:
        """The name of the dtype of `x`."""
        return self._spelt(x.dtype)

    @constant_result
    def _spelt(self, dtype: Any) -> str:
        if dtype not in self._dtype_names:
            self._dtype_names[dtype] = spell(dtype)
        return self._dtype_names[dtype]

    # Making and moving arrays

    def full(self, like: Array, shape: tuple[int, ...], dtype: str, fill: Any) -> Array:
        """A new array beside `like`; its values do not matter when `fill` is None."""
        options = {"dtype": self.dtype(dtype), "device": self.device_argument(like)}
        if fill is None:
            return self.xp.empty(shape, **options)
        return self.xp.full(shape, fill, **options)

    def shares_host(self, place: str) -> bool:
        """Whether `to_host` may return the array's own memory, and `from_host` keep its input."""
        return True

    def adopts_host(self, place: str) -> bool:
        """Whether `from_host` may keep its input, where that differs from `shares_host`."""
        return self.shares_host(place)

    def to_host(self, x: Array) -> Host:
        """The values of `x` as a NumPy array, with no copy where none is needed."""
        return np.from_dlpack(self.xp.asarray(x, device=next(iter(self.devices().values()))))

    def from_host(self, host: Host, place: str) -> Array:
        """An array of the same dtype and values, with no copy where none is needed.

        `host` is C-contiguous and in native byte order, unless the user asked for `copy=False`.
        """
        return self.xp.asarray(host, device=self.devices()[place])

    def convert_host(self, host: Host, place: str, dtype: str) -> Array | None:
        """A host array of any layout, cast and brought over in one copy; None if that takes two."""
        return None

    def move(self, x: Array, place: str, dtype: str) -> Array:
        """A copy of one of this backend's arrays, at `place` and in `dtype`, differentiably."""
        device = self.devices()[place]
        if dtype != self.dtype_name(x):
            return self.xp.asarray(self.xp.astype(x, self.dtype(dtype)), device=device)
        return self.xp.asarray(x, device=device, copy=True)

    def receive(self, x: Array, source: "Backend", place: str, dtype: str, share: bool) -> Any:
        """Another backend's array, brought over without the host; None if that cannot be done.

        The result is a finished copy in `dtype` or, with `share`, the same memory.
        """
        return None

    def as_parameter(self, old: Array, new: Array) -> Array:
        """`new`, made fit to replace `old` among a module's or an optimiser's parameters."""
        return new

    def arrange(self, x: Array, like: Array) -> Array:
        """`x`, just loaded to stand where `like` stood, sharded or chunked as that was."""
        return x

    def encode(self, x: Array) -> tuple[str, Array] | None:
        """A `special` array as a tag and a plain array, for checkpoints; None if it has none."""
        return None

    def decode(self, tag: str, x: Array) -> Array:
        """The inverse of `encode`."""
        raise NotImplementedError

    def synchronize(self, arrays: Sequence[Array]) -> None:
        """Wait until these arrays are computed."""

    # Tracing

    def giving_way(self, stand_in: type) -> AbstractContextManager[Any]:
        """A context in which `array + x` leaves the work to `x`, if that is a `stand_in`.

        Only a compiled array class whose operators raise for an unknown operand needs one.
        """
        return nullcontext()

    def replaying(self, arrays: Sequence[Array]) -> AbstractContextManager[Any]:
        """A context in which the arrays that a program makes for itself can meet these."""
        return nullcontext()

    def revision(self, x: Array) -> Hashable:
        """What changes whenever `x` is written to. By default, a checksum of its values."""
        if not self.mutable or not self.concrete(x):
            return None
        host = self.to_host(x)
        once = host[(*(slice(None if stride else 1) for stride in host.strides), ...)]
        return host.shape, host.dtype, zlib.crc32(once.ravel("K").view(np.uint8).data)

    def random_state(self, generator: Any = None) -> Hashable:
        """What changes with each draw from that object, or else from the library's own state.

        None for an object that is none of the library's random generators.
        """
        return None

    def modes(self) -> Any:
        """The library's settings that code may read or depend on, such as its default dtype.

        A compiled function that uses the library itself is captured again when these differ.
        """
        return None

    def follows_python(self) -> bool:
        """Whether a compiler of the library's own is tracing portarr's Python just now."""
        return False

    def recorder(self, arrays: Sequence[Array]) -> str | None:
        """The library's jit that is recording work on these arrays, if it may repeat that work
        with a state's step counts as they are now. It is None for a jit that takes states."""
        return None

    def call_compiled(
        self, call: Callable[..., Any], f: Callable[..., Any], captures: Any, args: Any, kwargs: Any
    ) -> Any:
        """`call` of the other arguments, which runs the compiled `f`, under `follows_python`.

        The library's compiler must not follow `call`, or it would give `f` its own meaning.
        """
        return call(f, captures, args, kwargs)

    @constant_result
    def load_routes(self) -> None:
        """Import `routes`, once."""
        if self._routes_loaded or self.routes is None:
            return
        try:
            with _importing:
                package = importlib.import_module(self.routes)
                for module in pkgutil.iter_modules(getattr(package, "__path__", ())):
                    importlib.import_module(f"{self.routes}.{module.name}")
        except Exception as error:
            what = f"the routes of backend {self.name!r}, in {self.routes}, failed to import"
            raise PluginError.caused_by(what, error) from error
        self._routes_loaded = True


class Wrapper(Backend):
    """The backend of the stand-ins for another's arrays."""

    inner: Backend

    def transfer(self, x: Array, target: Backend, place: str, dtype: str, copy: bool | None) -> Any:
        """The stand-in `x` at that place of `target` and in `dtype`, as `to_device` moves it."""
        raise NotImplementedError

    def lift(self, x: Array) -> Array:
        """`x` as a stand-in: a constant one, if it is a real array."""
        raise NotImplementedError

    def constant(self, host: Host, like: Array) -> Array:
        """Values from the host, as an array that can meet the stand-in `like`."""
        raise NotImplementedError


class Standard(Backend):
    """A library that follows the array API standard and has no extension."""

    protocol = PROTOCOL

    def __init__(self, xp: Any) -> None:
        super().__init__()
        self.xp = xp
        self.name = xp.__name__.partition(".")[0].lower()
        self.array_types = (type(xp.asarray(0)),)


def _label(device: Any) -> str:
    # The standard gives devices no name. Libraries print them as `cpu` or as `Device('cpu')`.
    text = str(device)
    return (text.split("'")[1] if "'" in text else text).lower()
