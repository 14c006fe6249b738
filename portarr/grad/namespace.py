"""The array-API namespace of the stand-ins."""

import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from portarr.dispatch.arrays import as_array
from portarr.errors import GradientError
from portarr.grad.operations import saved
from portarr.grad.recorder import Recorder, primal, recording_of, stand_ins
from portarr.grad.rules import elementwise, reductions, shapes
from portarr.grad.rules.composites import COMPOSITES
from portarr.grad.rules.elementwise import Rule
from portarr.grad.standin import ON_PURPOSE, StandIn, written_in_place

RULES = elementwise.RULES | reductions.RULES | shapes.RULES

# Their results are booleans, indices, dtypes, or arrays that take only a shape from the input.
CONSTANT = frozenset({
    *("less", "less_equal", "greater", "greater_equal", "equal", "not_equal", "isin"),
    *("isfinite", "isinf", "isnan", "signbit", "all", "any", "count_nonzero", "nonzero"),
    *("logical_and", "logical_or", "logical_not", "logical_xor"),
    *("argmax", "argmin", "argsort", "searchsorted", "result_type", "can_cast", "finfo"),
    *("empty_like", "zeros_like", "ones_like", "full_like"),
})  # fmt: skip

# Operators take Python's scalars on every backend; functions do only since the 2024 standard.
_OPERATORS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "floor_divide": operator.floordiv,
    "remainder": operator.mod,
    "pow": operator.pow,
    "less": operator.lt,
    "less_equal": operator.le,
    "equal": operator.eq,
    "greater": operator.gt,
    "greater_equal": operator.ge,
    "not_equal": operator.ne,
}
_ALSO_IN_LINALG = ("matmul", "matrix_transpose", "tensordot", "vecdot")


def apply(
    tape: Recorder,
    name: str,
    forward: Callable[..., Any],
    rule: Rule,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    """Call a function of the real namespace on the real arrays, and record it."""
    if kwargs and stand_ins(kwargs.values()):
        raise _no_rule(f"{name}, for a keyword argument,")
    parents = stand_ins(args)
    current = recording_of(parents)
    values = [saved(x, current) for x in args]
    y = as_array(forward(*values, **kwargs))
    try:
        pullbacks = rule(tape.inner.xp, y, *values, **kwargs)
    except TypeError as error:
        raise _no_rule(f"{name}, with arguments beyond the standard's,") from error
    nodes, pulls = [], []
    for x, pull in zip(args[0] if name in ("concat", "stack") else args, pullbacks, strict=False):
        if pull is not None and isinstance(x, StandIn):
            nodes.append(x.tape_node)
            pulls.append(pull)
    if len(pulls) != len(parents):
        raise _no_rule(f"{name}, for this argument,")
    return tape.record(name, y, tuple(nodes), functools.partial(_each, pulls), current)


def _each(pulls: list[Any], grad: Any) -> Iterator[Any]:
    for pull in pulls:
        yield pull(grad)


def _no_rule(name: str) -> GradientError:
    return GradientError(
        f"{name} has no gradient rule on the tape; wrap it in a @portarr.op that has one, or "
        f"{ON_PURPOSE}"
    )


class Namespace:
    """A library's namespace, whose functions are recorded when they meet a stand-in."""

    def __init__(self, tape: Recorder, library: Any, prefix: str = "") -> None:
        self._tape, self._library, self._prefix = tape, library, prefix

    def __repr__(self) -> str:
        return f"<{self._tape.inner.name}'s namespace on the tape>"

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._library, name)
        if name in ("linalg", "fft") and not self._prefix:
            value = Namespace(self._tape, value, f"{name}.")
        elif callable(value) and not isinstance(value, type) and not name.startswith("_"):
            value = self._follow(name if name in _ALSO_IN_LINALG else self._prefix + name, value)
        vars(self)[name] = value
        return value

    def _follow(self, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        forward = _OPERATORS.get(name, function)
        recorded: Callable[..., Any]
        if name == "clip":
            recorded = functools.partial(_clip, self._tape, function)
        elif name in RULES:
            recorded = functools.partial(apply, self._tape, name, forward, RULES[name])
        elif name in COMPOSITES:
            recorded = self._composite(COMPOSITES[name])
        else:
            recorded = functools.partial(_unrecorded, name, forward)

        def call(*args: Any, **kwargs: Any) -> Any:
            if not (stand_ins(args) or (kwargs and stand_ins(kwargs.values()))):
                return function(*args, **kwargs)
            if kwargs and kwargs.pop("out", None) is not None:
                raise written_in_place(f"{name} into an array, as by out= or array += x,")
            return recorded(args, kwargs)

        return call

    def _composite(self, body: Callable[..., Any]) -> Callable[..., Any]:
        return lambda args, kwargs: body(self._tape.xp, *args, **kwargs)


def _clip(tape: Recorder, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    # The standard's one function whose keyword arguments can have gradients.
    bounds = [kwargs.pop(key, None) for key in ("min", "max")[len(args) - 1 :]]
    return apply(tape, "clip", function, RULES["clip"], (*args, *bounds), kwargs)


def _unrecorded(name: str, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    filled = name == "full_like" and stand_ins([*args[1:], *kwargs.values()])
    if name not in CONSTANT or filled:
        raise _no_rule(name)
    return function(*map(primal, args), **{key: primal(x) for key, x in kwargs.items()})


@functools.cache
def _numpy_names() -> dict[Any, str]:
    known = (*RULES, *COMPOSITES, *CONSTANT)
    names = {getattr(np, name): name for name in known if hasattr(np, name)}
    for name in (*_ALSO_IN_LINALG, *(name for name in known if name.startswith("linalg."))):
        names[getattr(np.linalg, name.removeprefix("linalg."))] = name
    return names


def from_numpy(xp: Namespace, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """What NumPy asks a stand-in to do, in `array * x` or `np.exp(x)`."""
    if function in (np.shape, np.ndim, np.size):
        return function(*map(primal, args), **kwargs)
    name = _numpy_names().get(function)
    if name is None:
        owner = getattr(function, "__self__", None)
        ufunc = f"{owner.__name__}." if isinstance(owner, np.ufunc) else ""
        raise _no_rule(f"numpy.{ufunc}{function.__name__}")
    if "ddof" in kwargs:
        kwargs = {"correction" if key == "ddof" else key: x for key, x in kwargs.items()}
    return operator.attrgetter(name)(xp)(*args, **kwargs)
