"""Going through a program, and giving each node to its rule or else to its generic body."""

import contextvars
import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from portarr.dispatch import routes
from portarr.dispatch.cache import Plans
from portarr.dispatch.interpreter import refilled, site_of
from portarr.dispatch.lines import blaming, user_line
from portarr.dispatch.op import Op, Packed
from portarr.ops.lookup import in_range
from portarr.plugin import (
    DTYPES,
    Array,
    Backend,
    Kernels,
    Nested,
    Node,
    Program,
    Rows,
    Site,
    Slot,
    Type,
    Value,
    backend_of,
    wide_dtype,
)
from portarr.primitives import elementwise
from portarr.program.capture import Captured, of_generic
from portarr.program.program import in_slots
from portarr.tree.structure import token
from portarr_ext.lowering.builder import paired
from portarr_ext.lowering.complex import Formula, complex_body, is_complex, is_held_whole
from portarr_ext.lowering.memory import Placed, placed
from portarr_ext.lowering.outer import OuterBuilder
from portarr_ext.lowering.steps import Nest, Step
from portarr_ext.lowering.table import Rules
from portarr_ext.lowering.views import Buffer, View


class Body(NamedTuple):
    """A function of arrays, as it was captured for some types."""

    program: Program
    closed: Sequence[Array]
    form: Any


class Target:
    """A kind of device, with the rules that it adds to those that all have."""

    parts = 16
    """The most parts in which a reduction to a few numbers is done."""
    largest_constant = math.inf
    """The most elements of one that kernels keep for themselves. A larger one is an input."""
    piece = 1 << 16
    """The most elements of a table's row that one task takes."""
    compiles_for_shapes = False
    """Whether a region's kernel serves only its own sizes."""
    limit: str | None = None
    """Why it takes only groups of rows, if it does."""
    fills_padding = False
    """Whether a padded copy is first filled whole, in one kernel, and not border by border."""

    def __init__(self, name: str, rules: Rules) -> None:
        self.name, self.rules = name, rules
        self._bodies = Plans[Body](signatures=512)

    def contract(self, lowering: "Lowering", a: View, b: View) -> View:
        """`Lowering.contract`, of operands that are stored and are not half precision."""
        raise NotImplementedError

    def overtakes(self, region: Nest, made: View) -> bool:
        """Whether a region may go ahead of a step that waits for the reader of what it made."""
        return True

    def arranged(self, steps: list[Step]) -> list[Step]:
        """A step that can have an epilogue waits for its reader, past regions between."""
        found: list[Step] = []
        waiting: Step | None = None
        last = {x: step for step in steps for x in step.buffers()}
        for step in steps:
            if waiting:
                (made,) = waiting.writes
                reads = any(x.source is made.source for x in step.reads)
                if type(step) is Nest and not reads and self.overtakes(step, made):
                    found.append(step)
                    continue
                both = waiting.followed_by(step, last[made.source] is not step) if reads else None
                found += [] if both else [waiting]
                step = both or step
            waiting = step if step.takes_epilogue else None
            found += [] if waiting else [step]
        return [*found, waiting] if waiting else found

    def built(self, placed: Placed, given: Sequence[Buffer]) -> Callable[[Any, Array], None]:
        """What runs the steps, given the addresses of these buffers and an array beside them."""
        raise NotImplementedError

    def rule_of(self, primitive: Any) -> Callable[..., Any] | None:
        return self.rules.lowers.get(primitive.name) if _is_ours(primitive) else None

    def body(self, f: Callable[..., Any], args: Sequence[Any]) -> Body:
        """For arguments with a `Type` in place of each array."""
        key = f, *map(token, args)

        def capture() -> Body:
            with routes.withheld(), blaming(user_line()):  # which spares each node the search
                program, closed, made = of_generic(f, args, _on_host())
            return Body(_unchecked(program), closed, form_of(made))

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
        if not all(self._takes_all(body, backend) for body in node.programs):
            return False
        args = [x.type if type(x) is Value else x for x in node.args]
        is_term = primitive.elementwise and not isinstance(primitive, Op)
        if is_term and not _needs_parts(primitive, args):
            return True
        return type(primitive) is Captured or self._has_kernels(primitive, args)

    def lowers(self, primitive: Any, args: Sequence[Any]) -> bool:
        """`takes`, for a primitive of portarr's own and arguments with a `Type` for each array."""
        return all(fits(x) for x in args if type(x) is Type) and self._has_kernels(primitive, args)

    def _has_kernels(self, primitive: Any, args: Sequence[Any]) -> bool:
        if _needs_parts(primitive, args):
            if formula := Formula.of(primitive, args):
                return self._takes_body(formula, formula.types(args))
            body = complex_body(primitive)
            return body is not None and self._takes_body(body, args)
        limit = self.rules.limits.get(primitive.name) if _is_ours(primitive) else None
        if limit and not limit(*_given(primitive, args)):
            return False
        if self.rule_of(primitive):
            return True
        if not (isinstance(primitive, Op) and primitive.ours):
            return False
        return self._takes_body(primitive.generic, args)

    def _takes_body(self, f: Callable[..., Any], args: Sequence[Any]) -> bool:
        return self._takes_all(self.body(f, args).program, _on_host().backend)

    def _takes_all(self, program: Program, backend: Backend) -> bool:
        held = all(fits(x.type) for x in (*program.inputs, *program.outputs))
        return held and all(self.takes(node, backend) for node in program.nodes)


def _unchecked(body: Program) -> Program:
    """A generic body without its checks of indices, which were made before its operation."""
    nodes = [
        node._replace(primitive=elementwise.stop_gradient, args=node.args[:1])
        if node.primitive is in_range
        else node
        for node in body.nodes
    ]
    return dataclasses.replace(body, nodes=nodes)


def _is_ours(primitive: Any) -> bool:
    """Whether its name means what the rules take it to."""
    return not isinstance(primitive, Op) or (primitive.ours and type(primitive) is not Packed)


def _needs_parts(primitive: Any, args: Sequence[Any]) -> bool:
    """Whether it has complex arrays, which its rule does not take."""
    return any(map(is_complex, args)) and _is_ours(primitive) and not is_held_whole(primitive)


def _given(primitive: Any, args: Sequence[Any]) -> Sequence[Any]:
    return [primitive, *args] if isinstance(primitive, Nested | Kernels) else args


def _on_host() -> Site:
    """Where generic bodies are captured."""
    return site_of(np.empty(0))


def _constant(x: Array) -> View:
    return View.constant(backend_of(x).to_host(x))


def fits(made: Type) -> bool:
    """Whether a kernel can hold such an array."""
    return made.dtype in DTYPES and 0 not in made.shape


def typed(x: Any) -> Any:
    return Type(x.shape, x.dtype) if type(x) is View else x


def form_of(result: Any) -> Any:
    """A result with `Slot` in place of each of its views, or of their types."""
    if type(result) in (View, Type):
        return Slot
    return tuple(map(form_of, result)) if isinstance(result, tuple | list) else result


class Lowering(OuterBuilder):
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
            for value, view in zip(node.results, in_slots(node.form, y), strict=True):
                # Rules give indices as int64, which is not every backend's choice.
                is_index = view.dtype == "int64" != value.type.dtype
                known[value] = self.astype(view, value.type.dtype) if is_index else view
        return [known[y] for y in program.outputs]

    def call(self, primitive: Any, *args: Any) -> Any:
        if _needs_parts(primitive, args):
            return self._by_parts(primitive, args)
        if isinstance(primitive, Nested) and not isinstance(primitive, Rows):
            args = tuple([self.invariant(x) if type(x) is View else x for x in args])
        if rule := self.target.rule_of(primitive):
            return rule(self, *_given(primitive, args))
        if type(primitive) is Captured:
            closed = map(_constant, primitive.closed)
            given = [*(x for x in args if type(x) is View), *closed]
            return refilled(primitive.form, iter(self.program(primitive.bodies[0], given)))
        if isinstance(primitive, Op):
            return self.traced(primitive.generic, *args)
        dtype = next(x.dtype for x in reversed(args) if type(x) is View)
        made = primitive.gives(dtype) if primitive.gives else dtype
        return self.each(primitive.name, *args, gives=made)

    def _by_parts(self, primitive: Any, args: Sequence[Any]) -> Any:
        """A primitive that has complex arrays, as its formula or else in other primitives."""
        if (formula := Formula.of(primitive, args)) is None:
            body: Any = complex_body(primitive)
            return self.traced(body, *args)
        given = formula.split(
            args, lambda x, dtype: self.parts(x if type(x) is View else View.number(x, dtype))
        )
        if formula.computes:
            terms = iter(self.alongside([x for x in given if type(x) is View]))
            given = [next(terms) if type(x) is View else x for x in given]
        y = self.traced(formula, *given, loose=False)
        return y if type(y) is View else paired(*y)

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

    def contract(self, a: View, b: View) -> View:
        """`(batch, rows, depth)` times `(batch, depth, columns)`. Half precision gives float32."""
        return self.target.contract(
            self, *(self.astype(self.stored(x), wide_dtype(x.dtype)) for x in (a, b))
        )

    def dots(self, a: View, b: View) -> View:
        """What a target's `contract` gives, as a region. It suits few rows or few columns."""
        terms = a._replace(axes=(*a.axes[:2], (), a.axes[2])), b.mT.split(0, 1)
        return self.reduce("sum", self.apply("multiply", a.dtype, *terms, loose=True), [3])

    def traced(self, f: Callable[..., Any], *args: Any, loose: bool = True) -> Any:
        """`f`, which is array-API code, of views and other arguments."""
        program, closed, form = self.target.body(f, [*map(typed, args)])
        given = [*(x for x in args if type(x) is View), *map(_constant, closed)]
        before, self.loose = self.loose, loose
        results = self.program(program, given)
        self.loose = before
        return refilled(form, iter(results))

    def placed(
        self, inputs: Sequence[Buffer], results: Sequence[Buffer], spare: Sequence[Buffer] = ()
    ) -> Placed:
        steps = self.target.arranged(self.finished(results))
        return placed(self, steps, inputs, results, spare)._replace(eager=self.eager)
