"""Pools, `conv` and `attention` on DTensors: each rank runs the operation on its own samples.

DTensor has no rule for several of these, and its rule for a `conv` sharded in space is wrong.
"""

from collections.abc import Callable, Collection
from typing import Any

import torch

import portarr as pa
from portarr.plugin import Array, Window, operation_of, route
from portarr_ext.pools import GRADIENTS
from portarr_ext.torch.distributed import (
    check_one_mesh,
    from_shard,
    is_distributed,
    library,
    redistributed,
)


class _Split:
    """The sharding of `lead` along the axes in `free`. Along any other, it is gathered."""

    def __init__(self, lead: Array, free: Collection[int], *others: Array) -> None:
        check_one_mesh(x for x in (lead, *others) if x is not None)
        self.lead = lead
        self.axes = [p.dim if p.is_shard() and p.dim in free else None for p in lead.placements]

    def _placements(self, axes: Collection[int], otherwise: Any) -> list[Any]:
        lib = library()
        return [
            lib.Replicate() if d is None else lib.Shard(d) if d in axes else otherwise
            for d in self.axes
        ]

    def local(self, x: Array, shared: bool = False) -> Array:
        """This rank's part. It gets all of a `shared` array, or of an axis that broadcasts."""
        if x is None:
            return None
        sizes = () if shared else x.shape
        axes = [d for d, n in enumerate(sizes) if n != 1 or self.lead.size(d) == 1]
        part = redistributed(x, self._placements(axes, library().Replicate()))
        return part.to_local(grad_placements=self._placements(axes, library().Partial()))

    def whole(self, y: Array, shared: bool = False) -> Array:
        """The DTensor of each rank's result. Those for a `shared` array add up."""
        if y is None:
            return None
        axes = [] if shared else [d for d in self.axes if d is not None]
        shape = [self.lead.size(d) if d in axes else n for d, n in enumerate(y.shape)]
        placements = self._placements(axes, library().Partial())
        return from_shard(y, self.lead.device_mesh, placements, shape)


def _on_shards(function: Callable[..., Any]) -> Any:
    def declines(*args: Any) -> str | None:
        return None if any(map(is_distributed, args)) else "no array is a DTensor"

    return route(function, "torch", declines=declines)


def _register_pool(function: Callable[..., Any]) -> None:
    @_on_shards(function)
    def pool_on_shards(*args: Any) -> Array:
        arrays = [x for x in args if isinstance(x, torch.Tensor)]  # x, or dy and x
        window, *options = args[len(arrays) :]
        split = _Split(arrays[-1], (0, window.channel_axis), *arrays)
        return split.whole(operation_of(function)(*map(split.local, arrays), window, *options))


for _function in (*GRADIENTS, *GRADIENTS.values()):
    _register_pool(_function)


@_on_shards(pa.conv)
def conv_on_shards(x: Array, w: Array, bias: Array, window: Window, groups: int) -> Array:
    split = _Split(x, (0,), w, bias)
    parts = split.local(x), split.local(w, shared=True), split.local(bias, shared=True)
    return split.whole(operation_of(pa.conv)(*parts, window, groups))


@_on_shards(pa.conv_grad)
def conv_grad_on_shards(
    dy: Array, x: Array, w: Array, window: Window, groups: int, needs: tuple[bool, bool]
) -> tuple[Array, Array]:
    split, run = _Split(x, (0,), dy, w), operation_of(pa.conv_grad)
    dy, x, w = split.local(dy), split.local(x), split.local(w, shared=True)
    # Each apart from the array that it does not depend on: DTensor cannot redistribute the
    # undefined gradient that autograd would send to it.
    dx = run(dy, x.detach(), w, window, groups, (True, False))[0] if needs[0] else None
    dw = run(dy, x, w.detach(), window, groups, (False, True))[1] if needs[1] else None
    return split.whole(dx), split.whole(dw, shared=True)


@_on_shards(pa.attention)
def attention_on_shards(q: Array, k: Array, v: Array, mask: Array, *options: Any) -> Array:
    # Heads stay sharded only if each rank gets whole groups of them.
    by_head = is_distributed(k) and k.shape[-3] % k.device_mesh.size() == 0
    split = _Split(q, range(q.ndim - 3 + by_head), k, v, mask)
    return split.whole(operation_of(pa.attention)(*map(split.local, (q, k, v, mask)), *options))
