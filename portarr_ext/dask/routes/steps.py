"""Optimiser steps that stay lazy, and whose graph is cut short every few steps."""

from collections.abc import Sequence
from functools import partial

import dask

from portarr.plugin import Array, Stepper, backend_of, register_stepper
from portarr_ext.dask.blocks import from_tasks, key

_MARK = "portarr-step"


class DaskStepper(Stepper):
    def fit_to_replace(self, old: Sequence[Array], new: Sequence[Array]) -> Sequence[Array]:
        # Gradients that are chunked otherwise would split the parameters a little more each step.
        return [
            y if y.chunks == x.chunks else y.rechunk(x.chunks)
            for x, y in zip(old, new, strict=True)
        ]

    def same(self, x: Array, other: Array) -> bool:
        return bool(x.name == other.name)

    def settle(self, arrays: list[Array]) -> list[Array]:
        # The graph itself counts the steps that it holds, so a user's own persist resets the count.
        marked = [from_tasks(_MARK, partial(key, x), [x], x.chunks, x.dtype) for x in arrays]
        marks = {name for x in marked for name in x.dask.layers if name.startswith(_MARK)}
        allowed = dask.config.get("portarr.lazy-steps", 8)
        if len(marks) <= allowed * len(arrays):
            return marked
        # A cluster persists in the background. Without this wait, a quick loop outruns it for ever.
        backend_of(arrays[0]).synchronize(arrays)
        return list(dask.persist(*arrays))


register_stepper("dask", DaskStepper())
