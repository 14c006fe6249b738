"""Running array code on stand-ins, to record it as a graph."""

import math
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, NoReturn

import numpy as np

from portarr.errors import ArgumentError
from portarr.fusion.eager import NUMBERS, Namespace
from portarr.fusion.graph import COMPARISONS, LOGICAL, Graph, Input, Node, Output

_REALS = (int, float, np.integer, np.floating, np.bool_)


class Untraceable(Exception):
    """The code does something that a graph cannot hold. The message says what."""


class NeedsShape(Untraceable):
    """The code asked for a shape, and the tracer was given none."""


class Overwritten(ArgumentError):
    """The code relies on an in-place write, which only some backends would carry out."""


def _operator(name: str, reflected: bool = False) -> Callable[..., "Symbol"]:
    if reflected:
        return lambda self, other: self.tracer._on_arrays(name, other, self)
    return lambda self, *other: self.tracer._on_arrays(name, self, *other)


def _arithmetic(name: str) -> tuple[Callable[..., "Symbol"], Callable[..., "Symbol"]]:
    """An operator and its reflection, by a short way: every step traces its rule afresh."""

    def forward(self: "Symbol", other: Any) -> "Symbol":
        if self.boolean:
            return self.tracer._on_arrays(name, self, other)
        other = self.tracer.number(other)
        return Symbol(self.tracer, name, (self.index, other.index), False, self.spans | other.spans)

    return forward, lambda self, other: forward(self.tracer.number(other), self)


def _is_boolean(value: Any) -> bool:
    return value.boolean if type(value) is Symbol else type(value) is bool


def _bitwise(name: str) -> Callable[..., "Symbol"]:
    def method(*operands: Any) -> "Symbol":
        if not all(map(_is_boolean, operands)):
            raise Untraceable("it uses &, |, ^ or ~ on numbers")
        return operands[0].tracer._on_arrays(name, *operands)

    return method


def _augmented(plain: Callable[..., "Symbol"]) -> Callable[..., "Symbol"]:
    def method(self: "Symbol", other: Any) -> "Symbol":
        result = plain(self, other)
        del self.index  # so that a later use by another name comes to `__getattr__`
        self.tracer.writes = True
        return result

    return method


def _refused(what: str) -> Callable[..., NoReturn]:
    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise Untraceable(f"it {what}")

    return refuse


class Symbol:
    """Stands for an array. `spans` has a bit for each input whose shape is broadcast into it."""

    __slots__ = ("boolean", "index", "spans", "tracer")
    __array_ufunc__ = None  # so that a NumPy scalar on the left leaves the work to this class

    def __init__(self, tracer: "Tracer", op: str, args: Any, boolean: bool, spans: int) -> None:
        self.tracer, self.boolean, self.spans = tracer, boolean, spans
        self.index = len(tracer.nodes)
        tracer.nodes.append(tuple.__new__(Node, (op, args, boolean, not spans)))

    @property
    def dtype(self) -> str:
        return "bool" if self.boolean else self.tracer.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        shapes = self.tracer.shapes
        if shapes is None and self.spans:
            raise NeedsShape("it asks for an array's shape")
        return np.broadcast_shapes(*(s for i, s in enumerate(shapes or ()) if self.spans >> i & 1))

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def twin(self) -> "Symbol":
        """The same value as another array, which a write to this one leaves alone."""
        new = object.__new__(Symbol)
        new.tracer, new.boolean, new.spans = self.tracer, self.boolean, self.spans
        new.index = self.index
        return new

    def __getattr__(self, name: str) -> Any:
        if name == "index":
            raise Overwritten(
                "a rule or fused function changed an array in place, as by a += b, and then used "
                "it by another name, which not every backend would see; write a = a + b, and use "
                "or return the new a"
            )
        if name.startswith("__"):
            raise AttributeError(name)
        raise Untraceable(f"it uses an array's .{name}")

    __add__, __radd__ = _arithmetic("add")
    __sub__, __rsub__ = _arithmetic("subtract")
    __mul__, __rmul__ = _arithmetic("multiply")
    __truediv__, __rtruediv__ = _arithmetic("divide")
    __pow__, __rpow__ = _operator("pow"), _operator("pow", True)
    __neg__, __pos__, __abs__ = _operator("negative"), _operator("positive"), _operator("abs")
    __lt__, __le__ = _operator("less"), _operator("less_equal")
    __gt__, __ge__ = _operator("greater"), _operator("greater_equal")
    __eq__: Any = _operator("equal")
    __ne__: Any = _operator("not_equal")
    __and__ = __rand__ = _bitwise("logical_and")
    __or__ = __ror__ = _bitwise("logical_or")
    __xor__ = __rxor__ = _bitwise("logical_xor")
    __invert__ = _bitwise("logical_not")
    __iadd__, __isub__, __imul__ = map(_augmented, (__add__, __sub__, __mul__))
    __itruediv__, __ipow__ = map(_augmented, (__truediv__, __pow__))
    __iand__, __ior__, __ixor__ = map(_augmented, (__and__, __or__, __xor__))
    __bool__ = _refused("branches on an array's value, where xp.where would do")
    __float__ = __int__ = __array__ = _refused("reads an array's value")
    __getitem__ = __setitem__ = __len__ = _refused("indexes an array")
    __matmul__ = __rmatmul__ = _refused("multiplies matrices")


_REWRITES: dict[str, Callable[[Any, Any], Any]] = {
    "square": lambda xp, x: x * x,
    "reciprocal": lambda xp, x: 1.0 / x,
    "isnan": lambda xp, x: x != x,
    "isinf": lambda xp, x: abs(x) == math.inf,
    "isfinite": lambda xp, x: abs(x) < math.inf,
    **dict.fromkeys(("positive", "real", "conj"), lambda xp, x: x.twin()),
}
# A general power costs as much as fifty products.
_POWERS: dict[float, Callable[[Any, Any], Any]] = {
    2: lambda xp, x: x * x,
    3: lambda xp, x: x * x * x,
    4: lambda xp, x: xp.square(x * x),
    0.5: lambda xp, x: xp.sqrt(x),
    -0.5: lambda xp, x: 1.0 / xp.sqrt(x),
    -1: lambda xp, x: 1.0 / x,
}


class Tracer(Namespace):
    """The `xp` of traced code. Each number that meets an array is added to `scalars`."""

    e, inf, nan, pi = math.e, math.inf, math.nan, math.pi
    float32, float64 = "float32", "float64"

    def __init__(self, dtype: str, shapes: Sequence[tuple[int, ...]] | None = None) -> None:
        self.dtype, self.shapes = dtype, shapes
        self.inputs: list[Input] = []
        self.nodes: list[Node] = []
        self.scalars: list[float] = []
        self.writes = False
        """Whether the code has an in-place operator, which real arguments must be spared."""

    def input(self, dtype: str, uniform: bool = False) -> Symbol:
        """The stand-in for the next input."""
        position = len(self.inputs)
        self.inputs.append(Input(dtype, uniform))
        return Symbol(self, "input", (position,), dtype == "bool", 0 if uniform else 1 << position)

    def graph(self, outputs: Sequence[tuple[Symbol, str]], total: bool = False) -> Graph:
        """What has been recorded so far, with these values stored in these dtypes."""
        stored = tuple(Output(value.index, dtype) for value, dtype in outputs)
        return Graph(self.dtype, tuple(self.inputs), tuple(self.nodes), stored, total)

    def number(self, value: Any) -> Symbol:
        """`value` as a node that is not boolean."""
        if type(value) is Symbol and value.tracer is self:
            return self.where(value, 1.0, 0.0) if value.boolean else value
        if type(value) is not float and not isinstance(value, _REALS):
            raise Untraceable(f"it uses a {type(value).__name__} that is not one of its arguments")
        self.scalars.append(float(value))
        return Symbol(self, "scalar", (len(self.scalars) - 1,), False, 0)

    def _condition(self, value: Any) -> Symbol:
        if type(value) is Symbol and value.boolean:
            return value
        return self.not_equal(self.number(value), 0.0)

    def _on_arrays(self, name: str, *args: Any) -> Symbol:
        if name in _REWRITES:
            return _REWRITES[name](self, *args)
        if name == "pow" and isinstance(args[1], NUMBERS) and args[1] in _POWERS:
            return _POWERS[float(args[1])](self, args[0])
        if name in LOGICAL:
            operands = [*map(self._condition, args)]
        else:
            operands = [self._condition(args[0])] if name == "where" else []
            values = args[len(operands) :]
            if all(map(_is_boolean, values)):
                raise Untraceable(f"it takes {name} of booleans")
            operands += map(self.number, values)
        spans = 0
        for operand in operands:
            spans |= operand.spans
        boolean = name in COMPARISONS or name in LOGICAL
        return Symbol(self, name, tuple([operand.index for operand in operands]), boolean, spans)

    def _other(self, name: str) -> Any:
        if name == "bool":
            return name
        if name == "linalg":
            return SimpleNamespace(vector_norm=self._vector_norm)
        raise Untraceable(f"it uses xp.{name}")

    def astype(self, x: Any, dtype: Any, /, *, copy: Any = True) -> Symbol:
        if dtype not in ("bool", self.dtype):
            raise Untraceable(f"it casts to {dtype}")
        result = self._condition(x) if dtype == "bool" else self.number(x)
        return result.twin() if copy else result

    def asarray(self, x: Any, /, *, dtype: Any = None, copy: Any = None) -> Symbol:
        return self.astype(x, dtype or (x.dtype if type(x) is Symbol else self.dtype), copy=copy)

    def finfo(self, of: Any) -> Any:
        return np.finfo(getattr(of, "dtype", of))

    def full_like(self, x: Symbol, /, fill_value: Any, *, dtype: Any = None) -> Symbol:
        value = self.number(fill_value)
        if x.spans and not value.spans:
            value = Symbol(self, "broadcast", (value.index,), False, x.spans)
        return self.astype(value, dtype or x.dtype, copy=False)

    def zeros_like(self, x: Symbol, /, *, dtype: Any = None) -> Symbol:
        return self.full_like(x, 0.0, dtype=dtype)

    def ones_like(self, x: Symbol, /, *, dtype: Any = None) -> Symbol:
        return self.full_like(x, 1.0, dtype=dtype)

    def _reduce(self, name: str, x: Any, axis: Any, keepdims: Any) -> Symbol:
        if axis is not None or keepdims:
            raise Untraceable("it reduces along an axis")
        x = self.number(x)
        return Symbol(self, name, (x.index,), False, 0) if x.spans else x.twin()

    def sum(self, x: Any, /, *, axis: Any = None, keepdims: Any = False) -> Symbol:
        return self._reduce("sum", x, axis, keepdims)

    def max(self, x: Any, /, *, axis: Any = None, keepdims: Any = False) -> Symbol:
        return self._reduce("max", x, axis, keepdims)

    def min(self, x: Any, /, *, axis: Any = None, keepdims: Any = False) -> Symbol:
        return self._reduce("min", x, axis, keepdims)

    def mean(self, x: Any, /, *, axis: Any = None, keepdims: Any = False) -> Symbol:
        return self._reduce("sum", x, axis, keepdims) / x.size

    def any(self, x: Any, /, *, axis: Any = None, keepdims: Any = False) -> Symbol:
        return self._reduce("sum", self._condition(x), axis, keepdims) > 0

    def all(self, x: Any, /, *, axis: Any = None, keepdims: Any = False) -> Symbol:
        return ~self.any(~self._condition(x), axis=axis, keepdims=keepdims)

    def _vector_norm(
        self, x: Any, /, *, axis: Any = None, keepdims: Any = False, ord: Any = 2
    ) -> Symbol:
        if ord == math.inf:
            return self._reduce("max", abs(x), axis, keepdims)
        if ord <= 0:
            raise Untraceable(f"it takes a norm of order {ord}")
        if ord == 1:
            return self._reduce("sum", abs(x), axis, keepdims)
        return self._reduce("sum", abs(x) ** ord, axis, keepdims) ** (1 / ord)


def excuse(name: str, error: Exception) -> str:
    """Why code that raised `error` while it was traced runs eagerly.

    Any error counts: one that is the code's own fault comes again from the eager run.
    """
    cause = error if isinstance(error, Untraceable) else f"{type(error).__name__}: {error}"
    return f"{name} cannot be traced: {cause}"
