"""Where NumPy's own functions depart from the standard."""

import numpy as np

import portarr as pa
from portarr_conformance import assert_close


def test_expm1_of_complex_infinities():
    x = np.array([complex(np.inf, 0), complex(-np.inf, np.inf), complex(-np.inf, np.nan), 1e-20j])
    with np.errstate(invalid="ignore"):
        y = pa.namespace(x).expm1(x)
    assert_close([y.real, y.imag], [[np.inf, -1, -1, -5e-41], [0, 0, 0, 1e-20]], atol=0)
