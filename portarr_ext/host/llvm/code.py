"""A function as it is being written: its instructions, loops, branches and variables."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from portarr_ext.host.llvm.vectors import Lanes, literal, spelt


class Code:
    """Python runs the body of each loop and branch once, to write it."""

    def __init__(self) -> None:
        self._variables: list[str] = []
        self._lines: list[str] = []
        self._declared: dict[str, None] = {}
        self._numbers = itertools.count()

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
        first, name = self.number(first), f"%v{next(self._numbers)}"
        self._variables.append(f"{name} = alloca {first.type}")
        return Variable(name, first)

    def _label(self) -> str:
        return f"b{next(self._numbers)}"

    def _go(self, target: str, then: str) -> None:
        self._lines += [f"br label %{target}", f"{then}:"]

    @contextlib.contextmanager
    def when(self, condition: Lanes) -> Iterator[None]:
        inside, after = self._label(), self._label()
        self._lines += [f"br {condition}, label %{inside}, label %{after}", f"{inside}:"]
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
        counter = self.variable(start)
        with self.as_long_as(lambda: counter.value < stop):
            yield (i := counter.value)
            counter.value = i + step

    def leave(self, result: Any) -> None:
        """Return from the function."""
        self._lines += [f"ret {self.number(result).astype('int64')}", f"{self._label()}:"]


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
