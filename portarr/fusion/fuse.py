"""`@fuse`: an elementwise function as one kernel."""

import contextlib
import functools
import inspect
import types
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from portarr.dispatch import autodiff
from portarr.dispatch.arrays import as_array, astype, common_backend, dtype_of, scope_of
from portarr.dispatch.backend import Array, Backend, Wrapper
from portarr.dispatch.dtypes import FLOATING, INEXACT, promote, wide_dtype
from portarr.dispatch.interpreter import Traced, opens_interpreter, site_of, staging
from portarr.dispatch.primitive import bind
from portarr.dispatch.registry import backend_of, find_backend
from portarr.dispatch.routes import announce, explainable
from portarr.errors import ArgumentTypeError
from portarr.fusion.graph import Node
from portarr.fusion.launched import Launched
from portarr.fusion.namespace import RuleNamespace
from portarr.fusion.trace import Overwritten, Tracer, Untraceable, why_untraceable
from portarr.fusion.traces import LATE, Traces
from portarr.primitives.elementwise import broadcast_shape
from portarr.standard.backend import stand_ins_of
from portarr.standard.operands import copy
from portarr.tree.flat import pick, replaced_at
from portarr.tree.kinds import ATOMS

_TAKEN = FLOATING | {"bool", "int32"}


def fuse(f: Callable[..., Any]) -> Callable[..., Any]:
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
    # Any other callable has attributes of its own, which may change between calls.
    traces = Traces[Any]() if isinstance(f, types.FunctionType) else None

    @functools.wraps(f)
    def fused(*args: Any, **kwargs: Any) -> Any:
        return _Call(name, f, args, kwargs).run(traces)

    with contextlib.suppress(ValueError):  # a callable that has no signature
        signature = inspect.signature(f)
        public = list(signature.parameters.values())
        if public and public[0].kind is not inspect.Parameter.VAR_POSITIONAL:
            vars(fused)["__signature__"] = signature.replace(parameters=public[1:])
    return explainable(fused)


def fused_call(name: str, f: Callable[..., Any], *arrays: Array) -> Any:
    """`fuse(f)(*arrays)`, under that name."""
    return _Call(name, f, arrays, {}).run()


class _Call:
    """One call of a fused function, which runs as a kernel if it can and eagerly if not."""

    def __init__(self, name: str, f: Callable[..., Any], args: Any, kwargs: Any) -> None:
        self.name, self.f, self.keywords = name, f, list(kwargs)
        given = *args, *kwargs.values()
        self.values = [v.item() if isinstance(v, np.generic) else v for v in given]
        self.backend: Backend = common_backend(name, self.values)
        self.positions = [i for i, value in enumerate(self.values) if find_backend(value)]
        if not self.positions:
            raise ArgumentTypeError(f"{name} takes arrays of numbers, each as its own argument")
        self.arrays = [self.values[i] for i in self.positions]
        self.number_positions = [i for i, v in enumerate(self.values) if type(v) in LATE]
        self.dtypes = [*map(dtype_of, self.arrays)]
        self.dtype = promote(*self.dtypes)
        self.wide = wide_dtype(self.dtype)

    def _call(self, xp: Any, arrays: list[Any], numbers: Sequence[Any] = ()) -> Any:
        slots = [*self.positions, *self.number_positions[: len(numbers)]]
        values = replaced_at(self.values, slots, [*arrays, *numbers])
        count = len(values) - len(self.keywords)
        return self.f(xp, *values[:count], **dict(zip(self.keywords, values[count:], strict=True)))

    def run(self, traces: Traces[Any] | None = None) -> Any:
        backend, arrays = self.backend, self.arrays
        traced = isinstance(backend, Wrapper)
        if backend.follows_python() or (traced and staging() is not None):
            return self._eager()  # what is being traced already is fused with its neighbours
        shape = broadcast_shape(self.name, [tuple(x.shape) for x in arrays])
        try:
            (graph, container), scalars = self._traced(traces, shape)
        except Overwritten:
            raise
        except Exception as error:
            name = site_of(arrays[0]).backend.name
            announce(self.name, name, "generic", why_untraceable(self.name, error))
            return self._eager()
        launched = Launched(self.name, graph, scalars, shape, fused_call)
        if traced:
            return _like(container, bind(launched, arrays))
        if compiler := launched.compiler(backend, arrays):
            return _like(container, launched.by(compiler, *arrays))
        return self._eager([dtype for _, dtype in launched.graph.outputs])

    def _traced(self, traces: Traces[Any] | None, shape: tuple[int, ...]) -> Any:
        """The graph and the container of its results, and then its scalars."""
        numbers = pick(self.values, self.number_positions)
        record = functools.partial(self._record, shape)
        if traces is None:
            return record(numbers)
        return traces.get(self._signature(), numbers, record, lambda: [self.f])

    def _signature(self) -> tuple[Any, ...] | None:
        """All of the call but the values of its arrays and numbers; None if some may change."""
        parts: list[Any] = [self.backend, site_of(self.arrays[0]), *self.keywords, *self.dtypes]
        for i, value in enumerate(self.values):
            if i in self.positions:
                parts.append(tuple(value.shape))
            elif type(value) in LATE:
                parts.append(float)
            elif type(value) in ATOMS:
                parts.append(repr(value))
            else:
                return None
        return tuple(parts)

    @opens_interpreter
    def _record(self, shape: tuple[int, ...], numbers: Sequence[Any]) -> Any:
        for dtype in self.dtypes:
            if dtype not in _TAKEN or self.dtype == "bool":
                raise Untraceable(f"kernels do no {dtype} arithmetic")
        backend, place = site_of(self.arrays[0])
        floating = "float32" if self.dtype == "int32" else self.wide
        integers: Any = "scalars" if "int32" in self.dtypes else None
        with Tracer(backend, place, floating, shape, integers) as tracer:
            inputs = [*map(tracer.input, self.dtypes, (tuple(x.shape) for x in self.arrays))]
            result = self._call(RuleNamespace(inputs[0].twin(), self.wide), inputs, numbers)
            outputs = result if isinstance(result, tuple | list) else (result,)
            if not outputs or not all(isinstance(y, Traced) for y in outputs):
                raise Untraceable("it returns something other than arrays")
            nodes = [tracer.output(y, y.shape and shape) for y in outputs]
        stored = [(i, _stored_as(tracer.nodes[i], self.dtype)) for i in nodes]
        if self.dtype == "int32" and not _only_integers(tracer.nodes, nodes):
            raise Untraceable("it makes other numbers of int32, in a dtype that no argument gives")
        if tracer.ruled and (backend is not self.backend or backend.name in autodiff.registered):
            raise Untraceable("a kernel would lose a stop_gradient or an operation's gradient rule")
        return (tracer.graph(stored), _like(result, [None] * len(nodes))), tracer.scalars

    def _eager(self, dtypes: list[str] | None = None) -> Any:
        backend = self.backend
        # Copies, since `x *= 2` leaves the caller's array alone in a kernel.
        wide = [self._private(x) for x in self.arrays]
        results = {self.wide}
        if isinstance(backend, Wrapper):
            wide = [stand_ins_of(backend).lift(x).twin().borrowed(False) for x in wide]
        if self.dtype in INEXACT and not INEXACT.issuperset(self.dtypes):
            results.add(promote(self.wide, "float64"))  # NumPy's integers widen floating arrays
        like = wide[0].twin() if isinstance(backend, Wrapper) else wide[0]
        # A kernel gives no warning of overflow. torch.compile could not follow the switch.
        quiet = contextlib.nullcontext() if backend.follows_python() else np.errstate(all="ignore")
        with scope_of(like), quiet:
            result = self._call(RuleNamespace(like, self.wide), wide)
            outputs: list[Array] = list(result) if isinstance(result, tuple | list) else [result]
            for i, y in enumerate(outputs):
                y = outputs[i] = as_array(y)
                if dtypes is not None:
                    outputs[i] = astype(y, dtypes[i])
                elif find_backend(y) and dtype_of(y) in results:
                    outputs[i] = astype(y, self.dtype)
        return _like(result, outputs)

    def _private(self, x: Array) -> Array:
        y = astype(x, self.wide) if dtype_of(x) in INEXACT else x
        return copy(x) if y is x and backend_of(x).mutable else y


def _stored_as(node: Node, floating: str) -> str:
    return "bool" if node.boolean else "int32" if node.integer else floating


def _only_integers(nodes: Sequence[Node], outputs: Sequence[int]) -> bool:
    """Whether there are no other numbers than int32, and the scalars that some are made of."""
    others = [i for i, node in enumerate(nodes) if not (node.boolean or node.integer)]
    return all(nodes[i].op == "scalar" and i not in outputs for i in others)


def _like(result: Any, outputs: Sequence[Array]) -> Any:
    """`outputs` in the container that the function returned, if any."""
    if not isinstance(result, tuple | list):
        return outputs[0]
    return getattr(type(result), "_make", type(result))(outputs)
