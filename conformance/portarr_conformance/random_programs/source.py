"""A random program as lines of Python, and the smaller programs that can be made of it."""

import dataclasses
import re
import textwrap
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from portarr.plugin import FLOATING

NAME = re.compile(r"\bv\d+\b")


@dataclass(frozen=True)
class Value:
    """A named array of a program."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    bounds: tuple[float, float]
    """Its least and its greatest element. In a loop's body, those of the first turn."""

    def __str__(self) -> str:
        return self.name

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def drawn(self, layout: str = "C") -> str:
        """An expression for a seeded NumPy array of its type, within its bounds."""
        shape, (low, high), view = self.shape, self.bounds, ""
        if layout == "transposed" and shape:
            shape, view = shape[::-1], ".T"
        elif layout == "reversed" and shape:
            view = "[::-1]"
        elif layout == "stepped" and shape:
            shape, view = (*shape[:-1], 2 * shape[-1]), "[..., ::2]"
        if self.dtype in FLOATING and type(low) is float:
            draw = f"uniform({low:.3g}, {high:.3g}, {shape})"
        else:
            draw = f"integers({int(low)}, {int(high) + 1}, {shape})"
        return f"rng({self.name[1:]}).{draw}.astype({self.dtype!r}){view}"


@dataclass(frozen=True)
class Statement:
    """The lines that compute some values. A loop or a branch has its functions among them."""

    results: tuple[Value, ...]
    text: str

    @property
    def names(self) -> set[str]:
        return set(NAME.findall(self.text))


@dataclass(frozen=True)
class Source:
    """A function `f`, its arguments, and how it is transformed."""

    inputs: dict[Value, str]
    """Each with the expression of its array. The floating ones are differentiated."""
    statements: tuple[Statement, ...]
    outputs: dict[Value, Value | None]
    """Each with the input that weighs its elements in the loss, if one does."""
    differentiated: bool
    compiled_first: bool = False
    """Whether the gradient is taken of the compiled function, and not compiled with it."""

    @property
    def parameters(self) -> tuple[list[Value], list[Value]]:
        """The inputs in each of the two arguments of `f`."""
        trained = [x for x in self.inputs if x.dtype in FLOATING and x not in self.outputs.values()]
        return trained, [x for x in self.inputs if x not in trained]

    @property
    def arguments(self) -> str:
        lists = ("".join(f"    {self.inputs[x]},  # {x}\n" for x in own) for own in self.parameters)
        return "arguments = [\n{}], [\n{}]".format(*lists)

    @property
    def function(self) -> str:
        lines = [f"[{', '.join(map(str, own))}] = " for own in self.parameters]
        lines = [lines[0] + "trained", lines[1] + "others", "xp = pa.namespace(*trained, *others)"]
        lines += [statement.text for statement in self.statements]
        results = f"[{', '.join(map(str, self.outputs))}]"
        if self.differentiated:
            terms = [_term(y, w) for y, w in self.outputs.items() if y.dtype in FLOATING]
            results = f"{' + '.join(terms)}, {results}"
        return function_of("f", ["trained", "others"], lines, results)

    @property
    def transformed(self) -> str:
        if not self.differentiated:
            return "pa.compile(f)"
        if self.compiled_first:
            # The lambda keeps the two from becoming one program.
            return "pa.value_and_grad(lambda *xs, g=pa.compile(f): g(*xs), has_aux=True)"
        return "pa.compile(pa.value_and_grad(f, has_aux=True))"

    def script(self, device: str) -> str:
        """What a person can run to see the program's results."""
        imports = "from numpy.random import default_rng as rng\nimport portarr as pa"
        call = f"print({self.transformed}(*pa.to_device(arguments, {device!r})))"
        return "\n\n".join([imports, self.function, self.arguments, call])

    def pruned(self) -> "Source":
        """Without the statements and inputs that no output needs."""
        outputs = {y: w if self.differentiated else None for y, w in self.outputs.items()}
        needed = {x.name for pair in outputs.items() for x in pair if x}
        statements = []
        for statement in reversed(self.statements):
            if any(y.name in needed for y in statement.results):
                needed |= statement.names
                statements.append(statement)
        inputs = {x: text for x, text in self.inputs.items() if x.name in needed}
        inputs = inputs or dict([next(iter(self.inputs.items()))])  # which gives the device
        smaller = dataclasses.replace(
            self, inputs=inputs, statements=tuple(statements[::-1]), outputs=outputs
        )
        smooth = smaller.parameters[0] and any(y.dtype in FLOATING for y in outputs)
        if self.differentiated and not smooth:
            return dataclasses.replace(smaller, differentiated=False).pruned()
        return smaller

    def simpler(self) -> Iterator["Source"]:
        """Programs with one part less, the boldest first."""
        for changes in self._changes():
            yield dataclasses.replace(self, **changes).pruned()  # type: ignore[arg-type]

    def _changes(self) -> Iterator[dict[str, object]]:
        if self.differentiated:
            yield {"differentiated": False}
        for y in self.outputs if len(self.outputs) > 1 else ():
            yield {"outputs": {y: self.outputs[y]}}
            yield {"outputs": {own: w for own, w in self.outputs.items() if own != y}}
        computed = [y for statement in self.statements for y in statement.results]
        for y in (y for statement in self.statements[:-1] for y in statement.results):
            yield {"outputs": {y: None}}
        for statement in reversed(self.statements):
            rest = tuple(own for own in self.statements if own is not statement)
            given = {y: y.drawn() for y in statement.results}
            yield {"statements": rest, "inputs": self.inputs | given}
            y, *more = statement.results
            for x in () if more else (*self.inputs, *computed):
                if (
                    x != y
                    and x.name in statement.names
                    and (x.shape, x.dtype) == (y.shape, y.dtype)
                ):
                    renamed = (_renamed(own, y, x) for own in rest)
                    outputs = {x if own == y else own: w for own, w in self.outputs.items()}
                    yield {"statements": tuple(renamed), "outputs": outputs}
        for y in (y for y, w in self.outputs.items() if w):
            yield {"outputs": self.outputs | {y: None}}


def _renamed(statement: Statement, old: Value, new: Value) -> Statement:
    return Statement(statement.results, re.sub(rf"\b{old}\b", new.name, statement.text))


def _term(y: Value, weight: Value | None) -> str:
    wide = str(y) if y.dtype.endswith(("32", "64")) else f"xp.astype({y}, xp.float32)"
    return f"xp.sum({wide} * {weight})" if weight else f"xp.sum({wide})"


def function_of(name: str, parameters: Iterable[object], lines: list[str], results: str) -> str:
    """The text of a function's definition."""
    body = textwrap.indent("\n".join([*lines, f"return {results}"]), "    ")
    return f"def {name}({', '.join(map(str, parameters))}):\n{body}"
