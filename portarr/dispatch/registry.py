"""Finding backends: by name, and by the type of an array."""

import functools
import importlib
import importlib.util
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import EntryPoint, entry_points
from typing import Any

from portarr.dispatch.backend import PROTOCOL, Backend, Standard
from portarr.dispatch.constant_result import TRACER, constant_result
from portarr.errors import ArgumentTypeError, DeviceError, PluginError

GROUP = "portarr.backends"
HOST = "numpy"  # the interchange format, and so the one backend that is always there

loaded: dict[str, Backend] = {}
following: list[Backend] = []
"""The loaded backends whose library has a compiler that may trace portarr's Python."""
by_type: dict[type, Backend | None] = {}
_owners: dict[int, Backend] = {}


@functools.cache
def advertised() -> dict[str, list[EntryPoint]]:
    """The installed entry points by name. Reading them imports nothing."""
    found: dict[str, list[EntryPoint]] = {}
    for entry in entry_points(group=GROUP):
        found.setdefault(entry.name.lower(), []).append(entry)
    return found


def backend_named(name: str) -> Backend | None:
    """The backend of that name, loaded if need be; None if nothing goes by it."""
    if name not in loaded:
        backend = _load(name) if name in advertised() else _standard(name)
        if backend is None:
            return None
        if type(backend).follows_python is not Backend.follows_python:
            following.append(backend)
        loaded.setdefault(name, backend)
    return loaded[name]


def tracing_backend() -> Backend | None:
    """The backend whose library's compiler is tracing portarr's Python just now, if any."""
    _load_tracers_backend()
    for backend in following:
        if backend.follows_python():
            return backend
    return None


@constant_result
def _load_tracers_backend() -> None:
    """A tracer may come to portarr before any array of its library has."""
    if not following and TRACER in sys.modules:
        backend_named(_root(TRACER))


def _load(name: str) -> Backend:
    entry, *rivals = advertised()[name]
    if rivals:
        claims = " and ".join(map(_describe, advertised()[name]))
        raise PluginError(f"{claims} both claim the backend name {name!r}; uninstall one")
    try:
        backend = entry.load()
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and error.name == name != _root(entry.module):
            package = entry.dist.name if entry.dist else "portarr"
            remedy = f"install it, or the extra {package}[{name}]"
            raise DeviceError(f"{name} is not installed; {remedy}") from error
        what = f"backend {name!r}, from {_describe(entry)}, failed to import"
        raise PluginError.caused_by(what, error) from error
    protocol = getattr(backend, "protocol", None)
    if protocol != PROTOCOL:
        raise PluginError(
            f"backend {name!r}, from {_describe(entry)}, was written for protocol {protocol} and "
            f"this portarr speaks protocol {PROTOCOL}; install versions that match"
        )
    if not isinstance(backend, Backend) or getattr(backend, "name", None) != name:
        raise PluginError(f"{_describe(entry)} must be a Backend instance whose name is {name!r}")
    return backend


def _describe(entry: EntryPoint) -> str:
    return f"{entry.dist.name} ({entry.value})" if entry.dist else entry.value


def _standard(name: str) -> Backend | None:
    if not name.isidentifier() or name in sys.stdlib_module_names:
        return None
    if name not in sys.modules and importlib.util.find_spec(name) is None:
        return None
    module = importlib.import_module(name)
    return Standard(module) if hasattr(module, "__array_namespace_info__") else None


def _root(module: Any) -> str:
    return str(module).partition(".")[0]


def ships(name: str, function: Any) -> bool:
    """Whether `function` is from the package that provides the backend of that name."""
    return _root(function.__module__) in {_root(e.module) for e in advertised().get(name, ())}


def backends_near(cls: type) -> list[Backend]:
    """The backends that may know `cls`, after loading those of the library that it comes from."""
    roots = {_root(base.__module__) for base in cls.__mro__}
    near = set()
    for name, entries in advertised().items():
        # A prefix, because a library's types may live in a sibling: `jaxlib`, `cupyx`.
        imported = name in sys.modules and any(root.startswith(name) for root in roots)
        packages = {_root(entry.module) for entry in entries} - {"portarr_ext"}
        if name == HOST or imported or packages & roots:
            backend_named(name)
            near.add(name)
    return [b for name, b in list(loaded.items()) if name in near or _can_judge(b, cls)]


def _can_judge(backend: Backend, cls: type) -> bool:
    """Whether it can tell if another library's class is its own. Its fault must harm no other."""
    try:
        backend.owns(cls)
    except Exception:
        return False
    return True


@constant_result
def _owner(cls: type) -> int | None:
    """The key in `_owners` of the backend of a type, if any; 0 if only an instance can tell."""
    if cls not in by_type:
        backend = next((near for near in backends_near(cls) if near.owns(cls)), None)
        if backend is None and hasattr(cls, "__array_namespace__"):
            return 0
        by_type[cls] = backend
    backend = by_type[cls]
    if backend is None:
        return None
    _owners[key := id(backend)] = backend
    return key


def type_backend(x: Any) -> Backend | None:
    """The backend that owns the type of `x`, if any."""
    key = _owner(type(x))
    if key != 0:
        return None if key is None else _owners[key]
    backend, xp = None, x.__array_namespace__()
    # A library that has an extension has had its say: NumPy's scalars end up here.
    if _root(xp.__name__) not in advertised():
        standard = Standard(xp)
        backend = loaded.setdefault(standard.name, standard)
    by_type[type(x)] = backend
    return backend


def find_backend(x: Any) -> Backend | None:
    """The backend of `x`; None if `x` is not an array."""
    backend = type_backend(x)
    if backend is None or backend.is_array is None or backend.is_array(x):
        return backend
    return None


def backend_of(x: Any, what: str = "the argument") -> Backend:
    """The backend of `x`, which must be an array; `what` names it in the error."""
    backend = find_backend(x)
    if backend is None:
        found = type(x).__name__ + (f" of {x.dtype}" if type_backend(x) else "")
        raise ArgumentTypeError(
            f"{what} must be an array of numbers, not {found}; make one with your backend's asarray"
        )
    return backend


@contextmanager
def listing_devices(backend: Backend) -> Iterator[None]:
    """Name the backend if it fails while it looks for its devices, as with a missing driver."""
    try:
        yield
    except DeviceError:
        raise
    except Exception as error:
        what = f"backend {backend.name!r} cannot list its devices"
        raise PluginError.caused_by(what, error) from error


def usable_backends() -> tuple[list[Backend], list[DeviceError]]:
    """Every backend that loads and lists its devices, and why each of the others does not."""
    usable, errors = [], []
    for name in {**advertised(), **loaded}:
        try:
            if (backend := backend_named(name)) is not None:
                with listing_devices(backend):
                    backend.devices()
                usable.append(backend)
        except DeviceError as error:
            errors.append(error)
    return usable, errors
