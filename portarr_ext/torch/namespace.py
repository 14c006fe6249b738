"""The array API standard on torch: array-api-compat's, with portarr's meaning where it differs.

These are plain functions, so that `torch.compile` can follow them.
"""

from typing import Any

import array_api_compat
import array_api_compat.torch as compat
import torch

from portarr.dispatch.namespace import amended
from portarr.plugin import HALF, Array
from portarr_ext.floors import older


def take_along_axis(x: Array, indices: Array, /, *, axis: int = -1) -> Array:
    # `take_along_dim` wraps an index that is out of range, and `gather` raises.
    indices = torch.where(indices < 0, indices.long() + x.shape[axis], indices.long())
    axis %= x.ndim
    sizes = list(torch.broadcast_shapes(*(_without(y.shape, axis) for y in (x, indices))))
    x, indices = (y.expand(*sizes[:axis], -1, *sizes[axis + 1 :]) for y in (x, indices))
    return torch.gather(x, axis, indices)


def _without(shape: Any, axis: int) -> tuple[int, ...]:
    return (*shape[:axis], 1, *shape[axis + 1 :])


def prod(x: Array, /, *, dtype: Any = None, **options: Any) -> Array:
    narrow = x.dtype if dtype is None else dtype
    if str(narrow).removeprefix("torch.") in HALF:
        return compat.prod(x.to(narrow).float(), **options).to(narrow)
    return compat.prod(x, dtype=dtype, **options)


def asarray(obj: Any, /, **options: Any) -> Array:
    """Keeps a tensor's gradient, which torch 2.6's own `asarray` drops."""
    if isinstance(obj, torch.Tensor) and obj.requires_grad and "requires_grad" not in options:
        return obj.to(options.get("device"), options.get("dtype"), copy=bool(options.get("copy")))
    return compat.asarray(obj, **options)


# `torch.vmap` has a rule for `movedim`, and none for its alias.
xp = amended(compat, {"take_along_axis": take_along_axis, "prod": prod, "moveaxis": torch.movedim})
if older(torch, "2.13"):
    xp.asarray = asarray

COMPOSED: tuple[str, ...] = ("floor_divide", "hypot", "linalg.det", "unique_all", "unique_values")
OLD_KINKS = ("atan2", "nextafter") if older(torch, "2.13") else ()
"""The functions whose gradient torch 2.6 lacks, or makes NaN at 0."""
COMPOSED += OLD_KINKS
if older(array_api_compat, "1.16"):  # 1.12 has no numbers, negative indices or our kinks here
    COMPOSED += "atan2", "clip", "copysign", "logaddexp", "maximum", "minimum", "nextafter", "take"
