"""The one use of insides: the slot of `mx.array`'s C type through which NumPy reads an array.

NumPy asks for a buffer before it calls `__array__`, so only an empty slot shows that an array is
leaving MLX. If a Python keeps the slot elsewhere, a gradient on MLX raises a `DeviceError`.
"""

import ctypes

import mlx.core as mx

from portarr import DeviceError
from portarr.dispatch.forks import ShortLock

_PY_BF_GETBUFFER = 1
_TP_AS_BUFFER = object.__basicsize__ + 18 * ctypes.sizeof(ctypes.c_void_p)
_changing = ShortLock()


class BufferSlot:
    def __init__(self) -> None:
        get_slot = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_int)
        self._own = get_slot(("PyType_GetSlot", ctypes.pythonapi))(mx.array, _PY_BF_GETBUFFER)
        table = ctypes.c_void_p.from_address(id(mx.array) + _TP_AS_BUFFER).value or 0
        inside = 0 < table - id(mx.array) < type(mx.array).__basicsize__
        if not inside or ctypes.c_void_p.from_address(table).value != self._own:
            raise DeviceError(
                "this Python keeps tp_as_buffer where portarr does not expect it, so a gradient on "
                "mlx could be lost in silence; upgrade portarr, or differentiate inside "
                "portarr.compile"
            )
        self._slot = ctypes.c_void_p.from_address(table)

    def hide(self, hidden: bool) -> None:
        with _changing.lock:
            self._slot.value = None if hidden else self._own

    def view(self, x: mx.array) -> memoryview:
        """The memory of `x` itself, even while the slot is empty."""
        with _changing.lock:
            before, self._slot.value = self._slot.value, self._own
            try:
                return memoryview(x)
            finally:
                self._slot.value = before
