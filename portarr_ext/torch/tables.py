"""Tables of torch's tensors, for the fusion compilers of any device."""

import itertools
from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import numpy as np
import torch

from portarr.fusion import Launch
from portarr.fusion.table import TableCompiler
from portarr.plugin import Array, Host
from portarr_ext.torch import backend, private
from portarr_ext.torch.opaque import opaque

_PLAIN = {torch.Tensor, torch.nn.Parameter}
_LAYOUT = attrgetter("layout")


def plain(tensors: Sequence[Array]) -> bool:
    """Whether all are dense tensors, and of no subclass but Parameter."""
    return set(map(type, tensors)) <= _PLAIN and set(map(_LAYOUT, tensors)) == {torch.strided}


class TensorTables(TableCompiler):
    """A subclass adds `execute`, and declines the devices that are not its own."""

    def declines(self, launch: Launch) -> str | None:
        # A step may have thousands of tensors. With autodiff off, there is less to ask of each.
        if not torch.is_grad_enabled() and not private.may_have_tangents():
            if launch.findings.dense is None:
                launch.findings.dense = all(map(plain, launch.columns))
            if launch.findings.dense:
                return opaque()
        return opaque(*itertools.chain.from_iterable(launch.columns))

    def pointers(self, arrays: Sequence[Array]) -> Host:
        found = np.fromiter(map(torch.Tensor.data_ptr, arrays), np.int64, len(arrays))
        found[found % arrays[0].itemsize != 0] = 0
        return found

    def addresses(self, arrays: Sequence[Array], written: bool) -> Host:
        found = self.pointers(arrays)
        if not all(map(torch.Tensor.is_contiguous, arrays)) or any(
            map(torch.Tensor.is_neg, arrays)
        ):
            found *= [x.is_contiguous() and not x.is_neg() for x in arrays]
        return found

    def tidy(self, x: Array) -> Array:
        return x.new_empty(x.shape).copy_(x.detach())

    def empty(self, like: Sequence[Array], shapes: Sequence[Any], dtype: str) -> list[Array]:
        own, device = backend.dtype(dtype), like[0].device
        return [torch.empty(shape, dtype=own, device=device) for shape in shapes]

    def wrote(self, arrays: Sequence[Array]) -> None:
        # Or autograd would go on to use a saved tensor that is no longer what it saved.
        torch.autograd.graph.increment_version(arrays)
