"""Fused graphs on DTensors: torch's own compilers on each shard, unless the graph reduces."""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Literal

import torch

from portarr.fusion import Columns, Compiler, Graph, Launch, evaluate, register_compiler
from portarr.fusion.compiler import NOT_MINE, choose
from portarr.fusion.graph import OPERATIONS, index_as_input, indexed
from portarr.fusion.table import stages
from portarr.plugin import Array
from portarr_ext.torch import backend
from portarr_ext.torch.distributed import (
    any_distributed,
    check_one_mesh,
    from_shard,
    gathered,
    is_distributed,
    library,
    placed,
)


def _index(shape: tuple[int, ...], like: Array) -> Array:
    """Each element's position in the whole array, of which this rank makes only its shard."""
    index = like.new_zeros((), dtype=torch.int32)
    for axis, size in enumerate(shape):
        steps = torch.arange(size, dtype=torch.int32, device=like.device)
        steps = steps.mul(math.prod(shape[axis + 1 :])).view(-1, *[1] * len(shape[axis + 1 :]))
        whole = steps.expand(shape)
        if is_distributed(like):
            whole = placed(library().DTensor.from_local(whole, like.device_mesh), like)
        index = index + whole
    return index


def _with_index(launch: Launch) -> Launch:
    if not indexed(launch.graph):
        return launch
    index = [*map(_index, launch.shapes, launch.columns[launch.graph.lead])]
    graph = index_as_input(launch.graph)
    return dataclasses.replace(launch, graph=graph, columns=[*launch.columns, index])


def _rows(launch: Launch) -> list[list[Array]]:
    lead = launch.graph.lead
    return [[placed(x, row[lead]) for x in row] for row in zip(*launch.columns, strict=True)]


def _evaluated(graph: Graph, row: Sequence[Array], scalars: Sequence[float]) -> list[Array]:
    options = {"dtype": backend.dtype(graph.dtype), "device": row[graph.lead].device}
    return evaluate(graph, backend, row, [torch.full((), s, **options) for s in scalars])


def _total(terms: Sequence[Array]) -> Array:
    """The sum as a plain tensor, with one collective for each way of being placed."""
    alike = defaultdict(list)
    for x in terms:
        alike[(x.device_mesh, x.placements) if is_distributed(x) else None].append(x)
    sums: list[Array] = [sum(group[1:], group[0]) for group in alike.values()]
    return sum(map(gathered, sums))


class Collective(Compiler):
    name = "DTensor's own functions and collectives"
    operations = OPERATIONS
    kind: Literal["native", "kernel"] = "native"

    def declines(self, launch: Launch) -> str | None:
        if not any(map(any_distributed, launch.columns)):
            return NOT_MINE
        for row in zip(*launch.columns, strict=True):
            check_one_mesh(row)
        return None

    def run(self, launches: Sequence[Launch]) -> list[Columns]:
        results: list[Columns] = []
        for launch in map(_with_index, launches):
            graph, rows = launch.graph, _rows(launch)
            made = [_evaluated(graph, row, launch.scalars) for row in rows]
            if graph.total:
                results.append([[_total([y for (y,) in made])]])
                continue
            laid_out = (
                [placed(y, row[graph.lead]) for y in outputs]
                for row, outputs in zip(rows, made, strict=True)
            )
            results.append(list(zip(*laid_out, strict=True)))
        return results


class OnShards(Collective):
    name = "a fused kernel on each rank's shard"
    kind = "kernel"

    def declines(self, launch: Launch) -> str | None:
        if reason := super().declines(launch):
            return reason
        graph = launch.graph
        if len(stages(graph)) > 1 or any(
            graph.nodes[output.node].uniform for output in graph.outputs
        ):
            return "the graph reduces over a whole array, or has a 0-d result"
        if torch.is_grad_enabled() and any(x.requires_grad for c in launch.columns for x in c):
            return "autograd must see the collectives"
        return None

    def run(self, launches: Sequence[Launch]) -> list[Columns]:
        if any(launch.graph.total for launch in launches):  # a step's global norm
            return super().run(launches)
        shards = [_Shards(_with_index(launch)) for launch in launches]
        chosen = {shard.compiler for shard in shards if shard.launch.shapes}
        made: dict[_Shards, Columns] = {}
        for compiler in filter(None, chosen):
            taken = [shard for shard in shards if shard.compiler is compiler]
            for shard in taken if len(chosen) > 1 else ():  # another may yet read these inputs
                shard.launch.into = (None,) * len(shard.launch.into)
            made |= zip(taken, compiler.run([shard.launch for shard in taken]), strict=True)
        return [shard.results(made.get(shard)) for shard in shards]


class _Shards:
    """This rank's part of a launch."""

    def __init__(self, whole: Launch) -> None:
        graph = whole.graph
        self.rows = _rows(whole)
        self.parts = [[x.to_local() if is_distributed(x) else x for x in row] for row in self.rows]
        held = [row for row in self.parts if row[graph.lead].numel()]  # a shard may be empty
        shapes = [tuple(row[graph.lead].shape) for row in held]
        self.launch = Launch(
            graph, list(zip(*held, strict=True)), shapes, whole.scalars, whole.into
        )
        self.compiler = choose(backend, self.launch)[0] if held else None

    def results(self, made: Columns | None) -> Columns:
        """The outputs as DTensors, from what the compiler made, if there was one."""
        graph, results = self.launch.graph, []
        fused = zip(*made or (), strict=True)
        for row, parts in zip(self.rows, self.parts, strict=True):
            if made and parts[graph.lead].numel():
                outputs = list(next(fused))
            else:
                outputs = _evaluated(graph, parts, self.launch.scalars)
            for i, slot in enumerate(self.launch.into):
                if slot is not None and outputs[i] is parts[slot]:
                    outputs[i] = row[slot]
                    torch.autograd.graph.increment_version(row[slot])  # apart from its shard's
                else:
                    outputs[i] = _whole(outputs[i], row[graph.lead])
            results.append(outputs)
        return list(zip(*results, strict=True))


def _whole(y: Array, like: Array) -> Array:
    """The DTensor of which `y` is this rank's shard."""
    if not is_distributed(like):
        return y
    return from_shard(y, like.device_mesh, like.placements, like.shape)


register_compiler("torch", Collective())
register_compiler("torch", OnShards())
