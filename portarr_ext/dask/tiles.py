"""Sharing the windows of a pool or `conv` among tasks, each with all the input that it reads."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import dask.array as da

from portarr.plugin import Array, Axis, Host, Window
from portarr_ext.dask.blocks import Ranges, chunk_ranges, meta

# How many windows of an uneven axis may each be a task, for every chunk along it.
_LONE_WINDOWS = 8


class Tile(NamedTuple):
    """A run of windows along one axis."""

    windows: tuple[int, int]
    reads: tuple[int, int]
    axis: Axis
    """The same windows, as they lie in the part that they read."""


def _sliding(axis: Axis, borders: Sequence[int]) -> list[Tile]:
    """A tile for the windows that start in each chunk. The end tiles get those in the padding."""
    firsts = {-(-(border + axis.before) // axis.stride) for border in borders}
    cuts = [o for o in firsts if o < axis.out and o * axis.stride - axis.before < axis.length]
    tiles = []
    for first, last in itertools.pairwise([0, *sorted(cuts), axis.out]):
        start = first * axis.stride - axis.before
        stop = start + (last - first - 1) * axis.stride + axis.span
        low, high = max(start, 0), min(max(stop, 1), axis.length)
        after = min(max(stop - high, 0), axis.after)
        local = axis._replace(length=high - low, out=last - first, before=low - start, after=after)
        tiles.append(Tile((first, last), (low, high), local))
    return tiles


def _uneven(axis: Axis, borders: Sequence[int]) -> list[Tile]:
    """The pattern of an adaptive pool can be cut only where it repeats, or into lone windows."""
    length, out = axis.length, axis.out
    period = out // math.gcd(length, out)
    if borders and out <= _LONE_WINDOWS * (len(borders) + 1):
        cuts = set(range(out))
    else:
        cuts = {border * out // length // period * period for border in borders}
    tiles = []
    for first, last in itertools.pairwise(sorted({0, *cuts, out})):
        low, high = first * length // out, -(-last * length // out)
        local = axis._replace(length=high - low, out=last - first)
        if last - first == 1:
            local = Axis(high - low, 1, high - low, high - low)
        tiles.append(Tile((first, last), (low, high), local))
    return tiles


class Tiling:
    """The tasks of one call. Given the result's count of `channels`, each task has all of them."""

    def __init__(self, x: Array, window: Window, channels: int | None = None) -> None:
        self.reads: list[Ranges] = chunk_ranges(x)
        self.writes = self.reads.copy()
        self._channels_last = window.channels_last
        self._axes: dict[int, list[Axis]] = {}
        for position, axis in window.placed():
            borders = [start for start, _ in self.reads[position] if start]
            tiles = (_uneven if axis.uneven else _sliding)(axis, borders)
            self.reads[position] = [tile.reads for tile in tiles]
            self.writes[position] = [tile.windows for tile in tiles]
            self._axes[position] = [tile.axis for tile in tiles]
        if channels is not None:
            self.reads[window.channel_axis] = [(0, x.shape[window.channel_axis])]
            self.writes[window.channel_axis] = [(0, channels)]

    def map(
        self,
        name: str,
        work: Callable[..., Host],
        arrays: Sequence[Array],
        chunks: tuple[tuple[int, ...], ...],
        dtype: Any,
    ) -> Array:
        """`work(*blocks, window)` for each tile, on gathered arrays. Extra axes come last."""
        return da.map_blocks(
            functools.partial(_on_tile, work, self._axes, self._channels_last),
            *arrays,
            token=name,
            chunks=chunks,
            new_axis=list(range(len(self.reads), len(chunks))) or None,
            meta=meta(len(chunks), dtype),
        )


def _on_tile(
    work: Callable[..., Host],
    axes: dict[int, list[Axis]],
    channels_last: bool,
    *blocks: Host,
    block_id: tuple[int, ...] = (),
) -> Host:
    local = tuple(along[block_id[position]] for position, along in axes.items())
    return work(*blocks, Window(local, channels_last))
