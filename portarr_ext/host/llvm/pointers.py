"""Loads and stores, in each dtype."""

from collections.abc import Sequence
from typing import Any

from portarr_ext.host.llvm.code import BITS, Code, Lanes, joined, spelt

_IN_MEMORY = {"bool": "uint8", "float16": "uint16", "bfloat16": "uint16"}


class Pointer:
    """To an element of a dtype. Adding to it counts elements.

    Where a method takes a `count`, only that many of the first lanes touch memory.
    """

    type = "ptr"

    def __init__(self, code: Code, dtype: str, name: str) -> None:
        self.code, self.dtype, self.name = code, dtype, name
        self._raw = _IN_MEMORY.get(dtype, dtype)

    def __str__(self) -> str:
        return f"ptr {self.name}"

    @classmethod
    def at(cls, address: Lanes, dtype: str) -> "Pointer":
        return cls(address.code, dtype, address.code.named(f"inttoptr {address} to ptr"))

    @classmethod
    def local(cls, code: Code, dtype: str, count: int) -> "Pointer":
        """To so many new elements, which stay in registers if every offset into them is known."""
        element = spelt(_IN_MEMORY.get(dtype, dtype), 1)
        return cls(code, dtype, code.memory(f"[{count} x {element}]"))

    @property
    def address(self) -> Lanes:
        return self.code.value("int64", 1, f"ptrtoint {self} to i64")

    def of(self, dtype: str) -> "Pointer":
        """To the same place, as one that holds another dtype."""
        return Pointer(self.code, dtype, self.name)

    def __add__(self, offset: Any) -> "Pointer":
        moved = f"getelementptr {spelt(self._raw, 1)}, {self}, {self.code.number(offset)}"
        return Pointer(self.code, self.dtype, self.code.named(moved))

    def __getitem__(self, offset: Any) -> Lanes:
        return (self + offset).load()

    def __setitem__(self, offset: Any, x: Any) -> None:
        (self + offset).store(self.code.number(x, self._raw))

    def load(self, width: int = 1, count: Lanes | None = None) -> Lanes:
        """Consecutive elements, with zeros after `count`. Half precision comes as float32."""
        return self._from_memory(self._load(width, count))

    def store(self, x: Lanes, count: Lanes | None = None) -> None:
        """The inverse of `load`, which rounds to the nearest and halves to even."""
        self._store(self._to_memory(x), count)

    def gather(self, offsets: Sequence[Any]) -> Lanes:
        """The vector of the elements at these offsets. No CPU's own gather is reliably quicker."""
        return self._from_memory(joined([(self + at)._load(1, None) for at in offsets]))

    def scatter(self, x: Lanes, offsets: Sequence[Any]) -> None:
        """The inverse of `gather`. Where offsets repeat, the first lane stays."""
        raw = self._to_memory(x)
        for i in reversed(range(len(offsets))):
            (self + offsets[i])._store(raw.lane(i), None)

    def prefetch(self) -> None:
        """Ask for its line in the second cache. It may point anywhere."""
        reading, level, data = (self.code.number(n, "int32") for n in (0, 2, 1))
        self.code.call("llvm.prefetch.p0", [self, reading, level, data])

    def acquire(self) -> Lanes:
        """An int64 that another thread wrote, and all that it wrote before."""
        return self.code.value("int64", 1, f"load atomic i64, {self} acquire, align 8")

    def release(self, x: Any) -> None:
        self.code.do(f"store atomic {self.code.number(x)}, {self} release, align 8")

    def fetch_add(self, x: Any) -> Lanes:
        return self.code.value("int64", 1, f"atomicrmw add {self}, {self.code.number(x)} acq_rel")

    def _load(self, width: int, count: Lanes | None) -> Lanes:
        zeros = self.code.number(0, self._raw, width)
        if count is None or width == 1:
            return zeros.alike(f"load {zeros.type}, {self}, align 1")
        if (known := count.known) and known < width:  # a mask is slow on some CPUs
            first, rest = self._load(known, None), self.code.number(0, self._raw, known)
            if known == 1:
                return zeros.alike(f"insertelement {zeros}, {first}, i32 0")
            return first.shuffled([min(i, known) for i in range(width)], rest)
        args = [self, self.code.number(1, "int32"), first_lanes(count, width), zeros]
        return self.code.call(f"llvm.masked.load.{zeros.suffix}.p0", args, self._raw, width)

    def _store(self, x: Lanes, count: Lanes | None) -> None:
        if count is None or x.width == 1:
            self.code.do(f"store {x}, {self}, align 1")
        elif (known := count.known) and known < x.width:
            self._store(x.shuffled(range(known)), None)
        else:
            args = [x, self, self.code.number(1, "int32"), first_lanes(count, x.width)]
            self.code.call(f"llvm.masked.store.{x.suffix}.p0", args)

    def _from_memory(self, x: Lanes) -> Lanes:
        return _from_half(x, self.dtype) if self.dtype not in BITS else x.astype(self.dtype)

    def _to_memory(self, x: Lanes) -> Lanes:
        if self.dtype not in BITS:
            x = _to_half(x, self.dtype)
        return x.astype(self._raw)


def first_lanes(count: Lanes, width: int) -> Lanes:
    """True in the first `count` lanes, where that fits an int32."""
    return count.code.numbers(range(width), "int32") < count.astype("int32")


def rounded(x: Lanes, dtype: str) -> Lanes:
    """`x` as a register holds that dtype."""
    if dtype in BITS:
        return x.astype(dtype)
    return _from_half(_to_half(x, dtype), dtype)


# Half precision goes by its bits: LLVM's own conversion calls a missing function on some CPUs.


def _from_half(bits: Lanes, dtype: str) -> Lanes:
    bits = bits.astype("int32")
    if dtype == "bfloat16":
        return (bits << 16).view("float32")
    size = (bits & 0x7FFF) << 13
    subnormal = ((size + (113 << 23)).view("float32") - 2.0**-14).view("int32")
    wide = (size < 1 << 23).select(subnormal, size + (112 << 23))
    wide = (size >= 31 << 23).select(size | 0xFF << 23, wide)
    return (wide | (bits & 0x8000) << 16).view("float32")


def _to_half(x: Lanes, dtype: str) -> Lanes:
    x, exact = x.astype("float32"), x
    bits = x.view("int32")
    if exact.dtype == "float64":  # to an odd last bit, or the second rounding could see a tie
        back = x.astype("float64")
        beyond = back.intrinsic("fabs") > exact.intrinsic("fabs")
        bits = (back == exact).select(bits, (bits - beyond.astype("int32")) | 1)
    if dtype == "bfloat16":
        return (x != x).select(0x7FC0, (bits + (bits >> 16 & 1) + 0x7FFF) >> 16)
    size = bits & 0x7FFFFFFF
    normal = (size + (size >> 13 & 1) + (0xFFF - (112 << 23))) >> 13
    # Adding a half leaves a small number's ten bits, rounded, at the end of the mantissa.
    subnormal = (size.view("float32") + 0.5).view("int32") - (126 << 23)
    half = (size >= 143 << 23).select(0x7C00, (size < 113 << 23).select(subnormal, normal))
    return (size > 0xFF << 23).select(0x7E00, half) | bits >> 16 & 0x8000
