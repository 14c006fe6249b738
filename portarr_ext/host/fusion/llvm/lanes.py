"""LLVM vectors with Python's operators, and their loads and stores in each dtype."""

import sys
from collections.abc import Callable, Iterable
from typing import Any

from llvmlite import ir
from numba.core import cgutils

I8, I16, I32, I64 = map(ir.IntType, (8, 16, 32, 64))
F32, F64 = ir.FloatType(), ir.DoubleType()
STORED = {"bool": I8, "int32": I32, "float16": I16, "bfloat16": I16, "float32": F32, "float64": F64}


def _binary(on_floats: str, on_integers: str, reflected: bool = False) -> Callable[..., "Lanes"]:
    def operator(self: "Lanes", other: Any) -> "Lanes":
        operands = [self.value, self.lift(other).value]
        emit = getattr(self.builder, on_floats if self.floating else on_integers)
        return self.new(emit(*(operands[::-1] if reflected else operands)))

    return operator


def _comparison(symbol: str) -> Any:
    def operator(self: "Lanes", other: Any) -> "Lanes":
        builder = self.builder
        on_floats = builder.fcmp_unordered if symbol == "!=" else builder.fcmp_ordered
        compare = on_floats if self.floating else builder.icmp_signed
        return self.new(compare(symbol, self.value, self.lift(other).value))

    return operator


class Lanes:
    """A vector. A Python number that meets it takes its type."""

    def __init__(self, builder: Any, value: Any) -> None:
        self.builder, self.value = builder, value
        self.width, self.element = value.type.count, value.type.element
        self.floating = not isinstance(self.element, ir.IntType)

    def new(self, value: Any) -> "Lanes":
        return Lanes(self.builder, value)

    def lift(self, other: Any) -> "Lanes":
        if isinstance(other, Lanes):
            return other
        return self.new(self.value.type([float(other) if self.floating else other] * self.width))

    __add__ = __radd__ = _binary("fadd", "add")
    __mul__ = __rmul__ = _binary("fmul", "mul")
    __sub__, __rsub__ = _binary("fsub", "sub"), _binary("fsub", "sub", reflected=True)
    __truediv__ = _binary("fdiv", "sdiv")
    __and__, __or__, __xor__ = _binary("", "and_"), _binary("", "or_"), _binary("", "xor")
    __lshift__, __rshift__ = _binary("", "shl"), _binary("", "ashr")
    __lt__, __le__, __gt__, __ge__ = map(_comparison, ("<", "<=", ">", ">="))
    __eq__, __ne__ = _comparison("=="), _comparison("!=")

    def __neg__(self) -> "Lanes":
        return self.new(self.builder.fneg(self.value)) if self.floating else 0 - self

    def select(self, a: Any, b: Any) -> "Lanes":
        """`a` where this is true, else `b`. At least one of them is a vector."""
        like = a if isinstance(a, Lanes) else b
        return self.new(self.builder.select(self.value, like.lift(a).value, like.lift(b).value))

    def cast(self, how: str, element: Any) -> "Lanes":
        """The LLVM conversion of that name; nothing if the type is right already."""
        return self.new(getattr(self.builder, how)(self.value, ir.VectorType(element, self.width)))

    def real(self, element: Any) -> "Lanes":
        return self.cast("fpext" if element == F64 else "fptrunc", element)

    def lane(self, i: int) -> "Lanes":
        return self.new(self.builder.shuffle_vector(self.value, self.value, _indices([i])))

    def repeated(self, width: int) -> "Lanes":
        return self.new(self.builder.shuffle_vector(self.value, self.value, _indices([0] * width)))

    def intrinsic(self, name: str, *others: "Lanes") -> "Lanes":
        """LLVM's function of that name."""
        name = f"llvm.{name}.v{self.width}{self.element.intrinsic_name}"
        return self.new(_call(self.builder, name, [x.value for x in (self, *others)]))

    def libm(self, name: str, *others: "Lanes") -> "Lanes":
        """The C library's function of that name, on each lane in turn."""
        builder, result = self.builder, self.value
        if name == "hypot" and sys.platform == "win32":  # whose `hypotf` is only in a header
            name = "_hypot"
        for i in map(I32, range(self.width)):
            args = [builder.extract_element(x.value, i) for x in (self, *others)]
            value = _call(builder, name + "f" * (self.element == F32), args)
            result = builder.insert_element(result, value, i)
        return self.new(result)


def integers(builder: Any, values: Iterable[int]) -> Lanes:
    """A vector of these int32 constants."""
    return Lanes(builder, _indices([*values]))


def counting(builder: Any, first: Any, width: int) -> Lanes:
    """The int32 numbers from the 64-bit `first` on."""
    one = builder.insert_element(_indices([0]), builder.trunc(first, I32), I32(0))
    return Lanes(builder, one).repeated(width) + integers(builder, range(width))


def _indices(values: list[int]) -> Any:
    return ir.VectorType(I32, len(values))(values)


def _call(builder: Any, name: str, args: list[Any]) -> Any:
    signature = ir.FunctionType(args[0].type, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args)


def pointer(builder: Any, address: Any, element: Any, i: Any) -> Any:
    """To item `i` of the array at an integer address."""
    return builder.gep(builder.inttoptr(address, element.as_pointer()), [i])


def _vector_pointer(builder: Any, address: Any, i: Any, dtype: str, width: int) -> Any:
    vector = ir.VectorType(STORED[dtype], width)
    return builder.bitcast(pointer(builder, address, STORED[dtype], i), vector.as_pointer())


def load(builder: Any, address: Any, i: Any, dtype: str, width: int) -> Lanes:
    """Items from `i` on, halves as float32."""
    x = Lanes(builder, builder.load(_vector_pointer(builder, address, i, dtype, width), align=1))
    if dtype == "bool":
        return x != 0
    if dtype == "bfloat16":
        return (x.cast("zext", I32) << 16).cast("bitcast", F32)
    return _from_float16(x.cast("zext", I32)) if dtype == "float16" else x


def store(x: Lanes, address: Any, i: Any, dtype: str) -> None:
    """The inverse of `load`, rounding to the nearest and halves to even."""
    if dtype == "bool":
        x = x.cast("zext", I8)
    elif STORED[dtype] == I16:
        x = (_to_float16 if dtype == "float16" else _to_bfloat16)(x.real(F32)).cast("trunc", I16)
    elif x.floating:
        x = x.real(STORED[dtype])
    x.builder.store(x.value, _vector_pointer(x.builder, address, i, dtype, x.width), align=1)


def _to_bfloat16(x: Lanes) -> Lanes:
    bits = x.cast("bitcast", I32)
    return (x != x).select(0x7FC0, (bits + (bits >> 16 & 1) + 0x7FFF) >> 16)


# float16 goes by its bits: LLVM's own conversion calls a missing function on CPUs without one.


def _from_float16(bits: Lanes) -> Lanes:
    size = (bits & 0x7FFF) << 13
    subnormal = ((size + (113 << 23)).cast("bitcast", F32) - 2.0**-14).cast("bitcast", I32)
    wide = (size < 1 << 23).select(subnormal, size + (112 << 23))
    wide = (size >= 31 << 23).select(size | 0xFF << 23, wide)
    return (wide | (bits & 0x8000) << 16).cast("bitcast", F32)


def _to_float16(x: Lanes) -> Lanes:
    bits = x.cast("bitcast", I32)
    size = bits & 0x7FFFFFFF
    normal = (size + (size >> 13 & 1) + (0xFFF - (112 << 23))) >> 13
    # Adding a half leaves a small number's ten bits, rounded, at the end of the mantissa.
    subnormal = (size.cast("bitcast", F32) + 0.5).cast("bitcast", I32) - (126 << 23)
    half = (size >= 143 << 23).select(0x7C00, (size < 113 << 23).select(subnormal, normal))
    return (size > 0xFF << 23).select(0x7E00, half) | bits >> 16 & 0x8000
