"""`compile`."""

import functools
import types
from collections.abc import Callable, Hashable
from typing import Any, Generic, ParamSpec, TypeVar, overload

from portarr.compiler.captures import Captures
from portarr.compiler.methods import Method, TakesAnything
from portarr.compiler.profile import Profile, profiled
from portarr.compiler.signature import Call
from portarr.compiler.transformed import Transformed, WherePossible
from portarr.compiler.trap import run_checked
from portarr.dispatch import routes
from portarr.dispatch.interpreter import current, staging
from portarr.dispatch.registry import tracing_backend
from portarr.dispatch.transformable import Transformable
from portarr.errors import ArgumentError, ArgumentTypeError
from portarr.program.program import Program
from portarr.tree.classify import register_kind
from portarr.tree.kinds import Sealed

P = ParamSpec("P")
R = TypeVar("R")


class CompiledFunction(Transformable, Generic[P, R]):
    """What `compile` returns."""

    explainable = True
    __wrapped__: Callable[P, R]

    def __init__(self, f: Callable[P, R], captures: Captures | None = None) -> None:
        functools.update_wrapper(self, f, updated=())
        self._captures = captures or Captures(getattr(f, "__name__", type(f).__name__))

    def __repr__(self) -> str:
        return f"<compiled {self.__wrapped__!r}>"

    def __reduce__(self) -> Any:
        name = getattr(self.__wrapped__, "__qualname__", "")
        decorates = getattr(self.__wrapped__, "__globals__", {}).get(name) is self
        return name if decorates else (compile, (self.__wrapped__,))

    def __get__(self, instance: Any, owner: type | None = None) -> "CompiledFunction[P, R]":
        if instance is None or not isinstance(self.__wrapped__, types.FunctionType):
            return self
        # A compiler that traces Python cannot follow the making of a method.
        bind: Any = types.MethodType if tracing_backend() is None else functools.partial
        return CompiledFunction(bind(self.__wrapped__, instance), self._captures)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        if (backend := tracing_backend()) is not None:
            return backend.call_compiled(_call, self.__wrapped__, self._captures, args, kwargs)
        return _call(self.__wrapped__, self._captures, args, kwargs)

    def transformed(
        self, transformation: Callable[..., Any], *options: tuple[str, Hashable]
    ) -> Callable[..., Any]:
        captures, key = self._captures, (transformation, options)
        if key not in captures.transformed:
            captures.transformed[key] = WherePossible(captures.name)
        f = Transformed(transformation, options, self.__wrapped__, CompiledFunction, captures)
        whole = CompiledFunction(f, captures.transformed[key])
        return functools.wraps(self, updated=())(lambda *args, **kwargs: whole(*args, **kwargs))

    def program(self, *args: P.args, **kwargs: P.kwargs) -> Program:
        """The program for these arguments, which prints as its plan. It is not run."""
        call = Call(self.__wrapped__, args, kwargs)
        if not call.arrays:
            raise ArgumentError("a program needs an array among its arguments, to know its device")
        compiled, numbers = self._captures.find(call)
        return compiled.as_it_runs(call, numbers)

    def profile(self, *args: P.args, **kwargs: P.kwargs) -> Profile:
        """Time and bytes by source line, which print as a table. No argument is changed."""
        if not (found := self._captures.launch(self.__wrapped__, args, kwargs)):
            raise ArgumentError("a profile needs an array among its arguments, to know its device")
        return profiled(found[0].program, found[1][1])


def _call(f: Callable[..., R], captures: Captures, args: Any, kwargs: Any) -> R:
    # An open capture takes the function in with the rest.
    if (current.get() and staging()) or not (found := captures.launch(f, args, kwargs)):
        return f(*args, **kwargs)
    compiled, launch = found
    if routes.watchers:
        routes.tell(launch[4])
        if routes.trap():
            return run_checked(compiled, f, args, kwargs)
    if compiled.writes:
        return compiled.run_in_place(launch)
    return compiled.build(launch[0](*launch[1]), launch[2])


register_kind(CompiledFunction, lambda cls: Sealed(lambda f: [f.__wrapped__]))


@overload
def compile(f: TakesAnything[R]) -> CompiledFunction[..., R]: ...
@overload
def compile(f: Method) -> Method: ...
@overload
def compile(f: Callable[P, R]) -> CompiledFunction[P, R]: ...
def compile(f: Callable[..., Any]) -> Any:
    """Make `f` one program, with one meaning on every backend. It takes and returns any trees.

    `f` is captured once for each signature, and again if anything else that it read changes.

    >>> import numpy as np
    >>> @compile
    ... def axpy(a, x, y):
    ...     return a * x + y
    >>> axpy(2.0, np.ones(2), np.ones(2))
    array([3., 3.])
    """
    if not callable(f):
        raise ArgumentTypeError(f"compile takes a function, not {type(f).__name__}")
    return f if isinstance(f, CompiledFunction) else CompiledFunction(f)
