"""How a backend runs programs. The defaults serve any array-API library."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from portarr.dispatch.arrays import as_array, from_host, scope_of
from portarr.dispatch.backend import Array, Backend, Host
from portarr.dispatch.interpreter import Site, Type, site_of
from portarr.dispatch.op import Op
from portarr.dispatch.registry import backend_of, ships
from portarr.dispatch.routes import Kind
from portarr.errors import ArgumentTypeError, TraceError
from portarr.primitives import shapes
from portarr.program.library_call import LibraryCall
from portarr.program.plan import Plan
from portarr.program.program import Kernels, Program
from portarr.tree.classify import by_class
from portarr.tree.flat import pick
from portarr.tree.ties import same_views

Arrays: TypeAlias = Sequence[Array]


class Executable(NamedTuple):
    """A program that is ready to run."""

    program: Program
    """The program as it will be run, which is what its user sees printed."""
    run: Callable[..., Arrays]
    """From an array for each input to one for each output. Each is new, or a donated input."""
    how: str
    """What a route says of it, such as "jax.jit"."""
    kind: Kind = "generic"
    """The kind of route of an optimiser's step, a fused function or a random draw in it."""


class Runner:
    """Runs a backend's programs: by default as a plan of its own calls, with loops in Python."""

    jit: str | None = None
    """The name of the library's compiler, if that fuses whatever a program is made of."""

    def declines(self, program: Program, inputs: Arrays) -> str | None:
        """Why the library must see each primitive as an eager call, for these arrays."""
        return None

    def followed(self, subprogram: Any, inputs: Arrays) -> Arrays | None:
        """The results of a `Subprogram` that it `declines`, as one step of the library's autodiff.

        With None, the library follows each primitive.
        """
        return None

    def prepare(self, program: Program, inputs: Arrays) -> Executable:
        """Make ready to run on arrays like `inputs`, once for each signature. Nothing is run."""
        plan = Plan(program, self.with_kernels)
        function = plan.run

        def run(*inputs: Array) -> Arrays:
            with scope_of(inputs[0]), np.errstate(all="ignore"):  # a kernel gives no warnings
                return function(*inputs)

        bare = all(isinstance(node.primitive, Kernels) for node in plan.program.nodes)
        bare = bare and LibraryCall not in map(type, plan.program.primitives())
        how = "a plan of the backend's own calls and of kernels"
        return Executable(plan.program, function if bare else run, how)

    def with_kernels(self, program: Program) -> Program:
        """The program that a plan runs, in which `Kernels` may stand for runs of nodes.

        It is also asked for the body of each loop, branch and group that is left in its result.
        """
        return program

    def lowers(self, site: Site, op: Op[..., Any], args: Sequence[Any]) -> bool:
        """Whether `with_kernels` takes this operation whole. Each array is given as its `Type`."""
        return False

    def guard(self, program: Program, arrays: Arrays) -> Callable[[list[Array]], bool]:
        """A test, made at every call, that a list of other arrays may take the place of these.

        They must have the same classes, shapes, dtypes and places, no two may be the very same
        view, and `declines` must accept them. Override it only to make it quicker.
        """

        def traits(backend: Backend, x: Array) -> object:
            return type(x), x.shape, x.dtype, backend.place(x), backend.trains(x)

        backends = [*map(backend_of, arrays)]
        known = [*map(traits, backends, arrays)]
        classes = by_class([*range(len(arrays))], [*arrays])
        viewed = [(backend, slots) for backend, slots, _ in classes if backend.view_key]
        return lambda others: (
            [*map(traits, backends, others)] == known
            and not any(
                same_views(backend, slots, pick(others, slots)) for backend, slots in viewed
            )
            and not self.declines(program, others)
        )

    def numbers(self, values: Host, like: Array) -> Array:
        """A short vector of Python's numbers as an input of a program, beside the input `like`."""
        site = site_of(like)
        if site.backend.shares_host(site.place or ""):
            return from_host(values, *site)
        one = Type((1,), values.dtype.name)  # a copy from the host would wait for a GPU
        each = [shapes.full.compute(site, one, value) for value in values.tolist()]
        return shapes.concat.compute(0, *each) if each[1:] else each[0]

    def can_branch(self, arrays: Arrays) -> bool:
        """Whether `cond` and `while_loop` can read these values. The library's `vmap` hides them.

        Both branches are then computed, and every step of a loop that has `max_steps`.
        """
        return True

    def callback(self, callback: Any, site: Site, arrays: Arrays) -> Arrays:
        """The results of a `Callback`. A library that traces must put it off until it runs."""
        if not self.can_branch(arrays) or site.backend.follows_python():
            raise TraceError(
                f"{callback.line}: a callback needs values, which a transformation or graph of "
                f"{site.backend.name}'s own hides here; use portarr.compile or portarr.vmap"
            )
        return callback.on(site, arrays)

    def remat(self, body: Callable[..., Arrays], arrays: Arrays, again: bool) -> Arrays:
        """`body(*arrays)`, of whose inner arrays the library's autodiff should keep none.

        If it computes some work `again`, the library's compiler must not merge the two.
        """
        return body(*arrays)

    def scan(
        self,
        site: Site,
        body: Callable[[Arrays, Arrays], tuple[Arrays, Arrays]],
        carry: Arrays,
        xs: Arrays,
        length: int,
        reverse: bool,
    ) -> tuple[Arrays, Arrays]:
        """The last carry, and each of the body's other results stacked. `length` is at least 1."""
        rows = []
        for i in reversed(range(length)) if reverse else range(length):
            carry, ys = body(carry, [as_array(x[i, ...]) for x in xs])
            rows.append(ys)
        columns = zip(*(rows[::-1] if reverse else rows), strict=True)
        return carry, [site.backend.xp.stack(column) for column in columns]

    def while_loop(
        self, test: Callable[[Arrays], Array], body: Callable[[Arrays], Arrays], carry: Arrays
    ) -> Arrays:
        """The carry, once `test` of it is false."""
        while test(carry):
            carry = body(carry)
        return carry

    def cond(
        self, chosen: Array, if_true: Callable[[], Arrays], if_false: Callable[[], Arrays]
    ) -> Arrays:
        """The results of one of the two functions."""
        return if_true() if chosen else if_false()

    def rows(
        self, group: Any, body: Callable[..., Arrays], table: Sequence[Arrays]
    ) -> list[Arrays]:
        """The results of a `Rows` primitive for each row of its table.

        For a `total`, they may be any number of 0-d shares, which the caller adds up.
        """
        return [body(*row) for row in table]


runners: dict[str, Runner] = {}
DEFAULT = Runner()


def register_runner(backend: str, runner: Runner) -> None:
    """Use `runner` for the programs of the backend of that name.

    >>> register_runner("example", Runner())
    """
    if not isinstance(backend, str) or not isinstance(runner, Runner):
        raise ArgumentTypeError("register_runner takes a backend's name and a Runner instance")
    name = backend.lower()
    # A backend's routes load lazily, perhaps after a user has registered a runner.
    if name not in runners or ships(name, type(runners[name])) or not ships(name, type(runner)):
        runners[name] = runner


def runner_of(backend: Backend) -> Runner:
    backend.load_routes()
    return runners.get(backend.name, DEFAULT)
