"""Every use of NumPy's insides: the fields of its C structs, which hold addresses.

`x.ctypes.data` takes longer than Adam on a small array, so a kernel reads the fields themselves.
"""

import ctypes
import functools
import sys
from array import array
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from portarr.plugin import Host
from portarr_ext.host.llvm import jit
from portarr_ext.host.llvm.code import Code, Lanes
from portarr_ext.host.llvm.pointers import Pointer

_PACKED = 0x1 | 0x100
"""The flags of an array that is C-contiguous and aligned."""
_ITEMS = tuple.__basicsize__
"""Where PyTuple_GET_ITEM reads."""
_ZERO = array("q", [0])


class Offsets(NamedTuple):
    """Where PyArray_DATA, PyArray_DESCR and PyArray_FLAGS read, and a dtype has its byte order."""

    data: int
    dtype: int
    flags: int
    byte_order: int


OFFSETS = Offsets(*(object.__basicsize__ + after_header for after_header in (0, 40, 48, 10)))


def _holds(offsets: Offsets) -> bool:
    """Whether sample arrays have their fields there. It follows no pointer that it reads."""
    if sys.implementation.name != "cpython":  # where `id` is an address
        return False
    plain = np.zeros(4, np.float32)
    swapped = plain.view(plain.dtype.newbyteorder())
    samples = plain, plain[1::2], np.broadcast_to(plain, 4), swapped
    return all(
        ctypes.c_uint64.from_address(id(samples) + _ITEMS + 8 * i).value == id(x)
        and ctypes.c_uint64.from_address(id(x) + offsets.data).value == x.ctypes.data
        and ctypes.c_uint64.from_address(id(x) + offsets.dtype).value == id(x.dtype)
        and ctypes.c_int32.from_address(id(x) + offsets.flags).value == x.flags.num
        and ctypes.string_at(id(x.dtype) + offsets.byte_order, 1) == x.dtype.byteorder.encode()
        for i, x in enumerate(samples)
    )


@functools.cache
def _reader(offsets: Offsets) -> Callable[[int, int, int], None] | None:
    """A native function that fills a vector with the addresses of a tuple's arrays."""

    def read(code: Code, arrays: Lanes, vector: Lanes, count: Lanes) -> None:
        def field(of: Lanes, offset: int, dtype: str = "int64") -> Lanes:
            return Pointer.at(of + offset, dtype).load().astype("int64")

        places = Pointer.at(vector, "int64")
        for i in code.range(0, count):
            x = Pointer.at(arrays + _ITEMS, "int64")[i]
            order = field(field(x, offsets.dtype), offsets.byte_order, "uint8")
            native = (order != ord("<")) & (order != ord(">"))
            fit = (field(x, offsets.flags, "int32") & _PACKED) == _PACKED
            places[i] = (fit & native).select(field(x, offsets.data), 0)

    signature = ctypes.PYFUNCTYPE(None, *[ctypes.c_void_p] * 3)  # it keeps the GIL
    if not _holds(offsets):
        return None
    function: Any = signature(address := jit.compiled(read, 3))
    function.address = address  # which keeps its code loaded
    return function


def addresses(arrays: Sequence[Host]) -> "array[int]":
    """The address of each; 0 unless it is contiguous, aligned and in native byte order."""
    if (read := _reader(OFFSETS)) is None:
        fit = (x.flags.num & _PACKED == _PACKED and x.dtype.isnative for x in arrays)
        return array("q", [x.ctypes.data * packed for x, packed in zip(arrays, fit, strict=True)])
    found = _ZERO * len(held := tuple(arrays))
    read(id(held), *found.buffer_info())
    return found


class _Ufunc(ctypes.Structure):
    """The start of `PyUFuncObject`."""

    _fields_ = (
        ("header", ctypes.c_byte * object.__basicsize__),
        *((name, ctypes.c_int) for name in ("nin", "nout", "nargs", "identity")),
        ("functions", ctypes.POINTER(ctypes.c_int64)),
        ("data", ctypes.c_void_p),
        ("ntypes", ctypes.c_int),
    )


@functools.cache
def linalg_function(name: str, signature: str) -> int | None:
    """The address of the float64 loop of one of the ufuncs behind `np.linalg`.

    With None, as for a NumPy that has no such ufunc, it is called through Python.
    """
    ufunc: Any = getattr(getattr(np.linalg, "_umath_linalg", None), name, None)
    if sys.implementation.name != "cpython" or getattr(ufunc, "signature", None) != signature:
        return None
    fields, types = _Ufunc.from_address(id(ufunc)), "d->" + "d" * ufunc.nout
    alike = all(getattr(fields, x) == getattr(ufunc, x) for x in ("nin", "nout", "nargs", "ntypes"))
    return fields.functions[ufunc.types.index(types)] if alike and types in ufunc.types else None
