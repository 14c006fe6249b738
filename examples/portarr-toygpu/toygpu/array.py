"""The array type, and the rules by which a NumPy function becomes one of the device's."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn, TypeAlias

import numpy as np

Host: TypeAlias = np.ndarray[Any, Any]

_INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
DTYPES = {name: np.dtype(name) for name in ("bool", *_INTEGERS, "float16", "float32", "complex64")}
_NARROWER = {"float64": "float32", "complex128": "complex64"}


@dataclass(frozen=True)
class Device:
    index: int


DEVICES = Device(0), Device(1)


class Array:
    """Numbers in a device's memory."""

    __slots__ = ("__weakref__", "_memory", "device")
    __array_ufunc__ = None  # so that `host_array + x` comes to us, to be refused

    def __init__(self, memory: Host, device: Device) -> None:
        if memory.dtype.name not in DTYPES:
            raise TypeError(f"toygpu has no {memory.dtype}")
        self._memory, self.device = memory, device

    shape = property(lambda self: self._memory.shape)
    ndim = property(lambda self: self._memory.ndim)
    size = property(lambda self: self._memory.size)
    dtype = property(lambda self: self._memory.dtype)
    T = property(lambda self: Array(self._memory.T, self.device))
    mT = property(lambda self: Array(self._memory.mT, self.device))

    def __repr__(self) -> str:
        return f"toygpu.Array({self._memory}, {self.dtype}, device={self.device.index})"

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError("a toygpu array cannot be read by the host; use toygpu.download")

    def __array_namespace__(self, api_version: str | None = None) -> Any:
        import toygpu

        return toygpu


def upload(host: Host, device: Device = DEVICES[0]) -> Array:
    """A copy of a NumPy array, on a device."""
    return Array(host.copy(), device)


def download(x: Array) -> Host:
    """A copy of an array, on the host."""
    return x._memory.copy()


def _memory(value: Any, devices: set[Device]) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        raise TypeError("toygpu cannot read the host's memory; use toygpu.upload")
    if isinstance(value, Array):
        devices.add(value.device)
        return value._memory
    if isinstance(value, np.dtype) and value.name not in DTYPES:
        raise TypeError(f"toygpu has no {value}")
    if type(value) in (list, tuple):
        return type(value)(_memory(item, devices) for item in value)
    return value


def _result(value: Any, device: Device) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return Array(np.asarray(value, _NARROWER.get(value.dtype.name)), device)
    if isinstance(value, list | tuple):
        return getattr(type(value), "_make", tuple)(_result(item, device) for item in value)
    return value


def kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, taking and giving arrays of one device in place of NumPy's."""

    def launch(*args: Any, device: Device | None = None, **kwargs: Any) -> Any:
        devices: set[Device] = set()
        args = _memory(args, devices)
        kwargs = {name: _memory(value, devices) for name, value in kwargs.items()}
        if len(devices) > 1:
            raise ValueError("toygpu cannot mix arrays of two devices")
        here = next(iter(devices), DEVICES[0])
        with np.errstate(all="ignore"):
            result = function(*args, **kwargs)
            return _result(result.copy() if device not in (None, here) else result, device or here)

    return launch


_BINARY = "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift"
_OTHER = "lt le eq ne gt ge neg pos abs invert getitem setitem index bool int float complex"
for _name in _OTHER.split() + [side + op for op in _BINARY.split() for side in ("", "r", "i")]:
    setattr(Array, f"__{_name}__", kernel(getattr(np.ndarray, f"__{_name}__")))
