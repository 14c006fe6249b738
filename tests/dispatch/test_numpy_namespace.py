"""Where NumPy's own functions, the stand-ins' and the standard could part ways."""

import numpy as np

import portarr as pa
from portarr_conformance import assert_close


def test_expm1_of_complex_infinities():
    x = np.array([complex(np.inf, 0), complex(-np.inf, np.inf), complex(-np.inf, np.nan), 1e-20j])
    with np.errstate(invalid="ignore"):
        y = pa.namespace(x).expm1(x)
    assert_close([y.real, y.imag], [[np.inf, -1, -1, -5e-41], [0, 0, 0, 1e-20]], atol=0)


def test_the_zero_norm_of_a_stand_in_counts_nan_as_numpy_does():
    def count(x):
        return pa.namespace(x).linalg.vector_norm(x, ord=0)

    x = np.array([0, np.nan, -2])
    assert pa.vjp(count, x)[0] == pa.compile(count)(x) == np.linalg.vector_norm(x, ord=0) == 2
