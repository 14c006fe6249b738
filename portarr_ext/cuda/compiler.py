"""The fusion compiler for CuPy arrays and torch CUDA tensors."""

import functools
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from portarr import PortarrWarning
from portarr.fusion import Launch
from portarr.fusion.table import Table, TableCompiler
from portarr.plugin import Array, Host, host_dtype
from portarr_ext.cuda.driver import Driver
from portarr_ext.cuda.generate import CHUNK, LANES, Program, capacity, program
from portarr_ext.cuda.target import CudaMemory, CudaTarget
from portarr_ext.lowering.segments import segmented


@functools.cache
def _warn_of_an_old_gpu() -> None:
    reason = (
        "compile fuses only elementwise work on this GPU, and makes no CUDA graph: before compute "
        "capability 7.0, a kernel's arguments are limited to 4 KB, and a program's may need more"
    )
    warnings.warn(PortarrWarning(reason), stacklevel=1)


class CudaCompiler(TableCompiler):
    """Runs tables through a driver. `addresses` and `tidy` are those for CuPy's arrays."""

    name = "one CUDA kernel"

    def __init__(self, driver: Driver) -> None:
        self.driver = driver
        self._target, self._memory = CudaTarget(driver), CudaMemory(self)

    def serves(self, place: str | None) -> bool:
        index = (place or "").rpartition(":")[2]
        if self.driver.capability(int(index) if index.isdecimal() else 0) >= 70:
            return True
        _warn_of_an_old_gpu()
        return False

    def segmented(self, whole: Any) -> Any:
        return segmented(whole, self._target, self._memory)

    def lowers(self, op: Any, args: Sequence[Any]) -> bool:
        return self._target.lowers(op, args)

    def declines(self, launch: Launch) -> str | None:
        graph = launch.graph
        if capacity(graph, len(graph.inputs) + len(graph.outputs)) < 1:
            return "it has more arrays and scalars than a kernel can take"
        return None

    def addresses(self, arrays: Sequence[Array], written: bool) -> Host:
        address = self.driver.address
        return np.array([address(x) if x.flags.c_contiguous else 0 for x in arrays], np.int64)

    def tidy(self, x: Array) -> Array:
        with self.driver.current(x):
            return x.copy(order="C")

    def execute(self, table: Table) -> None:
        code = program(table.graph, table.targets)
        like, dtype = table.arrays[0][0], table.graph.dtype
        scalars = np.zeros(code.scalars, dtype)
        with np.errstate(over="ignore"):
            scalars[: len(table.scalars)] = table.scalars[: code.scalars]
        vectored = _vectored(code, table)
        chunks = np.maximum(-(-table.sizes // CHUNK), 1)  # an empty row may have a uniform output
        for start in range(0, len(chunks), code.rows):
            part = slice(start, start + code.rows)
            ends = np.cumsum(chunks[part])
            rows, blocks = len(ends), int(ends[-1])
            head = [rows, 0, 0]
            if code.reductions:
                # Freed at once, as both libraries' allocators reuse memory in the stream's order.
                scratch = self.driver.empty(like, ((rows + blocks) * code.reductions,), dtype)
                known = self.driver.address(scratch)
                head[1:] = known, known + rows * code.reductions * scalars.itemsize
            body = np.zeros((3 + len(code.slots), code.rows), np.int64)
            body[:3, :rows] = ends - chunks[part], table.sizes[part], vectored[part]
            body[3:, :rows] = table.addresses[:, part]
            packed = np.array(head, np.int64).tobytes() + scalars.tobytes() + body.tobytes()
            for name, by_row in code.kernels:
                self.driver.launch(like, code.source, name, rows if by_row else blocks, packed)


def _vectored(code: Program, table: Table) -> Host:
    """How many of each row's elements vector loads may cover: none unless all slots are aligned."""
    needs = [1 if one else min(16, LANES * host_dtype(dtype).itemsize) for dtype, one in code.slots]
    askew = (table.addresses % np.array(needs)[:, None]).any(axis=0)
    return np.where(askew, 0, table.sizes - table.sizes % LANES)
