"""`remat`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

from portarr.batching.batch import batched
from portarr.dispatch.backend import Array
from portarr.dispatch.interpreter import Site, site_of, type_of
from portarr.dispatch.lines import user_line
from portarr.dispatch.primitive import Pull, bind
from portarr.errors import TraceError
from portarr.flow.nodes import Flow, recomputing
from portarr.ops.operands import check_functions
from portarr.program.capture import captured
from portarr.program.program import Program
from portarr.program.runner import Arrays, runner_of
from portarr.program.simplify import silenced, with_new_outputs
from portarr.tree.devices import tree_device
from portarr.tree.structure import Structure
from portarr.tree.walk import contents_of, walk

P = ParamSpec("P")
R = TypeVar("R")


def remat(f: Callable[P, R]) -> Callable[P, R]:
    """`f`, whose gradient keeps only its arguments, and computes the arrays inside it again.

    `f` takes and returns any trees. It is captured, so it must be code that `compile` can follow.

    >>> import numpy as np, portarr as pa
    >>> cube = remat(lambda x: x * x * x)
    >>> pa.value_and_grad(cube)(np.array(2.0))
    (array(8.), array(12.))
    """
    check_functions("remat", f=f)

    @functools.wraps(f, updated=())
    def forgetting(*args: P.args, **kwargs: P.kwargs) -> R:
        given = walk((args, kwargs))
        if not given.leaf_slots:
            return f(*args, **kwargs)
        tree_device(given, "the argument of a function under remat")
        made: list[Structure] = []

        def of_arrays(*arrays: Array) -> Arrays:
            positional, named = copy = given.structure.fill(arrays)
            before, result = contents_of(copy), walk(f(*positional, **named))
            if contents_of(copy) != before:
                raise TraceError(
                    f"{user_line()}: a function under remat changed an argument, of which it has "
                    "only a copy; return the new value instead"
                )
            made.append(result.structure)
            return result.leaves

        results = _as_one_node(of_arrays, site_of(given.leaves[0]), given.leaves, again=False)
        return made[0].fill(results)

    return forgetting


def _as_one_node(f: Callable[..., Arrays], site: Site, arrays: Arrays, again: bool) -> Arrays:
    body, closed = captured(f, site, [*map(type_of, arrays)])
    return bind(Remat(body, again), [site, *arrays, *closed])


class Remat(Flow):
    """A program whose gradient is another such node, which computes it `again` and goes back."""

    gives_new_arrays = True

    def __init__(self, body: Program, again: bool) -> None:
        super().__init__("remat", [with_new_outputs(body)], [y.type for y in body.outputs])
        self.again = again

    def by(self, bodies: Sequence[Any], site: Site, *arrays: Array) -> tuple[Array, ...]:
        if self.bodies[0].acts:
            return tuple(bodies[0](*arrays))
        return tuple(runner_of(site.backend).remat(bodies[0], arrays, self.again))

    def linearise(self, args: Sequence[Any], wanted: Sequence[int]) -> tuple[Any, Pull | None]:
        (site, *arrays), positions = args, [i - 1 for i in wanted]

        def pull(gs: list[Array | None]) -> Arrays:
            gradient, given = recomputing(silenced(self.bodies[0]), arrays, positions, gs)
            return _as_one_node(gradient, site, given, again=True)

        return bind(self, args), pull

    def _batch(self, size: int, mapped: Sequence[bool], site: Site, *arrays: Array) -> Any:
        def batch(*given: Array) -> Arrays:
            return batched(self.bodies[0], site, size, mapped[1:], given)

        return _as_one_node(batch, site, arrays, self.again)
