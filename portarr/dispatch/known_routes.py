"""A cache of routes, for products that may cost less than their checks."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from portarr.dispatch import routes
from portarr.dispatch.backend import Array, Backend, Wrapper
from portarr.dispatch.op import Candidate, Op
from portarr.dispatch.registry import backend_of

F = TypeVar("F", bound=Callable[..., Any])

_MOST = 4096
_signatures: dict[type, Callable[[Array], Any]] = {}


def by_signature(declines: F) -> F:
    """Mark a route's test as one that reads no more of arrays than `Backend.signature` does."""
    vars(declines)["by_signature"] = declines
    return declines


def planned(plan: Callable[..., Callable[..., Any]]) -> Callable[..., Any]:
    """The route that runs what `plan` gives for its arguments, going by their signature alone."""

    @functools.wraps(plan)
    def run(*args: Any) -> Any:
        return plan(*args)(*args)

    vars(run)["plan"] = plan
    return run


class _Known(NamedTuple):
    run: Callable[[Array, Array], Array]
    backend: Backend
    among: list[Candidate]
    """The backend's routes. A change to them is always a new list."""
    kind: routes.Kind
    reason: str


class KnownRoutes:
    """The routes of `operation(a, b, *rest)`, for pairs of arrays that have passed the checks."""

    def __init__(self, operation: Op[..., Any], *rest: Any) -> None:
        self._operation, self._rest, self._candidates = operation, rest, operation.candidates
        # Not `Plans`, whose lock alone takes as long as a small product.
        self._known: dict[Any, _Known] = {}

    def again(self, a: Any, b: Any) -> Array | None:
        """The result by the route that arrays of this signature took, if any have."""
        if (signature := _signatures.get(type(a))) is None:
            return None
        try:
            if (first := signature(a)) is None:
                return None
            run, backend, among, kind, reason = self._known[first, signature(b)]
        except Exception:  # it is new, or one of them has no signature
            return None
        if self._candidates.get(backend.name) is not among or backend.scope:
            return None
        if routes.watchers:
            if routes.trap():
                return None
            routes.announce(self._operation.name, backend.name, kind, reason)
        return run(a, b)

    def first(self, a: Array, b: Array) -> Array:
        """The result for checked arrays. Their route is kept if their signature settles it."""
        y, backend = self._operation(a, b, *self._rest), backend_of(a)
        if backend.follows_python() or isinstance(backend, Wrapper) or backend.scope:
            return y
        if (signature := backend.signature) is None or backend_of(b) is not backend:
            return y
        plain = all(backend.concrete(x) and {*map(type, x.shape)} == {int} for x in (a, b))
        if plain and (known := self._settled(backend, a, b)):
            if len(self._known) >= _MOST:
                self._known.clear()
            self._known[signature(a), signature(b)] = known
            _signatures[type(a)] = signature
        return y

    def _settled(self, backend: Backend, a: Array, b: Array) -> _Known | None:
        """The route of these arrays, if every test up to it goes by their signature alone."""
        among, rest = self._candidates.get(backend.name, []), self._rest
        declined = []
        for candidate in among:
            lasting = getattr(candidate.declines, "by_signature", None)
            if reason := lasting and lasting(a, b, *rest):
                declined.append(candidate.refusal(reason))
            elif candidate.own and candidate.declines is lasting:
                plan = getattr(candidate.run, "plan", None)
                chosen = plan(a, b, *rest) if plan else candidate.run
                run = functools.partial(_with_rest, chosen, rest) if rest else chosen
                return _Known(run, backend, among, candidate.kind, candidate.reason(declined))
            else:
                break
        return None


def _with_rest(run: Callable[..., Any], rest: tuple[Any, ...], a: Array, b: Array) -> Array:
    return run(a, b, *rest)
