"""The one use of insides: the slot of `mx.array`'s C type through which NumPy reads an array.

NumPy asks for a buffer before it looks at any attribute, so nothing else shows that an array has
left MLX. If a Python keeps the slot elsewhere, a gradient on MLX raises a `DeviceError`.
"""

import ctypes
from collections.abc import Callable
from typing import Any

import mlx.core as mx

from portarr import DeviceError

_GET_BUFFER = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_void_p, ctypes.c_int)
_PY_BF_GETBUFFER = 1
_TP_AS_BUFFER = object.__basicsize__ + 18 * ctypes.sizeof(ctypes.c_void_p)


class BufferHook:
    """Shows each array to a function before its buffer is given out, while it is installed."""

    def __init__(self, notice: Callable[[Any], None]) -> None:
        get_slot = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_int)
        self._own = get_slot(("PyType_GetSlot", ctypes.pythonapi))(mx.array, _PY_BF_GETBUFFER)
        table = ctypes.c_void_p.from_address(id(mx.array) + _TP_AS_BUFFER).value or 0
        inside = 0 < table - id(mx.array) < type(mx.array).__basicsize__
        self._slot = ctypes.c_void_p.from_address(table) if inside else None
        if self._slot is None or self._slot.value != self._own:
            raise DeviceError(
                "this Python keeps tp_as_buffer where portarr does not expect it, so a gradient on "
                "mlx could be lost in silence; upgrade portarr, or differentiate inside "
                "portarr.compile"
            )
        own = _GET_BUFFER(self._own)

        def get_buffer(x: Any, view: int, flags: int) -> int:
            notice(x)
            return own(x, view, flags)

        self._hook = _GET_BUFFER(get_buffer)

    def install(self, installed: bool) -> None:
        slot: Any = self._slot
        slot.value = ctypes.cast(self._hook, ctypes.c_void_p).value if installed else self._own
