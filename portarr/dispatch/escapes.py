"""Noticing where a library's own autodiff would lose part of a gradient in silence.

An array *escapes* when its values go on by a way that the library does not follow. That is
harmless for a constant, and only the library knows which arrays are. So each is tied to the result
by a gradient rule that raises, which the library calls only if the array has a gradient to lose.
"""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple, NoReturn

from portarr.dispatch.arrays import astype, dtype_of, namespace
from portarr.dispatch.autodiff import ON_PURPOSE, Autodiff
from portarr.dispatch.backend import Array, Backend
from portarr.dispatch.dtypes import COMPLEX, INEXACT
from portarr.dispatch.interpreter import Traced, current
from portarr.dispatch.lines import user_line
from portarr.dispatch.registry import backend_of, find_backend
from portarr.errors import GradientError


class _Derivative(NamedTuple):
    backend: Backend
    escaped: list[tuple[Array, str]]
    """Arrays, each with the message of its error."""


_open = ContextVar[tuple[_Derivative, ...]]("portarr_derivatives", default=())


def is_differentiating(backend: Backend) -> bool:
    """Whether portarr is running a function under that library's own autodiff."""
    return any(derivative.backend is backend for derivative in _open.get())


def may_have_gradient(*values: Any) -> bool:
    """Whether the tape, or the autodiff of a library, may be following any of these arrays."""
    if any(backend.may_have_gradient(x) for x in values if (backend := find_backend(x))):
        return True
    interpreter = current.get() if any(isinstance(x, Traced) for x in values) else None
    while interpreter and not (
        interpreter.differentiates or is_differentiating(interpreter.backend)
    ):
        interpreter = interpreter.outer
    return interpreter is not None


def note_escape(x: Array, how: str) -> None:
    """Say that `how`, such as "float(x)", takes the values of `x` out of its library."""
    for derivative in _open.get():
        if derivative.backend is backend_of(x) and dtype_of(x) in INEXACT:
            message = (
                f"{user_line()}: {how} takes an array out of {derivative.backend.name} and loses "
                f"its gradient; compute with portarr.namespace(x) and Python's own numbers, or "
                f"{ON_PURPOSE}"
            )
            derivative.escaped.append((x, message))


def noting(how: str, unless: Callable[[Array], bool] = lambda x: False) -> Callable[[Any], Any]:
    """A decorator for a method of a library's arrays by which they escape."""

    def decorated(method: Callable[..., Any]) -> Callable[..., Any]:
        def noted(x: Array, *args: Any, **options: Any) -> Any:
            if not unless(x):
                note_escape(x, how)
            return method(x, *args, **options)

        return noted

    return decorated


def refusing_gradient(autodiff: Autodiff, arrays: list[Array], message: str) -> list[Array]:
    """The same values. The library raises if it must pass a gradient back to these arrays."""

    def refuse(*args: Any) -> NoReturn:
        raise GradientError(message)

    return list(autodiff.with_rule(lambda *same: list(same), refuse, arrays) or arrays)


def watched(autodiff: Autodiff, backend: Backend, f: Callable[[], list[Array]]) -> list[Array]:
    """What `f` returns, whose gradient raises if an array that has one escaped meanwhile."""
    token = _open.set((*_open.get(), derivative := _Derivative(backend, [])))
    try:
        with autodiff.noting_escapes():
            results = f()
    finally:
        _open.reset(token)
    first = next((i for i, y in enumerate(results) if dtype_of(y) in INEXACT), None)
    if first is None or not derivative.escaped:
        return results
    results = [*results]
    for x, message in derivative.escaped:
        xp, (tied,) = namespace(x), refusing_gradient(autodiff, [x], message)
        total = xp.sum(xp.real(tied) if dtype_of(x) in COMPLEX else tied)
        zero = xp.where(xp.zeros_like(total, dtype=xp.bool), total, 0.0)
        results[first] = results[first] - astype(zero, dtype_of(results[first]))
    return results
