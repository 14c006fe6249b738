"""A program as straight-line Python, in which all that can be decided ahead has been."""

import contextlib
import dataclasses
import functools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

from portarr.dispatch import autodiff, routes
from portarr.dispatch.arrays import as_array
from portarr.dispatch.backend import Array
from portarr.dispatch.cache import cached_property
from portarr.dispatch.dtypes import INEXACT
from portarr.dispatch.interpreter import Slot, Type, type_of
from portarr.dispatch.lines import blaming
from portarr.dispatch.op import Op, Packed
from portarr.dispatch.primitive import Primitive
from portarr.dispatch.registry import ships
from portarr.dispatch.source import FIRST_LINE, Source, listed
from portarr.errors import ArgumentError
from portarr.primitives import shapes
from portarr.primitives.elementwise import NUMBERS, Elementwise
from portarr.program.program import Kernels, Nested, Node, Program, Value, in_slots
from portarr.program.simplify import may_alias, owners, pruned, with_new_outputs
from portarr.standard.standin import UNKNOWN
from portarr.tree.collector import uncollected

_FOLDED = 1 << 16
"""The most elements of an array that is made of constants once, and kept."""
_FEWEST_WEIGHTS = 1 << 10
_GROWN = 1 << 12
"""The most of a broadcast or a mask, which is larger than what it is made of."""
_0D = (), UNKNOWN
"""The shapes of results that NumPy may give as scalars."""


class Plan:
    """A program as `run`, a function of real arrays of its backend.

    Constants are folded, kernels made and routes chosen. Each array is freed after its last use,
    or overwritten by a primitive that can.
    """

    @uncollected
    def __init__(
        self, program: Program, with_kernels: Callable[[Program], Program], whole: bool = True
    ) -> None:
        """A `whole` program's outputs are new arrays. Those of a loop's body need not be."""
        self.site, self.backend = program.site, program.site.backend
        self.backend.load_routes()
        self._with_kernels = with_kernels
        program = _folded(program, whole)
        program = _reusing(with_kernels(program))
        self._names: dict[Value, str] = {}
        self._source = Source(*map(self._name, program.inputs))
        self._named, self._numbers = self._source.constant, list[Array]()
        self._names.update((x, self._named(array)) for x, array in program.constants.items())
        nodes, callers = [], {*program.inputs, *program.constants}
        for node, drops in zip(program.nodes, program.dropped, strict=True):
            call, args, node = self._routed(node)
            nodes.append(node)
            freed = listed([self._name(x) for x in drops if x not in callers])
            self._source.add(f"{self._statement(node, call, args)}; del {freed}")
        self.program = dataclasses.replace(program, nodes=nodes)
        outputs = listed(map(self._name, program.outputs))
        self.run = _sole_kernels(self.program) or self._source.function(
            outputs, functools.partial(_blame, nodes)
        )
        # A lazy backend's pending arrays belong to the thread that made them.
        with contextlib.suppress(ValueError):  # they are being traced
            self.backend.synchronize([*program.constants.values(), *self._numbers])

    def _name(self, x: Value) -> str:
        return self._names.get(x) or self._names.setdefault(x, f"v{len(self._names)}")

    def _statement(self, node: Node, call: Callable[..., Any], args: Sequence[Any]) -> str:
        given = ", ".join(self._name(x) if type(x) is Value else self._named(x) for x in args)
        text, names = f"{self._named(call)}({given})", [*map(self._name, node.results)]
        if node.form is Slot:
            text = f"{names[0]} = {text}"
        elif node.form == (Slot,) * len(names):
            text = f"{listed(names)} = {text}"
        else:
            text = f"{listed(names)} = {self._named(in_slots)}({self._named(node.form)}, {text})"
        if isinstance(node.primitive, Kernels):
            return text
        scalars = (name for name, y in zip(names, node.results, strict=True) if y.type.shape in _0D)
        return "; ".join([text, *(f"{name} = {self._named(as_array)}({name})" for name in scalars)])

    def _placeholder(self, x: Any) -> Any:
        """An array of a value's type, for a route to accept or decline."""
        return self.backend.full(self._like, *x.type, None) if type(x) is Value else x

    @cached_property
    def _like(self) -> Array:
        return shapes.full.compute(self.site, Type((), "bool"), False)

    def _routed(self, node: Node) -> tuple[Callable[..., Any], Sequence[Any], Node]:
        """`_prepared`, with the route that the node takes noted on it."""
        if not isinstance(node.primitive, Op):
            return self._prepared(node)
        with blaming(node.line), routes.withheld() as taken:
            call, args, node = self._prepared(node)
        routes.tell(taken)
        return call, args, node.routed(taken[0] if taken else None)

    def _prepared(self, node: Node) -> tuple[Callable[..., Any], Sequence[Any], Node]:
        """What computes the node, the arguments that it takes, and the node as it is planned."""
        primitive: Any = node.primitive
        backend, args = self.backend, node.args
        if isinstance(primitive, Op):
            run = primitive.choose(backend, [*map(self._placeholder, args)], {})
            own_route = str(run.__module__).startswith("portarr.") or ships(backend.name, run)
            if not (primitive.ours and own_route) or isinstance(primitive, Packed):
                run = functools.partial(_checked, node, run, backend)
            return run, args, node
        if isinstance(primitive, Kernels):
            return primitive.function, args, node
        if isinstance(primitive, Nested):
            nested: Any = primitive
            plans = [Plan(x, self._with_kernels, nested.gives_new_arrays) for x in nested.bodies]
            node = node._replace(primitive=nested.with_bodies([plan.program for plan in plans]))
            return functools.partial(nested.by, [plan.run for plan in plans]), args, node
        library = autodiff.registered.get(backend.name)
        corrected = primitive.name in (*(library.overruled if library else ()), *backend.lacks_half)
        if corrected or (isinstance(primitive, Elementwise) and type(primitive) is not Elementwise):
            return primitive.compute, args, node
        if isinstance(primitive, Elementwise):
            if primitive.symbol and _is_wide(node):
                return primitive.symbol, args, node
            return getattr(backend.xp, primitive.name), [*self._arrays(node)], node
        spelling = primitive.spellings.get(backend.name)
        return spelling or functools.partial(primitive.run, backend.xp), args, node

    def _arrays(self, node: Node) -> Iterator[Any]:
        made = Type((), node.operands[-1].type.dtype)
        for x in node.args:
            if type(x) in NUMBERS:
                self._numbers.append(x := shapes.full.compute(self.site, made, x))
            yield x


def _sole_kernels(program: Program) -> Callable[..., list[Array]] | None:
    """The function of a program's one node, if that is kernels with the same inputs and outputs."""
    if len(program.nodes) != 1 or not isinstance(kernels := program.nodes[0].primitive, Kernels):
        return None
    (node,) = program.nodes
    same = [*node.args] == program.inputs and [*node.results] == program.outputs
    return kernels.function if same else None


def _blame(nodes: Sequence[Node], error: Exception) -> NoReturn:
    """Raise the error again, with the user's line of the node that was running."""
    traceback: Any = error.__traceback__
    for node in nodes[traceback.tb_lineno - FIRST_LINE :][:1]:
        if not isinstance(node.primitive, Kernels):  # which names the node itself
            error.add_note(f"in the compiled {node.primitive.label} from {node.line}")
    raise error


def _is_wide(node: Node) -> bool:
    return node.operands[-1].type.dtype in ("float32", "float64")


def _checked(node: Node, run: Callable[..., Any], backend: Any, *args: Any) -> Any:
    """A user's route, held to the types that later kernels rely on."""
    op: Any = node.primitive
    result = op.take(run, backend, args, {})
    for y, value in zip(in_slots(node.form, result), node.results, strict=True):
        if type_of(y) != value.type:
            raise ArgumentError(
                f"a route of {op.name} on {backend.name} returned {type_of(y)} where its generic "
                f"body gives {value.type}; make them agree"
            )
    return result


def _is_folded(node: Node) -> bool:
    """Whether it is worth computing ahead, if its operands are constants."""
    primitive = node.primitive
    plain = (type(primitive) is Primitive or primitive.elementwise) and not primitive.raises
    made, read = (sum(math.prod(x.type.shape) for x in xs) for xs in (node.results, node.operands))
    if not plain or made <= max(read, _GROWN):
        return plain and (node.is_view or made <= _FOLDED)
    # A table of floats may take long to compute, which a broadcast or a mask does not.
    is_table = primitive.elementwise and node.results[0].type.dtype in INEXACT
    return made <= _FOLDED and (is_table or primitive in (shapes.arange, shapes.literal))


def _may_be_weights(x: Value) -> bool:
    """Whether it is a matrix of integers, whose floats would take several times its memory."""
    shape, dtype = x.type
    return "int" in dtype and len(shape) > 1 and math.prod(shape) >= _FEWEST_WEIGHTS


def _folded(program: Program, whole: bool) -> Program:
    """The program with each small array that depends on no input computed now."""
    constants, known, nodes = dict(program.constants), {*program.constants}, []
    packed = {*filter(_may_be_weights, constants)}
    for node in program.nodes:
        unpacks = not packed.isdisjoint(node.operands)
        if known.issuperset(node.operands) and _is_folded(node) and (node.is_view or not unpacks):
            y = node.primitive.compute(
                *[constants[x] if type(x) is Value else x for x in node.args]
            )
            constants.update(zip(node.results, in_slots(node.form, y), strict=True))
            known.update(node.results)
            packed.update(node.results if unpacks else ())
        else:
            nodes.append(node)
    folded = dataclasses.replace(program, nodes=nodes, constants=constants)
    return pruned(with_new_outputs(folded) if whole else folded)


def _reusing(program: Program) -> Program:
    """The program in which each primitive that can overwrites arrays that have no further use."""
    # The last node that may read a value's memory, through any view.
    last = dict.fromkeys(program.outputs, len(program.nodes))
    for i, node in reversed([*enumerate(program.nodes)]):
        shared = node.operands[:1] if node.is_view else {*node.operands} if may_alias(node) else ()
        until = max([i, *(last.get(y, i) for y in node.results)])
        for x in node.operands:
            last[x] = max(last.get(x, i), until if x in shared else i)
    owner, nodes = owners(program.nodes), []
    base: dict[Value, Value] = {}
    for i, node in enumerate(program.nodes):
        if node.is_view:
            base[node.results[0]] = base.get(node.args[0], node.args[0])
        if node.primitive.overwriting:
            twin, positions = node.primitive.overwriting
            spent = [node.args[at] for at in positions if at is not None]
            read = Counter(base.get(x, x) for x in node.operands)
            mine = (x.donated or owner.get(x) is x for x in spent)
            if all(mine) and all(last[x] == i and read[x] == 1 for x in spent):
                node = node._replace(primitive=twin)
        nodes.append(node)
    return dataclasses.replace(program, nodes=nodes)
