"""The namespace of real arrays: the library's own, with some of its functions replaced."""

import contextlib
import functools
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

from portarr.dispatch.backend import Backend, Wrapper
from portarr.dispatch.constant_result import constant_result
from portarr.dispatch.device import Device, resolve
from portarr.dispatch.dtypes import HALF, spell
from portarr.dispatch.registry import find_backend, loaded
from portarr.errors import DeviceError

FUNCTIONS: dict[str, Callable[..., Any]] = {}
"""The standard's functions that take arrays, made of primitives: "sum", or "linalg.solve"."""

_TAKE_A_DEVICE = (
    *("arange", "asarray", "astype", "eye", "from_dlpack", "linspace"),
    *(name + like for name in ("empty", "full", "ones", "zeros") for like in ("", "_like")),
    *("fft.fftfreq", "fft.rfftfreq"),
)


def amended(library: Any, functions: Mapping[str, Any]) -> Any:
    """A namespace that has these functions, and the library's other names.

    It goes by the library's name, by which array-api-compat and its users know a namespace.
    """
    module = ModuleType(getattr(library, "__name__", "extension"))

    def others(name: str) -> Any:
        if name.startswith("__") and not name.startswith(("__array_", "__version")):
            raise AttributeError(name)
        return vars(module).setdefault(name, getattr(library, name))

    # Copied, since a compiler that traces Python may not follow a module's `__getattr__`.
    public = {name: value for name, value in vars(library).items() if not name.startswith("_")}
    vars(module).update(public, **functions, __getattr__=others, __dir__=library.__dir__)
    return module


def native_device(backend: Backend, device: Any) -> Any:
    """The library's own form of a `device=` argument, which may be one of portarr's."""
    if not isinstance(device, Device):
        return device
    return backend.native_device(place_on(backend, device))


def place_on(backend: Backend, device: Any) -> str:
    """The place that a `device=` argument of one of this backend's functions means."""
    if not isinstance(device, Device) and (place := backend.parse(device)) is not None:
        return place
    found, place = resolve(device)
    if found is not backend:
        raise DeviceError(
            f"{backend.name}'s namespace cannot make an array on {device}; use to_device"
        )
    return place


def _taking_devices(backend: Backend, create: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(create)
    def created(*args: Any, **options: Any) -> Any:
        if "device" in options:
            options["device"] = native_device(backend, options["device"])
        return create(*args, **options)

    return created


def _in_place_of(backend: Backend, theirs: Any, ours: Callable[..., Any]) -> Callable[..., Any]:
    """`ours`, for the calls that the standard defines. The library keeps all others."""

    @functools.wraps(ours)
    def function(*args: Any, **options: Any) -> Any:
        if not backend.follows_python() and _backends(*args, *options.values()) == {backend}:
            with contextlib.suppress(TypeError, AttributeError):
                return ours(*args, **options)
        return theirs(*args, **options)

    return function


def _backends(*args: Any) -> set[Backend]:
    values = (x[0] if type(x) in (list, tuple) and x else x for x in args)
    return {getattr(own, "inner", own) for own in map(find_backend, values) if own}


def _for_half(backend: Backend, theirs: Any, ours: Callable[..., Any]) -> Callable[..., Any]:
    in_half = _in_place_of(backend, theirs, ours)

    @functools.wraps(theirs)
    def function(*args: Any, **options: Any) -> Any:
        dtype = options.get("dtype")
        if dtype is None and args:
            dtype = getattr(args[0], "dtype", None)
        if dtype is None or getattr(dtype, "itemsize", 2) != 2 or spell(dtype) not in HALF:
            return theirs(*args, **options)
        return in_half(*args, **options)

    return function


def _corrected(backend: Backend, library: Any, prefix: str = "") -> Any:
    functions = {}
    for whole in (*FUNCTIONS, *_TAKE_A_DEVICE):
        name = whole.rpartition(".")[2]
        if whole != prefix + name:
            continue
        theirs = getattr(library, name, None)
        if theirs is None and whole in FUNCTIONS:
            functions[name] = FUNCTIONS[whole]
        elif whole in backend.composed:
            functions[name] = _in_place_of(backend, theirs, FUNCTIONS[whole])
        elif whole in backend.composed_for_half:
            functions[name] = _for_half(backend, theirs, FUNCTIONS[whole])
        elif theirs is not None and whole in _TAKE_A_DEVICE:
            functions[name] = _taking_devices(backend, theirs)
    for name in () if prefix else ("linalg", "fft"):
        if extension := getattr(library, name, None):
            functions[name] = _corrected(backend, extension, f"{name}.")
    return amended(library, functions)


_built: dict[str, Any] = {}


@constant_result
def _build(name: str) -> None:
    if name not in _built:
        _built.setdefault(name, _corrected(loaded[name], loaded[name].xp))


def namespace_of(backend: Backend) -> Any:
    """What `portarr.namespace` gives: `backend.xp`, with portarr's functions for those that it
    lacks or gets wrong, and in which `device=` takes portarr's devices too.
    """
    if isinstance(backend, Wrapper):
        return backend.xp
    _build(backend.name)
    return _built[backend.name]
