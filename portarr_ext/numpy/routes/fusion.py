"""Fused kernels and optimiser steps on NumPy's arrays."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from portarr.fusion import Launch, register_compiler
from portarr.plugin import Array, Host, Stepper, host_dtype, register_stepper
from portarr_ext.host import fusion
from portarr_ext.host.views import views
from portarr_ext.numpy import private


class NumpyCompiler(fusion.HostCompiler):
    def declines(self, launch: Launch) -> str | None:
        for column in launch.columns:
            if set(map(type, column)) != {np.ndarray} and (reason := views.declines(*column)):
                return reason
        return super().declines(launch)

    def addresses(self, arrays: Sequence[Array], written: bool) -> Host:
        return private.addresses(arrays, written)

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
