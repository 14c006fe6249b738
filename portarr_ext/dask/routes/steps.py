"""Optimiser steps that stay lazy, and whose graph is cut short every few steps."""

from collections.abc import Sequence

import dask
import numpy as np

from portarr import optim
from portarr.plugin import Array, backend_of
from portarr_ext.dask.blocks import meta

_MARK = "portarr-step"


class DaskStepper(optim.Stepper):
    def renew(self, old: Sequence[Array], new: Sequence[Array]) -> Sequence[Array]:
        # Gradients that are chunked otherwise would split the parameters a little more each step.
        return [
            y.rechunk(x.chunks) if y.shape == x.shape else y for x, y in zip(old, new, strict=True)
        ]

    def settle(self, arrays: list[Array]) -> list[Array]:
        # The graph itself counts the steps that it holds, so a user's own persist resets the count.
        marked = [x.map_blocks(np.asarray, token=_MARK, meta=meta(x.ndim, x.dtype)) for x in arrays]
        marks = {name for x in marked for name in x.dask.layers if name.startswith(_MARK)}
        allowed = dask.config.get("portarr.lazy-steps", 8)
        if len(marks) <= allowed * len({x.name for x in marked}):
            return marked
        # A cluster persists in the background. Without this wait, a quick loop outruns it for ever.
        backend_of(arrays[0]).synchronize(arrays)
        return list(dask.persist(*arrays))


optim.register_stepper("dask", DaskStepper())
