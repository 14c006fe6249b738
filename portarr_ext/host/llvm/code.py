"""A function of LLVM's as it is being written: its values, instructions, loops and branches.

Values have Python's operators. A scalar is a vector of one lane.
"""

import contextlib
import itertools
import operator as operators
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any

BITS = {"bool": 1, "float32": 32, "float64": 64}
BITS |= {f"{sign}int{bits}": bits for sign in ("", "u") for bits in (8, 16, 32, 64)}
"""The dtypes that a register holds. Half precision is float32 there."""

_FLOATS = {"float32": "float", "float64": "double"}
_ON_FLOATS = {"lt": "olt", "le": "ole", "gt": "ogt", "ge": "oge", "eq": "oeq", "ne": "une"}


def spelt(dtype: str, width: int) -> str:
    """LLVM's name for a type."""
    element = _FLOATS.get(dtype) or f"i{BITS[dtype]}"
    return element if width == 1 else f"<{width} x {element}>"


def literal(number: Any, dtype: str) -> str:
    if dtype not in _FLOATS:
        return str(int(number))
    if dtype == "float32":
        (number,) = struct.unpack("f", struct.pack("f", number))
    return f"0x{struct.pack('>d', number).hex()}"


_EXACT: dict[str, Callable[[int, int], int]] = {
    "add": operators.add,
    "sub": operators.sub,
    "mul": operators.mul,
    "and": operators.and_,
}
"""What is done at once with two int64s that are known, so that a loop's bounds may be known."""


def _binary(floats: str, signed: str, unsigned: str = "", reflected: bool = False) -> Any:
    def operator(self: "Lanes", other: Any) -> "Lanes":
        a, b = self.meet(other)[:: -1 if reflected else 1]
        name = floats if a.floating else signed if a.signed else unsigned or signed
        if name in _EXACT and (x := a.known) is not None and (y := b.known) is not None:
            return a.lift(_EXACT[name](x, y))
        return a.alike(f"{name} {a}, {b.name}")

    return operator


def _comparison(name: str) -> Any:
    def operator(self: "Lanes", other: Any) -> "Lanes":
        a, b = self.meet(other)
        sign = "" if name in ("eq", "ne") else "s" if a.signed else "u"
        test = f"fcmp {_ON_FLOATS[name]}" if a.floating else f"icmp {sign}{name}"
        return a.code.value("bool", a.width, f"{test} {a}, {b.name}")

    return operator


class Lanes:
    """A vector. A number that meets it takes its type, and a scalar its width."""

    __slots__ = ("code", "dtype", "name", "width")

    def __init__(self, code: "Code", dtype: str, width: int, name: str) -> None:
        self.code, self.dtype, self.width, self.name = code, dtype, width, name

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def __bool__(self) -> bool:
        raise TypeError("a kernel branches with Code.when, and picks with select")

    @property
    def type(self) -> str:
        return spelt(self.dtype, self.width)

    @property
    def known(self) -> int | None:
        """Its value, if it is one constant int64 that is too small for a product to overflow."""
        plain = self.dtype == "int64" and len(self.name) < 10 and self.name.lstrip("-").isdigit()
        return int(self.name) if plain else None

    @property
    def floating(self) -> bool:
        return self.dtype in _FLOATS

    @property
    def signed(self) -> bool:
        return self.dtype.startswith("int")

    @property
    def suffix(self) -> str:
        """What names its type in the name of an intrinsic."""
        return f"v{self.width}" * (self.width > 1) + f"{'if'[self.floating]}{BITS[self.dtype]}"

    def alike(self, instruction: str) -> "Lanes":
        return self.code.value(self.dtype, self.width, instruction)

    def lift(self, other: Any) -> "Lanes":
        """A number as a vector of this type."""
        if isinstance(other, Lanes):
            return other
        return self.code.number(other, self.dtype, self.width)

    def meet(self, *others: Any) -> list["Lanes"]:
        """This and the others, all of one width."""
        everything = [self, *map(self.lift, others)]
        width = max(x.width for x in everything)
        return [x.repeated(width) for x in everything]

    __add__ = __radd__ = _binary("fadd", "add")
    __mul__ = __rmul__ = _binary("fmul", "mul")
    __sub__, __rsub__ = _binary("fsub", "sub"), _binary("fsub", "sub", reflected=True)
    __truediv__, __rtruediv__ = _binary("fdiv", ""), _binary("fdiv", "", reflected=True)
    # These two round towards zero, as C's do.
    __floordiv__, __mod__ = _binary("", "sdiv", "udiv"), _binary("", "srem", "urem")
    __and__, __or__, __xor__ = _binary("", "and"), _binary("", "or"), _binary("", "xor")
    __lshift__, __rshift__ = _binary("", "shl"), _binary("", "ashr", "lshr")
    __lt__, __le__, __gt__, __ge__ = map(_comparison, ("lt", "le", "gt", "ge"))
    __eq__, __ne__ = _comparison("eq"), _comparison("ne")

    def __neg__(self) -> "Lanes":
        return self.alike(f"fneg {self}") if self.floating else 0 - self

    def __invert__(self) -> "Lanes":
        return self ^ -1

    def select(self, a: Any, b: Any) -> "Lanes":
        """`a` where this is true, else `b`. If both are numbers, they are int64."""
        like = a if isinstance(a, Lanes) else b if isinstance(b, Lanes) else self.code.number(0)
        chosen, a, b = self.meet(like.lift(a), like.lift(b))
        return a.alike(f"select {chosen}, {a}, {b}")

    def at_most(self, other: Any) -> "Lanes":
        """The smaller. It is `other` if either is NaN, which makes it one instruction."""
        if (x := self.known) is not None and (y := self.lift(other).known) is not None:
            return self.lift(min(x, y))
        return (self < other).select(self, other)

    def at_least(self, other: Any) -> "Lanes":
        """The larger. It is `other` if either is NaN."""
        return (self > other).select(self, other)

    def times_plus(self, factor: Any, term: Any) -> "Lanes":
        """`self * factor + term`, with one rounding where the CPU can."""
        return self.intrinsic("fmuladd", factor, term)

    def astype(self, dtype: str) -> "Lanes":
        """The same numbers. A float that an integer cannot hold gives an arbitrary one."""
        have, want = BITS[self.dtype], BITS[dtype]
        if dtype == "bool" != self.dtype:
            return self != 0
        if self.floating and dtype not in _FLOATS:
            narrow = want < 32  # it wraps, as NumPy's does
            whole = self._cast("fptosi" if narrow or dtype[0] == "i" else "fptoui", dtype, narrow)
            return whole.alike(f"freeze {whole}").astype(dtype)
        if dtype in _FLOATS and not self.floating:
            return self._cast("sitofp" if self.signed else "uitofp", dtype)
        if have == want:
            return Lanes(self.code, dtype, self.width, self.name)
        if self.floating:
            return self._cast("fpext" if want > have else "fptrunc", dtype)
        return self._cast("trunc" if want < have else "sext" if self.signed else "zext", dtype)

    def _cast(self, how: str, dtype: str, to_int32: bool = False) -> "Lanes":
        dtype = "int32" if to_int32 else dtype
        return self.code.value(dtype, self.width, f"{how} {self} to {spelt(dtype, self.width)}")

    def view(self, dtype: str) -> "Lanes":
        """The same bits, as a dtype of the same size."""
        return self._cast("bitcast", dtype)

    def lane(self, i: "int | Lanes") -> "Lanes":
        if self.width == 1:
            return self
        return self.code.value(self.dtype, 1, f"extractelement {self}, {self.code.number(i)}")

    def shuffled(self, lanes: Sequence[int], other: "Lanes | None" = None) -> "Lanes":
        """These lanes of it, followed by `other`."""
        if len(lanes) == 1:
            return self.lane(lanes[0])
        picks = self.code.numbers(lanes, "int32")
        second = f"{self.type} poison" if other is None else other
        return self.code.value(self.dtype, len(lanes), f"shufflevector {self}, {second}, {picks}")

    def repeated(self, width: int) -> "Lanes":
        """A scalar in each lane. A vector of that width stays as it is."""
        if self.width == width:
            return self
        first = f"insertelement {spelt(self.dtype, width)} poison, {self}, i32 0"
        return self.code.value(self.dtype, width, first).shuffled([0] * width)

    def folded(self, combine: Callable[["Lanes", "Lanes"], "Lanes"]) -> "Lanes":
        """Its halves combined, until one lane is left."""
        x = self
        while x.width > 1:
            half = x.width // 2
            x = combine(x.shuffled(range(half)), x.shuffled(range(half, x.width)))
        return x

    def any(self) -> "Lanes":
        if self.width == 1:
            return self
        return self.code.call(f"llvm.vector.reduce.or.{self.suffix}", [self], "bool")

    def intrinsic(self, name: str, *others: Any) -> "Lanes":
        """LLVM's function of that name."""
        args = self.meet(*others)
        return self.code.call(f"llvm.{name}.{args[0].suffix}", args, self.dtype, args[0].width)


def joined(scalars: Sequence[Lanes]) -> Lanes:
    """The vector of these."""
    if len(scalars) == 1:
        return scalars[0]
    x = Lanes(scalars[0].code, scalars[0].dtype, len(scalars), "poison")
    for i, scalar in enumerate(scalars):
        x = x.alike(f"insertelement {x}, {scalar}, i32 {i}")
    return x


def transposed(rows: Sequence[Lanes]) -> Sequence[Lanes]:
    """The columns of a square. Each round exchanges one bit of the row with that of the lane."""
    rows, width = list(rows), len(rows)
    for bit in (1 << n for n in range(width.bit_length() - 1)):
        low = [i - bit + width if i & bit else i for i in range(width)]
        high = [i + width if i & bit else i + bit for i in range(width)]
        for i in (i for i in range(width) if not i & bit):
            a, b = rows[i], rows[i + bit]
            rows[i], rows[i + bit] = a.shuffled(low, b), a.shuffled(high, b)
    return rows


class Code:
    """Python runs the body of each loop and branch once, to write it."""

    def __init__(self) -> None:
        self._variables: list[str] = []
        self._lines: list[str] = []
        self._declared: dict[str, None] = {}
        self._numbers = itertools.count()
        self._inlined: tuple[Variable, str] | None = None
        self.unrolls = False
        """Whether a loop whose bounds are known is written out."""

    def text(self, name: str, parameters: Sequence[str], attributes: str) -> str:
        """The module of this one function, which returns 0 unless it has been left before."""
        head = f"define i64 @{name}({', '.join(parameters)}) nounwind {attributes} {{"
        return "\n".join([*self._declared, head, *self._variables, *self._lines, "ret i64 0", "}"])

    def do(self, instruction: str) -> None:
        self._lines.append(instruction)

    def named(self, instruction: str) -> str:
        name = f"%v{next(self._numbers)}"
        self._lines.append(f"{name} = {instruction}")
        return name

    def value(self, dtype: str, width: int, instruction: str) -> Lanes:
        return Lanes(self, dtype, width, self.named(instruction))

    def number(self, number: Any, dtype: str = "int64", width: int = 1) -> Lanes:
        """A constant. A vector stays as it is."""
        if isinstance(number, Lanes):
            return number
        text = literal(number, dtype)
        text = text if width == 1 else f"splat ({spelt(dtype, 1)} {text})"
        return Lanes(self, dtype, width, text)

    def numbers(self, numbers: Sequence[Any], dtype: str) -> Lanes:
        """The constant vector of these."""
        if len(numbers) == 1:
            return self.number(numbers[0], dtype)
        element = spelt(dtype, 1)
        listed = ", ".join(f"{element} {literal(number, dtype)}" for number in numbers)
        return Lanes(self, dtype, len(numbers), f"<{listed}>")

    def call(self, name: str, args: Sequence[Any], dtype: str = "", width: int = 1) -> Lanes:
        """Call an intrinsic or a C function. With no `dtype`, it returns nothing."""
        result = spelt(dtype, width) if dtype else "void"
        self._declared[f"declare {result} @{name}({', '.join(x.type for x in args)})"] = None
        text = f"call {result} @{name}({', '.join(map(str, args))})"
        if dtype:
            return self.value(dtype, width, text)
        self.do(text)
        return self.number(0)

    def call_at(self, address: Lanes, *args: Any) -> Lanes:
        """Call the function at an address, which returns an int64."""
        function = self.named(f"inttoptr {address} to ptr")
        return self.value("int64", 1, f"call i64 {function}({', '.join(map(str, args))})")

    def variable(self, first: Any) -> "Variable":
        """What a loop or a branch may change."""
        first = self.number(first)
        return Variable(self.memory(first.type), first)

    def memory(self, kind: str) -> str:
        """The name of a new place on the stack, for a value of that type of LLVM's."""
        name = f"%v{next(self._numbers)}"
        self._variables.append(f"{name} = alloca {kind}")
        return name

    def _label(self) -> str:
        return f"b{next(self._numbers)}"

    def _go(self, target: str, then: str) -> None:
        self._lines += [f"br label %{target}", f"{then}:"]

    @contextlib.contextmanager
    def when(self, condition: Lanes, seldom: bool = False) -> Iterator[None]:
        inside, after = self._label(), self._label()
        odds = ', !prof !{!"branch_weights", i32 1, i32 100000}' * seldom
        self._lines += [f"br {condition}, label %{inside}, label %{after}{odds}", f"{inside}:"]
        yield
        self._go(after, after)

    @contextlib.contextmanager
    def as_long_as(self, condition: Callable[[], Lanes]) -> Iterator[None]:
        top = self._label()
        self._go(top, top)
        with self.when(condition()):
            yield
            self._go(top, self._label())

    def range(self, start: Any, stop: Any, step: Any = 1) -> Iterator[Lanes]:
        """The counter of a loop, for a `for` statement. `step` is positive."""
        bounds = [x for x in (self.number(x).known for x in (start, stop, step)) if x is not None]
        if len(bounds) == 3 and (self.unrolls or len(range(*bounds)) <= 1):
            yield from map(self.number, range(*bounds))
            return
        counter = self.variable(start)
        with self.as_long_as(lambda: counter.value < stop):
            yield (i := counter.value)
            counter.value = i + step

    def leave(self, result: Any) -> None:
        """Return from the function, or from the one that is `inlined`."""
        result = self.number(result).astype("int64")
        if self._inlined is None:
            self._lines += [f"ret {result}", f"{self._label()}:"]
        else:
            self._inlined[0].value = result
            self._go(self._inlined[1], self._label())

    @contextlib.contextmanager
    def inlined(self, result: "Variable") -> Iterator[None]:
        """Write what could be a function of its own, whose result goes to that variable."""
        outer, end = self._inlined, self._label()
        self._inlined = result, end
        yield
        self._inlined, result.value = outer, 0
        self._go(end, end)


class Variable:
    def __init__(self, name: str, first: Lanes) -> None:
        self._name, self._first = name, first
        self.value = first

    @property
    def value(self) -> Lanes:
        return self._first.alike(f"load {self._first.type}, ptr {self._name}")

    @value.setter
    def value(self, new: Any) -> None:
        new = self._first.lift(new).repeated(self._first.width)
        new.code.do(f"store {new}, ptr {self._name}")
