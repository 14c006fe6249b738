"""Host memory as what programs are lowered for."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from portarr.plugin import Array
from portarr_ext.host.llvm.functions import VECTORED
from portarr_ext.host.runtime.script import Script
from portarr_ext.lowering import rules
from portarr_ext.lowering.lower import Target
from portarr_ext.lowering.memory import Placed
from portarr_ext.lowering.steps import Nest, Step
from portarr_ext.lowering.views import Buffer

_FEW = 1 << 12
"""The most elements for which a kernel calls the C library, and does not leave them to NumPy."""


class HostTarget(Target):
    def computes(self, function: str, dtype: str, size: int) -> bool:
        return function in VECTORED or size <= _FEW

    def arranged(self, steps: list[Step]) -> list[Step]:
        """A step that can have an epilogue waits for its reader, past small regions between."""
        found: list[Step] = []
        waiting: Any = None
        for step in steps:
            if waiting:
                (made,) = waiting.writes
                reads = any(x.source is made.source for x in step.reads)
                if type(step) is Nest and not reads and 2 * math.prod(step.sizes) <= made.size:
                    found.append(step)
                    continue
                both = reads and waiting.followed_by(step)
                found += [] if both else [waiting]
                step = both or step
            waiting = step if hasattr(step, "followed_by") else None
            found += [] if waiting else [step]
        return [*found, waiting] if waiting else found

    def built(self, placed: Placed, given: Sequence[Buffer]) -> Callable[[Any, Array], None]:
        return Script(placed, given)


HOST = HostTarget("host kernels", rules.SHARED)
