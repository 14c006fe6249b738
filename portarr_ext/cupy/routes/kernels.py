"""CuPy's routes: cuBLAS, portarr's CUDA kernels, and the fusion compiler."""

from portarr.fusion import register_compiler
from portarr.plugin import route
from portarr_ext.cuda.compiler import CudaCompiler
from portarr_ext.cuda.driver import Driver
from portarr_ext.cuda.operations import routes
from portarr_ext.cupy import backend

driver = Driver(backend)
register_compiler("cupy", CudaCompiler(driver))
for operation, run, kind, declines in routes(driver):
    route(operation, "cupy", kind=kind, declines=declines)(run)
