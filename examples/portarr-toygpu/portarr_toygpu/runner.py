"""Programs on toygpu. Each run of elementwise nodes becomes one of its fused kernels."""

import dataclasses
import itertools

import toygpu
from portarr.plugin import PRIMITIVES, Kernels, Node, Program, Runner, Slot, Value


class ToyRunner(Runner):
    def with_kernels(self, program: Program) -> Program:
        nodes: list[Node] = []
        for fusable, group in itertools.groupby(program.nodes, _is_fusable):
            run = [*group]
            nodes += [_fused(program, run)] if fusable else run
        return dataclasses.replace(program, nodes=nodes)


def _is_fusable(node: Node) -> bool:
    name = node.primitive.name  # which a user's operation may have too
    listed = name in toygpu.FUSABLE and node.primitive is PRIMITIVES[name]
    return listed and node.results[0].type.dtype == "float32"


def _fused(program: Program, run: list[Node]) -> Node:
    """One node that gives whatever the rest of the program reads of this run."""
    made = [node.results[0] for node in run]
    inputs = [*dict.fromkeys(x for node in run for x in node.operands if x not in made)]
    others = [node for node in program.nodes if not set(made).intersection(node.results)]
    read = dataclasses.replace(program, nodes=others).read
    outputs = [y for y in made if y in read]
    registers = {x: number for number, x in enumerate([*inputs, *made])}
    steps = [
        (node.primitive.name, [registers[x] if type(x) is Value else float(x) for x in node.args])
        for node in run
    ]
    function = toygpu.fused(steps, [registers[y] for y in outputs])
    kernels = Kernels("toy_kernel", Program(program.site, inputs, run, outputs), function)
    return Node(kernels, tuple(inputs), tuple(outputs), (Slot,) * len(outputs), run[-1].line)
