import dask
