"""Programs and optimiser steps on NumPy's arrays."""

from collections.abc import Callable
from operator import attrgetter, eq

from portarr.plugin import Array, Arrays, Host, Program, Stepper, register_runner, register_stepper
from portarr_ext.host.runner import HostRunner
from portarr_ext.numpy.host import host

_DTYPE, _SHAPE = attrgetter("dtype"), attrgetter("shape")


class NumpyRunner(HostRunner):
    def declines(self, program: Program, inputs: Arrays) -> str | None:
        return host.declines(*inputs)

    def guard(self, program: Program, arrays: Arrays) -> Callable[[list[Array]], bool]:
        classes, dtypes, shapes = ([*map(of, arrays)] for of in (type, _DTYPE, _SHAPE))
        return lambda others: (
            [*map(type, others)] == classes
            and [*map(_DTYPE, others)] == dtypes
            and all(map(eq, map(_SHAPE, others), shapes))
        )

    def numbers(self, values: Host, like: Array) -> Array:
        return values


class NumpyStepper(Stepper):
    def overwrite(self, x: Array, new: Array) -> Array:
        # Writing to a broadcast array would give its repeated elements one value.
        repeats = any(n > 1 and not step for n, step in zip(x.shape, x.strides, strict=True))
        return new if repeats or not x.flags.writeable else super().overwrite(x, new)


register_runner("numpy", NumpyRunner(host.memory))
register_stepper("numpy", NumpyStepper())
