"""A captured function: typed nodes, each with the line that it came from."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from portarr.dispatch.backend import Array
from portarr.dispatch.cache import cached_property
from portarr.dispatch.interpreter import Site, Slot, Type
from portarr.dispatch.lines import Line, blamed
from portarr.dispatch.primitive import Primitive, bind
from portarr.dispatch.routes import Route


@dataclass(eq=False, slots=True, repr=False)
class Value:
    """An array of a program."""

    type: Type
    donated: bool = False
    """Whether it is an input that the caller lets the program overwrite."""
    on_host: bool = False
    """Whether it is an input of `Scalars`, unless the backend's jit needs an array of them."""

    def __repr__(self) -> str:
        return f"unknown {self.type}"


class Scalars(tuple[float, ...]):
    """The numbers that a kernel is launched with, as one argument of a primitive."""


class Node(NamedTuple):
    """One call of a primitive. Its arrays are `Value`s."""

    primitive: Primitive
    args: tuple[Any, ...]
    results: tuple[Value, ...]
    form: Any
    """What the primitive returns, with `Slot` in place of each result."""
    line: Line
    route: Route | None = None

    @property
    def operands(self) -> list[Value]:
        return [x for x in self.args if type(x) is Value]

    @property
    def programs(self) -> Sequence["Program"]:
        """The bodies of a loop or a branch, or what is `inside` a run of kernels."""
        own: Any = self.primitive
        return [own.inside] if hasattr(own, "inside") else getattr(own, "bodies", ())


def in_slots(form: Any, result: Any) -> Iterator[Array]:
    """The arrays of a primitive's result."""
    if form is Slot:
        yield result
    elif isinstance(form, tuple | list):
        for own, part in zip(form, result, strict=True):
            yield from in_slots(own, part)


@dataclass(eq=False, repr=False)
class Program:
    """Nodes in an order in which they can be computed. Calling it binds each primitive in turn."""

    site: Site
    inputs: list[Value]
    nodes: list[Node]
    outputs: list[Value]
    constants: dict[Value, Array] = field(default_factory=dict)

    @cached_property
    def dropped(self) -> list[list[Value]]:
        """For each node, the values that have no use after it."""
        seen, drops = set(self.outputs), []
        for node in reversed(self.nodes):
            drops.append(
                [x for x in dict.fromkeys((*node.operands, *node.results)) if x not in seen]
            )
            seen.update(drops[-1])
        return drops[::-1]

    @property
    def raises(self) -> bool:
        """Whether it may raise for some values."""
        return any(node.primitive.raises for node in self.nodes)

    def everywhere(self) -> Iterator[Node]:
        """Its nodes, and those of the programs inside them."""
        for node in self.nodes:
            yield node
            for body in node.programs:
                yield from body.everywhere()

    def __call__(self, *inputs: Any) -> list[Array]:
        known = self.constants | dict(zip(self.inputs, inputs, strict=True))
        token = blamed.set(None)
        try:
            for node, drops in zip(self.nodes, self.dropped, strict=True):
                blamed.set(node.line)
                y = bind(node.primitive, [known[x] if type(x) is Value else x for x in node.args])
                known.update(zip(node.results, in_slots(node.form, y), strict=True))
                for x in drops:
                    del known[x]
        finally:
            blamed.reset(token)
        return [known[y] for y in self.outputs]

    def __repr__(self) -> str:
        return "\n".join(self._lines(f"program on {self.site}", itertools.count()))

    def _lines(self, title: str, numbers: Iterator[int]) -> Iterator[str]:
        names: dict[Value, str] = {}

        def declared(x: Value) -> str:
            names[x] = f"v{next(numbers)}"
            return f"{names[x]}: {x.type}" + " donated" * x.donated

        def shown(x: Any) -> str:
            text = names[x] if type(x) is Value else str(x) if type(x) is Type else repr(x)
            return text if len(text) <= 60 else f"{text[:57]}..."

        yield f"{title}({', '.join(map(declared, self.inputs))}):"
        for x in self.constants:
            yield f"  {declared(x)} = constant"
        for node in self.nodes:
            args = ", ".join(shown(x) for x in node.args if type(x) is not Site)
            route = f", {node.route.kind}" if node.route else ""
            results = ", ".join(map(declared, node.results))
            yield f"  {results} = {node.primitive.name}({args})  # {node.line}{route}"
            for body in node.programs:
                yield from (f"    {line}" for line in body._lines("body", numbers))
        yield f"  return {', '.join(map(shown, self.outputs))}"
