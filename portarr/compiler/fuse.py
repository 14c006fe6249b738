"""`@fuse`: an elementwise function as one kernel."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, Concatenate, ParamSpec, TypeVar

import numpy as np

from portarr.compiler.captures import Captures
from portarr.compiler.formula import Formula, Overwritten, Untraceable, why_untraceable
from portarr.compiler.signature import given_in, number_slots
from portarr.dispatch import routes
from portarr.dispatch.arrays import as_array, astype, common_backend, dtype_of, scope_of
from portarr.dispatch.backend import Array, Wrapper
from portarr.dispatch.dtypes import FLOATING, INEXACT, promote, wide_dtype
from portarr.dispatch.interpreter import refilled, site_of, staging, type_of
from portarr.dispatch.late import Count
from portarr.dispatch.primitive import bind
from portarr.dispatch.registry import backend_of, find_backend, tracing_backend
from portarr.errors import ArgumentTypeError
from portarr.flow.rows import Rows, announce
from portarr.primitives.elementwise import broadcast_shape
from portarr.program.capture import whole_capture
from portarr.standard.backend import stand_ins_of
from portarr.standard.operands import copy
from portarr.standard.rule_namespace import RuleNamespace
from portarr.tree.classify import register_leaf
from portarr.tree.flat import pick, replaced_at
from portarr.tree.walk import walk

P = ParamSpec("P")
R = TypeVar("R")
Xp = TypeVar("Xp")

_TAKEN = FLOATING | {"bool", "int32"}

register_leaf(Captures)  # a fused function holds them, which are none of its surroundings


def fuse(f: Callable[Concatenate[Xp, P], R]) -> Callable[P, R]:
    """Make an elementwise function `f(xp, *args)` one pass over memory, called as `f(*args)`.

    Arrays broadcast and promote; half precision is computed in float32. Other arguments stay
    Python values, and a new number never recompiles. `f` returns an array or a tuple of them.

    >>> @fuse
    ... def lerp(xp, a, b, weight=0.5):
    ...     return a + weight * (b - a)
    >>> lerp(np.zeros(2), np.array([2.0, 4.0]), weight=0.25)
    array([0.5, 1. ])
    """
    if not callable(f):
        raise ArgumentTypeError(f"fuse takes a function f(xp, *args), not {type(f).__name__}")
    name = getattr(f, "__name__", type(f).__name__)
    captures = Captures(name, watched=False)

    @functools.wraps(f)
    def fused(*args: Any, **kwargs: Any) -> Any:
        return _run(name, f, captures, args, kwargs)

    with contextlib.suppress(ValueError):  # a callable that has no signature
        signature = inspect.signature(f)
        public = list(signature.parameters.values())
        if public and public[0].kind is not inspect.Parameter.VAR_POSITIONAL:
            vars(fused)["__signature__"] = signature.replace(parameters=public[1:])
    return routes.explainable(fused)


def _run(name: str, f: Callable[..., Any], captures: Captures, args: Any, kwargs: Any) -> Any:
    """The result by a program of one kernel if there can be one, and else by eager code."""
    if routes.traps and (trap := routes.trap()):
        return trap.call(name, functools.partial(_run, name, f, captures), args, kwargs)
    if tracing_backend() is not None or staging() is not None:
        return _Call(name, f, args, kwargs).plainly()  # to be fused with its neighbours
    late = [*map(_late, args)], {key: _late(value) for key, value in kwargs.items()}
    found, result = None, ""
    try:
        found = captures.launch(_as_one_node, (name, f, *late), {})
    except Overwritten:
        raise
    except Exception as error:
        result = why_untraceable(name, error)
    if found:
        compiled, (run, inputs, values, _, taken) = found
        if routes.watchers:
            announce(name, taken)
        if type(result := compiled.build(run(*inputs), values)) is not str:
            return result
    call = _Call(name, f, args, kwargs)
    broadcast_shape(name, [tuple(x.shape) for x in call.arrays])
    routes.announce(name, site_of(call.arrays[0]).backend.name, "generic", result)
    return call.plainly()


def _late(value: Any) -> Any:
    """An argument as a signature should see it, so that no number needs a program of its own."""
    value = value.item() if isinstance(value, np.generic) else value
    return Count(value) if type(value) is int else value


def _as_one_node(name: str, f: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """The result for stand-ins, or else a string that says why there can be no kernel."""
    call, capture = _Call(name, f, args, kwargs), whole_capture()
    shape = broadcast_shape(name, [x.shape for x in call.arrays])
    others = walk([f, replaced_at(call.values, call.positions, [None] * len(call.arrays))])
    slots, leaves, count = number_slots(others), others.leaves, len(args)
    structure, keywords, positions = others.without(slots), [*kwargs], call.positions

    def formula(arrays: list[Array], numbers: Sequence[Any]) -> Any:
        function, values = structure.fill([*leaves, *numbers])
        values = replaced_at(values, positions, arrays)
        named = dict(zip(keywords, values[count:], strict=True))
        return _Call(name, function, values[:count], named).plainly()

    ours = str(getattr(f, "__module__", "")).startswith("portarr.")
    users = [] if ours else [f, *(x for _, x in given_in(others, slots))]
    floating = call.wide if call.dtype in FLOATING else "float32"
    types = [*map(type_of, call.arrays)]
    try:
        for dtype in call.dtypes:
            if dtype not in _TAKEN or call.dtype == "bool":
                raise Untraceable(f"kernels do no {dtype} arithmetic")
        assert capture is not None
        traced = Formula(formula, capture.site, types, floating, users, elementwise_only=True)
        body, shared = traced.staged(capture, pick(others.objects, slots))
        values = (y for node in body.program.nodes for y in node.results)
        if call.dtype == "int32" and any(y.type.dtype in INEXACT for y in values):
            raise Untraceable("it makes other numbers of int32, in a dtype that no argument gives")
    except Overwritten:
        raise
    except Exception as error:
        return why_untraceable(name, error)
    rows = Rows(name, body.program, [shape], len(shared))
    return refilled(body.form, iter(bind(rows, [capture.site, *call.arrays, *shared])))


class _Call:
    """One call of a fused function, on real arrays or on stand-ins."""

    def __init__(self, name: str, f: Callable[..., Any], args: Any, kwargs: Any) -> None:
        self.f, self.keywords = f, list(kwargs)
        given = *args, *kwargs.values()
        self.values = [v.item() if isinstance(v, np.generic) else v for v in given]
        self.backend = common_backend(name, self.values)
        self.positions = [i for i, value in enumerate(self.values) if find_backend(value)]
        if not self.positions:
            raise ArgumentTypeError(f"{name} takes arrays of numbers, each as its own argument")
        self.arrays = [self.values[i] for i in self.positions]
        self.dtypes = [*map(dtype_of, self.arrays)]
        self.dtype = promote(*self.dtypes)
        self.wide = wide_dtype(self.dtype)

    def plainly(self) -> Any:
        """The result by array code, which defines what the function means."""
        backend = self.backend
        # Copies, since `x *= 2` leaves the caller's array alone in a kernel.
        wide = [self._private(x) for x in self.arrays]
        results = {self.wide}
        if isinstance(backend, Wrapper):
            wide = [stand_ins_of(backend).lift(x).twin().borrowed(False) for x in wide]
        if self.dtype in INEXACT and not INEXACT.issuperset(self.dtypes):
            results.add(promote(self.wide, "float64"))  # NumPy's integers widen floating arrays
        like = wide[0].twin() if isinstance(backend, Wrapper) else wide[0]
        values = replaced_at(self.values, self.positions, wide)
        count = len(values) - len(self.keywords)
        named = dict(zip(self.keywords, values[count:], strict=True))
        # A kernel gives no warning of overflow. torch.compile could not follow the switch.
        quiet = contextlib.nullcontext() if backend.follows_python() else np.errstate(all="ignore")
        with scope_of(like), quiet:
            result = self.f(RuleNamespace(like, self.wide), *values[:count], **named)
            outputs = [*map(as_array, result if isinstance(result, tuple | list) else [result])]
            for i, y in enumerate(outputs):
                if find_backend(y) and dtype_of(y) in results:
                    outputs[i] = astype(y, self.dtype)
        if not isinstance(result, tuple | list):
            return outputs[0]
        return getattr(type(result), "_make", type(result))(outputs)

    def _private(self, x: Array) -> Array:
        y = astype(x, self.wide) if dtype_of(x) in INEXACT else x
        return copy(x) if y is x and backend_of(x).mutable else y
