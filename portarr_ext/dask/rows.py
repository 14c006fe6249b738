"""A body on chunks: the host's kernel in each, and one more pass for each depth of reductions."""

import functools
import itertools
import operator
from collections.abc import Sequence
from typing import Any

import dask.array as da
import numpy as np

from portarr.plugin import (
    Array,
    Arrays,
    Host,
    Program,
    Rows,
    Site,
    backend_of,
    host_dtype,
    on_pieces,
)
from portarr_ext.dask.blocks import Ranges, chunk_ranges, from_tasks, key

_COMBINE: dict[str, Any] = {"sum": np.sum, "max": np.max, "min": np.min, "any": np.any}


def in_chunks(group: Rows, body: Program, row: Arrays, shape: tuple[int, ...]) -> Arrays:
    """The results of the group's `elementwise_body` for one row."""
    lead = next((x for x in row if x.shape == shape), None)
    chunks = (da.empty(shape, dtype=np.int32) if lead is None else lead).chunks
    if len(body.inputs) > len(row):
        row = [_positions(shape, chunks), *row]
    known = {
        value: _chunked(x, shape, chunks) if value.type.shape else x
        for value, x in zip(body.inputs, row, strict=True)
    }
    for program in group.passes():
        arrays, makers = [known[x] for x in program.inputs], _makers(program)
        over_chunks = any(x.type.shape for x in program.inputs)
        fused = _fused(program, arrays, chunks if over_chunks else ())
        for i, y in enumerate(program.outputs):
            if over_chunks and not y.type.shape:
                known[y] = _reduced(fused, i, makers[y], y.type.dtype)
            else:
                known[y] = _output(fused, i, y.type.dtype)
    return [known[y] for y in body.outputs]


def _makers(program: Program) -> dict[Any, str]:
    return {node.results[0]: node.primitive.name for node in program.nodes}


def _chunked(x: Array, shape: tuple[int, ...], chunks: Any) -> Array:
    x = x if x.shape == shape else da.broadcast_to(x, shape)
    return x if x.chunks == chunks else x.rechunk(chunks)


def _on_chunk(program: Program, *chunks: Host) -> Arrays:
    row = [np.asarray(chunk) for chunk in chunks]  # a 0-d chunk may be a scalar
    return on_pieces(program, [row])[0] if row else program()


def _fused(program: Program, row: Sequence[Array], chunks: Any) -> Array:
    """An array of which each chunk is a list of the outputs' chunks."""
    on_host = program.placed(Site(backend_of(np.empty(0)), ""))
    work = functools.partial(_on_chunk, on_host)
    return from_tasks("fused", lambda at: (work, *(key(x, at) for x in row)), row, chunks, bool)


def _output(fused: Array, i: int, dtype: str) -> Array:
    return from_tasks(
        "output",
        lambda at: (operator.getitem, key(fused, at), i),
        [fused],
        fused.chunks,
        host_dtype(dtype),
    )


def _combine(op: str, i: int, parts: list[list[Host]]) -> Host:
    return np.asarray(_COMBINE[op]([part[i] for part in parts]), parts[0][i].dtype)


def _reduced(fused: Array, i: int, op: str, dtype: str) -> Array:
    held = [[n for n, size in enumerate(sizes) if size] for sizes in fused.chunks]
    keys = [key(fused, at) for at in itertools.product(*held)]
    work = functools.partial(_combine, op, i)
    return from_tasks(op, lambda _: (work, keys), [fused], (), dtype)


def _positions_in(shape: tuple[int, ...], block: Ranges) -> Host:
    index: Host = np.zeros((), np.int32)
    for size, (start, stop) in zip(shape, block, strict=True):
        index = index[..., None] * size + np.arange(start, stop, dtype=np.int32)
    return index


def _positions(shape: tuple[int, ...], chunks: Any) -> Array:
    """Each element's position in the whole array."""
    ranges = chunk_ranges(da.empty(shape, chunks=chunks))

    def task(at: tuple[int, ...]) -> Any:
        return (functools.partial(_positions_in, shape, [*map(operator.getitem, ranges, at)]),)

    return from_tasks("index", task, [], chunks, np.int32)
