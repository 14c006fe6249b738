"""How a backend runs programs. The defaults serve any array-API library."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from portarr.dispatch.arrays import as_array, from_host, scope_of
from portarr.dispatch.backend import Array, Backend
from portarr.dispatch.dtypes import host_dtype
from portarr.dispatch.interpreter import Site
from portarr.primitives import shapes
from portarr.program.plan import Plan
from portarr.program.program import Program, Value

Arrays: TypeAlias = Sequence[Array]


class Executable(NamedTuple):
    program: Program
    """As it will be run."""
    run: Callable[..., Arrays]
    how: str
    """What a route says of it."""


class Runner:
    """Runs a plan of the program, with loops in Python."""

    jit: str | None = None
    """The name of the library's compiler, if that fuses whatever a program is made of."""

    def declines(self, inputs: Arrays) -> str | None:
        """Why the library must see each primitive as an eager call, for these arrays."""
        return None

    def prepare(self, program: Program, inputs: Arrays) -> Executable:
        """Make ready to run on arrays like `inputs`, and announce each route. Nothing is run."""
        plan = Plan(program)

        def run(*inputs: Any) -> Arrays:
            with scope_of(inputs[0]), np.errstate(all="ignore"):  # a kernel gives no warnings
                return plan(*inputs)

        return Executable(plan.program, run, "a plan of the backend's own calls and of kernels")

    def number(self, site: Site, value: Value, number: Any) -> Any:
        """A late number, or `Scalars`, as the input of a program."""
        if value.on_host:
            return number
        host = on_host(value, number)
        if host.ndim or site.backend.shares_host(site.place or ""):
            return from_host(host, *site)
        return shapes.full.compute(site, value.type, host.item())  # a copy would wait for a GPU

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
        while test(carry):
            carry = body(carry)
        return carry

    def cond(
        self, chosen: Array, if_true: Callable[[], Arrays], if_false: Callable[[], Arrays]
    ) -> Arrays:
        return if_true() if chosen else if_false()


def on_host(value: Value, number: Any) -> Any:
    """A number, or `Scalars`, as a NumPy array of the value's dtype."""
    if value.type.dtype == "float32" and type(number) is float and -1e38 < number < 1e38:
        return np.array(number, np.float32)
    with np.errstate(over="ignore"):
        return np.array(number, host_dtype(value.type.dtype))


_runners: dict[str, Runner] = {}
_DEFAULT = Runner()


def register_runner(backend: str, runner: Runner) -> None:
    """Use `runner` for the programs of the backend of that name."""
    _runners[backend] = runner


def runner_of(backend: Backend) -> Runner:
    backend.load_routes()
    return _runners.get(backend.name, _DEFAULT)
