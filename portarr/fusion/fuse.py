"""`@fuse`: an elementwise function as one kernel."""

import contextlib
import functools
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from portarr.dispatch.arrays import as_array, astype, common_backend, dtype_of, scope_of
from portarr.dispatch.backend import Array, Backend, Wrapper
from portarr.dispatch.dtypes import FLOATING, HALF, INEXACT, promote
from portarr.dispatch.registry import backend_of, find_backend
from portarr.dispatch.routes import announce, explainable
from portarr.errors import ArgumentError, ArgumentTypeError
from portarr.fusion.compiler import Launch, choose
from portarr.fusion.eager import Eager, copy_of
from portarr.fusion.graph import REDUCTIONS, Graph
from portarr.fusion.trace import Overwritten, Symbol, Tracer, Untraceable, excuse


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

    @functools.wraps(f)
    def fused(*args: Any, **kwargs: Any) -> Any:
        for value in (*args, *kwargs.values()):
            if type(value) is Symbol:  # inside a rule or another fused function: join its kernel
                return f(value.tracer, *map(_own, args), **{k: _own(v) for k, v in kwargs.items()})
        return _Call(name, f, args, kwargs).run()

    with contextlib.suppress(ValueError):  # a callable that has no signature
        signature = inspect.signature(f)
        public = list(signature.parameters.values())
        if public and public[0].kind is not inspect.Parameter.VAR_POSITIONAL:
            vars(fused)["__signature__"] = signature.replace(parameters=public[1:])
    return explainable(fused)


def _own(value: Any) -> Any:
    return value.twin() if type(value) is Symbol else value


class _Call:
    def __init__(self, name: str, f: Callable[..., Any], args: Any, kwargs: Any) -> None:
        self.name, self.f, self.keywords = name, f, list(kwargs)
        self.values = [v.item() if isinstance(v, np.generic) else v for v in args]
        self.values += [v.item() if isinstance(v, np.generic) else v for v in kwargs.values()]
        self.backend: Backend = common_backend(name, self.values)
        self.positions = [i for i, value in enumerate(self.values) if find_backend(value)]
        if not self.positions:
            raise ArgumentTypeError(f"{name} takes arrays of numbers, each as its own argument")
        self.arrays = [self.values[i] for i in self.positions]
        self.dtypes = [*map(dtype_of, self.arrays)]
        self.dtype = promote(*self.dtypes)
        self.wide = "float32" if self.dtype in HALF else self.dtype
        self.may_write = True

    def _call(self, xp: Any, arrays: list[Any]) -> Any:
        values = self.values.copy()
        for position, x in zip(self.positions, arrays, strict=True):
            values[position] = x
        count = len(values) - len(self.keywords)
        return self.f(xp, *values[:count], **dict(zip(self.keywords, values[count:], strict=True)))

    def run(self) -> Any:
        backend, arrays = self.backend, self.arrays
        shapes = [tuple(x.shape) for x in arrays]
        shape = self._common(shapes)
        try:
            graph, scalars, container = self._trace(shapes, shape)
        except Overwritten:
            raise
        except Exception as error:
            if not isinstance(backend, Wrapper):
                announce(self.name, backend.name, "generic", excuse(self.name, error))
            return self._eager(None)
        if isinstance(backend, Wrapper):
            return self._eager(graph)
        if 0 in shape:
            announce(self.name, backend.name, "native", "there are no elements")
            return self._eager(graph)
        launch = Launch(
            graph, [[x] for x in arrays], [shape], scalars, (None,) * len(graph.outputs)
        )
        compiler, reason = choose(backend, launch)
        announce(self.name, backend.name, compiler.kind if compiler else "generic", reason)
        if compiler is None:
            return self._eager(graph)
        if not compiler.broadcasts:
            for i, given in enumerate(graph.inputs):
                if not given.uniform and shapes[i] != shape:
                    launch.columns[i] = [backend.xp.broadcast_to(arrays[i], shape)]
        return _like(container, [column[0] for column in compiler.run([launch])[0]])

    def _common(self, shapes: list[tuple[int, ...]]) -> tuple[int, ...]:
        if shapes.count(shapes[0]) == len(shapes):
            return shapes[0]
        try:
            return np.broadcast_shapes(*shapes)
        except ValueError:
            listed = " and ".join(map(str, shapes))
            raise ArgumentError(f"{self.name} cannot broadcast shapes {listed} together") from None

    def _trace(self, shapes: list[Any], shape: tuple[int, ...]) -> tuple[Graph, list[float], Any]:
        for dtype in self.dtypes:
            if dtype not in FLOATING and (dtype != "bool" or self.dtype == "bool"):
                raise Untraceable(f"kernels do no {dtype} arithmetic")
        tracer = Tracer(self.wide, shapes)
        uniform = [bool(shape) and not own for own in shapes]
        result = self._call(tracer, [*map(tracer.input, self.dtypes, uniform)])
        self.may_write = tracer.writes
        outputs = result if isinstance(result, tuple | list) else (result,)
        if not outputs or not all(type(y) is Symbol for y in outputs):
            raise Untraceable("it returns something other than arrays")
        if any(own not in (shape, ()) for own in shapes):
            if any(node.op in REDUCTIONS for node in tracer.nodes):
                raise Untraceable("it both reduces and broadcasts")
            if any(y.spans and y.shape != shape for y in outputs):
                raise Untraceable("its results differ in shape from its broadcast arguments")
        stored = [(y, "bool" if y.dtype == "bool" else self.dtype) for y in outputs]
        return tracer.graph(stored), tracer.scalars, result

    def _eager(self, graph: Graph | None) -> Any:
        backend = self.backend
        wide = [astype(x, self.wide) if dtype_of(x) in INEXACT else x for x in self.arrays]
        if self.may_write:  # as `x *= 2`, which leaves the caller's array alone in a kernel
            wide = [copy_of(x) if backend_of(x).mutable else x for x in wide]
        results = {self.wide}
        if self.dtype in INEXACT and not INEXACT.issuperset(self.dtypes):
            results.add(promote(self.wide, "float64"))  # NumPy's integers widen floating arrays
        like = next((x for x in wide if isinstance(find_backend(x), Wrapper)), wide[0])
        # A kernel gives no warning of overflow. torch.compile could not follow the switch.
        quiet = np.errstate(all="ignore") if backend.concrete(like) else contextlib.nullcontext()
        with scope_of(like), quiet:
            result = self._call(Eager(backend, like, self.wide), wide)
            outputs: list[Array] = list(result) if isinstance(result, tuple | list) else [result]
            for i, y in enumerate(outputs):
                y = outputs[i] = as_array(y)
                if graph is not None:
                    outputs[i] = astype(y, graph.outputs[i].dtype)
                elif find_backend(y) and dtype_of(y) in results:
                    outputs[i] = astype(y, self.dtype)
        return _like(result, outputs)


def _like(result: Any, outputs: list[Array]) -> Any:
    """`outputs` in the container that the function returned, if any."""
    if not isinstance(result, tuple | list):
        return outputs[0]
    return getattr(type(result), "_make", type(result))(outputs)
