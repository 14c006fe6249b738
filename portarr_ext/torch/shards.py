"""Rows of DTensors: a kernel on each rank's shard, unless the body reduces."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

import torch

from portarr.plugin import (
    Array,
    Arrays,
    Executable,
    Program,
    Rows,
    Runner,
    on_pieces,
    only_groups,
    overlaps,
)
from portarr_ext.torch.distributed import (
    check_one_mesh,
    from_shard,
    is_distributed,
    library,
    placed,
    replicating,
)


def declines(program: Program, inputs: Arrays) -> str | None:
    """Why a program of DTensors cannot be a plan, in which its groups of rows may write."""
    if not only_groups(program):
        return "kernels take only plain dense tensors"
    if torch.is_grad_enabled() and any(x.requires_grad for x in inputs):
        return "autograd must see the collectives"
    if any(x.donated for x in program.inputs) and any(overlaps([*map(_local, inputs)])):
        return "some shards share memory"
    return None


def prepare(program: Program, inputs: Arrays) -> Executable:
    planned, run, _, _ = Runner().prepare(program, inputs)
    groups = [(x.primitive, x.args[1:]) for x in planned.nodes if isinstance(x.primitive, Rows)]

    def checked(*arrays: Array) -> Arrays:
        given = dict(zip(planned.inputs, arrays, strict=True))
        for group, values in groups:  # all of them, before any writes
            for row in group.table(values):
                check_one_mesh(given[x] for x in row if x in given)
        return run(*arrays)

    if all(_suits_shards(group) for group, _ in groups):
        return Executable(planned, checked, "a fused kernel on each rank's shard", "kernel")
    return Executable(planned, checked, "DTensor's own functions and collectives", "native")


def _suits_shards(group: Rows) -> bool:
    body = group.elementwise_body
    return bool(body and len(group.passes()) == 1 and all(y.type.shape for y in body.outputs))


def rows(group: Rows, function: Callable[..., Arrays], table: Sequence[Arrays]) -> list[Arrays]:
    """`Runner.rows`, for a table that has DTensors."""
    leads, rows = [], []
    for row, shape in zip(table, group.shapes, strict=True):
        check_one_mesh(row)
        leads.append(lead := next((x for x in row if x.shape == shape), row[0]))
        rows.append([placed(x, lead) if x.shape in (shape, ()) else x for x in row])
    followed = torch.is_grad_enabled() and any(x.requires_grad for row in rows for x in row)
    pairs = zip(rows, group.shapes, strict=True)
    broadcasts = any(x.shape not in (shape, ()) for row, shape in pairs for x in row)
    if _suits_shards(group) and not (followed or broadcasts):
        return _on_shards(group, rows, leads)
    with replicating([*filter(is_distributed, leads)]):
        results = [function(*row) for row in rows]
    return [[share] for share in _added(y for (y,) in results)] if group.total else results


def _added(shares: Iterable[Array]) -> list[Array]:
    """A sum for each way of being placed, so that each takes one collective."""
    alike = defaultdict(list)
    for x in shares:
        alike[(x.device_mesh, x.placements) if is_distributed(x) else None].append(x)
    return [sum(others, first) for first, *others in alike.values()]


def _on_shards(group: Rows, table: Sequence[Arrays], leads: Arrays) -> list[Arrays]:
    body: Program = group.elementwise_body  # type: ignore[assignment]
    if len(body.inputs) > len(table[0]):
        table = [[_positions(lead), *row] for row, lead in zip(table, leads, strict=True)]
    shards = [[*map(_local, row)] for row in table]
    held = [n for n, lead in enumerate(leads) if _local(lead).numel()]  # a shard may be empty
    made = dict(zip(held, on_pieces(body, [shards[n] for n in held], group), strict=True))
    results: list[Arrays] = []
    for n, (row, parts, lead) in enumerate(zip(table, shards, leads, strict=True)):
        written = {id(part): x for part, x in zip(parts, row, strict=True)}
        results.append([_whole(y, lead, written.get(id(y))) for y in made.get(n) or body(*parts)])
    return results


def _local(x: Array) -> Array:
    return x.to_local() if is_distributed(x) else x


def _whole(y: Array, like: Array, overwritten: Array | None) -> Array:
    """The DTensor of which `y` is this rank's shard."""
    if overwritten is not None:
        torch.autograd.graph.increment_version(overwritten)  # which is apart from its shard's
        return overwritten
    if not is_distributed(like):
        return y
    return from_shard(y, like.device_mesh, like.placements, like.shape)


def _positions(like: Array) -> Array:
    """Each element's position in the whole array, of which this rank makes only its shard."""
    index, shape = like.new_zeros((), dtype=torch.int32), like.shape
    for axis, size in enumerate(shape):
        steps = torch.arange(size, dtype=torch.int32, device=like.device)
        steps = steps.mul(math.prod(shape[axis + 1 :])).view(-1, *[1] * len(shape[axis + 1 :]))
        whole = steps.expand(shape)
        if is_distributed(like):
            whole = placed(library().DTensor.from_local(whole, like.device_mesh), like)
        index = index + whole
    return index
