"""Host memory as what programs are lowered for."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from portarr.plugin import FLOATING, Array
from portarr_ext.host.blocks import inlined, repeated
from portarr_ext.host.contract import by_tiles, contract
from portarr_ext.host.llvm.jit import cpu
from portarr_ext.host.merge import merged
from portarr_ext.host.runtime.script import Script
from portarr_ext.lowering.lower import Lowering, Target
from portarr_ext.lowering.memory import Placed
from portarr_ext.lowering.rules import SHARED
from portarr_ext.lowering.steps import Nest
from portarr_ext.lowering.table import Rules
from portarr_ext.lowering.views import Buffer, View

_LARGE = 1 << 24
"""From so many products, a library may do better off x86: Apple's has a matrix unit."""


def is_quickest(a: tuple[int, ...], b: tuple[int, ...]) -> bool:
    """Whether a kernel should take the product of floating arrays of these shapes."""
    rows = math.prod(a[:-1])
    return cpu().x86 or rows == 1 or rows * math.prod(b[-2:]) < _LARGE


class HostTarget(Target):
    def contract(self, lowering: Lowering, a: View, b: View) -> View:
        (_, rows, depth), columns = a.shape, b.shape[2]
        if depth == 1:  # as elementwise work, it joins the sum into which a gradient goes
            return lowering.dots(a, b)
        y = contract(lowering, a, b)
        # Where the lanes go along each short sum, later work would get one number at a time.
        along = a.strides[2] == 1 if columns == 1 else rows == 1 == b.strides[1]
        return lowering.stored(y) if along and 8 <= depth <= 256 and 8 <= y.size <= 1024 else y

    def overtakes(self, region: Nest, made: View) -> bool:
        return 2 * math.prod(region.sizes) <= made.size  # the product's operands stay in the cache

    def built(self, placed: Placed, given: Sequence[Buffer]) -> Callable[[Any, Array], None]:
        return Script(inlined(merged(placed)), given).run


HOST = HostTarget("host kernels", Rules(SHARED))
HOST.rules.add("block")(repeated)
HOST.rules.add("tiles_of_expression")(by_tiles)
for _name in ("matmul", "batched_matmul", "linear"):
    HOST.rules.limits[_name] = lambda a, b, *_: (
        a.dtype in FLOATING and is_quickest(a.shape, b.shape)
    )
