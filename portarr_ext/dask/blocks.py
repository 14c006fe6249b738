"""Cutting an array into blocks that may overlap, and adding such blocks back together."""

import itertools
import math
import uuid
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import dask.array as da
import numpy as np
from dask.base import tokenize
from dask.highlevelgraph import HighLevelGraph

from portarr import ArgumentError
from portarr.plugin import Array, Host

Ranges: TypeAlias = Sequence[tuple[int, int]]
"""The start and stop of each block along one axis."""


def meta(ndim: int, dtype: Any) -> Host:
    """What a chunk looks like. Dask would otherwise run the function to find out."""
    return np.empty((0,) * ndim, dtype)


def key(x: Array, at: tuple[int, ...]) -> tuple[Any, ...]:
    """The graph's name for a chunk of `x`. A 0-d array has the same one everywhere."""
    return (x.name, *at) if x.ndim else (x.name,)


def from_tasks(
    label: str,
    task: Callable[[tuple[int, ...]], Any],
    sources: Sequence[Array],
    chunks: tuple[tuple[int, ...], ...],
    dtype: Any,
) -> Array:
    """The array whose chunk at each index is `task(index)`.

    An optimiser step makes several for each parameter, and `map_blocks` takes milliseconds.
    """
    name = f"{label}-{uuid.uuid4().hex}"
    layer = {(name, *at): task(at) for at in np.ndindex(*map(len, chunks))}
    graph = HighLevelGraph.from_collections(name, layer, dependencies=sources)
    return da.Array(graph, name, chunks, meta=meta(len(chunks), dtype))


def chunk_ranges(x: Array) -> list[Ranges]:
    """Where the chunks of `x` lie."""
    if math.isnan(x.size):
        raise ArgumentError(f"the shape {x.shape} is not known; call compute_chunk_sizes() first")
    return [list(itertools.pairwise([0, *itertools.accumulate(sizes)])) for sizes in x.chunks]


def sizes_of(ranges: Sequence[Ranges]) -> tuple[tuple[int, ...], ...]:
    """Ranges as Dask's `chunks`."""
    return tuple(tuple(stop - start for start, stop in axis) for axis in ranges)


def gather(x: Array, wanted: Sequence[Ranges]) -> Array:
    """An array with one chunk for each of the wanted blocks of `x`."""
    return _regroup(x, chunk_ranges(x), wanted, add=False)


def solid(x: Array) -> Array:
    """`x` without the empty chunks that a mask leaves, which Dask cannot broadcast or reduce."""
    return gather(x, [[r for r in axis if r[0] < r[1]] or [(0, 0)] for axis in chunk_ranges(x)])


def scatter(blocks: Array, held: Sequence[Ranges], like: Array) -> Array:
    """The sum of blocks that lie at `held`, chunked as `like` is: the transpose of `gather`."""
    return _regroup(blocks, held, chunk_ranges(like), add=True)


def _overlaps(held: Ranges, start: int, stop: int) -> list[tuple[int, slice, slice]]:
    """Each held block that meets a range, and where they meet: in the block, and in the range."""
    return [
        (i, slice(low - first, high - first), slice(low - start, high - start))
        for i, (first, last) in enumerate(held)
        if (low := max(first, start)) < (high := min(last, stop))
    ]


def _regroup(x: Array, held: Sequence[Ranges], wanted: Sequence[Ranges], add: bool) -> Array:
    if list(held) == list(wanted):
        return x
    name = f"portarr-regroup-{tokenize(x, held, wanted, add)}"
    chunks = sizes_of(wanted)
    overlaps = [
        [_overlaps(have, *bounds) for bounds in want]
        for have, want in zip(held, wanted, strict=True)
    ]
    layer: dict[Any, Any] = {}
    for index in np.ndindex(*map(len, wanted)):
        parts: list[Any] = []
        places = []
        for piece in itertools.product(*(axis[i] for axis, i in zip(overlaps, index, strict=True))):
            source, part, place = zip(*piece, strict=True)
            # A task of its own, so that a worker sends its neighbour the border and not the chunk.
            parts.append((f"part-{name}", *index, len(parts)))
            layer[parts[-1]] = da.chunk.getitem, (x.name, *source), part
            places.append(place)
        shape = tuple(sizes[i] for sizes, i in zip(chunks, index, strict=True))
        layer[name, *index] = _assemble, parts, places, shape, x.dtype, add
    graph = HighLevelGraph.from_collections(name, layer, dependencies=[x])
    return da.Array(graph, name, chunks, meta=meta(x.ndim, x.dtype))


def _assemble(
    parts: list[Host], places: list[Any], shape: tuple[int, ...], dtype: Any, add: bool
) -> Host:
    if len(parts) == 1 and parts[0].shape == shape:
        return parts[0]
    block = (np.zeros if add else np.empty)(shape, dtype)
    for part, place in zip(parts, places, strict=True):
        if add:
            block[place] += part
        else:
            block[place] = part
    return block
