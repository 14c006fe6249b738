"""Raw loads and stores for numba kernels, with the half-precision types that numba lacks.

Only generated kernels import this module, since it imports numba. Each function becomes a few
LLVM instructions in its caller, with no branch, so that loops stay fit to be vectorised.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

_I16, _I32, _F32 = ir.IntType(16), ir.IntType(32), ir.FloatType()


def _same(builder: Any, value: Any) -> Any:
    return value


def _from_bfloat16(builder: Any, half: Any) -> Any:
    return builder.bitcast(builder.shl(builder.zext(half, _I32), _I32(16)), _F32)


def _to_bfloat16(builder: Any, value: Any) -> Any:
    bits = builder.bitcast(value, _I32)
    odd = builder.and_(builder.lshr(bits, _I32(16)), _I32(1))
    rounded = builder.lshr(builder.add(bits, builder.add(odd, _I32(0x7FFF))), _I32(16))
    is_nan = builder.fcmp_unordered("uno", value, value)
    return builder.trunc(builder.select(is_nan, _I32(0x7FC0), rounded), _I16)


# float16 goes by its bits: LLVM's own conversion calls a missing function on CPUs without one.


def _from_float16(builder: Any, half: Any) -> Any:
    bits = builder.zext(half, _I32)
    size = builder.shl(builder.and_(bits, _I32(0x7FFF)), _I32(13))
    normal = builder.add(size, _I32(112 << 23))
    special = builder.or_(size, _I32(0xFF << 23))
    lifted = builder.bitcast(builder.add(size, _I32(113 << 23)), _F32)
    subnormal = builder.bitcast(builder.fsub(lifted, _F32(2.0**-14)), _I32)
    wide = builder.select(builder.icmp_signed("<", size, _I32(1 << 23)), subnormal, normal)
    wide = builder.select(builder.icmp_signed(">=", size, _I32(31 << 23)), special, wide)
    sign = builder.shl(builder.and_(bits, _I32(0x8000)), _I32(16))
    return builder.bitcast(builder.or_(wide, sign), _F32)


def _to_float16(builder: Any, value: Any) -> Any:
    bits = builder.bitcast(value, _I32)
    size = builder.and_(bits, _I32(0x7FFFFFFF))
    odd = builder.and_(builder.lshr(size, _I32(13)), _I32(1))
    normal = builder.lshr(builder.add(builder.add(size, odd), _I32(0xFFF - (112 << 23))), _I32(13))
    # Adding a half leaves a small number's last ten bits, rounded, at the end of the mantissa.
    lifted = builder.bitcast(builder.fadd(builder.bitcast(size, _F32), _F32(0.5)), _I32)
    subnormal = builder.sub(lifted, _I32(126 << 23))
    half = builder.select(builder.icmp_signed("<", size, _I32(113 << 23)), subnormal, normal)
    half = builder.select(builder.icmp_signed(">=", size, _I32(143 << 23)), _I32(0x7C00), half)
    half = builder.select(builder.icmp_signed(">", size, _I32(0xFF << 23)), _I32(0x7E00), half)
    sign = builder.and_(builder.lshr(bits, _I32(16)), _I32(0x8000))
    return builder.trunc(builder.or_(half, sign), _I16)


def _from_bool(builder: Any, byte: Any) -> Any:
    return builder.icmp_unsigned("!=", byte, byte.type(0))


def _to_bool(builder: Any, value: Any) -> Any:
    return builder.zext(value, ir.IntType(8))


def _access(
    stored: Any, held: Any, widen: Callable[..., Any] = _same, narrow: Callable[..., Any] = _same
) -> tuple[Any, Any]:
    """`load(address, i)` and `store(address, i, value)` for one dtype."""

    def pointer(builder: Any, address: Any, i: Any) -> Any:
        return builder.gep(builder.inttoptr(address, stored.as_pointer()), [i], inbounds=True)

    def load(typing: Any, address: Any, i: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return widen(builder, builder.load(pointer(builder, *args)))

        return held(types.int64, types.int64), emit

    def store(typing: Any, address: Any, i: Any, value: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            builder.store(narrow(builder, args[2]), pointer(builder, *args[:2]))
            return context.get_dummy_value()

        return types.void(types.int64, types.int64, held), emit

    return intrinsic(load), intrinsic(store)


load_bool, store_bool = _access(ir.IntType(8), types.boolean, _from_bool, _to_bool)
load_int32, _ = _access(_I32, types.int32)
load_int64, store_int64 = _access(ir.IntType(64), types.int64)
load_float16, store_float16 = _access(_I16, types.float32, _from_float16, _to_float16)
load_bfloat16, store_bfloat16 = _access(_I16, types.float32, _from_bfloat16, _to_bfloat16)
load_float32, store_float32 = _access(_F32, types.float32)
load_float64, store_float64 = _access(ir.DoubleType(), types.float64)


@intrinsic
def select(typing: Any, condition: Any, a: Any, b: Any) -> Any:
    """`a if condition else b`."""
    return a(types.boolean, a, a), lambda context, builder, signature, args: builder.select(*args)


@intrinsic
def accumulate(typing: Any, total: Any, term: Any) -> Any:
    """`total + term` in float64, in whatever order lets a loop be vectorised."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.fadd(*args, flags=("reassoc", "nsz"))

    return types.float64(types.float64, types.float64), emit
