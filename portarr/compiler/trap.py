"""`trap_nans`."""

import functools
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from types import ModuleType
from typing import Any

import numpy as np

from portarr.compiler.captures import Captures
from portarr.compiler.compiled import Compiled, Launch
from portarr.compiler.formula import BodyCapture
from portarr.dispatch import routes
from portarr.dispatch.arrays import as_array
from portarr.dispatch.interpreter import Site, staging
from portarr.dispatch.lines import blaming, user_line
from portarr.dispatch.primitive import Primitive, bind
from portarr.dispatch.registry import find_backend
from portarr.errors import NanError, is_portarr
from portarr.flow.nan_check import check, holds_nan, require_values
from portarr.flow.nodes import Flow
from portarr.flow.rows import Rows
from portarr.tree.walk import walk


def trap_nans() -> AbstractContextManager[None]:
    """Inside the block, the first call that makes a NaN from none raises, and names your line.

    It holds for gradients and compiled functions too, in this thread or task alone.

    >>> import portarr as pa
    >>> with trap_nans():  # doctest: +ELLIPSIS
    ...     pa.softmax(np.array([np.inf, 0.0]))
    Traceback (most recent call last):
    portarr.errors.NanError: ...: softmax made a NaN from values that had none
    """
    return routes.trapping(_TRAP)


def _values(tree: Any) -> list[Any]:
    return walk(tree, lambda x: type(x) is Site, brief=True).objects


class _Trap(routes.Trap):
    """Checks what each of the user's calls gives, and so none of the NaNs inside a formula."""

    def call(self, name: str, f: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with blaming(user_line()):
            given = _values((args, kwargs))
            # A kernel's body is kept for use after the trap, and empty memory may hold anything.
            unchecked = isinstance(staging(), BodyCapture) or name == "empty_like"
            if unchecked or not any(find_backend(as_array(x)) for x in given):
                return f(*args, **kwargs)
            excused = holds_nan(given)  # now, as `f` may overwrite them
            with np.errstate(invalid="ignore"):
                result = f(*args, **kwargs)
            check(name, excused, _values(result))
        return result

    def bind(self, primitive: Primitive, args: Sequence[Any]) -> Any:
        if isinstance(primitive, Flow) and not isinstance(primitive, Rows):
            with blaming(user_line()):  # its programs have their own checks
                require_values(args)
                return bind(primitive, args)
        return self.call(primitive.label, functools.partial(bind, primitive), args)

    def namespace(self, xp: Any) -> Any:
        return _checking(xp)

    def search(self, given: Any, made: Any, again: Callable[[], object]) -> None:
        if not holds_nan(_values(made)) or holds_nan(_values(given)):
            return
        try:
            again()
        except NanError:
            raise
        except Exception as error:
            raise NanError(
                f"{user_line()}: this function or its gradient made a NaN from arguments that had "
                "none, and portarr's tape cannot follow it to find the line; write it with "
                "portarr.namespace(x), or use the library's own search for NaNs"
            ) from error


_TRAP = _Trap()


class _Checking:
    """A library's module or function, the user's calls of which go to any trap that is open."""

    def __init__(self, target: Any, name: str) -> None:
        self.__wrapped__, self.__name__ = target, name

    def __getattr__(self, name: str) -> Any:
        found = getattr(self.__wrapped__, name)
        if isinstance(found, ModuleType):
            return _checking(found)
        return _Checking(found, name) if callable(found) and not isinstance(found, type) else found

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        caller = sys._getframe(1)  # which is this very function, if a compiler has split it
        is_ours = is_portarr(caller) and caller.f_globals is not globals()
        if (trap := routes.trap()) and not is_ours:
            return trap.call(self.__name__, self.__wrapped__, *args, **kwargs)
        return self.__wrapped__(*args, **kwargs)


@functools.cache
def _checking(module: ModuleType) -> _Checking:
    return _Checking(module, module.__name__)


def _in_a_trap(f: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with trap_nans():
        return f(*args, **kwargs)


def launch_checked(plain: Compiled, f: Any, args: Any, kwargs: Any) -> tuple[Compiled, Launch]:
    """Find the twin of the `plain` program that checks for NaN, and make this call of it ready."""
    plain.checked = plain.checked or Captures(plain.name)
    return plain.checked.launch(functools.partial(_in_a_trap, f), args, kwargs)


def run_checked(plain: Compiled, f: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """The result of a call of the `plain` program, by the one that has checks."""
    compiled, launch = launch_checked(plain, f, args, kwargs)
    with blaming(user_line()):
        require_values(launch[1])
        if compiled.writes:
            return compiled.run_in_place(launch)
        return compiled.build(launch[0](*launch[1]), launch[2])
