"""The uses of insides: two fields of the C types behind MLX's classes.

NumPy asks for a buffer before it calls `__array__`, so only an empty slot shows that an array is
leaving MLX. On Python 3.15 the classes are immutable, and portarr must wrap their operators. If a
Python keeps either field elsewhere, a `DeviceError` says so.
"""

import ctypes

import mlx.core as mx

from portarr import DeviceError
from portarr.dispatch.forks import ShortLock

_PY_BF_GETBUFFER = 1
_TP_AS_BUFFER = object.__basicsize__ + 18 * ctypes.sizeof(ctypes.c_void_p)
_TP_FLAGS = _TP_AS_BUFFER + ctypes.sizeof(ctypes.c_void_p)
_IMMUTABLE = 1 << 8
_changing = ShortLock()


def make_mutable(cls: type) -> None:
    """Let the attributes of one of MLX's classes be set."""
    if cls.__flags__ & _IMMUTABLE:
        flags = ctypes.c_ulong.from_address(id(cls) + _TP_FLAGS)
        if flags.value != cls.__flags__:
            raise DeviceError(
                "this Python keeps tp_flags where portarr does not expect it; upgrade portarr"
            )
        flags.value &= ~_IMMUTABLE


class BufferSlot:
    def __init__(self) -> None:
        get_slot = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_int)
        self._getbuffer = get_slot(("PyType_GetSlot", ctypes.pythonapi))(mx.array, _PY_BF_GETBUFFER)
        table = ctypes.c_void_p.from_address(id(mx.array) + _TP_AS_BUFFER).value or 0
        inside = 0 < table - id(mx.array) < type(mx.array).__basicsize__
        if not inside or ctypes.c_void_p.from_address(table).value != self._getbuffer:
            raise DeviceError(
                "this Python keeps tp_as_buffer where portarr does not expect it, so a gradient on "
                "mlx could be lost in silence; upgrade portarr, or differentiate inside "
                "portarr.compile"
            )
        self._slot = ctypes.c_void_p.from_address(table)

    def hide(self, hidden: bool) -> None:
        with _changing.lock:
            self._slot.value = None if hidden else self._getbuffer

    def view(self, x: mx.array) -> memoryview:
        """The memory of `x` itself, even while the slot is empty."""
        with _changing.lock:
            before, self._slot.value = self._slot.value, self._getbuffer
            try:
                return memoryview(x)
            finally:
                self._slot.value = before
