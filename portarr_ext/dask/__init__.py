"""The Dask extension."""

from portarr_ext.dask.arrays import DaskBackend

backend = DaskBackend()
