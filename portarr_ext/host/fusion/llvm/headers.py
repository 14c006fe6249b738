"""The addresses of NumPy's arrays, read from their objects."""

from typing import Any

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from portarr_ext.host.fusion.llvm.lanes import I8, I32, I64, pointer


def reader(data_at: int, dtype_at: int, flags_at: int, byte_order_at: int) -> Any:
    """A numba intrinsic of the address of some `id`s, their number, and flags.

    It replaces each by its array's address; by 0 if that lacks the flags or is byte-swapped.
    """

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        objects, count, flags = args

        def field(of: Any, offset: int, kind: Any) -> Any:
            return builder.load(pointer(builder, builder.add(of, I64(offset)), kind, I64(0)))

        with cgutils.for_range(builder, count, intp=I64) as loop:
            place = pointer(builder, objects, I64, loop.index)
            array = builder.load(place)
            has = builder.and_(builder.zext(field(array, flags_at, I32), I64), flags)
            fit = builder.icmp_signed("==", has, flags)
            order = field(field(array, dtype_at, I64), byte_order_at, I8)
            for foreign in b"<>":  # the machine's own order is spelt "="
                fit = builder.and_(fit, builder.icmp_signed("!=", order, I8(foreign)))
            builder.store(builder.select(fit, field(array, data_at, I64), I64(0)), place)
        return context.get_dummy_value()

    return intrinsic(lambda typing, objects, count, flags: (types.void(*[types.int64] * 3), emit))
