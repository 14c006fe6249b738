"""The check that a call made no NaN from none: at once for real arrays, and else as a primitive."""

import cmath
import functools
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

from portarr.dispatch.arrays import as_array, dtype_of, scope_of
from portarr.dispatch.backend import Array
from portarr.dispatch.dtypes import INEXACT
from portarr.dispatch.interpreter import Site, Traced, Type, site_of, staging
from portarr.dispatch.late import Late
from portarr.dispatch.lines import GradientLine, user_line
from portarr.dispatch.primitive import bind
from portarr.dispatch.registry import backend_of, find_backend
from portarr.errors import NanError, TraceError
from portarr.flow.callback import Callback
from portarr.flow.carried import as_typed
from portarr.primitives import elementwise, reductions, shapes
from portarr.program.runner import Arrays, runner_of
from portarr.standard.constants import real

Flag: TypeAlias = Any
"""A bool, or the stand-in for one."""


def _inexact(values: Iterable[Any]) -> list[Array]:
    arrays = (real(x) for x in map(as_array, values) if find_backend(x))
    return [x for x in arrays if dtype_of(x) in INEXACT]


def _read(flag: Array) -> bool:
    backend, place = site_of(flag := as_array(flag))
    try:
        backend.synchronize([flag])  # a lazy library may lose a gradient in `bool` alone
        return bool(flag)
    except Exception as error:
        if place is not None and runner_of(backend).can_branch([flag]):
            raise
        raise TraceError(
            f"{user_line()}: trap_nans needs values, which {backend.name} hides here, as its own "
            "jit and vmap do; call the function without them, or use portarr's compile and vmap"
        ) from error


def require_values(values: Sequence[Any]) -> None:
    """Raise under a library's own jit, where a check that it recorded would outlive the trap."""
    for x in () if staging() else _inexact(values):
        while isinstance(x, Traced):
            x = x.held
        _has_nan(x)


def _has_nan(x: Array) -> Flag:
    if isinstance(x, Traced):
        flag = real(reductions.any(elementwise.not_equal(x, x), None))
        return flag if isinstance(flag, Traced) else _read(flag)
    xp = backend_of(x).xp
    with scope_of(x):
        return _read(xp.any(xp.isnan(x)))


def _either(flags: Sequence[Flag]) -> Flag:
    unknown = [flag for flag in flags if type(flag) is not bool]
    if any(flag is True for flag in flags):
        return True
    return functools.reduce(elementwise.logical_or, unknown) if unknown else False


def holds_nan(values: Sequence[Any]) -> Flag:
    """Whether there is a NaN in any of the arrays and numbers among `values`."""
    if any(type(x) in (float, complex) and cmath.isnan(x) for x in values):
        return True
    capture = staging()
    late = [as_typed(capture.site, x) for x in values if type(x) is Late] if capture else []
    return _either([*map(_has_nan, _inexact([*values, *late]))])


def _error(name: str) -> NanError:
    line = user_line()
    what = f"the gradient of {name}" if isinstance(line, GradientLine) else name
    return NanError(f"{line.file}:{line.number}: {what} made a NaN from values that had none")


def check(name: str, excused: Flag, results: Sequence[Any]) -> None:
    """Raise, now or when the program runs, for a NaN in `results` that is not `excused`."""
    results = _inexact(results)
    if excused is True or not results:
        return
    made = holds_nan(results)
    if made is True and excused is False:
        raise _error(name)
    if followed := [x for x in (*results, excused) if isinstance(x, Traced)]:
        require_values(results)
        site = site_of(followed[0])
        made, excused = as_typed(site, made), as_typed(site, excused)
        failed = elementwise.logical_and(made, elementwise.logical_not(excused))
        bind(NanCheck(name), [site, failed, excused, *followed])


class NanCheck(Callback):
    """It takes a `Site`, whether the check failed, whether it was excused, and the call's results.

    The results are there for the tape, which checks the way back from them. It has a result so
    that, unlike an effect of the user's, it stays wherever a gradient computes the call again.
    """

    linearises = False

    def __init__(self, name: str) -> None:
        super().__init__(self._raise_if, [Type((), "bool")])
        self.effect, self._checked, self._message = True, name, str(_error(name))
        self._raising = Callback(self._raise_if, [])
        self._raising.ordered = False  # a library may refuse to order effects across devices

    @property
    def label(self) -> str:
        return "trap_nans"

    def _raise_if(self, failed: Array) -> Arrays:
        if _read(failed):
            raise NanError(self._message)
        return []

    def compute(self, *args: Any) -> Any:
        site, failed = args[:2]
        if site.backend.concrete(failed):
            self._raise_if(failed)
        else:
            runner_of(site.backend).callback(self._raising, site, [failed])
        return (elementwise.logical_not(failed),)

    def _batch(self, size: int, mapped: Sequence[bool], site: Site, *arrays: Array) -> Any:
        flags = (reductions.any(flag, None) for flag in arrays[:2])
        return (shapes.broadcast_to(bind(self, [site, *flags, *arrays[2:]])[0], (size,)),)

    def gradient_check(self, args: Sequence[Any], given: Arrays, made: Arrays) -> None:
        excused = real(args[2])
        excused = excused if isinstance(excused, Traced) else _read(excused)
        check(self._checked, _either([excused, holds_nan(given)]), made)
