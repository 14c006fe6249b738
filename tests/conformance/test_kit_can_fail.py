"""The kit, run on the example plugin with no routes, and with a fault put in on purpose."""

import re

import pytest

PRELUDE = """
import numpy as np
import portarr as pa
import portarr_toygpu
import toygpu
from portarr.plugin import operation_of, route

backend = portarr_toygpu.backend
"""

# Each is right in every other way, so the kit must look for this very fault.
FAULTS = {
    # The checks hand a route None for `c` when beta is 0. So what it can wrongly read at beta=0 is
    # `out`, which BLAS calls C, and which is `c` itself in `batched_matmul(a, b, c, out=c)`.
    "reads c at beta=0": (
        "batched",
        """
@route(pa.batched_matmul, "toygpu")
def gemm(a, b, c, alpha, beta, out):
    c = out if c is None and beta == 0 else c
    return operation_of(pa.batched_matmul).generic(a, b, c, alpha, beta, out)
""",
    ),
    "drops NaN in a pool": (
        "pool",
        """
@route(pa.max_pool, "toygpu")
def max_pool(x, window):
    if x.dtype.kind == "f":
        x = toygpu.where(toygpu.isnan(x), -toygpu.inf, x)
    return operation_of(pa.max_pool).generic(x, window)
""",
    ),
    "widens to float64": (
        "pool",
        """
toygpu.DTYPES["float64"] = np.dtype("float64")
del toygpu.array._NARROWER["float64"]

@route(pa.avg_pool, "toygpu")
def avg_pool(x, *args):
    y = operation_of(pa.avg_pool).generic(x, *args)
    return toygpu.astype(y, toygpu.float64) if y.dtype == toygpu.float32 else y
""",
    ),
    "shares memory after a move in": (
        "shares_no_memory",
        "backend.from_host = lambda host, place: toygpu.Array(host, backend.devices()[place])",
    ),
    "shares memory after a move out": ("shares_no_memory", "backend.to_host = lambda x: x._memory"),
    "hides a wrong route behind a right one": (
        "matmul",
        """
@route(pa.matmul, "toygpu", kind="kernel")
def wrong(a, b):
    return -operation_of(pa.matmul).generic(a, b)

route(pa.matmul, "toygpu")(operation_of(pa.matmul).generic)
""",
    ),
}


def run_kit(run, source, selection):
    kit = "--pyargs", "portarr_conformance", "--device", "toygpu"
    kit += ("--ignore-glob=*random_programs*",)  # which would import torch
    return run("-x", "-p", "changed", "-k", selection, *kit, changed=PRELUDE + source)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_caught(run, fault):
    selection, source = FAULTS[fault]
    code, output = run_kit(run, source, selection)
    assert code == 1 and re.search(r"^E +(AssertionError|assert )", output, re.M), output
    assert "1 FAILED" in output.partition("portarr conformance: toygpu:0")[2], output


def test_a_function_that_refuses_the_standards_arguments_fails(run):
    source = "toygpu.roll = lambda x, shift, roll=toygpu.roll: roll(x, shift)"
    code, output = run_kit(run, source, "test_values and roll")
    assert code == 1 and re.search(r"^E +TypeError", output, re.M), output


def test_the_plugin_passes_before_it_has_any_route(run):
    # Every other operation is generic already, and CI runs the whole kit on the plugin.
    code, output = run_kit(run, "backend.routes = None", "matmul")
    assert code == 0 and re.search(r"^matmul +- +- +\d+ passed$", output, re.M), output
