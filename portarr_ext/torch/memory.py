"""torch's tensors as kernels reach them, on any device."""

import math
from array import array
from collections.abc import Callable, Sequence

import torch

from portarr.plugin import Array, Arrays, Type
from portarr_ext.lowering.axes import dense
from portarr_ext.lowering.routine import Addresses, Memory
from portarr_ext.torch import backend, private


class TensorMemory(Memory):
    def addresses(self, arrays: Arrays, new: Arrays = ()) -> Addresses:
        found = array("q", [*map(torch.Tensor.data_ptr, (*arrays, *new))])
        packed = all(map(torch.Tensor.is_contiguous, arrays))
        may_be_misaligned = math.gcd(*found) % 8
        lazy = any(map(torch.Tensor.is_neg, arrays)) or any(map(torch.Tensor.is_conj, arrays))
        if not packed or may_be_misaligned or lazy:
            for i, x in enumerate(arrays):
                unfit = x.is_neg() or x.is_conj() or found[i] % x.itemsize
                found[i] *= x.is_contiguous() and not unfit
        return found

    def allocator(self, made: Sequence[Type]) -> Callable[[Array], list[Array]]:
        shapes, dtypes = [x.shape for x in made], [backend.dtype(x.dtype) for x in made]
        strides = [tuple(dense(shape, ())) for shape in shapes]

        def allocate(like: Array) -> list[Array]:
            if like.is_cpu:
                return [*map(private.empty_on_cpu, shapes, strides, dtypes)]
            pairs = zip(shapes, dtypes, strict=True)
            return [torch.empty(shape, dtype=dtype, device=like.device) for shape, dtype in pairs]

        return allocate

    def tidy(self, x: Array) -> Array:
        return x.new_empty(x.shape).copy_(x.detach())

    def wrote(self, arrays: Arrays) -> None:
        # Or autograd would go on to use a saved tensor that is no longer what it saved.
        torch.autograd.graph.increment_version(arrays)
