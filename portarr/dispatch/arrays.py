"""Questions about arrays, and new arrays beside them, on any backend."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Never, overload

import numpy as np
from numpy.typing import NDArray

from portarr.dispatch.backend import Array, Backend, Host, Wrapper
from portarr.dispatch.device import array_device
from portarr.dispatch.dtypes import host_dtype
from portarr.dispatch.namespace import PYTHONS_NUMBERS, namespace_of
from portarr.dispatch.protocol import (
    A,
    Convertible,
    Detachable,
    Namespace,
    OfNumPy,
    Plain,
    WithShape,
)
from portarr.dispatch.registry import backend_of, find_backend, type_backend
from portarr.errors import ArgumentTypeError, DeviceError


def spread(values: Sequence[Any]) -> list[Any]:
    """`values`, with the items of each list or tuple in its place, at any depth."""
    return [y for v in values for y in (spread(v) if type(v) in (list, tuple) else (v,))]


def holds_arrays(x: Any) -> bool:
    """Whether `x` is a list or tuple with an array in it, at any depth."""
    if type(x) not in (list, tuple) or PYTHONS_NUMBERS.issuperset(map(type, x)):
        return False
    return any(find_backend(y) or holds_arrays(y) for y in x)


def common_backend(name: str, values: Sequence[Any]) -> Backend:
    """The backend of the arrays among `values`, which must all be on one device."""
    found: Backend | None = None
    first = where = None
    for x in values:
        if x is None:
            continue
        backend = type_backend(x)
        if backend is None:
            if type(x) in (list, tuple) and holds_arrays(x):
                return common_backend(name, spread(values))
            continue
        if isinstance(backend, Wrapper):
            return backend
        place = backend.place(x)
        if found is None or (found is backend and where is None):
            found, first, where = backend, x, place
        elif found is not backend or (place != where and place is not None):
            if any(isinstance(type_backend(later), Wrapper) for later in values):
                continue
            raise DeviceError(
                f"{name} got arrays on {array_device(first)} and on {array_device(x)}; "
                "bring them together with to_device"
            )
    if found is None:
        raise ArgumentTypeError(f"{name} got no array; make one with your backend's asarray")
    return found


# The first argument gives the type. Each overload that a NumPy array fits takes it by a variable,
# or mypy would read the `Any` in that array's type as a doubt between overloads.
@overload  # only `Any` fits, for which pyright takes the first overload
def namespace(x: Never, /, *others: object) -> Namespace[Any]: ...
@overload
def namespace(x: Plain, /, *others: Plain) -> Namespace[NDArray[Any]]: ...
@overload
def namespace(x: Plain, /, *others: object) -> Namespace[Any]: ...
@overload
def namespace(x: OfNumPy | Plain, /, *others: object) -> Namespace[NDArray[Any]]: ...
@overload
def namespace(x: Sequence[OfNumPy], /, *others: object) -> Namespace[NDArray[Any]]: ...
@overload
def namespace(x: Detachable[A] | Plain, /, *others: object) -> Namespace[A]: ...  # type: ignore[overload-overlap]
@overload
def namespace(x: WithShape | Plain, /, *others: object) -> Namespace[WithShape]: ...
@overload
def namespace(x: Sequence[A], /, *others: object) -> Namespace[A]: ...
@overload
def namespace(x: Convertible | Plain, /, *others: object) -> Namespace[Any]: ...
@overload
def namespace(x: A | Plain, /, *others: object) -> Namespace[A]: ...
def namespace(*arrays: Any) -> Namespace[Any]:
    """The array-API namespace of these arrays. Numbers, lists of them and None are ignored, and
    with nothing else the namespace is NumPy's.

    >>> x = np.ones(2)
    >>> namespace(x).concat([x, x])
    array([1., 1., 1., 1.])
    """
    backend = type_backend(arrays[0]) if arrays else None
    if backend is not None and len(arrays) == 1:
        return namespace_of(backend)
    if arrays and backend is None and _are_plain(arrays):
        return namespace(np.empty(0))
    return namespace_of(common_backend("namespace", arrays))


def _are_plain(values: Sequence[Any]) -> bool:
    plain = (type(None), int, float, complex, np.generic)
    return all(_are_plain(x) if type(x) in (list, tuple) else isinstance(x, plain) for x in values)


def dtype_of(x: Array) -> str:
    """The name of the dtype of `x`."""
    return backend_of(x).dtype_name(x)


def as_array(x: Any) -> Array:
    """`x`, but for the scalars that NumPy gives in place of 0-d arrays."""
    return np.asarray(x) if isinstance(x, np.generic) else x


def astype(x: Array, dtype: str) -> Array:
    """`x` in the dtype of that name; `x` itself if it has it already."""
    backend = backend_of(x)
    return x if backend.dtype_name(x) == dtype else backend.xp.astype(x, backend.dtype(dtype))


def constant(values: Any, like: Array, dtype: str) -> Array:
    """Values computed on the host, such as indices or a mask, as an array beside `like`."""
    host = np.array(values, dtype=host_dtype(dtype), order="C")
    backend = backend_of(like)
    if isinstance(backend, Wrapper):
        return backend.constant(host, like)
    return from_host(host, backend, backend.place(like))


def from_host(host: Host, backend: Backend, place: str | None) -> Array:
    """`Backend.from_host`, which also serves inside the library's own jit."""
    if place is None:
        return backend.xp.asarray(host)
    return backend.from_host(host, place)


def scope_of(x: Array) -> AbstractContextManager[Any]:
    """The context for array-API code that computes with `x`; see `Backend.scope`."""
    scope = backend_of(x).scope
    return nullcontext() if scope is None else scope(x)
