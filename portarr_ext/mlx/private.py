"""The uses of insides: two fields of the C types behind MLX's classes, and one of its errors.

NumPy asks for a buffer before it calls `__array__`, so only an empty slot shows that an array is
leaving MLX. On Python 3.15 the classes are immutable, and portarr must wrap their operators. If a
Python keeps either field elsewhere, or an MLX raises another error, a `DeviceError` says so.
"""

import contextlib
import ctypes
import functools

import mlx.core as mx
from mlx.core import eval as evaluate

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


buffer_slot = functools.cache(BufferSlot)


def _is_traced(placeholder: mx.array) -> bool:
    """MLX refuses to evaluate it with one error inside any transformation, and another outside."""
    try:
        evaluate(placeholder)  # see `eval_impl` in mlx/transforms.cpp
    except ValueError:
        return True
    except RuntimeError:
        pass
    return False


@functools.cache
def _placeholder() -> mx.array:
    """An array with no values, which is still marked as traced as its `mx.vmap` never ended."""
    kept: list[mx.array] = []

    def keep(x: mx.array) -> None:
        kept.append(x)
        raise StopIteration

    def check(x: mx.array) -> mx.array:
        if not _is_traced(kept[0]):
            raise DeviceError(
                "this MLX does not show when it is tracing, so a gradient could be lost in "
                "silence; upgrade portarr"
            )
        return x

    with contextlib.suppress(StopIteration):
        mx.vmap(keep)(mx.zeros(1))
    mx.vmap(check)(mx.zeros(1))
    return kept[0]


def is_tracing() -> bool:
    """Whether this thread is inside any transformation of MLX's."""
    return _is_traced(_placeholder())
