"""A program while it is being made: the values so far, and ways to find or make an operand.

Each statement is run by torch as it is written, which gives its shape and shows if it is usable.
"""

import contextlib
import itertools
import math
import random
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, TypeVar

from portarr.plugin import FLOATING
from portarr_conformance.random_programs import reference
from portarr_conformance.random_programs.source import NAME, Source, Statement, Value, function_of

T = TypeVar("T")
Shape = tuple[int, ...]
Kind = Callable[["Draft"], Any]

LEAST_NODES, MOST_NODES = 3, 25
_SIZES = [1, 2, 2, 3, 3, 4, 4, 5, 6, 7, 8, 9, 12, 15, 16, 17, 31, 32, 33, 63, 64, 65]
"""Small ones, and those around the widths of vectors."""
_LARGE_SIZES = [48, 64, 129, 256, 257, 300, 512]
"""Two of these make enough work for threads."""
_LAYOUTS = ["C"] * 5 + ["transposed", "reversed", "stepped"]
_DTYPES = ["float32"] * 11 + ["float64"] * 6 + ["float16", "float16", "bfloat16"]


class Unusable(Exception):
    """A statement would be too large, or its values too far out to compare."""


class Draft:
    def __init__(self, seed: int, dtypes: Collection[str], kinds: dict[Kind, float]) -> None:
        """`dtypes` are those of the device, and `kinds` write statements, each so often."""
        self.random, self.dtypes, self._kinds = random.Random(seed), dtypes, kinds
        self._dtype, large = self.floating_dtype(), self.chance(0.06)
        self._sizes = self.random.choices(_SIZES, k=self.between(1, 3))
        self._sizes += self.random.choices(_LARGE_SIZES, k=3 * large)
        self._most_elements = 300_000 if large else 5000
        self._numbers, self._names = itertools.count(1000 * seed), reference.scope()
        self._inputs: dict[Value, str] = {}
        self._statements: list[Statement] = []
        self._visible: list[Value] = []
        self._nodes = self.depth = 0

    def finished(self) -> Source:
        """A whole program. Its outputs are the values that nothing uses, and a few others."""
        wanted = min(self.between(LEAST_NODES, MOST_NODES) for _ in range(2))
        while self._nodes < wanted:
            self.extend()
        read = {name for own in self._statements for name in own.names - {*map(str, own.results)}}
        computed = [y for own in self._statements for y in own.results]
        outputs = [y for y in computed if y.name not in read or self.chance(0.1)]
        weights = {y: self._weight(y) for y in outputs}
        self.fresh((), self._dtype)
        return Source(self._inputs, (*self._statements,), weights, self.chance(0.65)).pruned()

    def _weight(self, y: Value) -> Value | None:
        if y.dtype not in FLOATING or self.chance(0.3):
            return None
        return self.input(y.shape, "float64" if y.dtype == "float64" else "float32", (-1.0, 1.0))

    def extend(self) -> None:
        """Add the statements of one kind, unless they turn out to be unusable."""
        before = len(self._statements), len(self._visible), self._nodes
        try:
            self.random.choices([*self._kinds], [*self._kinds.values()])[0](self)
        except Unusable:
            del self._statements[before[0] :], self._visible[before[1] :]
            self._nodes = before[2]

    # Choices

    def chance(self, probability: float) -> bool:
        return self.random.random() < probability

    def choice(self, options: Sequence[T]) -> T:
        return self.random.choice(options)

    def between(self, least: int, most: int) -> int:
        return self.random.randint(least, most)

    def size(self, most: int = 1000) -> int:
        """One of the program's few lengths, so that its axes are often equal."""
        return self.choice([n for n in self._sizes if n <= most] or [self.between(1, most)])

    def axis(self, x: Value) -> int:
        return self.random.randrange(x.ndim)

    def floating_dtype(self) -> str:
        return self.choice([dtype for dtype in _DTYPES if dtype in self.dtypes])

    # Statements

    def add(self, expression: str, dtype: str | None = None) -> Value:
        """The value of an expression. If it is floating, `dtype` is by default its operands'."""
        return self.assign("{0} = " + expression.replace("{", "{{").replace("}", "}}"), [dtype])[0]

    def assign(self, text: str, dtypes: Sequence[str | None]) -> tuple[Value, ...]:
        """The results of some lines, in which `{0}`, `{1}` and so on are their names."""
        self._nodes += 1
        if self._nodes > MOST_NODES:
            raise Unusable
        known = {x.name: x.dtype for x in (*self._inputs, *self._visible) if x.dtype in FLOATING}
        usual = next((known[name] for name in NAME.findall(text) if name in known), self._dtype)
        names = [self.name() for _ in dtypes]
        exec(text := text.format(*names), self._names)
        results = tuple(map(self._described, names, [dtype or usual for dtype in dtypes]))
        self._statements.append(Statement(results, text))
        self._visible += results
        return results

    def name(self, prefix: str = "v") -> str:
        return f"{prefix}{next(self._numbers)}"

    def _described(self, name: str, floating: str) -> Value:
        y = self._names[name]
        low, high = bounds = reference.bounds_of(y)
        self.limit(y.shape)
        if y.is_floating_point() and not -1000 < low <= high < 1000:
            raise Unusable
        dtype = floating if y.is_floating_point() else str(y.dtype).removeprefix("torch.")
        return Value(name, tuple(y.shape), dtype, bounds)

    def limit(self, shape: Sequence[int], times: int = 1) -> None:
        """Refuse an array with no elements, or with so many `times` the usual most."""
        if not 0 < math.prod(shape) <= times * self._most_elements or len(shape) > 4:
            raise Unusable

    def allow(self, shape: Sequence[int]) -> None:
        """Raise the usual most elements, if an array of that shape has more."""
        self._most_elements = max(self._most_elements, math.prod(shape))

    @contextlib.contextmanager
    def _inside(self) -> Iterator[None]:
        before = self._statements, self._visible
        self._statements, self._visible, self.depth = [], [*self._visible], self.depth + 1
        try:
            yield
        finally:
            (self._statements, self._visible), self.depth = before, self.depth - 1

    def function(
        self, examples: Sequence[tuple[Value, str]], ending: Callable[..., str]
    ) -> tuple[str, str]:
        """The name and the text of a function of a few statements, which may use outer values.

        Each parameter is like `x` with a suffix such as `[0]`. `ending` gets the parameters, and
        gives the expression to return.
        """
        if self.depth > 1:
            raise Unusable
        with self._inside():
            parameters = []
            for x, suffix in examples:
                exec(f"{(name := self.name())} = {x}{suffix}", self._names)
                parameters.append(self._described(name, x.dtype))
            self._visible += parameters
            for _ in range(self.between(1, 3)):
                self.extend()
            results = ending(*parameters)
            lines, name = [own.text for own in self._statements], self.name("f")
        return name, function_of(name, parameters, lines, results)

    # Operands

    def input(self, shape: Shape, dtype: str, bounds: tuple[float, float]) -> Value:
        """An argument of the program that only the caller knows of."""
        self.limit(shape)
        x = Value(self.name(), shape, dtype, bounds)
        self._inputs[x] = x.drawn(self.choice(_LAYOUTS))
        self._names[x.name] = reference.tensor(reference.evaluated(self._inputs[x]))
        return x

    def fresh(self, shape: Shape, dtype: str) -> Value:
        """A new argument. A few floating ones hold whole numbers, for ties and kinks."""
        bounds = (-2.0, 2.0) if dtype in FLOATING and self.chance(0.9) else (-2, 2)
        if dtype not in FLOATING:
            bounds = (0, 1) if dtype == "bool" else (0 if dtype[0] == "u" else -100, 100)
        self._visible.insert(0, x := self.input(shape, dtype, bounds))
        return x

    def existing(self, fits: Callable[[Value], Any]) -> Value | None:
        """One of the values that fit, and most often the latest."""
        found = [x for x in self._visible if fits(x)]
        return found[-1 - int(self.random.expovariate(0.8)) % len(found)] if found else None

    def shape(self, rank: int) -> Shape:
        sizes: list[int] = []
        for _ in range(rank):
            sizes.append(self.size(max(1, self._most_elements // 2 // math.prod(sizes))))
        return tuple(self.random.sample(sizes, rank))

    def floating(self, least: int = 0, most: int = 4) -> Value:
        """A floating value with so many axes."""
        x = self.existing(lambda x: x.dtype in FLOATING and (x.ndim >= least or self.chance(0.3)))
        if x is None or self.chance(0.05):
            rank = min(most, max(least, self.choice([1, 2, 2, 2, 3])))
            return self.fresh(self.shape(rank), self._dtype)
        if x.ndim > most:
            return self.add(f"xp.reshape({x}, {(-1, *x.shape[x.ndim - most + 1 :])})")
        if x.ndim < least:
            return self.add(f"xp.reshape({x}, {(1,) * (least - x.ndim) + x.shape})")
        return x

    def beside(self, shape: Shape, dtype: str) -> Value:
        """A value that broadcasts to that shape."""

        def fits(x: Value) -> bool:
            pairs = zip(x.shape[::-1], shape[::-1], strict=False)
            return x.dtype == dtype and x.ndim <= len(shape) and all(m in (1, n) for m, n in pairs)

        if self.chance(0.75) and (x := self.existing(fits)):
            return x
        own = shape[self.choice([0, 0, self.between(0, len(shape))]) :]
        return self.fresh(tuple(1 if self.chance(0.2) else n for n in own), dtype)

    def array(self, shape: Shape, dtype: str) -> Value:
        """A value of just that type."""
        size = math.prod(shape)
        x = self.existing(lambda x: x.dtype == dtype and math.prod(x.shape) == size)
        if x and self.chance(0.75):
            return x if x.shape == shape else self.add(f"xp.reshape({x}, {shape})")
        if self.chance(0.65):
            return self.fresh(shape, dtype)
        x = self.beside(shape, dtype)
        return x if x.shape == shape else self.add(f"xp.broadcast_to({x}, {shape})")

    def fitted(self, x: Value, like: Value) -> Value:
        """A value of the type of `like` that depends on `x`, as a loop's carry must be."""
        if x.dtype != like.dtype:
            x = self.add(f"xp.astype({x}, xp.{like.dtype})", like.dtype)
        if x.shape != like.shape:
            return self.add(f"{like} * 0.5 + xp.mean({x})")
        return x

    def index(self, length: int, shape: Shape) -> Value:
        """Positions along an axis: an argument, a constant, a broadcast or a computed value."""
        form, count = self.between(0, 8), math.prod(shape)
        if form == 0 and 1 < count <= 8:
            values = self.random.choices(range(length), k=count)
            return self.add(f"xp.reshape(xp.asarray({values}, dtype=xp.int32), {shape})")
        if form == 1:
            one = self.choice([self.input((), "int32", (0, length - 1)), None])
            one_text = one or f"xp.asarray({self.random.randrange(length)}, dtype=xp.int32)"
            return self.add(f"xp.broadcast_to({one_text}, {shape})")
        if form == 2:
            steps = f"xp.arange({count}, dtype=xp.int32)"
            if count > length or self.chance(0.5):
                steps += f" * {self.between(1, 3)} % {length}"
            return self.add(f"xp.reshape({steps}, {shape})")
        if form == 3:
            table = self.input((size := self.size(),), "int32", (0, length - 1))
            return self.add(f"xp.reshape(xp.take({table}, {self.index(size, (count,))}), {shape})")
        if form == 4:
            y = self.array((*shape, self.size(4)), self._dtype)
            y = self.add(
                self.choice([f"xp.sum({y}, axis=-1)", f"xp.max({y}, axis=-1)", f"{y}[..., 0]"])
            )
            scaled = self.choice([f"xp.abs({y}) * 3.25", f"xp.tanh({y}) * 5.5 + 6.25"])
            return self.add(f"xp.astype({self.add(scaled)}, xp.int32) % {length}")
        x = self.existing(lambda x: x.dtype == "int32" and math.prod(x.shape) == count)
        if x is not None:
            return self.add(f"xp.reshape({x}, {shape}) % {length}")
        return self.input(shape, "int32", (0, length - 1))

    def positive(self, x: Value) -> Value:
        """`x`, or a function of it that is well above 0."""
        if x.bounds[0] > 0.1 and not self.depth:
            return x
        return self.add(self.choice([f"{x} * {x} + 0.5", f"xp.abs({x}) + 0.5"]))

    def small(self, x: Value) -> Value:
        """`x`, or a function of it that is well between -1 and 1."""
        if max(map(abs, x.bounds)) < 0.9 and not self.depth:
            return x
        return self.add(f"xp.tanh({x}) * 0.875")
