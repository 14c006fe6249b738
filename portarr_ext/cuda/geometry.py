"""A call's windows, as kernels take them (see kernels/window.cuh)."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from portarr.plugin import Array, Window, dtype_of
from portarr_ext.cuda.driver import THREADS, Driver
from portarr_ext.cuda.source import typed
from portarr_ext.cuda.terms import NARROW


class Geometry(NamedTuple):
    """The windows over arrays laid out as `(outer, *space, inner)`."""

    window: Window
    outer: int
    inner: int

    @property
    def index_dtype(self) -> str:
        """The dtype of an index."""
        axes = self.window.axes
        elements = self.outer * self.inner * math.prod(max(a.length, a.out) for a in axes)
        padded = (a.before + a.length + a.after + a.span + a.stride + a.dilation for a in axes)
        return "int32" if max(elements, *padded) < NARROW else "int64"

    def launch(
        self, driver: Driver, part: str, name: str, like: Array, count: int, *args: Any, **more: str
    ) -> None:
        """Run a kernel of the file `part`, for the dtype of `like`, on `count` threads."""
        axes, index = self.window.axes, self.index_dtype
        source = typed(dtype_of(like), "window", part, I=index, RANK=len(axes), **more)
        fields = [self.outer, self.inner, *_inverses(self.inner)]
        for a in axes:
            fields += *a, *_inverses(a.length, a.out, a.stride)
        packed = np.array(fields).astype(index).tobytes()
        driver.launch(like, source, name, -(-count // THREADS), packed, *args)


def _inverses(*divisors: int) -> Iterator[int]:
    """A factor and a shift that replace each division (Granlund and Montgomery, 1994).

    They are exact below 2**31.
    """
    for divisor in divisors:
        shift = 31 + (divisor - 1).bit_length()
        yield from (-(-(1 << shift) // max(divisor, 1)), shift)
