"""Fused kernels and optimiser steps on NumPy's arrays."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from portarr.fusion import Launch, register_compiler
from portarr.plugin import Array, Host, Stepper, host_dtype, register_stepper
from portarr_ext.host import fusion
from portarr_ext.host.views import views

_READER = """\
from portarr_ext.host.fusion.llvm import headers

@lean
def run(objects, header, flags):
    headers.addresses(objects.ctypes.data, objects.size, header, flags)
"""
_CONTIGUOUS, _ALIGNED, _WRITEABLE = 0x1, 0x100, 0x400


@functools.cache
def _reader() -> Any:
    return fusion.load(_READER)


class NumpyCompiler(fusion.HostCompiler):
    def declines(self, launch: Launch) -> str | None:
        for column in launch.columns:
            if set(map(type, column)) != {np.ndarray} and (reason := views.declines(*column)):
                return reason
        return views.declines()

    def addresses(self, arrays: Sequence[Array], written: bool) -> Host:
        found = np.fromiter(map(id, arrays), np.int64, len(arrays))
        wanted = _CONTIGUOUS | _ALIGNED | _WRITEABLE * written
        _reader()(found, object.__basicsize__, wanted)
        return found

    def tidy(self, x: Array) -> Array:
        return np.array(x, host_dtype(x.dtype.name), order="C")

    def empty(self, like: Sequence[Array], shapes: Sequence[Any], dtype: str) -> list[Array]:
        own = host_dtype(dtype)
        return [np.empty(shape, own) for shape in shapes]


class NumpyStepper(Stepper):
    def overwrite(self, x: Array, new: Array) -> Array:
        # Writing to a broadcast array would give its repeated elements one value.
        repeats = any(n > 1 and not step for n, step in zip(x.shape, x.strides, strict=True))
        return new if repeats or not x.flags.writeable else super().overwrite(x, new)


register_compiler("numpy", NumpyCompiler())
register_stepper("numpy", NumpyStepper())
