"""The Dask extension."""

import dask
import dask.array as da

from portarr_ext.floors import Refusal, checked, too_old

_PLANNING = (
    "portarr builds task graphs, which Dask's query-planning arrays do not take; set "
    "array.query-planning to False before dask.array is imported"
)

if not too_old(dask) and da.array_expr_enabled():
    from dask.array.core import Array

    backend = Refusal("dask", _PLANNING, da.Array, Array)
else:
    backend = checked(dask, "portarr_ext.dask.arrays:DaskBackend", da.Array)
