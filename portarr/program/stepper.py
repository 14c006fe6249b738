"""How a backend's arrays take a step: an optimiser's, or that of a program that writes in place."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from portarr.dispatch.arrays import scope_of
from portarr.dispatch.backend import Array, Backend
from portarr.dispatch.registry import backend_of
from portarr.errors import ArgumentError, ArgumentTypeError


class Stepper:
    """The defaults serve any array-API library. A backend overrides what it does otherwise."""

    def context(self) -> AbstractContextManager[Any]:
        """What `setup` and `update` compute inside, such as a switch that turns autodiff off."""
        return nullcontext()

    def same(self, x: Array, other: Array) -> bool:
        """Whether two arrays whose values cannot be read may be equal."""
        return True

    def overwrite(self, x: Array, new: Array) -> Array:
        """Give `x` the values of `new` and return it; return `new` if `x` cannot be written."""
        if not backend_of(x).mutable:
            return new
        x[...] = new
        return x

    def fit_to_replace(self, old: Sequence[Array], new: Sequence[Array]) -> Sequence[Array]:
        """New parameters or state arrays, sharded and flagged as the old ones are."""
        return new

    def whole(self, share: Array) -> Array:
        """Make one array's 0-d share of a sum over the tree fit to be added to any other's."""
        return share

    def settle(self, arrays: list[Array]) -> list[Array]:
        """Take a finished step's arrays, and return them. A lazy backend cuts its history here."""
        return arrays

    def place_for_counts(self, x: Array) -> Any:
        """Where to put the step counts of `x`, if the library's jit takes them as an array."""
        return None

    def adapt(self, *args: Any) -> Any:
        """A rule in the form that the library's own training loops take."""
        raise ArgumentError("this backend has no optimiser interface of its own")


_steppers: dict[str, Stepper] = {}
_DEFAULT = Stepper()


def register_stepper(backend: str, stepper: Stepper) -> None:
    """Use `stepper` for the arrays of the backend of that name.

    >>> register_stepper("example", Stepper())
    """
    if not isinstance(backend, str) or not isinstance(stepper, Stepper):
        raise ArgumentTypeError("register_stepper takes a backend's name and a Stepper instance")
    _steppers[backend.lower()] = stepper


def stepper_of(backend: Backend) -> Stepper:
    """The backend's own stepper, or the default one."""
    backend.load_routes()
    return _steppers.get(backend.name, _DEFAULT)


@contextmanager
def computing(backend: Backend, x: Array) -> Iterator[None]:
    """The context for an optimiser's eager work on the device of `x`."""
    with stepper_of(backend).context(), scope_of(x):
        yield
