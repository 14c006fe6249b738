"""An entry of the table: one function's rules for types, gradients and batches, side by side."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, SupportsIndex, TypeAlias, TypeVar

import numpy as np

from portarr.dispatch import autodiff, routes
from portarr.dispatch.arrays import as_array, astype, dtype_of, namespace
from portarr.dispatch.backend import Array, Backend
from portarr.dispatch.calls import with_rule
from portarr.dispatch.dtypes import COMPLEX
from portarr.dispatch.interpreter import Interpreter, Site, Traced, current, type_of
from portarr.dispatch.registry import type_backend

F = TypeVar("F", bound=Callable[..., Any])
Pullbacks: TypeAlias = Sequence[Callable[[Any], Any] | None]
Pull: TypeAlias = Callable[[Any], Iterable[Any]]
"""From the gradient of a result to the gradients of some of its arguments."""

PRIMITIVES: dict[str, "Primitive"] = {}
"""By name, the primitives of which the array API standard's functions are made."""


class Primitive:
    """A function that interpreters see whole. Its arguments are positional, and already checked.

    Those that are not arrays are hashable. It returns an array, or a tuple of them.

    - `run(xp, *args)` computes it on real arrays; by default, it is `xp`'s function of that name.
    - `infer(*args)` gives the `Type` of each result.
    - `pullbacks(y, *args)` is called just after the result `y` is made. It gives a function for
      each of the first few arguments, from the gradient of `y` to that argument's before broadcast
      axes are summed. Each keeps alive only what it names. With no rule, `y` is a constant.
    - `batch(size, mapped, *args)` computes it for a batch of `size` examples. The arguments for
      which `mapped` is true have the batch as a first axis more, and so does each result.

    Rules call primitives, so interpreters nest with no more code.
    """

    elementwise = False
    linearises = False
    """Whether it has a gradient by a `linearise` of its own, in place of `pullbacks`."""
    has_users_code = True
    """Whether its rules or its generic body may run a user's code."""
    effect = False
    """Whether a program keeps it even if nothing reads its results."""
    may_pass_on = False
    """Whether the result may be on the first argument's memory, though it is no `view`."""
    raises = False
    """Whether it may raise for some values."""
    gradient_check: Callable[..., None] | None = None
    """For a check of the results of one call, `gradient_check(args, given, made)` checks the
    gradients that the way back through that call `made` from those that it was `given`."""
    overwriting: "tuple[Primitive, Sequence[int | None]] | None" = None
    """A twin that may write each result over an argument, and for each that argument's position.

    A program runs the twin where those arrays are its own or donated, and have no further use.
    """

    def __init__(
        self,
        name: str,
        *,
        infer: Callable[..., Any] | None = None,
        pullbacks: Callable[..., Pullbacks] | None = None,
        batch: Callable[..., Any] | None = None,
        run: Callable[..., Any] | None = None,
        view: bool = False,
        holomorphic: bool = False,
    ) -> None:
        self.name, self.infer, self.pullbacks, self.batch = name, infer, pullbacks, batch
        self.run = run or (lambda xp, *args: getattr(xp, name)(*args))
        self.view = view
        """Whether NumPy's result would be on the memory of the first argument."""
        self.holomorphic = holomorphic
        """Whether its gradient rule is written for real numbers, and needs conjugates if not."""
        self.generic: Callable[..., Any] = self.compute
        """The same function in terms of others, if it has such a form."""
        self.gradient_rule: Callable[..., Any] | None = pullbacks and self._rule_from_pullbacks
        """The primitive's gradient rule, in the form that `Op.gradient` takes."""
        self.spellings: dict[str, Callable[..., Any]] = {}

    def __repr__(self) -> str:
        return f"<portarr primitive {self.name}>"

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        """An entry of the table is pickled by its name, since primitives compare by identity."""
        listed = PRIMITIVES.get(self.name) is self
        return (_entry_named, (self.name,)) if listed else super().__reduce_ex__(protocol)

    @property
    def label(self) -> str:
        """What routes, errors and a printed program call it."""
        return self.name

    def __call__(self, *args: Any) -> Any:
        for x in args:
            if isinstance(x, np.generic):  # a rule's arithmetic on 0-d arrays gave it
                return bind(self, [*map(as_array, args)])
        return bind(self, args)

    def spelt(self, backend: str) -> Callable[[F], F]:
        """Give the backend of that name its own way to compute it, as `run(*args)`."""

        def add(run: F) -> F:
            self.spellings[backend] = run
            return run

        return add

    def compute(self, *args: Any) -> Any:
        """The result for real arrays."""
        first = args[0]
        backend: Backend = first.backend if type(first) is Site else _backend_among(args)
        backend.load_routes()
        library = autodiff.registered.get(backend.name)
        if library is not None and self.name in library.overruled:
            return with_rule(library, self, functools.partial(self._on, backend), args, {})
        return self._on(backend, *args)

    def _on(self, backend: Backend, *args: Any) -> Any:
        if backend.scope is None or type(args[0]) is Site:
            return self._unscoped(backend, args)
        with backend.scope(next(x for x in args if type_backend(x))):
            return self._unscoped(backend, args)

    def _unscoped(self, backend: Backend, args: Sequence[Any]) -> Any:
        if backend.name in self.spellings:
            return self.spellings[backend.name](*args)
        for half in backend.lacks_half.get(self.name, ()):
            if any(type_backend(x) and dtype_of(x) == half for x in args):
                return self._in_float32(backend, half, args)
        return as_arrays(self.run(backend.xp, *args))

    def _in_float32(self, backend: Backend, half: str, args: Sequence[Any]) -> Array:
        wide = (
            astype(x, "float32") if type_backend(x) and dtype_of(x) == half else x for x in args
        )
        y = self._on(backend, *wide)
        return astype(y, half) if dtype_of(y) == "float32" else y

    def _rule_from_pullbacks(self, dy: Any, y: Any, *args: Any) -> list[Any]:
        def pulled(pullback: Callable[[Any], Any]) -> Array:
            if not (self.holomorphic and type_of(y).dtype in COMPLEX):
                return pullback(dy)
            return namespace(dy).conj(pullback(namespace(dy).conj(dy)))

        pullbacks: Any = self.pullbacks
        return [each and functools.partial(pulled, each) for each in pullbacks(y, *args)]

    def linearise(self, args: Sequence[Any], wanted: Sequence[int]) -> tuple[Any, Pull | None]:
        """The result, and how its gradient gives those of the arguments at these positions."""
        y = bind(self, args)
        if self.pullbacks is None:
            return y, None
        pullbacks: Any = self.pullbacks(y, *args)
        return y, _Each([pullbacks[i] for i in wanted])


class _Each(list[Callable[[Any], Any]]):
    __slots__ = ()

    def __call__(self, gradient: Any) -> Iterator[Any]:
        for pullback in self:
            yield pullback(gradient)


def entry(primitive: Primitive) -> Primitive:
    """Add a primitive to the table."""
    PRIMITIVES[primitive.name], primitive.has_users_code = primitive, False
    return primitive


def _entry_named(name: str) -> Primitive:
    return PRIMITIVES[name]


def bind(primitive: Primitive, args: Sequence[Any]) -> Any:
    """Call a primitive: through the latest interpreter that it concerns, or on the real arrays."""
    top: Interpreter | None = None
    for x in args:
        if isinstance(x, Traced) and (top is None or x.interpreter.level > top.level):
            top = x.interpreter
    if top is None and type(args[0]) is not Site:
        return primitive.compute(*args)
    if routes.traps and (trap := routes.trap()):
        return trap.bind(primitive, args)
    innermost = current.get()
    if innermost is not top:
        if top is not None and not top.open:
            raise top.escaped()
        staging = innermost and innermost.staging
        if staging is not None and (top is None or staging.level > top.level):
            top = staging
    if top is None:
        return primitive.compute(*args)
    y = top.apply(primitive, args)
    if primitive.view:
        args[0].viewed_by(y)
    return y


def _backend_among(args: Sequence[Any]) -> Backend:
    for x in args:
        if backend := type_backend(x):
            return backend
    raise TypeError("a primitive needs an array")


def as_arrays(y: Any) -> Array:
    """A result, but for the scalars that NumPy gives in place of 0-d arrays."""
    if isinstance(y, tuple | list):
        return getattr(type(y), "_make", type(y))([*map(as_arrays, y)])
    return as_array(y)
