"""What torch's routes ask of a tensor, in terms that `torch.compile` can follow."""

import torch

from portarr.plugin import Array, backend_of
from portarr_ext.torch import private

HALF = torch.float16, torch.bfloat16

SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}
"""The dtypes that torch can hardly compute with, and the signed ones that wrap to the same bits."""


def inexact(x: Array) -> bool:
    return x.is_floating_point() or x.is_complex()


def widened(x: Array) -> Array:
    """`x`, which may be None, in float32 if it is in half precision."""
    return x.float() if x is not None and x.dtype in HALF else x


def locked(x: Array) -> bool:
    """Whether torch refuses writes to `x`, as it does to an inference tensor outside that mode."""
    return x.is_inference() and not torch.is_inference_mode_enabled()


def is_cheap_to_read(x: Array) -> bool:
    """Whether a route may branch on its values: no GPU must wait, and no tracer is recording."""
    return x.is_cpu and backend_of(x).concrete(x) and not private.modes_active()


def nan_where(y: Array, overflowed: Array) -> Array:
    """`y`, with NaN where a sum of torch's has overflowed and left plausible zeros."""
    return (
        y
        if is_cheap_to_read(overflowed) and not overflowed.any()
        else y.masked_fill(overflowed, torch.nan)
    )


def size_of(x: Array, axes: tuple[int, ...]) -> Array:
    """The 2-norm, which is infinite if a sum of squares overflows. It has no gradient."""
    wide = torch.promote_types(x.dtype, torch.float32)
    return torch.linalg.vector_norm(x.detach(), dim=axes, keepdim=True, dtype=wide)


def normalised(y: Array, x: Array, axes: tuple[int, ...]) -> Array:
    """`y`, which torch made by normalising `x` along these axes, with NaN if that overflowed."""
    return nan_where(y, size_of(x, axes).isinf())
