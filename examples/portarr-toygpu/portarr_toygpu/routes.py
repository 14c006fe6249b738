"""What toygpu does its own way: one operation, and programs."""

import portarr as pa
import toygpu
from portarr.plugin import dtype_of, register_runner, route
from portarr_toygpu.runner import ToyRunner


def _not_float32_matrices(a: toygpu.Array, b: toygpu.Array) -> str | None:
    if all(x.ndim == 2 and dtype_of(x) == "float32" for x in (a, b)):
        return None
    return "gemm takes two float32 matrices"


@route(pa.matmul, "toygpu", declines=_not_float32_matrices)
def matmul(a: toygpu.Array, b: toygpu.Array) -> toygpu.Array:
    return toygpu.gemm(a, b)


register_runner("toygpu", ToyRunner())
