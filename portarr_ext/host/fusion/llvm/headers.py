"""The addresses of NumPy's arrays, read from their objects.

`x.ctypes.data` takes longer than Adam on a small array. This reads what NumPy's C macros
PyArray_DATA, PyArray_FLAGS and PyArray_DESCR do, from fields whose places are part of its ABI.
"""

from typing import Any

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from portarr_ext.host.fusion.llvm.lanes import I8, I32, I64, pointer

_DATA, _DESCR, _FLAGS, _BYTE_ORDER = 0, 40, 48, 10  # bytes after the object's header


@intrinsic
def addresses(typing: Any, objects: Any, count: Any, header: Any, flags: Any) -> Any:
    """Replace each `id` by its array's address; by 0 if it lacks `flags` or is byte-swapped."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        objects, count, header, flags = args

        def field(of: Any, offset: int, kind: Any) -> Any:
            address = builder.add(builder.add(of, header), I64(offset))
            return builder.load(pointer(builder, address, kind, I64(0)))

        with cgutils.for_range(builder, count, intp=I64) as loop:
            place = pointer(builder, objects, I64, loop.index)
            array = builder.load(place)
            has = builder.and_(builder.zext(field(array, _FLAGS, I32), I64), flags)
            fit = builder.icmp_signed("==", has, flags)
            order = field(field(array, _DESCR, I64), _BYTE_ORDER, I8)
            for foreign in b"<>":  # the machine's own order is spelt "="
                fit = builder.and_(fit, builder.icmp_signed("!=", order, I8(foreign)))
            builder.store(builder.select(fit, field(array, _DATA, I64), I64(0)), place)
        return context.get_dummy_value()

    return types.void(*[types.int64] * 4), emit
