"""The interpreter that records array code as a fusion graph."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

from portarr.dispatch.backend import Array, Backend
from portarr.dispatch.dtypes import INTEGER
from portarr.dispatch.interpreter import Interpreter, Traced, Type
from portarr.dispatch.late import Late
from portarr.dispatch.op import Op
from portarr.dispatch.primitive import Primitive
from portarr.errors import ArgumentError, PortarrError
from portarr.fusion.graph import (
    COMPARISONS,
    ELEMENTWISE,
    LOGICAL,
    ON_INTEGERS,
    Graph,
    Input,
    Node,
    Output,
)
from portarr.primitives import elementwise as each
from portarr.primitives import reductions, shapes
from portarr.standard.backend import stand_ins_of
from portarr.standard.operands import as_number
from portarr.standard.standin import UNKNOWN


class Untraceable(PortarrError):
    """The code does something that a graph cannot hold. The message says what."""


class Overwritten(ArgumentError):
    """The code relies on an in-place write, which only some backends would carry out."""


# Other integers than int32 nodes come of booleans, as in `2 * mask`. Floats hold these results.
_EXACT = {"add", "subtract", "multiply", "negative", "abs", "maximum", "minimum", "where"}


def _quick_power(power: float) -> float | None:
    return float(power) if power in each.POWERS else None


class Tracer(Interpreter):
    """Records the work on one row of arrays, of a `shape` that may be `UNKNOWN`.

    A stand-in holds the position of its node. Each number that meets one is added to `scalars`.
    With `integers`, int32 arrays have nodes of their own, and it says what their numbers become:
    "constants" make a quicker kernel, and "scalars" one that serves any value.
    """

    name = "a fused kernel"
    stages = True

    def __init__(
        self,
        backend: Backend,
        place: str | None,
        dtype: str,
        shape: tuple[int, ...] = UNKNOWN,
        integers: Literal["constants", "scalars"] | None = None,
    ) -> None:
        super().__init__(stand_ins_of(backend), place, dtype)
        self.dtype, self.shape, self.integers = dtype, shape, integers
        self._constants: dict[int, int] = {}
        self.inputs: list[Input] = []
        self.nodes: list[Node] = []
        self.scalars: list[Any] = []
        """The value of each scalar node: a float, or a late number."""
        self.ruled = False
        """Whether the code has a gradient that is not its graph's derivative."""

    def input(self, dtype: str, shape: tuple[int, ...], total: bool = False) -> Any:
        """The stand-in for the next input, which may be written to. A `total` is 0-d."""
        uniform, boolean = not shape and (bool(self.shape) or total), dtype == "bool"
        integer = self._is_integer(dtype)
        node = self._node("int_" * integer + "input", (len(self.inputs),), boolean, uniform)
        self.inputs.append(Input(dtype, uniform))
        made = Type(shape, dtype if boolean or integer else self.dtype)
        return self.wrap(node, made).borrowed(False)

    def index(self) -> Any:
        """The stand-in for each element's position in the row."""
        return self.wrap(self._node("int_index", (), False, False), Type(self.shape, "int32"))

    def array_of(self, late: Late, dtype: str) -> Any:
        """The 0-d stand-in for a late number."""
        if dtype not in (self.dtype, "bool") or late.kind is complex:
            return shapes.full(self.site, Type((), dtype), as_number(Late.read(late), dtype))
        number = self.number(0.0)
        self.scalars[-1] = late
        return self._astype(number, dtype)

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

    def _is_integer(self, dtype: str) -> bool:
        return dtype == "int32" and self.integers is not None

    def _operand(self, x: Any, integer: bool = False) -> int:
        if type(x) is self.cls and x.interpreter is self:
            return x.held
        if type(x) not in each.NUMBERS:
            raise Untraceable(f"it uses a {type(x).__name__} that is not one of its arguments")
        if integer:
            return self._integer(int(x))
        self.scalars.append(float(x))
        return self._node("scalar", (len(self.scalars) - 1,), False, True)

    def _integer(self, number: int) -> int:
        if not -(2**31) <= number < 2**31:
            raise Untraceable(f"{number} does not fit int32")
        if self.integers == "constants":
            return self._constant(number)
        high, low = (  # in halves, since a scalar may be a float32
            self._node("int_from_float", (self._operand(half),), False, True)
            for half in divmod(number, 1 << 16)
        )
        high = self._node("int_bitwise_left_shift", (high, self._constant(16)), False, True)
        return self._node("int_bitwise_or", (high, low), False, True)

    def _constant(self, number: int) -> int:
        if number not in self._constants:
            self._constants[number] = self._node("int_constant", (number,), False, True)
        return self._constants[number]

    def _node(self, op: str, operands: tuple[int, ...], boolean: bool, uniform: bool) -> int:
        self.nodes.append(tuple.__new__(Node, (op, operands, boolean, uniform)))
        return len(self.nodes) - 1

    def _spread(self, node: int) -> int:
        _, _, boolean, uniform = self.nodes[node]
        op = "int_" * self.nodes[node].integer + "broadcast"
        return self._node(op, (node,), boolean, False) if uniform else node

    def apply(self, primitive: Primitive, args: Sequence[Any]) -> Any:
        if isinstance(primitive, Op) and primitive.infer is None:
            self.ruled |= primitive.linearises and not primitive.ours
            return primitive.generic(*args)
        if spelling := _SPELLINGS.get(primitive):
            return spelling(self, *args)
        if primitive.name not in ELEMENTWISE and primitive.name not in ON_INTEGERS:
            raise Untraceable(f"it {_DOINGS.get(primitive.name, f'uses xp.{primitive.name}')}")
        return self._elementwise(primitive.name, *args)

    def _elementwise(self, name: str, *args: Any) -> Any:
        shape: tuple[int, ...] = ()
        dtype = self.dtype
        for x in args:
            if type(x) is self.cls:
                own, dtype = x.type
                if own and own != shape:
                    shape = each.broadcast_shape(name, [shape, own]) if shape else own
        boolean = name in COMPARISONS or name in LOGICAL
        integer = self._is_integer(dtype)
        if dtype in INTEGER and not boolean and name not in (ON_INTEGERS if integer else _EXACT):
            raise Untraceable(f"kernels have no {name} of {dtype}")
        operands = tuple([self._operand(x, integer) for x in args])
        uniform = all(self.nodes[node].uniform for node in operands)
        node = self._node("int_" + name if integer else name, operands, boolean, uniform)
        return self.wrap(node, Type(shape, "bool" if boolean else dtype))

    def number(self, x: Any) -> Any:
        """A stand-in or a number, as a stand-in of the graph's dtype."""
        if not isinstance(x, Traced):
            if type(x) is Late:
                return self.array_of(x, self.dtype)
            return self.wrap(self._operand(x), Type((), self.dtype))
        return self._astype(x, self.dtype)

    # What a graph has no single node for

    def _astype(self, x: Any, dtype: str) -> Any:
        node, (shape, have) = self._operand(x), x.type
        if dtype == "bool" != have:
            return each.not_equal(x, 0.0)
        was, integer = self._is_integer(have), self._is_integer(dtype)
        op, args = self.nodes[node][:2]
        if integer and op == "scalar" and abs(self.scalars[args[0]]) <= 2**24:
            return self.wrap(self._node("int_from_float", (node,), False, True), Type(shape, dtype))
        exact = have == "bool" or (have in INTEGER and not (was or integer))
        if dtype not in (have, self.dtype) and not (dtype in INTEGER and exact):
            raise Untraceable(f"it casts to {dtype}")
        if have == "bool" != dtype:
            operands = node, self._operand(1, integer), self._operand(0, integer)
            node = self._node("int_" * integer + "where", operands, False, self.nodes[node].uniform)
        elif was and not integer:
            node = self._node("int_to_float", (node,), False, self.nodes[node].uniform)
        return self.wrap(node, Type(shape, dtype))

    def _full(self, site: Any, made: Type, fill: Any) -> Any:
        integer = self._is_integer(made.dtype)
        number = self.wrap(self._operand(fill, integer), Type((), "int32" if integer else "int64"))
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
        if self._is_integer(dtype):
            raise Untraceable(f"kernels have no {op} of {dtype}")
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
        node = self.nodes[self._operand(power)] if isinstance(power, Traced) else None
        if node and node.op == "scalar" and type(late := self.scalars[node.args[0]]) is Late:
            power = (not power.type.shape and Late.read(Late.apply(_quick_power, late))) or power
        if type(power) is float and power in each.POWERS:
            return each.POWERS[power](x)
        return self._elementwise("pow", x, power)

    def _floor_divide(self, a: Any, b: Any) -> Any:
        rest, ratio = each.remainder(a, b), each.divide(a, b)
        whole = each.copysign(each.round((a - rest) / b), ratio)
        edge = each.where(abs(rest) == math.inf, -1.0, each.floor(ratio))
        edge = each.where(each.not_equal(rest, rest) & each.not_equal(b, 0.0), rest, edge)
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
