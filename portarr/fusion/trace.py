"""The interpreter that records array code as a fusion graph."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from portarr.dispatch.backend import Array, Backend
from portarr.dispatch.dtypes import INTEGER
from portarr.dispatch.interpreter import Interpreter, Traced, Type
from portarr.dispatch.op import Op
from portarr.dispatch.primitive import Primitive
from portarr.errors import ArgumentError, PortarrError
from portarr.fusion.graph import COMPARISONS, ELEMENTWISE, LOGICAL, Graph, Input, Node, Output
from portarr.primitives import elementwise as each
from portarr.primitives import reductions, shapes
from portarr.standard.backend import stand_ins_of
from portarr.standard.standin import UNKNOWN


class Untraceable(PortarrError):
    """The code does something that a graph cannot hold. The message says what."""


class Overwritten(ArgumentError):
    """The code relies on an in-place write, which only some backends would carry out."""


# Integers come only of booleans here, as in `2 * mask`, and floats hold these results exactly.
_EXACT = {"add", "subtract", "multiply", "negative", "abs", "maximum", "minimum", "where"}

# A general power costs as much as fifty products.
_POWERS: dict[float, Callable[[Any], Any]] = {
    1: lambda x: +x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    4: lambda x: each.pow(x * x, 2.0),
    0.5: each.sqrt,
    -0.5: lambda x: 1.0 / each.sqrt(x),
    -1: lambda x: 1.0 / x,
}


class Tracer(Interpreter):
    """Records the work on one row of arrays, of a `shape` that may be `UNKNOWN`.

    A stand-in holds the position of its node. Each number that meets one is added to `scalars`.
    """

    name = "a fused kernel"
    stages = True

    def __init__(
        self, backend: Backend, place: str | None, dtype: str, shape: tuple[int, ...] = UNKNOWN
    ) -> None:
        super().__init__(stand_ins_of(backend), place, dtype)
        self.dtype, self.shape = dtype, shape
        self.inputs: list[Input] = []
        self.nodes: list[Node] = []
        self.scalars: list[float] = []
        self.ruled = False
        """Whether the code has a gradient that is not its graph's derivative."""

    def input(self, dtype: str, shape: tuple[int, ...], total: bool = False) -> Any:
        """The stand-in for the next input, which may be written to. A `total` is 0-d."""
        uniform, boolean = not shape and (bool(self.shape) or total), dtype == "bool"
        self.nodes.append(Node("input", (len(self.inputs),), boolean, uniform))
        self.inputs.append(Input(dtype, uniform))
        made = Type(shape, dtype if boolean else self.dtype)
        return self.wrap(len(self.nodes) - 1, made).borrowed(False)

    def graph(self, outputs: Sequence[tuple[int, str]], total: bool = False) -> Graph:
        """What has been recorded so far, with these nodes stored in these dtypes."""
        stored = tuple([Output(*output) for output in outputs])
        return Graph(self.dtype, tuple(self.inputs), tuple(self.nodes), stored, total)

    def output(self, y: Any, shape: tuple[int, ...]) -> int:
        """The node that gives a stand-in or a number as an array of the row's shape, or 0-d."""
        node = self._operand(y)
        own, uniform = y.type.shape if isinstance(y, Traced) else (), self.nodes[node].uniform
        if own not in ((), shape) or not (uniform or own == shape == self.shape):
            raise Untraceable("its results differ in shape from its broadcast arguments")
        return self._spread(node) if shape == self.shape else node

    def total(self, x: Any) -> int:
        """The node of the sum of the elements of `x`."""
        return self._reduced("sum", self.number(x)).held

    def _operand(self, x: Any) -> int:
        if type(x) is self.cls and x.interpreter is self:
            return x.held
        if type(x) not in each.NUMBERS:
            raise Untraceable(f"it uses a {type(x).__name__} that is not one of its arguments")
        self.scalars.append(float(x))
        self.nodes.append(Node("scalar", (len(self.scalars) - 1,), False, True))
        return len(self.nodes) - 1

    def _node(self, op: str, operands: tuple[int, ...], boolean: bool, uniform: bool) -> int:
        self.nodes.append(tuple.__new__(Node, (op, operands, boolean, uniform)))
        return len(self.nodes) - 1

    def _spread(self, node: int) -> int:
        _, _, boolean, uniform = self.nodes[node]
        return self._node("broadcast", (node,), boolean, False) if uniform else node

    def apply(self, primitive: Primitive, args: Sequence[Any]) -> Any:
        if isinstance(primitive, Op) and primitive.infer is None:
            self.ruled |= primitive.linearises and not primitive.ours
            return primitive.generic(*args)
        if spelling := _SPELLINGS.get(primitive):
            return spelling(self, *args)
        if primitive.name not in ELEMENTWISE:
            raise Untraceable(f"it {_DOINGS.get(primitive.name, f'uses xp.{primitive.name}')}")
        return self._elementwise(primitive.name, *args)

    def _elementwise(self, name: str, *args: Any) -> Any:
        operands, nodes, uniform = tuple([self._operand(x) for x in args]), self.nodes, True
        for node in operands:
            uniform = uniform and nodes[node].uniform
        shape: tuple[int, ...] = ()
        for x in args:
            if type(x) is self.cls:
                own, dtype = x.type
                if own and own != shape:
                    shape = each.broadcast_shape(name, [shape, own]) if shape else own
        boolean = name in COMPARISONS or name in LOGICAL
        if dtype in INTEGER and not boolean and name not in _EXACT:
            raise Untraceable(f"kernels do no {dtype} arithmetic")
        node = self._node(name, operands, boolean, uniform)
        return self.wrap(node, Type(shape, "bool" if boolean else dtype))

    def number(self, x: Any) -> Any:
        """A stand-in or a number, as a stand-in of the graph's dtype."""
        if not isinstance(x, Traced):
            return self.wrap(self._operand(x), Type((), self.dtype))
        return self._astype(x, self.dtype)

    # What a graph has no single node for

    def _astype(self, x: Any, dtype: str) -> Any:
        node, (shape, have) = self._operand(x), x.type
        if dtype == "bool" != have:
            return each.not_equal(x, 0.0)
        if dtype not in (have, self.dtype) and not (dtype in INTEGER and have != self.dtype):
            raise Untraceable(f"it casts to {dtype}")
        if have == "bool" != dtype:
            operands = node, self._operand(1), self._operand(0)
            node = self._node("where", operands, False, self.nodes[node].uniform)
        return self.wrap(node, Type(shape, dtype))

    def _full(self, site: Any, made: Type, fill: Any) -> Any:
        number = self.wrap(self._operand(fill), Type((), "int32"))
        return self._broadcast_to(self._astype(number, made.dtype), made.shape)

    def _broadcast_to(self, x: Any, shape: tuple[int, ...]) -> Any:
        node = self._operand(x)
        if shape != x.type.shape and not self.nodes[node].uniform:
            raise Untraceable("it broadcasts an array")
        return self.wrap(self._spread(node) if shape else node, Type(shape, x.type.dtype))

    def _reshape(self, x: Any, shape: tuple[int, ...]) -> Any:
        if shape != x.type.shape and math.prod(shape) != 1:
            raise Untraceable("it reshapes an array")
        return self.wrap(self._operand(x), Type(shape, x.type.dtype))

    def _reduced(self, op: str, x: Any, axes: Any = None) -> Any:
        node, (shape, dtype) = self._operand(x), x.type
        if axes is not None and len(axes) < len(shape):
            raise Untraceable("it reduces along an axis")
        if not self.nodes[node].uniform:
            if shape != self.shape:
                raise Untraceable("it both reduces and broadcasts")
            node = self._node(op, (node,), False, True)
        return self.wrap(node, Type((), dtype))

    def _where(self, condition: Any, a: Any, b: Any) -> Any:
        if isinstance(a, Traced) and a.type.dtype == "bool":
            return (condition & a) | (~condition & b)
        return self._elementwise("where", condition, a, b)

    def _pow(self, x: Any, power: Any) -> Any:
        if type(power) is float and power in _POWERS:
            return _POWERS[power](x)
        return self._elementwise("pow", x, power)

    def _floor_divide(self, a: Any, b: Any) -> Any:
        rest, ratio = each.remainder(a, b), each.divide(a, b)
        whole = each.copysign(each.round((a - rest) / b), ratio)
        edge = each.where(abs(rest) == math.inf, -1.0, each.floor(ratio))
        return each.where(abs(whole) < math.inf, whole, edge)

    def _stop_gradient(self, x: Any) -> Any:
        self.ruled = True
        return self.wrap(self._operand(x), x.type)

    # Refusals

    def read(self, x: Traced, how: str) -> Array:
        if how.startswith("bool"):
            raise Untraceable("it branches on an array's value, where xp.where would do")
        raise Untraceable("it reads an array's value")

    def refusal(self, what: str) -> PortarrError:
        return Untraceable(what)

    def foreign(self, what: str) -> PortarrError:
        return Untraceable(f"it uses {what}")

    def overwritten(self, what: str) -> PortarrError:
        return Overwritten(f"in a rule or fused function, {what}")


_SPELLINGS: dict[Primitive, Callable[..., Any]] = {
    each.astype: Tracer._astype,
    each.where: Tracer._where,
    each.pow: Tracer._pow,
    each.floor_divide: Tracer._floor_divide,
    each.stop_gradient: Tracer._stop_gradient,
    shapes.full: Tracer._full,
    shapes.broadcast_to: Tracer._broadcast_to,
    shapes.reshape: Tracer._reshape,
    reductions.sum: lambda tracer, *args: tracer._reduced("sum", *args),
    reductions.max: lambda tracer, *args: tracer._reduced("max", *args),
    reductions.min: lambda tracer, *args: tracer._reduced("min", *args),
    reductions.any: lambda tracer, x, axes: tracer._reduced("max", tracer.number(x), axes) > 0.0,
}
_DOINGS = {
    **dict.fromkeys(("part", "flip", "take", "in_range", "replace"), "indexes an array"),
    "matmul": "multiplies matrices",
    "permute_dims": "transposes an array",
    "literal": "makes an array of other values than one",
}


def why_untraceable(name: str, error: Exception) -> str:
    """Why code that raised `error` while it was traced runs eagerly.

    Any error counts: one that is the code's own fault comes again from the eager run.
    """
    cause = error if isinstance(error, Untraceable) else f"{type(error).__name__}: {error}"
    return f"{name} cannot be traced: {cause}"
