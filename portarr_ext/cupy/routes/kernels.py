"""CuPy's routes: cuBLAS, portarr's CUDA kernels, and the runner of programs."""

from portarr.plugin import register_runner, route
from portarr_ext.cuda.driver import Driver
from portarr_ext.cuda.operations import routes
from portarr_ext.cuda.runner import CupyRunner
from portarr_ext.cupy import backend

driver = Driver(backend)
register_runner("cupy", CupyRunner(driver))
for operation, run, kind, declines in routes(driver):
    route(operation, "cupy", kind=kind, declines=declines)(run)
