"""Fused kernels, programs and optimiser steps on NumPy's arrays."""

from portarr.fusion import register_compiler
from portarr.plugin import Array, Stepper, register_stepper
from portarr_ext.numpy.host import compiler


class NumpyStepper(Stepper):
    def overwrite(self, x: Array, new: Array) -> Array:
        # Writing to a broadcast array would give its repeated elements one value.
        repeats = any(n > 1 and not step for n, step in zip(x.shape, x.strides, strict=True))
        return new if repeats or not x.flags.writeable else super().overwrite(x, new)


register_compiler("numpy", compiler)
register_stepper("numpy", NumpyStepper())
