"""What `value_and_grad` asks of a library's own autodiff."""

from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeAlias

from portarr.dispatch.arrays import dtype_of, namespace
from portarr.dispatch.backend import Array
from portarr.dispatch.dtypes import COMPLEX, INEXACT
from portarr.dispatch.registry import backend_of
from portarr.errors import ArgumentTypeError

ON_PURPOSE = "take portarr.stop_gradient(x) first if no gradient should flow"

Differentiable: TypeAlias = Callable[[list[Array]], tuple[Array, list[Array]]]
"""From a list of arrays to a real 0-d loss, and other arrays that are not differentiated."""

Differentiated: TypeAlias = tuple[Array, list[Array], list[Array | None]]
"""The loss, the other arrays, and a gradient for each input: None if the loss never met it."""

Rule: TypeAlias = Callable[[list[Array], list[Array], list[Array], list[int]], list[Array]]
"""From the results' gradients, the results, the inputs and some inputs' positions, to their
gradients. Those of complex arrays point uphill, as torch's do."""


class Autodiff:
    """Reverse-mode differentiation of functions on lists of one backend's arrays."""

    overruled: Collection[str] = ()
    """The primitives whose gradient the library lacks, or has otherwise than portarr's table.
    They get the table's through `with_rule`."""
    sees_closures = False
    """Whether the library itself raises if `with_rule`'s `f` closes over an array that trains."""

    def value_and_grad(self, f: Differentiable, arrays: list[Array]) -> Differentiated:
        """Call `f` once. Each gradient is an array of its own, of its input's dtype and device."""
        raise NotImplementedError

    def vjp(
        self, f: Callable[[list[Array]], list[Array]], arrays: list[Array]
    ) -> tuple[list[Array], Callable[[list[Array]], list[Array]]]:
        """`f(arrays)`, and a function from its results' gradients to those of `arrays`.

        By default, each use of that function calls `f` again.
        """

        def pull(dys: list[Array]) -> list[Array]:
            def product(inputs: list[Array]) -> tuple[Array, list[Array]]:
                pairs = zip(f(inputs), dys, strict=True)
                terms = [_inner(y, dy) for y, dy in pairs if dtype_of(y) in INEXACT]
                return sum(terms[1:], terms[0]), []

            return or_zeros(self.value_and_grad(product, arrays)[2], arrays)

        return f(arrays), pull

    def jvp(
        self, f: Callable[[list[Array]], list[Array]], arrays: list[Array], dxs: list[Array]
    ) -> tuple[list[Array], list[Array | None]]:
        """`f(arrays)`, and how each result changes along `dxs`; None for one that is not smooth.

        A pullback is linear, so its own pullback runs the gradient rules forwards.
        """
        ys, pull = self.vjp(f, arrays)
        smooth = [i for i, y in enumerate(ys) if dtype_of(y) in INEXACT]
        # Not zeros, for which a rule may skip a division that has no answer.
        ones = [backend_of(y).full(y, tuple(y.shape), dtype_of(y), 1) for y in ys]

        def pulled(dys: list[Array]) -> list[Array]:
            given = dict(zip(smooth, dys, strict=True))
            return pull([given.get(i, one) for i, one in enumerate(ones)])

        found = self.vjp(pulled, [ones[i] for i in smooth])[1](dxs) if smooth else []
        return ys, [*map(dict(zip(smooth, found, strict=True)).get, range(len(ys)))]

    def with_rule(self, f: Callable[..., list[Array]], rule: Rule, arrays: list[Array]) -> Any:
        """`f(*arrays)`, a list of arrays, with `rule` as its gradient.

        None says that nothing is being differentiated. Without this method, a derivative of an
        operation that has a rule of the user's raises.
        """
        return None

    def with_linear_rule(
        self, f: Callable[..., list[Array]], rule: Rule, arrays: list[Array]
    ) -> Any:
        """`with_rule`, for a rule that is known to be linear in the results' gradients."""
        return self.with_rule(f, rule, arrays)

    def noting_escapes(self) -> AbstractContextManager[Any]:
        """A context in which the library's silent ways out of a gradient call `note_escape`."""
        return nullcontext()

    def stop_gradient(self, x: Array) -> Array:
        """The values of `x`, as a constant."""
        raise NotImplementedError

    def stored_grad(self, x: Array) -> Array | None:
        """The gradient that the library keeps on `x`. Errors are worded to follow its path."""
        raise ArgumentTypeError("is of a backend that keeps no .grad; use value_and_grad")


def _inner(y: Array, dy: Array) -> Array:
    xp = namespace(y)
    return xp.sum(xp.real(y * xp.conj(dy)) if dtype_of(y) in COMPLEX else y * dy)


def or_zeros(grads: Sequence[Array | None], arrays: Sequence[Array]) -> list[Array]:
    """The gradients of these arrays, with zeros in place of None."""
    return [
        backend_of(x).full(x, tuple(x.shape), dtype_of(x), 0) if grad is None else grad
        for x, grad in zip(arrays, grads, strict=True)
    ]


registered: dict[str, Autodiff] = {}


def register_autodiff(backend: str, autodiff: Autodiff) -> None:
    """Use `autodiff`, and not the tape, for the backend of that name.

    Call it from the backend's `routes`, which are imported before the first gradient is taken.

    >>> register_autodiff("example", Autodiff())
    """
    if not isinstance(backend, str) or not isinstance(autodiff, Autodiff):
        raise ArgumentTypeError("register_autodiff takes a backend's name and an Autodiff instance")
    registered[backend.lower()] = autodiff
