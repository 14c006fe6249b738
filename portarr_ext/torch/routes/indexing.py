"""`scatter`, `top_k`, `pad` and `resize` on torch."""

from typing import Any

import torch
from torch.nn import functional

import portarr as pa
from portarr.ops.resize import Stretch
from portarr.ops.scatter import along
from portarr.plugin import Array, route
from portarr_ext.torch.distributed import declines_dtensor
from portarr_ext.torch.host import host
from portarr_ext.torch.opaque import opaque
from portarr_ext.torch.operands import SIGNED, locked, widened


def _declines(x: Array, index: Array, values: Array, axis: int, reduce: str, _: bool) -> str | None:
    if x.dtype in SIGNED:
        return f"torch cannot write {x.dtype} by index"
    if x.is_mps and reduce != "set":
        return "Metal's atomic operations would round differently from run to run"
    return declines_dtensor(x)


def _writable(x: Array, *read: Array) -> bool:
    if opaque(x, *read) or x.requires_grad or not x.is_contiguous():
        return False
    storage = x.untyped_storage().data_ptr()
    return not locked(x) and all(other.untyped_storage().data_ptr() != storage for other in read)


def _of_the_last(index: Array, values: Array, axis: int, count: int) -> Array:
    """`values` in which repeated indices all have the last one's, so that any may win."""
    turns = torch.arange(index.shape[0], device=index.device)
    last = index.new_zeros(count).scatter_reduce(0, index, turns, "amax").index_select(0, index)
    picked = values.detach().index_select(axis, last)
    return torch.where(along(last == turns, values, axis), values, picked)


@route(pa.scatter, "torch", declines=_declines)
def scatter(x: Array, index: Array, values: Array, axis: int, reduce: str, spare: bool) -> Array:
    def written(y: Array, method: str, *args: object) -> Array:
        return getattr(y, method + "_" * (spare and _writable(y, index, values)))(*args)

    index = index.long()
    if reduce == "set":
        values = values if index.shape[0] == 1 else _of_the_last(index, values, axis, x.shape[axis])
        return written(x, "index_copy", axis, index, values)
    if reduce != "sum":
        places = along(index, x, axis).expand(values.shape)
        return written(x, "scatter_reduce", axis, places, values, f"a{reduce}")
    y, values = widened(x), widened(values)
    if x.is_cpu:
        return written(y, "index_add", axis, index, values).to(x.dtype)
    # On CUDA, index_add sums in any order; this sorts first.
    y = written(y.movedim(axis, 0), "index_put", (index,), values.movedim(axis, 0), True)
    return y.movedim(0, axis).to(x.dtype)


def _not_floating(x: Array, *rest: Any) -> str | None:
    return declines_dtensor(x) if x.is_floating_point() else "it is for real floating dtypes"


def _pad_declines(x: Array, widths: Any, mode: str, value: Any) -> str | None:
    return _not_floating(x) if mode == "constant" else "torch's other modes take few shapes"


@route(pa.pad, "torch", declines=_pad_declines)
def pad(x: Array, widths: Any, mode: str, value: Any) -> Array:
    return functional.pad(x, [side for pair in reversed(widths) for side in pair], value=value)


def _resize_declines(x: Array, stretches: tuple[Stretch, ...]) -> str | None:
    if stretches and stretches[0].mode not in ("nearest", "linear", "corners"):
        return "it is the second derivative of a pad"
    if x.dtype == torch.float64 and stretches and stretches[0].mode == "nearest":
        return "in float64, torch picks other elements at a few borders"
    return _not_floating(x) if x.numel() and stretches else "there is nothing to stretch"


@route(pa.resize, "torch", declines=_resize_declines)
def resize(x: Array, stretches: tuple[Stretch, ...]) -> Array:
    rank, mode, last = len(stretches), stretches[0].mode, stretches[-1].axis == -2
    planes = widened(x).flatten(0, -rank - 2)
    y = functional.interpolate(
        planes.movedim(-1, 1) if last else planes,
        [one.size for one in stretches],
        mode=mode if mode == "nearest" else ("linear", "bilinear", "trilinear")[rank - 1],
        align_corners=None if mode == "nearest" else mode == "corners",
    )
    return (y.movedim(1, -1) if last else y).unflatten(0, x.shape[: -rank - 1]).to(x.dtype)


# torch's own topk leaves the order of equals open.
host.route(pa.top_k, _not_floating)
host.route(pa.cumulative_max)
host.route(pa.cumulative_min)
