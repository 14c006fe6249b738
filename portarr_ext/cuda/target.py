"""A CUDA device as what programs are lowered for."""

from collections.abc import Callable, Sequence
from typing import Any

from portarr.plugin import Array
from portarr_ext.cuda.contract import contract
from portarr_ext.cuda.driver import Driver
from portarr_ext.cuda.launches import Launches
from portarr_ext.cuda.rules import RULES
from portarr_ext.lowering.lower import Lowering, Target
from portarr_ext.lowering.memory import Placed
from portarr_ext.lowering.views import Buffer, View


class CudaTarget(Target):
    parts, largest_constant, fills_padding = 512, 1 << 12, True
    piece, compiles_for_shapes = 1 << 12, True

    def __init__(self, driver: Driver, limit: str | None = None) -> None:
        super().__init__("CUDA kernels", RULES)
        self.driver, self.limit = driver, limit

    def contract(self, lowering: Lowering, a: View, b: View) -> View:
        return contract(lowering, a, b)

    def built(self, placed: Placed, given: Sequence[Buffer]) -> Callable[[Any, Array], None]:
        return Launches(self.driver, placed, given)
