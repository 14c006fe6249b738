"""Cutting a program's elementwise work into fused kernels."""

import dataclasses
import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from portarr.dispatch.dtypes import FLOATING, HALF, wide_dtype
from portarr.dispatch.interpreter import Slot, opens_interpreter
from portarr.fusion.compiler import choose, compilers
from portarr.fusion.fuse import fused_call
from portarr.fusion.graph import ELEMENTWISE, INTEGER_OPERATIONS, ON_INTEGERS
from portarr.fusion.launched import Launched
from portarr.fusion.table import program_compilers
from portarr.fusion.trace import Tracer, Untraceable
from portarr.primitives import elementwise, shapes
from portarr.program.program import Node, Program, Value

_MOST_NODES = 200
_FILLING = {shapes.full, shapes.broadcast_to}


@dataclass(eq=False)
class _Region:
    shape: tuple[int, ...]
    dtype: str | None
    """What it computes in; None while it has only booleans and integers."""
    nodes: list[tuple[int, Node]]


def _computes_in(node: Node, integers: bool) -> set[str] | None:
    """The floating dtype that a node computes in, if it has one; None if no kernel holds it."""
    primitive, dtypes = node.primitive, {x.type.dtype for x in (*node.operands, *node.results)}
    known = ON_INTEGERS if "int32" in dtypes else ELEMENTWISE
    if primitive is elementwise.astype:
        made = node.results[0].type.dtype
        # A kernel rounds only what it stores, and libraries differ on floats that fit no int32.
        if made in HALF or (made == "int32" and dtypes & FLOATING):
            return None
    elif primitive not in _FILLING and not (primitive.elementwise and primitive.name in known):
        return None
    exact = {"bool", "int32"} if integers else {"bool"}
    wide = set(map(wide_dtype, dtypes - exact))
    return wide if wide <= FLOATING and len(wide) <= 1 else None


def _grouped(nodes: list[Node], integers: bool) -> Iterator[Node | _Region]:
    """The nodes, with connected elementwise ones of one shape put off until they are needed."""
    region_of: dict[Value, _Region] = {}
    waiting: dict[_Region, None] = {}

    def due(regions: Any) -> Iterator[_Region]:
        for region in list(regions):
            del waiting[region]
            for _, node in region.nodes:
                del region_of[node.results[0]]
            yield region

    for position, node in enumerate(nodes):
        read = dict.fromkeys(region_of[x] for x in node.operands if x in region_of)
        if (dtypes := _computes_in(node, integers)) is None:
            yield from due(waiting if node.primitive.overwriting else read)
            yield node
            continue
        own = _Region(node.results[0].type.shape, next(iter(dtypes), None), [(position, node)])
        for region in read:
            agree = own.dtype is None or region.dtype in (own.dtype, None)
            room = len(own.nodes) + len(region.nodes) <= _MOST_NODES
            if agree and room and region.shape == own.shape:
                del waiting[region]
                small, own = sorted((region, own), key=lambda one: len(one.nodes))
                own.dtype = own.dtype or small.dtype
                own.nodes += small.nodes
                region_of.update((other.results[0], own) for _, other in small.nodes)
            else:
                yield from due([region])
        region_of[node.results[0]], waiting[own] = own, None
    yield from due(waiting)


def fused(program: Program, placeholder: Callable[[Value], Any]) -> Program:
    """The program with one node for each region that a compiler takes, and that is worth it.

    A compiler that lowers whole programs does so. Any other is given elementwise graphs.
    """
    if not (own := compilers.get(program.site.backend.name)):
        return program
    for compiler in program_compilers(*program.site):
        if whole := compiler.segmented(program):
            return whole
    uses = Counter([*program.outputs, *(x for node in program.nodes for x in node.operands)])
    nodes: list[Node] = []
    for item in _grouped(program.nodes, any(one.operations >= INTEGER_OPERATIONS for one in own)):
        if isinstance(item, Node):
            nodes.append(item)
            continue
        inside = [node for _, node in sorted(item.nodes, key=lambda pair: pair[0])]
        kernel = _kernel(program, item, inside, uses, placeholder)
        nodes += inside if kernel is None else [kernel]
    return dataclasses.replace(program, nodes=nodes)


@opens_interpreter
def _kernel(
    program: Program,
    region: _Region,
    nodes: list[Node],
    uses: Counter[Value],
    placeholder: Callable[[Value], Any],
) -> Node | None:
    backend, shape = program.site.backend, region.shape
    saved = (len(nodes) - 1) * math.prod(shape)
    if saved < min(one.repays for one in compilers[backend.name]):
        return None
    made, read = [node.results[0] for node in nodes], [x for n in nodes for x in n.operands]
    inputs = [x for x in dict.fromkeys(read) if x not in made]
    outputs = [y for y in made if uses[y] > read.count(y)]
    if not shape or not any(x.type.shape for x in inputs):
        return None
    if region.dtype is None and all(x.type.dtype == "bool" for x in (*made, *read)):
        return None
    dtype = region.dtype or "float32"
    try:
        with Tracer(backend, program.site.place, dtype, shape, "constants") as tracer:
            given = [tracer.input(x.type.dtype, x.type.shape and shape) for x in inputs]
            results = Program(program.site, inputs, nodes, outputs)(*given)
            pairs = zip(results, outputs, strict=True)
            graph = tracer.graph([(tracer.output(y, shape), own.type.dtype) for y, own in pairs])
    except Untraceable:
        return None
    names = "_".join(dict.fromkeys(node.primitive.name for node in nodes))
    launched = Launched(f"fused_{names}"[:60], graph, tracer.scalars, shape, fused_call)
    compiler = choose(backend, launched.launch([*map(placeholder, inputs)]))[0]
    if compiler is None or saved < compiler.repays:
        return None
    return Node(launched, tuple(inputs), tuple(outputs), (Slot,) * len(outputs), nodes[-1].line)
