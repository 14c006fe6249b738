"""Devices and their spelling."""

from contextlib import nullcontext, suppress
from typing import Any, Self

from portarr.dispatch.backend import Array, Backend, Wrapper
from portarr.dispatch.registry import (
    backend_named,
    backend_of,
    backends_near,
    listing_devices,
    loaded,
    usable_backends,
)
from portarr.errors import ArgumentTypeError, DeviceError, PluginError


class Device(str):
    """A device that exists. It is its own full spelling, so it compares equal to that string.

    >>> Device(" NumPy ")
    Device('numpy')
    """

    __slots__ = ()

    def __new__(cls, device: Any) -> Self:
        backend, place = resolve(device)
        return super().__new__(cls, _spelling(backend, place))

    def __repr__(self) -> str:
        return f"Device({str(self)!r})"

    @property
    def backend(self) -> str:
        """The backend's name."""
        return str(self).partition(":")[0]

    @property
    def dtypes(self) -> frozenset[str]:
        """The names of the dtypes that this device holds."""
        return loaded[self.backend].dtypes(self.partition(":")[2])


def _spelling(backend: Backend, place: str) -> str:
    return f"{backend.name}:{place}" if place else backend.name


def default_place(backend: Backend) -> str:
    """Where the backend puts an array that is given no device."""
    return backend.parse("") or ""


def device_at(backend: Backend, place: str | None) -> Device:
    """The device of a place that is known to exist; None is the backend's default."""
    if place is None:
        place = default_place(backend)
    return str.__new__(Device, _spelling(backend, place))


def whereabouts(x: Array) -> tuple[Backend, str | None]:
    """The backend and place of an array, or of the one that it stands in for."""
    backend = backend_of(x)
    return backend.inner if isinstance(backend, Wrapper) else backend, backend.place(x)


def array_device(x: Array) -> Device:
    """The device of one array."""
    return device_at(*whereabouts(x))


def resolve(device: Any) -> tuple[Backend, str]:
    """The backend and place that a user's `device` argument means."""
    if not isinstance(device, str):
        return _resolve_object(device)
    name, _, rest = "".join(device.lower().split()).partition(":")
    try:
        backend = backend_named(name)
    except PluginError:
        raise
    except DeviceError as error:
        raise DeviceError(f"{error}. Devices here: {', '.join(devices())}") from error
    if backend is not None:
        with listing_devices(backend):
            if (place := backend.parse(rest)) is not None:
                return backend, place
    hint = ""
    if backend is None:
        hint = " A device starts with its backend, as in 'torch:cuda:0', 'cupy:0' or 'jax:gpu:0'."
    raise DeviceError(f"there is no device {device!r}.{hint} Devices here: {', '.join(devices())}")


def _resolve_object(device: Any) -> tuple[Backend, str]:
    library = str(type(device).__module__).partition(".")[0]
    named = backend_named(library)
    for backend in [named] if named else backends_near(type(device)):
        # Unless its library is the backend's, the object may be another's.
        with nullcontext() if named else suppress(DeviceError), listing_devices(backend):
            if (place := backend.parse(device)) is not None:
                return backend, place
    if named is not None and not named.owns(type(device)):
        raise DeviceError(f"there is no device {device!r}. Devices here: {', '.join(devices())}")
    raise ArgumentTypeError(
        f"device must be a string such as 'torch:cpu' or a backend's own device object, not "
        f"{type(device).__name__}; to follow another array, use adapt(tree, like)"
    )


def devices() -> list[Device]:
    """Every usable device. This imports each installed backend.

    >>> "numpy" in devices()
    True
    """
    backends = usable_backends()[0]
    return [device_at(backend, place) for backend in backends for place in backend.devices()]


def best_device() -> Device:
    """The fastest usable device: an accelerator if there is one.

    >>> best_device() in devices()
    True
    """
    return max(devices(), key=lambda d: loaded[d.backend].speed(d.partition(":")[2]))
