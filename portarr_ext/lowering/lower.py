"""Going through a program, and giving each node to its rule or else to its generic body."""

import contextvars
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from portarr.dispatch import routes
from portarr.dispatch.cache import Plans
from portarr.dispatch.dtypes import COMPLEX
from portarr.dispatch.interpreter import Site, Slot, Type, site_of
from portarr.dispatch.op import Op, Packed
from portarr.plugin import DTYPES, HALF, Array, Backend, backend_of
from portarr.program.capture import Captured, of_generic
from portarr.program.program import Node, Program, Value, in_slots
from portarr.tree.structure import token
from portarr_ext.lowering.builder import Builder
from portarr_ext.lowering.memory import Placed, placed
from portarr_ext.lowering.steps import Step
from portarr_ext.lowering.views import Buffer, View

F = TypeVar("F", bound=Callable[..., Any])
HELD = DTYPES - COMPLEX
"""The dtypes that kernels have."""


class Rule(NamedTuple):
    lower: Callable[..., Any]
    """It takes the `Lowering`, and the primitive's arguments with a `View` for each array."""
    suits: Callable[..., bool] | None = None
    """Of the arguments, with a `Type` for each array."""
    of_instance: bool = False
    """Whether both take the primitive too, before its arguments."""


class Body(NamedTuple):
    """A function of arrays, as it was captured for some types."""

    program: Program
    closed: Sequence[Array]
    made: Any


class Target:
    """A kind of device, with the rules that it adds to those that all have."""

    parts = 16
    """The most parts in which a reduction to a few numbers is done."""
    largest_constant = math.inf
    """The most elements of one that kernels keep for themselves. A larger one is an input."""

    def __init__(self, name: str, rules: Mapping[str, Rule]) -> None:
        self.name, self.rules = name, dict(rules)
        self._bodies = Plans[Body](signatures=512)

    def computes(self, function: str, dtype: str, size: int) -> bool:
        """Whether a region should compute an elementwise function of so many elements."""
        raise NotImplementedError

    def arranged(self, steps: list[Step]) -> list[Step]:
        return steps

    def built(self, placed: Placed, given: Sequence[Buffer]) -> Callable[[Any, Array], None]:
        """What runs the steps, given the addresses of these buffers and an array beside them."""
        raise NotImplementedError

    def rule(
        self, name: str, suits: Callable[..., bool] | None = None, of_instance: bool = False
    ) -> Callable[[F], F]:
        def add(lower: F) -> F:
            self.rules[name] = Rule(lower, suits, of_instance)
            return lower

        return add

    def rule_of(self, primitive: Any) -> Rule | None:
        if isinstance(primitive, Op) and (not primitive.ours or type(primitive) is Packed):
            return None
        return self.rules.get(primitive.name)

    def body(self, f: Callable[..., Any], args: Sequence[Any]) -> Body:
        """For arguments with a `Type` in place of each array."""
        key = f, *map(token, args)

        def capture() -> Body:
            with routes.withheld():
                return Body(*of_generic(f, args, _on_host()))

        found = self._bodies.get(key)
        return found[0] if found else self._bodies.add(key, contextvars.Context().run(capture))

    def takes(self, node: Node, backend: Backend) -> bool:
        """Whether kernels can stand for a node of a program on that backend."""
        primitive: Any = node.primitive
        if not all(fits(x.type) for x in (*node.operands, *node.results)):
            return False
        if isinstance(primitive, Op):
            listed = primitive.candidates.get(backend.name, ())
            if any(not (route.own and primitive.ours) for route in listed):
                return False
        bodies: Sequence[Program] = getattr(primitive, "bodies", ())
        if not all(self._takes_all(body, backend) for body in bodies):
            return False
        args = [x.type if type(x) is Value else x for x in node.args]
        if primitive.elementwise and not self.lowers(primitive, args):
            (shape, _), dtype = node.results[0].type, node.operands[-1].type.dtype
            if primitive.name == "nextafter" and dtype in HALF:  # which a register holds as float32
                return False
            exact = "float" not in dtype and primitive.name in {
                "pow",
                "floor",
                "ceil",
                "trunc",
                "round",
            }
            return not exact and self.computes(primitive.name, dtype, math.prod(shape))
        return type(primitive) is Captured or self.lowers(primitive, args)

    def lowers(self, primitive: Any, args: Sequence[Any]) -> bool:
        """`takes`, for a primitive of portarr's own and arguments with a `Type` for each array."""
        if (rule := self.rule_of(primitive)) is not None:
            given = [primitive, *args] if rule.of_instance else args
            return rule.suits is None or rule.suits(*given)
        # A step is one kernel for many arrays already, and writes over them.
        if not isinstance(primitive, Op) or not primitive.ours or primitive.name == "optim.update":
            return False
        return self._takes_all(self.body(primitive.generic, args).program, _on_host().backend)

    def _takes_all(self, program: Program, backend: Backend) -> bool:
        held = all(fits(x.type) for x in (*program.inputs, *program.outputs))
        return held and all(self.takes(node, backend) for node in program.nodes)


def _on_host() -> Site:
    """Where generic bodies are captured."""
    return site_of(np.empty(0))


def _constant(x: Array) -> View:
    return View.constant(backend_of(x).to_host(x))


def fits(made: Type) -> bool:
    """Whether a kernel can hold such an array."""
    return made.dtype in HELD and 0 not in made.shape


def typed(x: Any) -> Any:
    return Type(x.shape, x.dtype) if type(x) is View else x


def views_in(result: Any) -> Iterator[View]:
    if type(result) is View:
        yield result
    elif isinstance(result, tuple | list):
        for part in result:
            yield from views_in(part)


def refilled(form: Any, arrays: Iterator[Any]) -> Any:
    """A result with the next of `arrays` in place of each of its own, or of their types."""
    if form is Slot or type(form) in (View, Type):
        return next(arrays)
    return (
        tuple([refilled(own, arrays) for own in form]) if isinstance(form, tuple | list) else form
    )


class Lowering(Builder):
    def __init__(self, target: Target, eager: bool = False) -> None:
        super().__init__(target.parts)
        self.target, self.eager = target, eager
        """Whether it is of one operation, whose results are returned as they are."""
        self.line: Any = None
        """The user's, from which the node came that is being lowered."""
        self.loose = False
        """Whether it is in an operation of portarr's, whose roundings are not promised."""

    def program(self, program: Program, inputs: Sequence[View]) -> list[View]:
        known = {x: _constant(array) for x, array in program.constants.items()}
        known.update(zip(program.inputs, inputs, strict=True))
        for node in program.nodes:
            self.line = self.line if self.loose else node.line
            y = self.call(node.primitive, *[known[x] if type(x) is Value else x for x in node.args])
            known.update(zip(node.results, in_slots(node.form, y), strict=True))
        return [known[y] for y in program.outputs]

    def call(self, primitive: Any, *args: Any) -> Any:
        if rule := self.target.rule_of(primitive):
            return (
                rule.lower(self, primitive, *args) if rule.of_instance else rule.lower(self, *args)
            )
        if type(primitive) is Captured:
            closed = map(_constant, primitive.closed)
            given = [*(x for x in args if type(x) is View), *closed]
            return refilled(primitive.form, iter(self.program(primitive.bodies[0], given)))
        if isinstance(primitive, Op):
            # A fused function's graph is a user's arithmetic, or a random stream's.
            return self.traced(primitive.generic, *args, loose=not hasattr(primitive, "graph"))
        dtype = next(x.dtype for x in reversed(args) if type(x) is View)
        made = primitive.gives(dtype) if primitive.gives else dtype
        return self.each(primitive.name, *args, gives=made)

    def each(self, function: str, *args: Any, gives: str | None = None) -> View:
        """An elementwise function of views and numbers, which take the last view's dtype."""
        dtype = next(x.dtype for x in reversed(args) if type(x) is View)
        views = [x if type(x) is View else View.number(x, dtype) for x in args]
        repeated = type(args[-1]) is View and 4 * views[-1].size <= views[0].size
        if self.loose and function == "divide" and repeated:
            return self.each("multiply", views[0], self.each("divide", 1, views[1]))
        return self.apply(
            function, gives or dtype, *views, loose=self.loose and function in ("multiply", "exp")
        )

    def traced(self, f: Callable[..., Any], *args: Any, loose: bool = True) -> Any:
        """`f`, which is array-API code, of views and other arguments."""
        program, closed, made = self.target.body(f, [*map(typed, args)])
        given = [*(x for x in args if type(x) is View), *map(_constant, closed)]
        before, self.loose = self.loose, loose
        results = self.program(program, given)
        self.loose = before
        return refilled(made, iter(results))

    def placed(
        self, inputs: Sequence[Buffer], results: Sequence[Buffer], spare: Sequence[Buffer] = ()
    ) -> Placed:
        steps = self.target.arranged(self.finished(results))
        return placed(self, steps, inputs, results, spare)._replace(eager=self.eager)
