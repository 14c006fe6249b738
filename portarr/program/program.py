"""A captured function: typed nodes, each with the line that it came from."""

import copy
import itertools
from collections.abc import Callable, Container, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from portarr.dispatch.backend import Array
from portarr.dispatch.cache import cached_property
from portarr.dispatch.interpreter import Site, Slot, Type
from portarr.dispatch.lines import Line, blamed
from portarr.dispatch.primitive import Primitive, bind
from portarr.dispatch.routes import Route
from portarr.primitives import elementwise
from portarr.standard.standin import UNKNOWN
from portarr.tree.structure import token


@dataclass(eq=False, slots=True, repr=False)
class Value:
    """An array of a program."""

    type: Type
    donated: bool = False
    """Whether it is an input that the caller lets the program overwrite."""

    def __repr__(self) -> str:
        return f"unknown {self.type}"


class Nested(Primitive):
    """A primitive that runs programs of its own, such as a loop."""

    bodies: tuple["Program", ...]
    gives_new_arrays = False
    """Whether no result can be one of its arguments, or a view of one."""

    def with_bodies(self, bodies: Sequence["Program"]) -> "Nested":
        """The same primitive with other programs, which compute the same."""
        new = copy.copy(self)
        new.bodies = tuple(bodies)
        return new

    def trimmed(self, node: "Node", needed: Container[Value]) -> "Node":
        """Return the node without the work that only feeds results which are not `needed`."""
        return node


class Kernels(Primitive):
    """A run of a program's nodes that a runner has compiled, and that `function` computes.

    The function takes the arrays of `inside.inputs`, and gives a list of new ones.
    """

    def __init__(self, name: str, inside: "Program", function: Callable[..., Any]) -> None:
        super().__init__(name, run=lambda xp, *arrays: function(*arrays))
        self.inside, self.function, self.raises = inside, function, inside.raises


class Node:
    """One call of a primitive. Its arrays are `Value`s. It never changes once it is in a program.

    `form` is what the primitive returns, with `Slot` in place of each result.
    """

    __slots__ = "_pattern", "args", "form", "line", "operands", "primitive", "results", "route"

    def __init__(
        self,
        primitive: Primitive,
        args: tuple[Any, ...],
        results: tuple[Value, ...],
        form: Any,
        line: Line,
        route: Route | None = None,
        pattern: Hashable = None,
        operands: Sequence[Value] = (),
    ) -> None:
        """The `pattern` and the `operands` follow from the rest, and may be given if known."""
        self.primitive, self.args, self.results = primitive, args, results
        self.form, self.line, self.route, self._pattern = form, line, route, pattern
        self.operands = operands or [x for x in args if type(x) is Value]

    def _replace(self, **changes: Any) -> "Node":
        """Another node, as a named tuple would give."""
        fields = ("primitive", "args", "results", "form", "line", "route")
        return Node(**{name: getattr(self, name) for name in fields} | changes)

    def routed(self, route: Route | None) -> "Node":
        """The same call, with a note of the route that it takes."""
        known = self.primitive, self.args, self.results, self.form, self.line
        return Node(*known, route, self._pattern, self.operands)

    @property
    def pattern(self) -> Hashable:
        """A key that is equal for nodes that do the same to operands of the same types."""
        if self._pattern is None:
            args = [x.type if type(x) is Value else token(x) for x in self.args]
            self._pattern = self.primitive, *args
        return self._pattern

    @property
    def is_view(self) -> bool:
        """Whether its result may be on the memory of its first argument."""
        return self.primitive.view or self.primitive.may_pass_on

    @property
    def raises(self) -> bool:
        """Whether it may raise for some values, as an integer does for a negative power."""
        if self.primitive is elementwise.pow and type(power := self.args[1]) is Value:
            return power.type.dtype.startswith("int")
        return self.primitive.raises

    @property
    def programs(self) -> Sequence["Program"]:
        """The bodies of a `Nested` primitive, or what is inside `Kernels`."""
        if isinstance(self.primitive, Nested):
            return self.primitive.bodies
        return [self.primitive.inside] if isinstance(self.primitive, Kernels) else ()

    def with_bodies(self, change: Callable[["Program"], "Program"]) -> "Node":
        """The node, with each body of a `Nested` primitive changed."""
        if not isinstance(self.primitive, Nested):
            return self
        return self._replace(primitive=self.primitive.with_bodies([*map(change, self.programs)]))


def in_slots(form: Any, result: Any) -> Iterator[Array]:
    """The arrays of a primitive's result."""
    if form is Slot:
        yield result
    elif isinstance(form, tuple | list):
        for inner, part in zip(form, result, strict=True):
            yield from in_slots(inner, part)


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
    def read(self) -> set[Value]:
        """The values that a node or the result needs."""
        return {*self.outputs}.union(*[node.operands for node in self.nodes])

    @property
    def for_any_shape(self) -> bool:
        """Whether it is the body of a `Rows`, and serves arrays whose shapes it does not know."""
        return any(x.type.shape == UNKNOWN for x in self.inputs)

    @property
    def acts(self) -> bool:
        """Whether it has a callback for its effect alone, which a second run would repeat."""
        return any(node.primitive.effect and not node.results for node in self.everywhere())

    @property
    def raises(self) -> bool:
        """Whether it may raise for some values."""
        return any(node.raises for node in self.nodes)

    @cached_property
    def key(self) -> Hashable:
        """A key that is equal for programs with no constants and the same nodes, on any lines."""
        numbers = {x: n for n, x in enumerate(self.inputs)}
        parts: list[object] = [self.site, *[x.type for x in self.inputs]]
        for node in self.nodes:
            args = [numbers[x] if type(x) is Value else token(x) for x in node.args]
            parts.append((node.primitive, *args))
            numbers.update(zip(node.results, itertools.count(len(numbers))))
        return *parts, *[numbers[y] for y in self.outputs]

    def predecessors(self, replaced: Callable[[Primitive], Sequence[int | None]]) -> dict[int, int]:
        """For each output that is a new version of an input, the position of that input.

        `replaced` gives, for each result of a primitive, the position of the argument it replaces.
        """
        first = {x: i for i, x in enumerate(self.inputs)}
        for node in self.nodes:
            positions = replaced(node.primitive)
            for y, at in zip(node.results, positions, strict=False) if positions else ():
                if at is not None and node.args[at] in first:
                    first[y] = first[node.args[at]]
        return {i: first[y] for i, y in enumerate(self.outputs) if y in first}

    def donations(self) -> dict[int, int]:
        """For each output that may be written over a donated input, the position of that input."""
        found = self.predecessors(lambda each: each.overwriting[1] if each.overwriting else ())
        last = {at: i for i, at in found.items() if self.inputs[at].donated}
        return {i: at for at, i in last.items() if self.outputs[i].type == self.inputs[at].type}

    def with_bodies(self, change: Callable[["Program"], "Program"]) -> "Program":
        """The program, with each body of its `Nested` primitives changed."""
        nodes = [
            node.with_bodies(change) if isinstance(node.primitive, Nested) else node
            for node in self.nodes
        ]
        return replace(self, nodes=nodes)

    def placed(self, site: Site) -> "Program":
        """The program with all of its new arrays made there."""
        nodes = [
            node.with_bodies(lambda body: body.placed(site))._replace(
                args=tuple([site if type(x) is Site else x for x in node.args])
            )
            for node in self.nodes
        ]
        return replace(self, site=site, nodes=nodes)

    def everywhere(self) -> Iterator[Node]:
        """Its nodes, and those of the programs inside them."""
        for node in self.nodes:
            yield node
            if isinstance(node.primitive, (Nested, Kernels)):
                for body in node.programs:
                    yield from body.everywhere()

    def primitives(self) -> set[Primitive]:
        """Those of its nodes `everywhere`."""
        found = {node.primitive for node in self.nodes}
        bodies = [body for x in found if isinstance(x, Nested) for body in x.bodies]
        bodies += [x.inside for x in found if isinstance(x, Kernels)]
        return found.union(*[body.primitives() for body in bodies])

    def __call__(self, *inputs: Any) -> list[Array]:
        known = self.constants | dict(zip(self.inputs, inputs, strict=True))
        before = blamed.set(None)
        try:
            for node, drops in zip(self.nodes, self.dropped, strict=True):
                blamed.set(node.line)
                y = bind(node.primitive, [known[x] if type(x) is Value else x for x in node.args])
                known.update(zip(node.results, in_slots(node.form, y), strict=True))
                for x in drops:
                    del known[x]
        finally:
            blamed.reset(before)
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
            yield f"  {results} = {node.primitive.label}({args})  # {node.line}{route}"
            for body in node.programs:
                yield from (f"    {line}" for line in body._lines("body", numbers))
        yield f"  return {', '.join(map(shown, self.outputs))}"
