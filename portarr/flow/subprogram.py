"""A whole program as one primitive: what a compiled function is to an outer transformation.

Its gradient is a forward program that keeps residuals and a backward program, and its batch is a
third. Each is such a primitive too, so transformations nest and still run compiled code.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from portarr.batching.batch import batched
from portarr.dispatch import routes
from portarr.dispatch.autodiff import or_zeros
from portarr.dispatch.backend import Array
from portarr.dispatch.cache import Plans, cached_property
from portarr.dispatch.dtypes import INEXACT
from portarr.dispatch.interpreter import Site, Type, staging, type_of
from portarr.dispatch.op import Op
from portarr.dispatch.primitive import Primitive, Pull, bind
from portarr.dispatch.routes import Route
from portarr.flow.nodes import Flow, on_the_tape, pulled
from portarr.flow.rows import prepared
from portarr.grad.tape import Partly
from portarr.guards.watch import Surroundings
from portarr.primitives import elementwise, shapes
from portarr.program.capture import captured_apart
from portarr.program.outer import outer_values
from portarr.program.program import Program, Value
from portarr.program.runner import Arrays, Executable, runner_of
from portarr.program.simplify import pruned, with_new_outputs
from portarr.program.winners import with_compared_values_materialised
from portarr.tree.flat import pick, replaced_at

Gradients = Sequence[Array | None]
_OF_NOTHING = shapes.full, shapes.arange, shapes.literal


class Split(NamedTuple):
    """A program's gradient for some of its inputs, from the gradients of some of its results."""

    forward: "Subprogram"
    """It gives the results, and then the residuals."""
    backward: "Subprogram"
    reads: list[int]
    """The backward program's arguments, among the inputs, the residuals and those gradients."""
    reached: list[int]
    """The inputs whose gradients it gives. The others have none."""


class Pullback(NamedTuple):
    """The way back through one call. It holds no array."""

    subprogram: "Subprogram"
    wanted: tuple[int, ...]
    split: Split
    used: tuple[int, ...]
    """The results whose gradients the `split` expects."""

    @property
    def constants(self) -> set[int]:
        """The results that depend on none of the `wanted` inputs."""
        return {*range(len(self.subprogram.made))} - {*self.used}

    def __call__(
        self, inputs: Arrays, residuals: Arrays | None, dys: Gradients, unseen: bool = False
    ) -> Gradients:
        """The gradient of each wanted input, or None. Residuals that are None are computed anew.

        With `unseen`, no transformation follows the programs, which are simply executed.
        """
        call = Subprogram.execute if unseen else Subprogram.of
        used = tuple([i for i in self.used if dys[i] is not None])
        if not used:
            return [None] * len(self.wanted)
        split = self.split if used == self.used else self.subprogram.split(self.wanted, used)
        if split is None:
            return [*pulled(self.subprogram.bodies[0], inputs, self.wanted, dys)]
        if residuals is None or split is not self.split:
            residuals = call(split.forward, inputs)[len(dys) :]
        given = pick([*inputs, *residuals, *pick(dys, used)], split.reads)
        found = dict(zip(split.reached, call(split.backward, given), strict=True))
        return [*map(found.get, self.wanted)]


class Subprogram(Flow):
    """It takes a `Site`, and then its program's inputs."""

    gives_new_arrays = True

    def __init__(self, body: Program) -> None:
        super().__init__("subprogram", [with_new_outputs(body)], [y.type for y in body.outputs])
        self._executables = Plans[tuple[Executable, list[Route]]](signatures=8)
        self._splits = Plans[tuple[Split | None, Surroundings]](signatures=16)
        self._batches = Plans[Subprogram](signatures=16)

    def of(self, inputs: Arrays) -> Arrays:
        """The results for real arrays or for stand-ins."""
        return bind(self, [self.bodies[0].site, *inputs])

    def by(self, bodies: Sequence[Any], site: Site, *arrays: Array) -> tuple[Array, ...]:
        return tuple(bodies[0](*arrays))

    def compute(self, *args: Any) -> Any:
        (site, *arrays), (body,) = args, self.bodies
        runner = runner_of(site.backend)
        if runner.declines(body, arrays):
            if (results := runner.followed(self, arrays)) is not None:
                return tuple(results)
            with site.backend.replaying([*arrays, *body.constants.values()]):
                return tuple(body(*arrays))
        return self.execute(arrays)

    def execute(self, arrays: Arrays) -> Arrays:
        """The results for real arrays by the runner's executable, whatever follows those arrays."""
        (body,) = self.bodies
        runner = runner_of(body.site.backend)
        if not (found := self._executables.get(key := (runner, *map(type, arrays)))):
            found = [self._executables.add(key, prepared(runner, body, arrays))]
        executable, taken = found[0]
        if routes.watchers:
            routes.tell(taken)
        return tuple(executable.run(*arrays))

    # Gradients

    @cached_property
    def with_constants_as_inputs(self) -> "Subprogram":
        """The same program, which takes its constants after its inputs."""
        (body,) = self.bodies
        inputs = [*body.inputs, *body.constants]
        return Subprogram(dataclasses.replace(body, inputs=inputs, constants={}))

    @cached_property
    def sources(self) -> list[frozenset[int]]:
        """For each result, the inputs to which its gradient may pass."""
        (body,), none = self.bodies, frozenset[int]()
        found = {x: frozenset([i]) for i, x in enumerate(body.inputs) if x.type.dtype in INEXACT}
        for node in body.nodes:
            if node.primitive is not elementwise.stop_gradient:
                inputs = none.union(*(found.get(x, none) for x in node.operands))
                found.update((y, inputs) for y in node.results if y.type.dtype in INEXACT)
        return [found.get(y, none) for y in body.outputs]

    @cached_property
    def primitives(self) -> frozenset[Primitive]:
        """Those of its nodes, at any depth."""
        return frozenset(self.bodies[0].primitives())

    def split(self, wanted: tuple[int, ...], used: tuple[int, ...]) -> Split | None:
        """None if the gradient cannot be a program, as for a rule that calls a library itself."""
        for split, surroundings in self._splits.get(key := (wanted, used, routes.revision)):
            if surroundings.changed() is None:
                return split
        (body,), surroundings = self.bodies, Surroundings(())
        if body.acts:
            return self._splits.add(key, (None, surroundings))[0]
        reached = [i for i in wanted if any(i in self.sources[n] for n in used)]
        make = functools.partial(_split, body, reached, used)
        users = (x for x in self.primitives if isinstance(x, Op))
        try:
            made = make() if all(op.ours for op in users) else surroundings.watch(make)
        except Exception:  # a fault of the user's comes again from the replay
            made = None
        made = None if surroundings.drawn_from else made
        return self._splits.add(key, (made, surroundings))[0]

    def pullback(self, wanted: Sequence[int]) -> Pullback | None:
        """The way back to these inputs from a call of its `split.forward`, if it has a `split`."""
        sources = self.sources
        used = tuple([i for i, inputs in enumerate(sources) if not inputs.isdisjoint(wanted)])
        split = self.split(tuple(wanted), used) if used else None
        return split and Pullback(self, tuple(wanted), split, used)

    def linearise(self, args: Sequence[Any], wanted: Sequence[int]) -> tuple[Any, Pull | None]:
        inputs, positions, count = args[1:], [i - 1 for i in wanted], len(self.made)
        if (pullback := self.pullback(positions)) is None:
            results, replayed = on_the_tape(self.bodies[0], inputs, positions)
            return tuple(results), replayed
        results = pullback.split.forward.of(inputs)
        residuals = results[count:]

        def pull(dys: Gradients) -> Arrays:
            return or_zeros(pullback(inputs, residuals, dys), pick(inputs, positions))

        return results[:count], Partly(pull, pullback.constants)

    def _batch(self, size: int, mapped: Sequence[bool], site: Site, *arrays: Array) -> Any:
        def batch(*given: Array) -> Arrays:
            return batched(self.bodies[0], site, size, mapped[1:], given)

        if not (found := self._batches.get(key := (size, *mapped))):
            body = _program_of(batch, site, [*map(type_of, arrays)])
            found = [self._batches.add(key, Subprogram(body))]
        return found[0].of(arrays)


def _program_of(f: Callable[..., Arrays], site: Site, types: Sequence[Type]) -> Program:
    """`f` as a program, whose constants are the arrays that it closes over."""
    program, closed = captured_apart(f, site, types)
    constants = dict(zip(program.inputs[len(types) :], closed, strict=True))
    return dataclasses.replace(program, inputs=program.inputs[: len(types)], constants=constants)


def _split(body: Program, wanted: Sequence[int], used: Sequence[int]) -> Split:
    """Capture the results and the gradient together, and cut that program where the way turns."""
    count, made, early = len(body.inputs), [y.type for y in body.outputs], set[Value]()

    def there_and_back(*given: Array) -> Arrays:
        results, pull = on_the_tape(body, given[:count], wanted)
        capture: Any = staging()
        early.update(y for node in capture.nodes for y in node.results)
        return [*results, *pull(replaced_at([None] * len(made), used, given[count:]))]

    types = [*(x.type for x in body.inputs), *pick(made, used)]
    joint = with_compared_values_materialised(_program_of(there_and_back, body.site, types))
    inputs, dys, results = joint.inputs[:count], joint.inputs[count:], joint.outputs[: len(made)]
    early.update(results)
    turn = max((n for n, x in enumerate(joint.nodes, 1) if early & {*x.results}), default=0)
    before, after, dxs = joint.nodes[:turn], joint.nodes[turn:], joint.outputs[len(made) :]

    # A view, an outer array or one that is made of nothing costs less to make again than to keep.
    outer = outer_values(joint)
    again = [
        node
        for node in before
        if node.primitive.view or node.primitive in _OF_NOTHING or outer.intersection(node.results)
    ]
    back = pruned(dataclasses.replace(joint, nodes=again + after, outputs=dxs))
    read, remade = back.read, {y for node in again for y in node.results}
    residuals = [y for node in before for y in node.results if y in read and y not in remade]
    offered = [*inputs, *residuals, *dys]
    reads = [i for i, x in enumerate(offered) if x in read or x is dys[0]]
    forward = dataclasses.replace(joint, inputs=inputs, nodes=before, outputs=results + residuals)
    return Split(
        Subprogram(pruned(forward)),
        Subprogram(dataclasses.replace(back, inputs=pick(offered, reads))),
        reads,
        [*wanted],
    )
