"""Comparing trees of arrays, on any devices."""

from typing import Any

import numpy as np

import portarr as pa
from portarr.plugin import dtype_of

_TOLERANCE = {"float16": 2e-3, "bfloat16": 2e-2, "float32": 1e-5, "complex64": 1e-5}
_TOLERANCE |= {"float64": 1e-10, "complex128": 1e-10}


def assert_close(
    actual: Any, expected: Any, *, rtol: float | None = None, atol: float | None = None
) -> None:
    """Assert that two trees have the same paths and shapes, and close values. NaN equals NaN."""

    def compare(path: str, a: Any, b: Any) -> None:
        default = _TOLERANCE.get(dtype_of(a), 0)
        a, b = (np.asarray(pa.to_device(x, "numpy")) for x in (a, b))
        assert a.shape == b.shape, f"shapes at {path!r} differ: {a.shape} and {b.shape}"
        a, b = (x.astype(np.float32) if x.dtype.kind == "V" else x for x in (a, b))
        np.testing.assert_allclose(
            a,
            b,
            rtol=default if rtol is None else rtol,
            atol=default if atol is None else atol,
            err_msg=f"at {path!r}",
        )

    pa.fmap_with_path(compare, actual, expected, ties=False, is_leaf=None)
