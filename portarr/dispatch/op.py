"""Operations: one generic body, and the faster routes that extensions register."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Literal, ParamSpec, TypeAlias, TypeVar

from portarr.dispatch import autodiff, routes
from portarr.dispatch.arrays import common_backend, spread
from portarr.dispatch.backend import Backend, Wrapper
from portarr.dispatch.calls import Layout, is_flat, ruled, with_rule
from portarr.dispatch.interpreter import arrays_in, refilled
from portarr.dispatch.primitive import Primitive, Pull, as_arrays, bind
from portarr.dispatch.registry import find_backend, ships
from portarr.dispatch.routes import Kind, explainable
from portarr.dispatch.watching import unwatched
from portarr.errors import ArgumentError, ArgumentTypeError

P = ParamSpec("P")
R = TypeVar("R")
F = TypeVar("F", bound=Callable[..., Any])
Declines: TypeAlias = Callable[..., str | None]


@dataclass(frozen=True, slots=True)
class Candidate:
    """A registered route."""

    run: Callable[..., Any]
    kind: Kind
    declines: Declines | None
    own: bool
    """Whether it came with the backend, and not from a user."""

    def reason(self, declined: Sequence[str]) -> str:
        """What watchers are told if it is taken after these refusals."""
        return "; ".join([f"{self.run.__module__}.{self.run.__name__}", *declined])

    def refusal(self, reason: str) -> str:
        return f"the {self.kind} route declined: {reason}"


class Op(Primitive, Generic[P, R]):
    """A primitive that picks a route by the backend of its array arguments; made by `portarr.op`.

    The rules that it lacks come from its generic body.
    """

    explainable = True
    announced = True
    """Whether watchers are told of a generic route when an interpreter follows that body."""
    result_types: Callable[..., Any] | None = None
    """The types that its generic body gives, for one whose body is slow to capture for them."""
    __qualname__: str

    def __init__(self, generic: Callable[P, R]) -> None:
        functools.update_wrapper(self, generic)
        super().__init__(generic.__name__.lstrip("_"))
        self.generic = generic
        self.ours = str(generic.__module__).startswith("portarr.")
        """Whether it is portarr's own, whose rule agrees with the derivative of each route."""
        self.candidates: dict[str, list[Candidate]] = {}

    def __repr__(self) -> str:
        return f"<portarr operation {self.name}>"

    def __reduce__(self) -> str:
        return self.__qualname__

    @property
    def has_users_code(self) -> bool:  # type: ignore[override]
        rule = self.gradient_rule
        return not (self.ours and (rule is None or str(rule.__module__).startswith("portarr.")))

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        if routes.traps and (trap := routes.trap()):
            return trap.call(self.name, functools.partial(Op.__call__, self), *args, **kwargs)
        values = (*args, *kwargs.values()) if kwargs else args
        backend = common_backend(self.name, values)
        if isinstance(backend, Wrapper):
            if is_flat(args, kwargs):
                return bind(self, args)
            layout, flat = Layout.of(self.generic, args, kwargs)
            return bind(Packed(self, layout), flat)
        return self.take(self.choose(backend, args, kwargs), backend, args, kwargs)

    def take(self, run: Callable[..., Any], backend: Backend, args: Any, kwargs: Any) -> Any:
        """The result by a route that has been chosen."""
        if self.gradient_rule and not self.ours and backend.name in autodiff.registered:
            library = autodiff.registered[backend.name]
            run = functools.partial(_by_rule, library, self, run)
        if backend.scope is None:
            result = run(*args, **kwargs)
        else:
            first = next(filter(find_backend, spread([*args, *kwargs.values()])))
            with backend.scope(first):
                result = run(*args, **kwargs)
        if result is NotImplemented:
            raise ArgumentTypeError(
                f"a route of {self.name} on {backend.name} returned NotImplemented; a route "
                "declines through register(..., declines=f), so that explain can see it"
            )
        return result

    def compute(self, *args: Any) -> Any:
        call: Any = self
        return as_arrays(call(*args))

    def linearise(self, args: Sequence[Any], wanted: Sequence[int]) -> tuple[Any, Pull | None]:
        y = bind(self, args)
        check_unchanged = self.watch_settings(args)

        def pull(dy: Any) -> Iterator[Any]:
            check_unchanged()
            if isinstance(y, tuple | list):  # a rule gets zeros for the results that went unused
                results, skeleton = arrays_in(y)
                dy = refilled(skeleton, iter(autodiff.or_zeros(dy, results)))
            return ruled(*self.ruling(len(args)), dy, y, args, wanted)

        return y, pull

    def watch_settings(self, args: Sequence[Any]) -> Callable[[], None]:
        """A function that raises if an object among these arguments has changed since now."""
        return lambda: None

    def ruling(self, count: int) -> tuple["Op[..., Any]", Layout]:
        """The operation whose rule holds for a call with so many arguments, and their layout."""
        return self, Layout((None,) * count)

    def choose(self, backend: Backend, args: Any, kwargs: Any) -> Callable[..., Any]:
        """The first route that accepts these real arguments. The watchers are told of it."""
        backend.load_routes()
        declined: list[str] = []
        for candidate in self.candidates.get(backend.name, ()):
            reason = candidate.declines and candidate.declines(*args, **kwargs)
            if not reason:
                if routes.watchers:
                    reason = candidate.reason(declined)
                    routes.announce(self.name, backend.name, candidate.kind, reason)
                return candidate.run
            declined.append(candidate.refusal(reason))
        if routes.watchers:
            reason = "; ".join(declined) or f"{backend.name} registers no route for it"
            routes.announce(self.name, backend.name, "generic", reason)
        return self.generic

    def register(
        self,
        backend: str,
        *,
        kind: Literal["native", "kernel"] = "native",
        declines: Declines | None = None,
    ) -> Callable[[F], F]:
        """Add a route for the backend of that name, ahead of those it has.

        `declines` takes the route's arguments and returns a reason to pass the call on, or None.
        """
        if not isinstance(backend, str) or not backend.isidentifier():
            raise ArgumentError(f"register takes a backend's name such as 'torch', not {backend!r}")
        if kind not in ("native", "kernel"):
            raise ArgumentError(f"kind must be 'native' or 'kernel', not {kind!r}")

        def add(run: F) -> F:
            name = backend.lower()
            listed = [*self.candidates.get(name, ())]
            own = ships(name, run)
            # A backend's routes load lazily, perhaps after a user's; the user's still come first.
            ahead = sum(not c.own for c in listed) if own else 0
            listed.insert(ahead, Candidate(run, kind, declines, own))
            self.candidates[name] = listed  # a new list, by which `KnownRoutes` sees the change
            if not own:
                routes.revision += 1
            return run

        return add

    def gradient(self, rule: F) -> F:
        """Give the operation a gradient rule, which holds on every backend.

        `rule(dy, y, *args, **kwargs)` gets the gradient of the result, the result and the call's
        arguments. It returns a tuple with an entry for each positional argument, or for the first
        few: its gradient, None, or a function of no arguments that is called only if needed.
        """
        self.gradient_rule, self.linearises = rule, True
        routes.revision += 1
        return rule


def _by_rule(library: autodiff.Autodiff, op: Any, run: Any, /, *args: Any, **kwargs: Any) -> Any:
    return with_rule(library, op, run, args, kwargs)


class Packed(Op[..., Any]):
    """An operation's call with keywords or lists of arrays, as one with positional arguments."""

    def __init__(self, whole: Op[..., Any], layout: Layout) -> None:
        Primitive.__init__(self, whole.name, holomorphic=whole.holomorphic)
        self.whole, self.layout, self.ours = whole, layout, whole.ours
        self.generic = lambda *values: layout.call(whole.generic, values)
        self.candidates, self.gradient_rule = whole.candidates, whole.gradient_rule
        self.linearises = whole.linearises

    def __eq__(self, other: object) -> bool:
        return type(other) is Packed and (self.whole, self.layout) == (other.whole, other.layout)

    def __hash__(self) -> int:
        return hash((self.whole, self.layout))

    def take(self, run: Callable[..., Any], backend: Backend, args: Any, kwargs: Any) -> Any:
        return self.layout.call(lambda *a, **k: self.whole.take(run, backend, a, k), args)

    def choose(self, backend: Backend, args: Any, kwargs: Any) -> Callable[..., Any]:
        return self.layout.call(lambda *a, **k: self.whole.choose(backend, a, k), args)

    def watch_settings(self, args: Sequence[Any]) -> Callable[[], None]:
        return self.layout.call(lambda *a, **k: self.whole.watch_settings([*a, *k.values()]), args)

    def ruling(self, count: int) -> tuple[Op[..., Any], Layout]:
        return self.whole, self.layout


built_in: dict[str, Op[..., Any]] = {}


def checks_for(operation: Op[..., Any], bare: bool = False) -> Callable[[F], F]:
    """Mark the public function that checks and normalises the arguments of `operation`.

    It stays a plain function, so an array's type flows through it for a type checker. It is
    made `unwatched`, unless it is `bare` because a whole call may cost less than that wrapper.
    """

    def mark(checks: F) -> F:
        public: Any = checks if bare else unwatched(checks)
        built_in[operation.name] = operation
        vars(public).update(op=operation, register=operation.register)
        return explainable(public)

    return mark


def operation_of(function: Callable[..., Any]) -> Op[..., Any]:
    """The operation behind a public function. It takes the normalised arguments that routes get."""
    operation = getattr(function, "op", function)
    if not isinstance(operation, Op):
        raise ArgumentTypeError(f"{function!r} is not an operation; make it one with @portarr.op")
    return operation


def route(
    function: Callable[..., Any],
    backend: str,
    *,
    kind: Literal["native", "kernel"] = "native",
    declines: Declines | None = None,
) -> Callable[[F], F]:
    """`function.register(backend, ...)`, in a form that type checkers accept for the built-ins."""
    return operation_of(function).register(backend, kind=kind, declines=declines)
