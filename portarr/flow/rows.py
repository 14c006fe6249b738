"""One body, applied to each row of a table of arrays: how work that must be a kernel is held.

A group of like parameters is one such node, however many they are. A call of a fused function, or
a random draw, is one with a single row.
"""

import contextlib
import copy
import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, TypeVar

from portarr.batching.batch import batched
from portarr.dispatch import routes
from portarr.dispatch.backend import Array
from portarr.dispatch.cache import Plans, cached_property
from portarr.dispatch.interpreter import Site, Slot, Type, site_of, type_of
from portarr.dispatch.lines import blaming, user_line
from portarr.dispatch.primitive import Pull, bind
from portarr.dispatch.routes import Route
from portarr.flow.nodes import Flow, recomputing
from portarr.program.capture import captured_apart
from portarr.program.elementwise import for_any_shape, passes
from portarr.program.library_call import LibraryCall
from portarr.program.program import Kernels, Node, Program, Value
from portarr.program.runner import Arrays, Executable, Runner, runner_of
from portarr.program.simplify import with_new_outputs
from portarr.program.stepper import computing, stepper_of
from portarr.program.winners import with_compared_values_materialised
from portarr.standard.standin import UNKNOWN
from portarr.tree.flat import pick

T = TypeVar("T")


class Rows(Flow):
    """It takes a `Site`, each row's arrays in turn, and last the `shared` ones of all rows.

    Its results are each row's in turn, or for a `total` the sum of all rows' one 0-d result. Where
    the body has arrays of an `UNKNOWN` shape, each row's have its entry in `shapes`.
    """

    gives_new_arrays = True
    in_place = False
    """Whether a runner may write each result over the argument that it `replaces`."""
    inline = False
    """Whether it is in a program that a runner has, and so is no program of its own."""

    def __init__(
        self,
        label: str,
        body: Program,
        shapes: Sequence[tuple[int, ...]],
        shared: int = 0,
        *,
        total: bool = False,
        replaces: Sequence[int] = (),
    ) -> None:
        """`replaces` has, for each output of an optimiser's step, the column of its old value."""
        made = [
            Type(shape, y.type.dtype) if y.type.shape == UNKNOWN else y.type
            for shape in (shapes[:1] if total else shapes)
            for y in body.outputs
        ]
        super().__init__("rows", [with_new_outputs(body)], made)
        self._label, self.shapes, self.shared = label, shapes, shared
        self.total, self.replaces = total, replaces
        self.width = len(body.inputs) - shared
        """How many arrays each row has."""
        self._known: dict[Hashable, Any] = {}
        if replaces:
            self._allow_overwriting()

    def _allow_overwriting(self) -> None:
        twin, (body,) = copy.copy(self), self.bodies
        twin.in_place, twin._known = True, {}
        pairs = zip(self.replaces, body.outputs, strict=True)
        alike = [body.inputs[column].type == y.type for column, y in pairs] * len(self.shapes)
        positions = [at if same else None for at, same in zip(self.replaced, alike, strict=True)]
        self.overwriting = twin.overwriting = twin, positions

    @property
    def label(self) -> str:
        return self._label

    @property
    def is_step(self) -> bool:
        """Whether it is part of an optimiser's step."""
        return bool(self.total or self.replaces)

    @cached_property
    def replaced(self) -> list[int]:
        """For each result of a step, the position of the argument whose new value it is."""
        starts = range(1, 1 + self.width * len(self.shapes), self.width)
        return [start + column for start in starts for column in self.replaces]

    @property
    def elementwise_body(self) -> Program | None:
        """The body as `for_any_shape` gives it, if it has such a form."""
        (body,) = self.bodies
        return body if body.for_any_shape else self._once(body, lambda: for_any_shape(body))

    def passes(self) -> list[Program]:
        """The `elementwise_body` as passes: one for each depth of reductions, and then the rest."""
        body: Any = self.elementwise_body
        return self._once((body, passes), lambda: [*passes(body)])

    def _once(self, key: Hashable, make: Callable[[], T]) -> T:
        if key not in self._known:
            self._known[key] = make()
        return self._known[key]

    def table(self, arrays: Sequence[T]) -> list[list[T]]:
        """For each row, the body's arguments. `arrays` are all that follow the `Site`."""
        shared, width = arrays[len(arrays) - self.shared :], self.width
        return [[*arrays[n * width : (n + 1) * width], *shared] for n in range(len(self.shapes))]

    def with_bodies(self, bodies: Sequence[Program]) -> "Rows":
        new = copy.copy(self)
        new.bodies, new._known = tuple(bodies), {}
        if self.replaces and not self.in_place:
            new._allow_overwriting()
        return new

    # Computing

    def _context(self, site: Site, like: Array) -> contextlib.AbstractContextManager[Any]:
        return computing(site.backend, like) if self.is_step else contextlib.nullcontext()

    def by(self, bodies: Sequence[Any], site: Site, *arrays: Array) -> tuple[Array, ...]:
        stepper = stepper_of(site.backend)
        with self._context(site, arrays[0]):
            rows = runner_of(site.backend).rows(self, bodies[0], self.table(arrays))
            results = [y for row in rows for y in row]
            if self.total:
                return (functools.reduce(operator.add, map(stepper.whole, results)),)
            if self.replaces:
                results = [*stepper.fit_to_replace(pick([site, *arrays], self.replaced), results)]
        return tuple(results)

    def compute(self, *args: Any) -> Any:
        """On real arrays it is a program of one node, which the backend's runner is given."""
        if self.inline:
            return self.by(self.bodies, *args)
        site, *arrays = args
        runner = runner_of(site.backend)
        program = self._once(site, lambda: self._alone(site, arrays))
        with self._context(site, arrays[0]):
            if reason := runner.declines(program, arrays):
                routes.announce(self.label, site.backend.name, "generic", reason)
                return self.by(self.bodies, *args)
            key = site, runner, *map(type, arrays)
            executable, taken = self._once(key, lambda: prepared(runner, program, arrays))
            if routes.watchers:
                announce(self.label, taken)
            return tuple(executable.run(*arrays))

    def _alone(self, site: Site, arrays: Arrays) -> Program:
        spent = {*self.overwriting[1]} if self.in_place and self.overwriting else ()
        inputs = [Value(type_of(x), donated=at in spent) for at, x in enumerate(arrays, 1)]
        results, form = (*map(Value, self.made),), (Slot,) * len(self.made)
        same = self.with_bodies(self.bodies)
        node = Node(same, (site, *inputs), results, form, user_line())
        return Program(site, inputs, [node], [*results])

    # Transformations

    def _written_out(self, *arrays: Array) -> Arrays:
        results = [y for row in self.table(arrays) for y in self.bodies[0](*row)]
        return [functools.reduce(operator.add, results)] if self.total else results

    def _derived(
        self, label: str, key: Hashable, f: Callable[..., Arrays], site: Site, arrays: Arrays
    ) -> tuple[Array, ...]:
        """`f(*arrays)` as a node of one row, whose body is captured once for each `key`."""

        def derive() -> tuple[Rows, list[int], list[Array]]:
            body, closed = captured_apart(f, site, [*map(type_of, arrays)])
            read = body.read
            used = [i for i, x in enumerate(body.inputs) if x in read] or [0]
            body = dataclasses.replace(body, inputs=pick(body.inputs, used))
            return Rows(label, body, [largest_shape(body)]), used, closed

        rows, used, closed = self._once((key, site, *map(type_of, arrays)), derive)
        return bind(rows, [site, *pick([*arrays, *closed], used)])

    def linearise(self, args: Sequence[Any], wanted: Sequence[int]) -> tuple[Any, Pull | None]:
        """The gradient is another kernel, which computes again whatever it needs."""
        (site, *arrays), positions = args, [i - 1 for i in wanted]

        def pull(gs: list[Array | None]) -> Arrays:
            gradient, given = recomputing(self._written_out, arrays, positions, gs)
            key = tuple(wanted), tuple([g is None for g in gs])
            return self._derived(f"{self.label}_grad", key, gradient, site, given)

        return bind(self, args), pull

    def _batch(self, size: int, mapped: Sequence[bool], site: Site, *arrays: Array) -> Any:
        def batch(*given: Array) -> Arrays:
            return batched(self._written_out, site, size, mapped[1:], given)

        return self._derived(self.label, tuple(mapped), batch, site, arrays)


def only_groups(program: Program) -> bool:
    """Whether all of a program's work is in `Rows`, but for that on single numbers."""
    for node in program.nodes:
        single = all(math.prod(y.type.shape) == 1 for y in node.results)
        of_numbers = node.primitive.view or not any(x.type.shape for x in node.operands)
        if not (isinstance(node.primitive, Rows) or (single and of_numbers and not node.programs)):
            return False
    return True


def largest_shape(body: Program) -> tuple[int, ...]:
    """The shape of a row, for a body that was captured for its arrays' true shapes."""
    shapes = [x.type.shape for x in (*body.outputs, *body.inputs)]
    return max(shapes, key=lambda shape: (math.prod(shape), len(shape)))


_of_pieces = Plans[Rows](signatures=256)


def on_pieces(body: Program, table: Sequence[Arrays], like: Rows | None = None) -> list[Arrays]:
    """A body `for_any_shape`, as a kernel on each row of a table of chunks or shards.

    They are overwritten as the arrays of `like` would be.
    """
    if not table:
        return []
    site, count = site_of(table[0][0]), len(body.outputs)
    lead = next((i for i, x in enumerate(body.inputs) if x.type.shape), 0)
    shapes = tuple([tuple(row[lead].shape) for row in table])
    replaces = tuple(like.replaces) if like and like.in_place else ()
    if not (found := _of_pieces.get(key := (body.key, site, shapes, replaces))):
        rows: Any = Rows("rows", body.placed(site), shapes, replaces=replaces)
        found = [_of_pieces.add(key, rows.overwriting[0] if replaces else rows)]
    with routes.withheld():
        results = found[0].compute(site, *(x for row in table for x in row))
    return [results[start : start + count] for start in range(0, len(results), count)]


def _inlined(program: Program) -> Program:
    program = program.with_bodies(_inlined)
    for rows in (node.primitive for node in program.nodes if isinstance(node.primitive, Rows)):
        rows.inline = True
    return program


def _left_to_the_runner(program: Program) -> Iterator[Node]:
    for node in program.nodes:
        if isinstance(node.primitive, Rows):
            yield node
        elif isinstance(node.primitive, Kernels):
            for call in (x.primitive for x in node.primitive.inside.everywhere()):
                if type(call) is LibraryCall:
                    yield from _left_to_the_runner(call.inside)
        else:
            for body in node.programs:
                yield from _left_to_the_runner(body)


def prepared(runner: Runner, program: Program, inputs: Arrays) -> tuple[Executable, list[Route]]:
    """The program made ready to run, and the routes that it will take."""
    exact = with_compared_values_materialised(program)
    with routes.withheld() as taken:
        executable = runner.prepare(_inlined(with_new_outputs(exact)), inputs)
        for node in _left_to_the_runner(executable.program):
            kind, reason = executable.kind, executable.how
            if any(isinstance(x.primitive, Kernels) for x in node.programs[0].everywhere()):
                kind, reason = "kernel", "a program of kernels"
            elif all(0 in y.type.shape for y in node.results):
                kind, reason = "native", "there are no elements"
            with blaming(node.line):
                routes.announce(node.primitive.label, program.site.backend.name, kind, reason)
    return executable, taken


def announce(label: str, taken: Sequence[Route]) -> None:
    """Announce each distinct route of that name once; a generic one first, for `explain`."""
    found = dict.fromkeys((x.backend, x.kind, x.reason) for x in taken if x.op == label)
    for backend, kind, reason in sorted(found, key=lambda route: route[1] != "generic"):
        routes.announce(label, backend, kind, reason)
