"""The runner of CuPy's arrays, and what that of torch's CUDA tensors shares with it."""

import functools
from array import array
from collections.abc import Callable, Sequence

import numpy as np

from portarr.plugin import Array, Arrays, Executable, Host, Program, Site, Type
from portarr_ext.cuda import user_graphs
from portarr_ext.cuda.driver import Driver
from portarr_ext.cuda.target import CudaTarget
from portarr_ext.lowering.lower import Target
from portarr_ext.lowering.routine import Addresses, Memory
from portarr_ext.lowering.runner import KernelRunner

_TOO_OLD = (
    "before compute capability 7.0 only optimiser steps, fused functions and random draws are "
    "kernels, as a kernel's arguments are limited to 4 KB, and a program's may need more"
)


class CudaDevices:
    """The targets of one library's GPUs."""

    def __init__(self, driver: Driver) -> None:
        self.driver = driver
        self._recent, self._old = CudaTarget(driver), CudaTarget(driver, _TOO_OLD)

    def target(self, gpu: int) -> Target:
        return self._recent if self.driver.capability(gpu) >= 70 else self._old

    def numbers(self, values: Host, like: Array) -> Array:
        """Send numbers as a kernel's arguments, as a copy from the host would wait for the GPU."""
        driver, count = self.driver, len(values)
        padded = values if values.itemsize >= 4 else np.resize(values, -(-count // 4) * 4)
        made = driver.empty(like, padded.shape, values.dtype.name)
        with driver.current(like):
            driver.upload(padded, driver.address(made), driver.stream(like))
        return made if padded is values else made[:count]


class CupyMemory(Memory):
    def __init__(self, driver: Driver) -> None:
        self._driver = driver

    def addresses(self, arrays: Arrays, new: Arrays = ()) -> Addresses:
        address = self._driver.address
        return array("q", [address(x) if x.flags.c_contiguous else 0 for x in (*arrays, *new)])

    def allocator(self, made: Sequence[Type]) -> Callable[[Array], list[Array]]:
        return lambda like: [self._driver.empty(like, shape, dtype) for shape, dtype in made]

    def tidy(self, x: Array) -> Array:
        with self._driver.current(x):
            return x.copy(order="C")


class CupyRunner(KernelRunner):
    def __init__(self, driver: Driver) -> None:
        super().__init__(CupyMemory(driver))
        self._devices = CudaDevices(driver)

    def target(self, site: Site, inputs: Arrays = ()) -> Target:
        return self._devices.target(int(site.place or 0))

    def prepare(self, program: Program, inputs: Arrays) -> Executable:
        prepare = functools.partial(super().prepare, program, inputs)
        return user_graphs.capturable(self._devices.driver, prepare)

    def can_branch(self, arrays: Arrays) -> bool:
        return not self._devices.driver.backend.recorder(arrays)

    def numbers(self, values: Host, like: Array) -> Array:
        return self._devices.numbers(values, like)
