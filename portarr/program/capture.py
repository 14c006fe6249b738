"""The interpreter that computes nothing, and writes each primitive into a program."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from portarr.dispatch import routes
from portarr.dispatch.arrays import as_array
from portarr.dispatch.backend import Array, Backend
from portarr.dispatch.calls import Layout
from portarr.dispatch.interpreter import (
    Interpreter,
    Site,
    Slot,
    Traced,
    Type,
    arrays_in,
    current,
    opens_interpreter,
    refilled,
    site_of,
    type_of,
)
from portarr.dispatch.late import Late, Numbers
from portarr.dispatch.lines import blaming, user_line
from portarr.dispatch.op import Op
from portarr.dispatch.primitive import Primitive
from portarr.dispatch.registry import backend_of, find_backend
from portarr.dispatch.watching import run_for
from portarr.errors import DeviceError
from portarr.primitives import elementwise, shapes
from portarr.program.program import Nested, Node, Program, Value
from portarr.program.runner import runner_of
from portarr.program.simplify import pruned
from portarr.standard.backend import stand_ins_of
from portarr.standard.constants import real
from portarr.standard.operands import copy
from portarr.tree.structure import token

_SHAPED = {shapes.reshape, shapes.broadcast_to, shapes.part, elementwise.astype}
"""What does nothing if its result has the type of its argument."""
_PLAIN = frozenset({tuple, int, float, bool, str, type(None)})
_Results = dict[tuple[Value, ...], tuple[Value, ...]]
"""Those of the nodes that have one pattern, by their operands."""


class Capture(Interpreter):
    """Writes each primitive as a node, once for the same values. A stand-in holds a `Value`."""

    name = "compile"
    stages = True
    numbers: Numbers | None = None
    """The late numbers of the function, if this is the capture of a whole one."""

    def __init__(self, site: Site, floating: str | None = None) -> None:
        self.stand_ins = stand_ins_of(site.backend)
        super().__init__(self.stand_ins, site.place, floating)
        self.inputs: dict[Value, None] = {}
        self.nodes: list[Node] = []
        self.closed: dict[Value, Array] = {}
        """The arrays from outside that the function has used, as they were then."""
        self.late: list[tuple[Late, Value]] = []
        """The inputs that are made of late numbers."""
        self._known: dict[Hashable, Any] = {}
        self._outcomes: dict[Hashable, tuple[tuple[object, ...], Any, list[Type], _Results]] = {}
        """For each pattern of node: it, the form of its result, the types in that, and its uses."""
        self._equal: dict[Value, Value] = {}
        self._in_place: set[Value] = set()
        """The values that a donated input has been given."""
        self._kept: list[Any] = []  # what is known by its `id`

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        self._known, self._outcomes = {}, {}  # or the cycle collector would have to search them
        super().__exit__(kind, error, traceback)

    def input(self, made: Type) -> Any:
        """The stand-in for the next input."""
        self.inputs[value := Value(made)] = None
        return self.wrap(value, made).borrowed()

    def array_of(self, late: Late, dtype: str) -> Any:
        """The 0-d stand-in for a late number."""
        made, key = Type((), dtype), (late.position, dtype)
        if key not in self._known:
            self._known[key] = Value(made)
            self.late.append((late, self._known[key]))
        return self.wrap(self._known[key], made)

    def lift(self, x: Array) -> Any:
        return self.stand_ins.lift(x).borrowed()

    def donate(self, old: Any, new: Any) -> Any:
        """`new`, which the program may write over `old`. Every name of `old` then has it."""
        is_mine = isinstance(old, Traced) and old.interpreter is self and self.outer is None
        if not (is_mine and isinstance(new, Traced) and new.interpreter is self):
            return new
        given = old.held in self.inputs
        if old.type != new.type or not (given or old.held in self._in_place):
            return new
        old.held.donated |= given
        self._in_place.add(new.held)
        old.overwritten_by(new)
        return old

    def recall(self, computed: Any, given: Any) -> None:
        """Read `given`, an input that has the same values, wherever `computed` is needed."""
        self._equal[computed.held] = given.held

    def value_of(self, x: Array, user: Any = None) -> Value:
        """The value that an array has in the program."""
        if isinstance(x, Traced) and x.interpreter is self:
            return x.held
        x = self.lowered(x, user or self)
        if isinstance(x, Traced):
            key: Hashable = id(x.interpreter), id(x.held)
        else:
            place, backend = site_of(x).place, backend_of(x)
            if place != self.site.place and None not in (place, self.site.place):
                raise DeviceError(
                    f"{user_line()}: an array on {site_of(x)} is used in a function that is "
                    f"compiled for {self.site}; bring them together with to_device"
                )
            key = id(x), backend.revision(x), None
        if key not in self._known:
            self._kept.append(x.held if isinstance(x, Traced) else x)
            self._known[key] = value = Value(type_of(x))
            self.closed[value] = x.twin() if isinstance(x, Traced) else _as_it_is(x)
        return self._known[key]

    def program(self, outputs: Sequence[Array]) -> Program:
        """What has been captured, without what these results do not need."""
        values = [self.value_of(as_array(y)) for y in outputs]
        inputs = [*self.inputs, *(value for _, value in self.late)]
        nodes = self.nodes
        if equal := self._equal:
            values = [equal.get(y, y) for y in values]
            nodes = [
                node._replace(
                    args=tuple([equal.get(x, x) if type(x) is Value else x for x in node.args])
                )
                for node in nodes
            ]
        return pruned(Program(self.site, inputs, nodes, values, self.closed))

    def apply(self, primitive: Primitive, args: Sequence[Any]) -> Any:
        return run_for(primitive, self._node if primitive.infer else self._operation, args)

    def _node(self, primitive: Primitive, args: Sequence[Any], infer: Any = None) -> Any:
        parts: list[object] = [primitive]
        values, operands, cls = [], [], self.cls
        for x in args:
            is_mine = type(x) is cls and x.interpreter is self
            values.append(value := x.held if is_mine else self._argument(x, primitive))
            if type(value) is Value:
                operands.append(value)
                parts.append(value.type)
            else:
                parts.append(token(value))
        if (outcome := self._outcomes.get(pattern := tuple(parts))) is None:
            made: list[Type] = []
            rule: Any = infer or primitive.infer
            form = _form(rule(*args), made)
            outcome = self._outcomes[pattern] = pattern, form, made, {}
        pattern, form, made, known = outcome
        if primitive in _SHAPED and values[0].type == made[0]:
            return self.wrap(values[0], made[0])
        if (results := known.get(key := tuple(operands))) is None:
            results = known[key] = (Value(made[0]),) if form is Slot else tuple(map(Value, made))
            given = key if len(key) == len(values) else tuple(values)
            self.nodes.append(
                Node(primitive, given, results, form, user_line(), None, pattern, key)
            )
        if form is Slot:
            return self.wrap(results[0], made[0])
        return refilled(form, map(self.wrap, results, made))

    def _argument(self, x: Any, primitive: Primitive) -> Any:
        if type(x) in _PLAIN:
            return x
        if type(x) is Site and x.place not in (self.site.place, None):
            raise self.refusal(f"an array cannot be made on {x} in a program for {self.site}")
        return self.value_of(x, primitive) if find_backend(x) else Late.read(x)

    def _operation(self, op: Any, args: Sequence[Any]) -> Any:
        """An `Op` that has no rule for its types."""
        self.backend.load_routes()
        routed = op.candidates.get(self.backend.name) or self._is_lowered(op, args)
        if routed or (op.gradient_rule and not op.ours):
            args = [*map(Late.read, args)] if Late in map(type, args) else args
            if op.ours:
                infer = op.result_types or functools.partial(self._inferred, op)
                return self._node(op, args, infer)
            body, closed, made = of_generic(op.generic, _typed(args), self.site)
            if not any(isinstance(x, Traced) for x in closed):
                self.last_checks.append(op.watch_settings(args))
                return self._node(Captured(op, body, closed, made), args, lambda *_: made)
        if op.announced:
            jit = runner_of(self.backend).jit
            reason = f"{self.backend.name} registers no route for it"
            kind: Any = "native" if jit else "generic"
            routes.announce(op.name, self.backend.name, kind, f"{jit} takes it" if jit else reason)
        return op.generic(
            *(self.lift(x) if find_backend(real(x)) is self.backend else x for x in args)
        )

    def _is_lowered(self, op: Op[..., Any], args: Sequence[Any]) -> bool:
        """Whether the runner has kernels for an operation that would take its generic body."""
        if not (op.ours and op.announced) or Late in map(type, args):
            return False
        return runner_of(self.backend).lowers(self.site, op, _typed(args))

    def _inferred(self, op: Op[..., Any], *args: Any) -> Any:
        with routes.withheld(), blaming(user_line()):  # which spares each node the search
            return of_generic(op.generic, _typed(args), self.site)[2]


def _as_it_is(x: Array) -> Array:
    """`x`, out of the reach of later writes. A NumPy broadcast stays one."""
    if type(x) is np.ndarray and 0 in x.strides:
        once = x[tuple([slice(None if stride else 1) for stride in x.strides])]
        return np.broadcast_to(once.copy(), x.shape) if once.size < x.size else x.copy()
    return copy(x) if backend_of(x).mutable else x


def _form(made: Any, types: list[Type]) -> Any:
    """`made` with `Slot` in place of each `Type`. Those are added to `types`."""
    if type(made) is Type:
        types.append(made)
        return Slot
    if isinstance(made, tuple | list):
        return getattr(type(made), "_make", type(made))([_form(part, types) for part in made])
    return made


@opens_interpreter
def captured(
    f: Callable[..., Sequence[Array]], site: Site, types: Sequence[Type]
) -> tuple[Program, list[Array]]:
    """`f` as a program, and the arrays from outside that it takes after those of these types."""
    with Capture(site) as capture:
        program = capture.program(f(*map(capture.input, types)))
    closed = program.constants
    opened = Program(site, [*program.inputs, *closed], program.nodes, program.outputs)
    return opened, [*closed.values()]


@opens_interpreter
def captured_apart(
    f: Callable[..., Sequence[Array]], site: Site, types: Sequence[Type]
) -> tuple[Program, list[Array]]:
    """`captured`, as if no other interpreter were open, for a program that outlives them."""
    current.set(None)
    with routes.withheld():
        return captured(f, site, types)


def whole_capture() -> Capture | None:
    """The capture of a compiled function, unless a loop, a tape or a batch is open inside it."""
    innermost = current.get()
    return innermost if type(innermost) is Capture and innermost.numbers else None


def of_generic(f: Callable[..., Any], args: Sequence[Any], site: Site) -> tuple[Program, Any, Any]:
    """`f` as `captured` gives it, and the types of its results. Each array is given as a `Type`."""
    forms = []

    def body(*arrays: Array) -> list[Array]:
        given = iter(arrays)
        results, form = arrays_in(f(*(next(given) if type(x) is Type else x for x in args)))
        forms.append(refilled(form, map(type_of, results)))
        return results

    return *captured(body, site, [x for x in args if type(x) is Type]), forms[0]


def _typed(args: Sequence[Any]) -> list[Any]:
    return [type_of(x) if find_backend(x) else x for x in args]


class Captured(Op[..., Any], Nested):
    """A user's operation, with its routes and its rule, whose generic body is a program."""

    def __init__(self, op: Op[..., Any], body: Program, closed: list[Array], made: Any) -> None:
        Primitive.__init__(self, op.name, infer=lambda *args: made, holomorphic=op.holomorphic)
        self.op, self.bodies, self.closed, self.form = op, (body,), closed, _form(made, [])
        self.candidates, self.gradient_rule, self.ours = op.candidates, op.gradient_rule, False
        self.generic, self.linearises, self.raises = self._generic, op.linearises, body.raises

    def _generic(self, *args: Any, **kwargs: Any) -> Any:
        values = Layout.of(self.ruling(0)[0].generic, args, kwargs)[1]
        results = self.bodies[0](*filter(find_backend, values), *self.closed)
        return refilled(self.form, iter(results))

    def choose(self, backend: Backend, args: Any, kwargs: Any) -> Callable[..., Any]:
        run = self.op.choose(backend, args, kwargs)
        return self.generic if run is self.ruling(0)[0].generic else run

    def with_bodies(self, bodies: Sequence[Program]) -> "Captured":
        return Captured(self.op, bodies[0], self.closed, self.infer and self.infer())

    def take(self, run: Callable[..., Any], backend: Backend, args: Any, kwargs: Any) -> Any:
        return self.op.take(run, backend, args, kwargs)

    def ruling(self, count: int) -> tuple[Op[..., Any], Layout]:
        return self.op.ruling(count)
