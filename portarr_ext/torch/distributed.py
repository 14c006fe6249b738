"""Recognising and placing DTensors."""

import sys
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from importlib import import_module
from typing import Any

import torch

from portarr import DeviceError
from portarr.plugin import Array

_PLAIN = torch.Tensor, torch.nn.Parameter


def library() -> Any:
    """`torch.distributed.tensor`, or None: it is slow to import, and no DTensor precedes it."""
    return sys.modules.get("torch.distributed.tensor")


def is_distributed(x: Any) -> bool:
    """Whether `x` is a DTensor."""
    return type(x) not in _PLAIN and library() is not None and isinstance(x, library().DTensor)


def any_distributed(values: Iterable[Any]) -> bool:
    """Whether there is a DTensor among `values`, of which there may be thousands."""
    lib = library()
    return lib is not None and any(issubclass(cls, lib.DTensor) for cls in set(map(type, values)))


def declines_dtensor(x: Array, *rest: Any) -> str | None:
    """Decline a DTensor, which has no rule for the route's function, or a wrong one."""
    return "a DTensor runs it on each shard" if is_distributed(x) else None


def check_one_mesh(arrays: Iterable[Array]) -> None:
    """Refuse to guess whether a plain tensor is the same on every rank."""
    meshes = {x.device_mesh if is_distributed(x) else None: x for x in arrays if x.ndim}
    if len(meshes) > 1:
        shapes = " and ".join(str(tuple(x.shape)) for x in meshes.values())
        raise DeviceError(
            f"a DTensor met a plain tensor, or one on another mesh (shapes {shapes}); put them on "
            "one mesh with distribute_tensor"
        )


def placed(x: Array, like: Array) -> Array:
    """`x` placed as `like` is, or on every rank if it is 0-d; partial sums are added up."""
    if not (is_distributed(x) and is_distributed(like)):
        return gathered(x)
    placements = [
        p if x.ndim and not p.is_partial() else library().Replicate() for p in like.placements
    ]
    return redistributed(x, placements)


def redistributed(x: Array, placements: list[Any]) -> Array:
    """`x` at these placements; `x` itself if it is there already."""
    return x if list(x.placements) == placements else x.redistribute(placements=placements)


def gathered(x: Array) -> Array:
    """The whole of `x`, as a plain tensor."""
    return x.full_tensor() if is_distributed(x) else x


def from_shard(shard: Array, mesh: Any, placements: Sequence[Any], shape: Sequence[int]) -> Array:
    """The DTensor of which this rank holds `shard`. Shards may be uneven."""
    whole = torch.empty(tuple(shape), device="meta")
    return library().DTensor.from_local(
        shard.contiguous(), mesh, placements, shape=whole.shape, stride=whole.stride()
    )


def replicating(arrays: Sequence[Array]) -> AbstractContextManager[Any]:
    """If all of `arrays` are DTensors, a context in which plain tensors count as replicated.

    What a program makes for itself is the same on every rank. A tensor of the user's may not be.
    """
    if not (any_distributed(arrays) and all(is_distributed(x) or not x.ndim for x in arrays)):
        return nullcontext()
    return import_module("torch.distributed.tensor.experimental").implicit_replication()
