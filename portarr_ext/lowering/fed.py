"""Finding the products that are fed by elementwise work whose result is better never stored."""

import dataclasses
import math
from collections import Counter
from collections.abc import Hashable, Mapping
from typing import NamedTuple

from portarr.dispatch.op import Op
from portarr.plugin import COMPLEX, FLOATING, HALF, Nested, Node, Program, Value, host_dtype
from portarr_ext.lowering.terms import CHEAP

FEW_ROWS = 4
"""A region keeps a sum for each of so many rows, which share each weight that it computes."""
VIEWS = frozenset({"reshape", "permute_dims", "broadcast_to", "stop_gradient"})
_PRODUCTS = frozenset({"matmul", "batched_matmul", "linear"})
_ON_INTEGERS = frozenset({"floor_divide", "remainder"})
_FEWEST_ELEMENTS = 1 << 10
_MANY_COLUMNS = 16
_MOST_STEPS = 64
_MOST_PACKED = 16
"""Of the weights in one element. Work on a yet smaller array, such as the scales, stays outside."""


class FedProduct(Nested):
    """A product, which is its body's last node, with the nodes that compute one of its operands."""

    def __init__(self, body: Program, position: int) -> None:
        super().__init__("fed_product")
        self.bodies, self.position = (body,), position


class _Feed(NamedTuple):
    nodes: list[Node]
    roots: list[Value]
    """What those nodes read, and none of them makes."""


def with_fed_products(program: Program) -> Program:
    """The program in which such products have their own copy of the work that feeds them.

    That is where the work reads fewer bytes than it makes, as the unpacking of weights does, or
    where each element would be read back only once.
    """
    makers: dict[Value, Node] = {}
    uses = Counter([x for node in program.nodes for x in node.operands] + program.outputs)
    cheap: dict[Hashable, bool] = {}
    primitives: dict[Hashable, FedProduct] = {}
    nodes, absorbed, computed = list[Node](), set[Value](), set[Value]()
    for node in program.nodes:
        primitive = node.primitive
        if (is_cheap := cheap.get(node.pattern)) is None:
            is_cheap = cheap[node.pattern] = _is_cheap(node)
        if is_cheap:
            makers[node.results[0]] = node
            # A view of what nothing cheap computes, such as a weight, feeds no work to a product.
            if primitive.name not in VIEWS or node.args[0] in computed:
                computed.add(node.results[0])
        elif isinstance(primitive, Op) and primitive.ours and primitive.name in _PRODUCTS:
            fed_sides = [i for i in (1, 0) if node.args[i] in computed and _has_lines(node, i)]
            for position in sorted(fed_sides, key=lambda i: -_size(node.args[i])):
                feed = _feed(node.args[position], makers)
                if feed and _repays(node, position, feed, uses):
                    others = [x for x in node.operands if x is not node.args[position]]
                    inputs = [*dict.fromkeys([*feed.roots, *others])]
                    body = Program(program.site, inputs, [*feed.nodes, node], [*node.results])
                    fed = primitives.setdefault((body.key, position), FedProduct(body, position))
                    node = node._replace(primitive=fed, args=tuple(inputs))
                    absorbed.update(inner.results[0] for inner in feed.nodes)
                    break
        elif isinstance(primitive, Nested) and any(map(_has_product, primitive.bodies)):
            node = node.with_bodies(with_fed_products)
        nodes.append(node)
    if not absorbed:
        return dataclasses.replace(program, nodes=nodes)
    needed, kept = set(program.outputs), []
    for node in reversed(nodes):
        if absorbed.isdisjoint(node.results) or not needed.isdisjoint(node.results):
            needed.update(node.operands)
            kept.append(node)
    return dataclasses.replace(program, nodes=kept[::-1])


def _has_product(program: Program) -> bool:
    return any(primitive.name in _PRODUCTS for primitive in program.primitives())


def _size(x: Value) -> int:
    return math.prod(x.type.shape)


def _bytes(x: Value) -> int:
    return _size(x) * host_dtype(x.type.dtype).itemsize


def _is_cheap(node: Node) -> bool:
    name = node.primitive.name
    if name in _ON_INTEGERS:
        known = node.results[0].type.dtype not in FLOATING
    elif name == "concat":
        known = len({x.type for x in node.operands}) == 1
    else:
        known = name in CHEAP or name in VIEWS or name == "divide"
    if not known or node.primitive.raises or isinstance(node.primitive, Op):
        return False
    return not any(x.type.dtype in COMPLEX for x in (*node.operands, *node.results))


def _takes_no_work(node: Node) -> bool:
    """Whether it is a view, or only widens half precision as any load does."""
    if node.primitive.name == "astype":
        return node.args[0].type.dtype in HALF and node.args[1] == "float32"
    return node.primitive.name in VIEWS


def _feed(operand: Value, makers: Mapping[Value, Node]) -> _Feed | None:
    """The cheap nodes that compute an operand from some array that has nearly as many elements."""
    size = _size(operand)
    if operand not in makers or operand.type.dtype not in FLOATING:
        return None
    nodes: dict[Value, Node] = {}
    roots: dict[Value, None] = {}
    waiting: list[Value | Node] = [operand]  # a node waits behind its operands
    steps = 0
    while waiting and steps <= _MOST_STEPS:
        if isinstance(x := waiting.pop(), Node):
            nodes[x.results[0]] = x
        elif x not in makers or _MOST_PACKED * _size(x) < size:
            roots[x] = None
        else:
            waiting += makers[x], *reversed(makers[x].operands)
            steps += 1
    if steps > _MOST_STEPS or all(map(_takes_no_work, nodes.values())):
        return None
    is_outer = all(_MOST_PACKED * _size(x) < size for x in roots)
    return None if is_outer else _Feed([*nodes.values()], [*roots])


def _lines_and_uses(product: Node, position: int) -> tuple[int, int]:
    """How many rows or columns of the result an operand has, and how often each element is used."""
    operand, (result,) = product.args[position], product.results
    uses_of_each = _size(result) * product.args[0].type.shape[-1] // _size(operand)
    return result.type.shape[position - 2], uses_of_each


def _has_lines(product: Node, position: int) -> bool:
    """The operand's lines will be a tile's columns, which a left operand's are not otherwise."""
    if _size(product.args[position]) < _FEWEST_ELEMENTS:
        return False
    lines, uses_of_each = _lines_and_uses(product, position)
    return lines >= min(uses_of_each, _MANY_COLUMNS if position else math.inf)


def _repays(product: Node, position: int, feed: _Feed, uses: Mapping[Value, int]) -> bool:
    operand, (lines, uses_of_each) = product.args[position], _lines_and_uses(product, position)
    if sum(product.operands.count(node.results[0]) for node in feed.nodes) > 1:
        return False
    if 3 * sum(map(_bytes, feed.roots)) <= 2 * _bytes(operand):
        return True
    is_read_once = all(uses[node.results[0]] == 1 for node in feed.nodes)
    return is_read_once and uses_of_each <= FEW_ROWS < lines
